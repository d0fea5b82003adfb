"""Splitting a model's result among the requests of its batch."""

from itertools import islice
from typing import Any

import numpy as np

from asyncloader._util import dtypes, subclasses, trees
from asyncloader.errors import DataError

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


def split_result(result: Any, count: int) -> list[Any]:
    """Return a copy of each request's part, since models reuse their output buffers."""
    if type(result) is np.ndarray and result.ndim and len(result) == count:
        return _entries(result)
    leaves, structure = trees.flatten(result)
    if all(leaf is None for leaf in leaves):
        raise DataError(f"The model returned {result!r}, not one entry for each request.")
    columns = []
    for path, leaf in zip(structure.paths(), leaves, strict=True):
        sized = isinstance(leaf, list) or getattr(leaf, "ndim", 0) > 0
        if leaf is not None and not (sized and len(leaf) == count):
            place = f"{trees.field_name(path)} of its result" if path else "its result"
            has = f"has {len(leaf)} entries" if sized else f"is a single {type(leaf).__name__}"
            raise DataError(
                f"The model was given {count} request{'s' * (count != 1)}, but {place} {has}. "
                "An array or a list needs one entry a request; a tuple or a mapping holds fields."
            )
        columns.append([None] * count if leaf is None else _entries(leaf))
    if structure.kind is None:
        return columns[0]
    build = structure.builder()
    answers = [build(list(row)) for row in zip(*columns, strict=True)]
    for column in reversed(columns):  # an error or an end in any field is the whole answer
        for row, entry in enumerate(column):
            if isinstance(entry, BaseException) or entry is StopIteration:
                answers[row] = entry
    return answers


def _entries(column: Any) -> list[Any]:
    if type(column) is np.ndarray and column.dtype.kind not in "OV":
        # Iterating over an array ends with an IndexError, whose message is slow to make.
        entries = islice(column, len(column))
        return list(entries if column.ndim == 1 else map(np.ndarray.copy, entries))
    rows = getattr(column, "iloc", subclasses.rows(column))  # pandas' own brackets go by label
    return [_copied(rows[row]) for row in range(len(column))]


def _copied(entry: Any) -> Any:
    kind: type = type(entry)
    if kind in _IMMUTABLE or isinstance(entry, BaseException):
        return entry
    if kind is list and _IMMUTABLE.issuperset(map(type, entry)):
        return entry.copy()
    if kind is not list and not trees.is_container(kind):
        return _copied_leaf(entry)
    shells: list[Any] = []
    leaves, structure = trees.flatten(entry, open_list=lambda _: True, shells=shells)
    return structure.build(map(_copied_leaf, leaves), shells)


def _copied_leaf(leaf: Any) -> Any:
    if dtypes.is_tensor(leaf):
        return subclasses.like(leaf, leaf.detach().clone())
    is_array = hasattr(leaf, "shape") and hasattr(leaf, "copy") and not dtypes.is_jax(leaf)
    if is_array or isinstance(leaf, bytearray | set):
        return subclasses.like(leaf, leaf.copy())
    return leaf
