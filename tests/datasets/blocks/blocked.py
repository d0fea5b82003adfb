"""A blocked dataset whose rows are their own indices, and which counts what it decodes."""

from collections import Counter

import numpy as np

from asyncloader._util.layout import Field
from asyncloader.datasets._blocks._cache import BlockCache
from asyncloader.datasets._dataset import CheckedDataset
from asyncloader.datasets._readers import Readers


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


def cache_of(sizes, *, row_bytes=8, fields=None):
    """`row_bytes` is what the cache takes a row to cost, so that tiny data can overflow it."""
    decoder = Decoder(sizes)
    fields = fields or [Field((), np.int64)]
    return BlockCache(decoder.bounds, fields, decoder, nbytes=row_bytes * sum(sizes)), decoder


class Blocked(CheckedDataset):
    def __init__(self, sizes, *, row_bytes=8):
        self.cache, self.decoder = cache_of(sizes, row_bytes=row_bytes)
        self._length = sum(sizes)

    def _al_readers(self, plain):
        cache = self.cache
        return Readers(
            read_into=lambda indices, out: cache.read_into(indices, [out]),
            schema=Field((), np.int64),
            rowwise=True,
            blocks=cache.blocks,
            release=lambda: cache.release() or [],
        )
