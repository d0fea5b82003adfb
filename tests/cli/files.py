"""Small datasets, whole and damaged. Each function returns the path."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def npy(path, rows):
    np.save(path, rows)
    return path


def parquet(path, columns, **options):
    pq.write_table(pa.table(columns), path, **options)
    return path


def hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for key, array in arrays.items():
            file.create_dataset(key, data=array, **options)
    return path


def images(root, sizes):
    """`sizes` maps each file's name to its height and width."""
    for name, (height, width) in sizes.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (width, height)).save(root / name, "PNG")
    return root


def scribble(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 16)
    return path


def damaged_parquet(path, groups, rows, bad):
    parquet(path, {"a": np.arange(groups * rows)}, row_group_size=rows, use_dictionary=False)
    metadata = pq.read_metadata(path)
    for group in bad:
        scribble(path, metadata.row_group(group).column(0).data_page_offset)
    return path


def feather(path, columns):
    table = pa.table(columns)
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)
