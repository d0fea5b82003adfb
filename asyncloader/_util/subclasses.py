"""The class and the attributes of an array or a tensor, which a copy of its values would lose."""

import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from asyncloader._util import dtypes


class Subclass(NamedTuple):
    """Such as torchvision's `BoundingBoxes`, with its `format` and `canvas_size`."""

    kind: type
    attributes: dict[str, Any]

    def wrap(self, plain: Any) -> Any:
        """A view of `plain` with this class. An array of another framework is returned as it is."""
        if issubclass(self.kind, np.ndarray):
            if not isinstance(plain, np.ndarray):
                return plain
            wrapped = plain.view(self.kind)
        elif dtypes.is_tensor(plain):
            wrapped = plain.as_subclass(self.kind)
        else:
            return plain
        assign(wrapped, self.attributes)
        return wrapped


def of(value: Any) -> Subclass | None:
    """None for a plain array or tensor, for a memory map or a parameter, and for other objects."""
    kind = type(value)
    if isinstance(value, np.ndarray):
        is_plain = kind is np.ndarray or kind is np.memmap
    elif dtypes.is_tensor(value):
        torch = sys.modules["torch"]
        is_plain = (kind is torch.Tensor and not vars(value)) or kind is torch.nn.Parameter
    else:
        return None
    return None if is_plain else Subclass(kind, attributes_of(value))


@functools.lru_cache(maxsize=256)
def fits_batches(kind: type) -> bool:
    """Whether it is a subclass that both a sample and a stack of samples can have."""
    if issubclass(kind, np.ndarray):
        return kind not in (np.ndarray, np.memmap, np.matrix, np.ma.MaskedArray)
    is_tensor = issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))
    return is_tensor and kind.__module__ not in ("torch", "torch.nn.parameter")


def like(original: Any, made: Any) -> Any:
    """`made`, a copy of `original`, with the class and the attributes that it lost."""
    if (subclass := of(original)) is None:
        return made
    if type(made) is not subclass.kind:
        return subclass.wrap(made)
    assign(made, subclass.attributes | attributes_of(made))
    return made


def rows(column: Any) -> Any:
    """`column`, or a list of its rows if they need its class, which indexing may drop."""
    kind: type = type(column)
    if not fits_batches(kind) or (isinstance(column, np.ndarray) and column.ndim < 2):
        return column
    return [like(column, row) for row in column]


def attributes_of(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
    return {**(in_dict or {}), **in_slots}


def assign(value: Any, attributes: dict[str, Any]) -> None:
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)
