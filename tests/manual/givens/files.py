"""Files and objects for the pages on datasets and their files."""

import numpy as np

from tests.manual.givens.common import IMAGES, LABELS, new, page


@page("reference/datasets")
def datasets():
    from tests.datasets.formats.calibration_files import write_model, write_samples
    from tests.datasets.formats.megatron_files import write
    from tests.datasets.support import idx_bytes

    # With these in place, download=True has nothing to fetch.
    new("data/train-images-idx3-ubyte").write_bytes(idx_bytes(np.zeros((10, 28, 28), "uint8")))
    new("data/train-labels-idx1-ubyte").write_bytes(idx_bytes(np.arange(10, dtype="uint8")))
    write_samples(new("calibration.h5"), [[np.zeros((1, 4), "float32")]] * 3)
    write_model(new("net.circle"), ("float32", (1, 4)))
    np.arange(40_000, dtype="uint16").tofile(new("shards/0.bin"))
    write("corpus")
    return {}


@page("guides/writing-a-format")
def formats():
    import gzip

    for lane in (1, 2):
        new(f"reads/{lane}.fastq.gz").write_bytes(gzip.compress(b"@id\nACGT\n+\nIIII\n" * 40))
    np.array([(4, np.arange(4))] * 300, "<i4, (4,)<f4").tofile("base.fvecs")
    return {}


@page("reference/hdf5")
def hdf5():
    import h5py

    with h5py.File(new("shards/0.h5"), "w") as file:
        file.create_dataset("images", data=IMAGES, compression="gzip")
        file["labels"] = LABELS
    return {}


@page("reference/tables")
def tables():
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {name: np.arange(2000.0) for name in ("distance", "fare", "tip")}
    pq.write_table(pa.table(columns), new("trips/0.parquet"))
    reviews = pa.table({"text": ["good", "bad"], "label": [1, 0]})
    with pa.ipc.new_stream(new("reviews/train/data.arrow"), reviews.schema) as writer:
        writer.write_table(reviews)
    new("reviews/train/state.json").write_text('{"_data_files": [{"filename": "data.arrow"}]}')
    new("reviews/dataset_dict.json").write_text('{"splits": ["train"]}')
    return {}


@page("reference/zarr")
def zarr():
    import zarr

    group = zarr.open_group("weather.zarr")
    for name in ("temperature", "pressure"):
        group.create_array(name, data=np.ones((1000, 8, 8), "float32"), chunks=(200, 8, 8))
    return {}
