"""A warning for torchvision's v2 transforms, which ignore or misread NumPy images in silence."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncloader._codecs.images.encoded import refuse_encoded
from asyncloader._util import dtypes, trees

_MAX_CHANNELS = 4
_ADVICE = "Wrap it in al.transforms.Torchvision(...), which gives it arrays as images."


def watched(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The function itself, or if it is a v2 transform, one that also checks its first call."""
    kind = getattr(sys.modules.get("torchvision.transforms.v2"), "Transform", ())
    sequential = getattr(sys.modules.get("torch.nn"), "Sequential", None)
    parts: Any = function if type(function) is sequential else [function]
    if not any(isinstance(part, kind) for part in parts):
        return function
    name, is_checked = type(function).__name__, False

    def call(value: Any) -> Any:
        nonlocal is_checked
        refuse_encoded(_leaves(value))
        try:
            result = function(value)
        except Exception as error:
            if any(isinstance(leaf, np.ndarray) and leaf.ndim > 1 for leaf in _leaves(value)):
                error.add_note(f"torchvision's {name} was given NumPy arrays. {_ADVICE}")
            raise
        if not is_checked:
            is_checked = True
            if fault := _fault(_leaves(value), _leaves(result)):
                message = f"torchvision's {name} {fault}. {_ADVICE}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return result

    return call


def _leaves(value: Any) -> list[Any]:
    return trees.flatten(value, open_list=dtypes.holds_arrays)[0]


def _fault(before: list[Any], after: list[Any]) -> str:
    arrays = [leaf for leaf in before if isinstance(leaf, np.ndarray) and leaf.ndim > 1]
    shapes = [tuple(leaf.shape) for leaf in after if dtypes.is_tensor(leaf) and leaf.ndim > 1]
    pil_image = getattr(sys.modules.get("PIL.Image"), "Image", ())
    has_images = bool(shapes) or any(isinstance(leaf, pil_image) for leaf in after)
    for array in arrays:
        if any(leaf is array for leaf in after):
            if not has_images:
                return f"left the array of shape {array.shape} unchanged, because it is NumPy's"
        elif (
            array.ndim == 3
            and array.shape[0] <= _MAX_CHANNELS < array.shape[2]
            and any(len(shape) == 3 and shape[0] == array.shape[2] for shape in shapes)
        ):
            return f"took the last axis of the array of shape {array.shape} for its channels"
    return ""
