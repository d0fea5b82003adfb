"""Replacing chosen fields of a sample or a batch."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from asyncloader._util import dtypes, subclasses, trees
from asyncloader._util.dtypes import Array, DType
from asyncloader._util.rng import BATCH_TRANSFORM, current_scope
from asyncloader.errors import OptionError

Fields = Hashable | list[Hashable]


def as_list(field: Fields) -> list[Hashable]:
    if isinstance(field, list) and not field:
        raise OptionError("field is an empty list. Name at least one field.")
    return list(field) if isinstance(field, list) else [field]


def refuse_batches(owner: str) -> None:
    scope = current_scope.get()
    if scope is not None and scope.stream[0] == BATCH_TRANSFORM:
        raise OptionError(f"{owner} takes one sample. Pass it in transform=, not batch_transform=.")


def map_fields(
    tree: Any, owner: str, fields: list[Hashable], change: Callable[[int, Any, str], Any]
) -> Any:
    """Replace each chosen leaf with `change(index in fields, leaf, its name)`."""
    shells: list[Any] = []
    leaves, structure = trees.flatten(tree, open_list=dtypes.holds_arrays, shells=shells)
    paths = structure.paths()
    for index, field in enumerate(fields):
        for number in trees.select(structure, field, f"{owner}(field=)"):
            leaves[number] = change(index, leaves[number], trees.field_name(paths[number]))
    return structure.build(leaves, shells)


def map_arrays(
    tree: Any, owner: str, field: Hashable, dtype: DType, change: Callable[[Array, str], Array]
) -> Any:
    """Like `map_fields`, but `change` works in NumPy and each leaf keeps its framework."""

    def in_numpy(_: int, leaf: Any, name: str) -> Any:
        if dtypes.is_tensor(leaf):
            if not dtypes.in_torch(dtype):
                raise OptionError(f"{name} is a tensor, and torch does not have {dtype}.")
            source = dtypes.from_tensor(leaf)
            made = dtypes.to_tensor(change(source, name)).to(leaf.device)
            if made.shape == leaf.shape and dtypes.is_channels_last(source):
                made = dtypes.channels_first(made.movedim(1, -1).contiguous())
            return subclasses.like(leaf, made)
        if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
            raise OptionError(f"{owner} would expose the masked values of {name}. Call .filled().")
        out = change(np.asarray(leaf), name)
        return sys.modules["jax"].numpy.asarray(out) if dtypes.is_jax(leaf) else out

    return map_fields(tree, owner, [field], in_numpy)
