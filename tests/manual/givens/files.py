"""Files and objects for the pages on datasets and their files."""

import numpy as np

from tests.manual.givens.common import IMAGES, LABELS, new, page


@page("guides/writing-a-format")
def formats():
    import gzip

    for lane in (1, 2):
        new(f"reads/{lane}.fastq.gz").write_bytes(gzip.compress(b"@id\nACGT\n+\nIIII\n" * 40))
    return {}


@page("guides/tables-and-arrays")
def arrays():
    import h5py
    import zarr

    with h5py.File(new("shards/0.h5"), "w") as file:
        file.create_dataset("images", data=IMAGES, compression="gzip")
        file["labels"] = LABELS
    group = zarr.open_group("weather.zarr")
    for name in ("temperature", "pressure"):
        group.create_array(name, data=np.ones((1000, 8, 8), "float32"), chunks=(200, 8, 8))
    return {}


@page("reference/tables")
def tables():
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {name: np.arange(2000.0) for name in ("distance", "fare")}
    pq.write_table(pa.table(columns), new("trips/0.parquet"))
    return {}
