"""Windows over files of token ids."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from asyncloader._util import checks, dtypes, filenames
from asyncloader._util.columns import Column
from asyncloader._util.dtypes import Array, DType, native
from asyncloader._util.layout import Field
from asyncloader.datasets._formats.rows import (
    ColumnDataset,
    FileRows,
    LoadedRows,
    check_joinable,
    concatenate,
    map_files,
)
from asyncloader.datasets._formats.token_files import find_ids
from asyncloader.datasets._io.file import named
from asyncloader.datasets._io.opening import empty_error, find_files
from asyncloader.errors import DataError, OptionError


class TokenDataset(ColumnDataset):
    """`(input, target)` windows of token ids, where the target is the input moved on by one.

    A window never spans two files, so a tail that is too short for one is left out. `num_tokens`
    counts the ids of all files. The ids keep their stored dtype, so give the loader `dtype="int64"`
    for torch. A plain file is read in place, and a compressed one into memory.

    Args:
        paths: A path, URL, glob or brace pattern, or a list of them.
        seq_len: The number of ids in a window.
        stored_dtype: The dtype of a file without a header, such as `"uint16"`, or `">u2"` if it is
            big-endian.
        offset: The number of bytes before such a file's first id.
        stride: The number of ids from one window's start to the next. The default is `seq_len`.
        storage_options: The settings of the object store, if you give a URL.
        cache: A local folder that keeps what was fetched from URLs.
        cache_bytes: The most that this folder may hold.
    """

    def __init__(
        self,
        paths: filenames.Paths,
        seq_len: int,
        stored_dtype: Any = None,
        offset: int | None = None,
        stride: int | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        self.seq_len = seq_len = checks.integer("seq_len", seq_len, minimum=1)
        self.stride = seq_len if stride is None else checks.integer("stride", stride, minimum=1)
        dtype = None if stored_dtype is None else _id_dtype(stored_dtype)
        offset = None if offset is None else checks.integer("offset", offset)
        files, empty = find_files(paths, storage_options, cache, cache_bytes)
        if empty and (dtype is None or offset):  # Only a raw file can be whole without any bytes.
            raise empty_error(empty[0])
        found = map_files(lambda file: find_ids(file, dtype, offset), files)
        inputs: list[Column] = []
        targets: list[Column] = []
        wholes: list[Column] = []  # A row of these holds both.
        counts, shards = [], []
        for file, (ids, data) in zip(files, found, strict=True):
            width = ids.dtype.itemsize
            count = ((file.size if data is None else len(data)) - ids.offset) // width
            counts.append(count)
            if count <= seq_len:
                continue
            shards.append((file.path, Field((), native(ids.dtype))))
            shape = ((count - seq_len - 1) // self.stride + 1, seq_len)
            strides = (min(self.stride, count) * width, width)
            rows: Callable[..., Column] = functools.partial(FileRows, file)
            if data is not None:
                rows = functools.partial(LoadedRows, file.path, data)
            inputs.append(rows(ids.offset, shape, ids.dtype, strides))
            targets.append(rows(ids.offset + width, shape, ids.dtype, strides))
            wholes.append(rows(ids.offset, (shape[0], seq_len + 1), ids.dtype, strides))
        if not inputs:
            others = ", and no other file has more" * (len(files) > 1)
            raise DataError(
                f"{files[counts.index(max(counts))].path!r} has {max(counts)} tokens{others}, but "
                f"a window of seq_len={seq_len} and its target need {seq_len + 1}. Lower seq_len."
            )
        check_joinable("Ids", shards)
        self.num_tokens = sum(counts)
        super().__init__((concatenate(inputs), concatenate(targets)))
        self._wholes = concatenate(wholes)
        self._where = named([file.path for file in files])

    def _al_readers(self, plain: bool) -> Any:
        def read_views(indices: Array) -> list[Array]:
            rows = self._wholes.read(indices)
            return [rows[:, :-1], rows[:, 1:]]

        readers = super()._al_readers(plain)
        is_ours = type(self).read_rows is ColumnDataset.read_rows
        return dataclasses.replace(readers, read_views=read_views if is_ours else None)

    def _al_details(self) -> list[str]:
        return [*super()._al_details(), f"{self.num_tokens} tokens in {self._where}"]


def _id_dtype(given: Any) -> DType:
    dtype = dtypes.parse(given)
    if dtype.kind not in "iu":
        raise OptionError(f"stored_dtype must be an integer type of whole bytes, not {dtype}.")
    # `parse` drops the byte order, which here describes the file.
    return np.dtype(given) if str(given).startswith(("<", ">")) else dtype
