"""A blocked dataset whose rows are their own indices, and which counts what it decodes."""

from collections import Counter

import numpy as np

from asyncloader._util.layout import Field
from asyncloader.datasets import BlockDataset


class Decoder:
    def __init__(self, sizes):
        self.bounds = np.append(0, np.cumsum(sizes, dtype=np.int64))
        self.log = []
        self.before = None

    def __call__(self, blocks, outs):
        if self.before:
            self.before(blocks)
        for block, columns in zip(blocks, outs, strict=True):
            rows = range(self.bounds[block], self.bounds[block + 1])
            for column in columns:
                assert column.flags.c_contiguous
                column[:] = list(map(str, rows)) if column.dtype == object else rows
            self.log.append(block)

    def counts(self):
        return Counter(self.log)


class Blocked(BlockDataset):
    """`row_bytes` is what the cache takes a row to cost, so that tiny data can overflow it."""

    def __init__(self, sizes, *, row_bytes=8):
        self.decoder = Decoder(sizes)
        super().__init__(sizes, Field((), np.int64), nbytes=row_bytes * sum(sizes))
        self.cache = self._al_cache

    def read_block(self, block, out):
        self.decoder([block], [[out]])
