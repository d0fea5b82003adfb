"""The `keys` argument and the fields of the formats that hold named arrays: HDF5 and Zarr."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asyncloader._util import trees
from asyncloader._util.dtypes import DType
from asyncloader._util.layout import Field
from asyncloader.errors import OptionError, OptionTypeError


def key_names(keys: Any) -> tuple[list[str], trees.Structure]:
    """The paths in `keys`, and the shape of a sample that has a leaf for each."""
    if isinstance(keys, str):
        return [keys], trees.LEAF
    is_mapping = isinstance(keys, Mapping)
    names = list(keys.values() if is_mapping else keys if isinstance(keys, Sequence) else [keys])
    if not all(isinstance(name, str) for name in names):
        raise OptionTypeError(
            f"keys must be a str, a list of them, or a dict such as {{'image': 'train/x'}}, "
            f"not {keys!r}."
        )
    if not names:
        raise OptionError("keys is empty. Name at least one dataset.")
    return names, trees.flatten(dict(keys) if is_mapping else tuple(names))[1]


def fields_of(field: Field) -> Any:
    """A row as a tree of `Field`: a dict for a compound type."""
    if not field.dtype.names:
        return field
    members = {name: field.dtype[name] for name in field.dtype.names}
    return {
        name: fields_of(Field(field.shape + dtype.shape, element(dtype)))
        for name, dtype in members.items()
    }


def element(dtype: DType) -> DType:
    """The type of one value, without an array dtype's axes or h5py's metadata."""
    base = dtype.base
    return base if base.names else np.dtype(base.str)
