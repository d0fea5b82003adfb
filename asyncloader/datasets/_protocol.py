"""`RowDataset` and `BlockDataset`, the base classes of file formats.

Every private name of these classes starts with `_al_`, so a subclass may use any other.
"""

import copy
import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from threading import Thread
from typing import Any

import numpy as np

from asyncloader._util import checks, dtypes, trees
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.datasets._blocks._cache import BlockCache, Blocks
from asyncloader.datasets._dataset import CheckedDataset
from asyncloader.datasets._io.file import File
from asyncloader.datasets._readers import Readers, is_async
from asyncloader.errors import OptionError, OptionTypeError, UsageError

_TEXT = "SUT"  # These are NumPy's kinds of dtype for text.
_IMMUTABLE = (str, bytes, int, float, complex, type(None), np.number, np.bool_)


class _Fields:
    """A checked tree of `Field`, with quick ways between such a tree and its leaves."""

    def __init__(self, tree: Any) -> None:
        self.leaves, structure = trees.flatten(tree)
        if not self.leaves:
            raise OptionError("fields is empty. A sample needs at least one Field.")
        for path, field in zip(structure.paths(), self.leaves, strict=True):
            _check_field(trees.field_name(path), field)
        self.build, self.flatten = structure.builder(), structure.flattener()
        self.tree = self.build(self.leaves)
        others = [field.dtype for field in self.leaves if dtypes.category(field.dtype) == "other"]
        self.numeric = not others
        self.numeric_or_text = all(dtype.kind in _TEXT for dtype in others)
        self.objects = [n for n, field in enumerate(self.leaves) if field.dtype.kind == "O"]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tree,)

    def fill(self, read: Callable[[Any, Any], Any], key: Any, out: Any) -> None:
        """Call `read_rows` or `read_block`, and catch the mistakes that leave `out` unwritten."""
        before = self.flatten(out)
        result = read(key, out)
        kept = all(map(operator.is_, before, self.flatten(out)))
        if not kept or not (result is None or result is out):
            raise UsageError(
                f"{getattr(read, '__qualname__', read)} must write into the arrays of out, as "
                f"out[name][:] = values does, but it {'returned' if kept else 'replaced'} its own."
            )


def _check_field(name: str, field: Any) -> None:
    if not isinstance(field, Field):
        raise OptionTypeError(
            f"fields must be a Field, or a dict or tuple of them, but {name} is {field!r}."
        )
    for size in field.shape:
        checks.integer(f"Each size in the shape of {name}", size)
    if not field.dtype.isnative:
        raise OptionError(
            f"In fields, {name} is {field.dtype}, but batches have this machine's byte order. "
            f"Say {field.dtype.name!r}: assigning to out converts the values."
        )


def _uninitialised(dataset: object) -> Any:
    raise UsageError(f"{type(dataset).__name__}.__init__ must call super().__init__(...).")


class RowDataset(CheckedDataset, ABC):
    """The base of a format whose rows can be read in any order. It defines `read_rows`.

    A subclass must be thread-safe and picklable, and a row must depend only on its index.

    Args:
        length: The number of samples.
        fields: A `Field`, or a dict or tuple of them, shaped like one sample.
        files: The `File` objects that it reads, which `release` closes.
        blocks: The `blocks` of a `BlockDataset` of the same length that it reads from.
    """

    # These two raise an error until the constructor has replaced them.
    _al_length = functools.cached_property(_uninitialised)
    _al_fields = functools.cached_property(_uninitialised)

    # Built-in formats may override these three settings, and the `_al_` methods below.
    _al_in_memory = False  # `read_rows` only copies memory, so it may run on the event loop.
    _al_collates = False  # Lists are right for its objects, so a batch needs no collate step.
    _al_one_by_one = False  # Reading several samples in one call gains nothing.

    def __init__(
        self, length: int, fields: Any, *, files: Iterable[File] = (), blocks: object = None
    ) -> None:
        self._al_length = checks.integer("length", length, maximum=2**63 - 1)
        self._al_fields = _Fields(fields)
        self._al_files = tuple(files) if isinstance(files, Iterable) else (None,)
        if not all(isinstance(file, File) for file in self._al_files):
            raise OptionTypeError(f"files must be a list from open_files(), not {files!r:.200}.")
        if not isinstance(blocks, Blocks | None):
            raise OptionTypeError(f"blocks must be a BlockDataset's blocks, not {blocks!r:.200}.")
        if blocks is not None and blocks.bounds[-1] != length:
            raise OptionError(f"length is {length}, but blocks holds {blocks.bounds[-1]} rows.")
        self._al_blocks = blocks
        for name in ("read_rows", "read_block", "locate", "release"):
            if is_async(getattr(type(self), name, len)):
                raise OptionTypeError(
                    f"{type(self).__name__}.{name} cannot be `async def`. Make it a plain method: "
                    "the loader calls it on a thread."
                )

    @abstractmethod
    def read_rows(self, indices: Array, out: Any) -> None:
        """Write the rows at `indices` into `out`, which is `fields` with an array for each field.

        `indices` is an int64 array of at least one index. They are in range, in any order, and
        may repeat. Do not change or keep either argument.
        """

    def locate(self, index: int) -> str | None:
        """Where a sample is stored, for messages. By default it is the path of the only file."""
        return self._al_files[0].path if len(self._al_files) == 1 else None

    def release(self) -> None:
        """Close the files and drop the decoded blocks. Later reads open and decode them again.

        Override it to free other resources, and call `super().release()`. It must not block, and
        reads may still be running.
        """
        if self._al_blocks is not None:
            self._al_blocks.release()
        for file in self._al_files:
            file.release()

    def _al_readers(self, plain: bool) -> Readers:
        fields = self._al_fields
        for name in ("read_rows", "locate", "release"):
            if not callable(getattr(self, name)):
                raise OptionTypeError(
                    f"{type(self).__name__}.{name} hides the method of that name. Rename it."
                )
        # The loader's collate step decides what a batch of other objects looks like.
        collates = self._al_collates or fields.numeric_or_text
        return Readers(
            read_into=self._al_fill if fields.numeric else None,
            schema=fields.build(self._al_leaves()) if fields.numeric else None,
            get_batch=self._al_batch if collates else None,
            get_items=None if self._al_one_by_one else self._al_samples,
            get_item=self._al_sample,
            read_spans=self._al_span_reader(),
            rowwise=fields.numeric,
            in_memory=fields.numeric and self._al_in_memory,
            blocks=self._al_blocks,
            locate=self.locate,
            release=self._al_release,
        )

    # Its readers refer to the dataset, so these methods bypass the cached `_al_reading`.

    def _al_leaves(self) -> list[Field]:
        """The fields that readers allocate."""
        leaves: list[Field] = self._al_fields.leaves
        return leaves

    def _al_fill(self, indices: Array, out: Any) -> None:
        self._al_fields.fill(self.read_rows, indices, out)

    def _al_read(self, indices: Array) -> list[Array]:
        fields, rows = self._al_fields, len(indices)
        arrays = [np.empty((rows, *field.shape), field.dtype) for field in self._al_leaves()]
        fields.fill(self.read_rows, indices, fields.build(arrays))
        return arrays

    def _al_batch_reader(self) -> Callable[[Array], Any] | None:
        return self._al_batch

    def _al_span_reader(self) -> Callable[[Array, Array, Array], Array] | None:
        """`Readers.read_spans`, for a format whose samples are arrays of ids."""
        return None

    def _al_batch(self, indices: Array) -> Any:
        return self._al_fields.build(list(map(self._al_batched, self._al_read(indices))))

    def _al_samples(self, indices: list[int]) -> list[Any]:
        columns = map(self._al_split, self._al_read(np.array(indices, np.int64)))
        return list(map(self._al_fields.build, zip(*columns, strict=True)))

    def _al_sample(self, index: int) -> Any:
        arrays = self._al_read(np.array([index], np.int64))
        return self._al_fields.build([self._al_split(rows)[0] for rows in arrays])

    def _al_batched(self, rows: Array) -> Any:
        """One field's rows as a batch holds them: an array of numbers, or else a list."""
        if rows.dtype.kind in "mM":  # `tolist` would make integers of the finer units.
            return list(rows)
        return rows.tolist() if dtypes.category(rows.dtype) == "other" else rows

    def _al_split(self, rows: Array) -> Any:
        """One field's value in each sample. Keeping one of them does not keep the others."""
        if rows.dtype.kind in _TEXT:
            return rows.tolist()
        if rows.ndim == 1:
            return rows
        return [rows[0]] if len(rows) == 1 else [row.copy() for row in rows]

    def _al_release(self) -> list[Thread]:
        """Call `release`, and return any threads that are still closing files."""
        self.release()
        return []

    def _al_details(self) -> list[str]:
        return [repr(self._al_fields.tree)]


class BlockDataset(RowDataset):
    """The base of a format whose rows are stored in blocks that must be decoded whole.

    A subclass defines `read_block`. The latest blocks are kept in a bounded cache, and
    `shuffle="blocks"` chooses an order that decodes each block once in an epoch.

    Args:
        block_sizes: The number of rows in each block.
        fields: A `Field`, or a dict or tuple of them, shaped like one sample.
        files: The `File` objects that it reads, which `release` closes.
        nbytes: The rough size of all blocks once decoded. By default an object counts as 1 KiB.
    """

    _al_copies = True  # A built-in turns this off if its objects are immutable or it copies them.

    def __init__(
        self,
        block_sizes: Iterable[int],
        fields: Any,
        *,
        files: Iterable[File] = (),
        nbytes: int | None = None,
    ) -> None:
        nbytes = None if nbytes is None else checks.integer("nbytes", nbytes)
        self._al_cache = BlockCache(_bounds(block_sizes), _Fields(fields).leaves, nbytes)
        blocks = self._al_cache.blocks
        super().__init__(int(blocks.bounds[-1]), fields, files=files, blocks=blocks)

    @property
    def blocks(self) -> object:
        """An opaque value, for the `blocks=` of a `RowDataset` that reads from this dataset."""
        return self._al_blocks

    @abstractmethod
    def read_block(self, block: int, out: Any) -> None:
        """Write all rows of a block into `out`, which is `fields` with an array for each field.

        The arrays are C-contiguous, except those of fields with the shape `()`. Several threads
        call it at once, but never for the same block, nor for an empty one.
        """

    def read_rows(self, indices: Array, out: Any) -> None:
        """Copy rows from the cache, after decoding any blocks that it lacks."""
        arrays = self._al_fields.flatten(out)
        self._al_cache.read_into(indices, arrays, self._al_read_blocks)
        if self._al_copies:
            for leaf in self._al_fields.objects:
                _copy_mutable(arrays[leaf])

    def _al_read_blocks(self, blocks: list[int], outs: list[list[Array]]) -> None:
        """A built-in format may override this to fetch several small blocks in one request."""
        fields = self._al_fields
        for block, arrays in zip(blocks, outs, strict=True):
            fields.fill(self.read_block, block, fields.build(arrays))


def _bounds(block_sizes: Any) -> Array:
    """The first row of each block, and then the number of rows."""
    if isinstance(block_sizes, str | bytes) or not isinstance(block_sizes, Iterable):
        raise OptionTypeError(
            f"block_sizes must list the number of rows in each block, not {block_sizes!r}."
        )
    listed = block_sizes.tolist() if isinstance(block_sizes, np.ndarray) else block_sizes
    sizes = [
        size if type(size) is int and size >= 0 else checks.integer(f"block_sizes[{n}]", size)
        for n, size in enumerate(listed)
    ]
    checks.integer("The sum of block_sizes", sum(sizes), maximum=2**63 - 1)
    return np.cumsum([0, *sizes], dtype=np.int64)


def _copy_mutable(array: Array) -> None:
    """Replace each object that a user could change with a copy."""
    kinds = {kind for kind in set(map(type, array.flat)) if not issubclass(kind, _IMMUTABLE)}
    if kinds:
        copies = (_copy(value) if type(value) in kinds else value for value in array.flat)
        array[...] = np.fromiter(copies, object, array.size).reshape(array.shape)


def _copy(value: Any) -> Any:
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()  # This is several times faster than `deepcopy`.
    return copy.deepcopy(value)
