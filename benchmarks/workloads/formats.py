"""Formats written with the public protocol alone, beside the built-ins that read the same bytes."""

import dataclasses

import numpy as np

import asyncloader as al
from asyncloader.datasets import BlockDataset, Field, RowDataset, open_files

from ..harness.case import OURS, Contestant, faster
from . import disk, tables

USERS, BUILT_IN = f"{OURS}, a user's format", f"{OURS}, built in"


class NpyRows(RowDataset):
    def __init__(self, path):
        (self.file,) = open_files(path)
        with self.file.open() as stream:
            np.lib.format.read_magic(stream)
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
            self.offset = stream.tell()
        super().__init__(shape[0], Field(shape[1:], dtype), files=[self.file])

    def read_rows(self, indices, out):
        self.file.gather(indices, out, offset=self.offset)


class ParquetGroups(BlockDataset):
    def __init__(self, path):
        import pyarrow.parquet as pq

        self.path, self.metadata = path, pq.read_metadata(path)
        groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        schema = self.metadata.schema.to_arrow_schema()
        fields = {field.name: Field((), field.type.to_pandas_dtype()) for field in schema}
        super().__init__([group.num_rows for group in groups], fields)

    def read_block(self, block, out):
        import pyarrow.parquet as pq

        with pq.ParquetFile(self.path, metadata=self.metadata) as file:
            table = file.read_row_group(block, use_threads=False)
        for name, array in out.items():
            array[:] = table[name].to_numpy()


def beside(case, name, description, users, built_in):
    """The data of `case`, with only these two contestants."""
    return dataclasses.replace(
        case,
        name=name,
        description=description,
        contestants=[
            Contestant(BUILT_IN, built_in, asynchronous=True),
            Contestant(USERS, users, asynchronous=True),
        ],
        targets=[faster("at least 0.9 of the built-in", 0.9, [BUILT_IN], USERS)],
    )


def cases(settings):
    _, warm = disk.cases(settings)
    (table,) = tables.cases(settings)
    return [
        beside(
            warm,
            "format, rows",
            "The file of `disk, warm`, read by a user's RowDataset and by NpyDataset.",
            lambda data: al.DataLoader(NpyRows(data.path), disk.BATCH, shuffle=True),
            disk.ours,
        ),
        beside(
            table,
            "format, blocks",
            "The file of `tables`, read by a user's BlockDataset and by ParquetDataset.",
            lambda data: tables.Decoding(data[0], ParquetGroups),
            lambda data: tables.Decoding(data[0]),
        ),
    ]
