"""Telling torchvision which arrays are images, and refusing those that it would pass over."""

from typing import Any

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors

from asyncloader._util import dtypes, trees
from asyncloader.errors import OptionError, OptionTypeError

_PICTURES = (tv_tensors.Image, tv_tensors.Video)
_MARKED = (tv_tensors.TVTensor, PIL.Image.Image)


def is_branch(items: list[Any]) -> bool:
    """Nested lists of numbers stay one leaf, since they may be boxes."""
    first: Any = items
    while isinstance(first, list) and first:
        first = first[0]
    return dtypes.holds_arrays(items) and not isinstance(first, int | float)


def marks(leaves: list[Any], paths: list[trees.Path], *, is_batch: bool) -> list[type | None]:
    """The class that each leaf is to get, or None if it is a label or has its class already."""
    first = next((leaf for leaf in leaves if isinstance(leaf, (*_PICTURES, PIL.Image.Image))), None)
    found: list[type | None] = []
    for leaf, path in zip(leaves, paths, strict=True):
        shape, key = _shape(leaf), next((k for k in reversed(path) if isinstance(k, str)), "")
        is_mask = len(shape) > 1 and key.lower().endswith(("mask", "masks"))
        is_annotation = is_mask or key.lower().endswith(("box", "boxes", "point", "points"))
        label_axes = 1 + (is_batch and ("label" in key.lower() or _are_probabilities(leaf)))
        is_label = len(shape) <= label_axes and not is_annotation
        if isinstance(leaf, _MARKED) or is_label or not shape or not shape[0]:
            found.append(None)
        elif is_annotation or not _is_picture(leaf, first, is_batch):
            raise OptionTypeError(
                f"torchvision would pass over {trees.field_name(path)}, of shape {shape}, or take "
                "it for an image. Mark it first with tv_tensors.Mask, BoundingBoxes, KeyPoints or "
                "Image, or leave it out with Torchvision(field=)."
            )
        elif shape[-1] in (1, 3, 4) and shape[-3] > 4:
            raise OptionError(
                f"torchvision needs (channels, height, width), but {trees.field_name(path)} has "
                f'shape {shape}. Load it with layout="CHW", or mark it with tv_tensors.Image if '
                "those are its axes."
            )
        else:
            first = leaf if first is None else first
            found.append(tv_tensors.Video if len(shape) > 3 + is_batch else tv_tensors.Image)
    if not any(found) and not any(isinstance(leaf, _MARKED) for leaf in leaves):
        raise OptionTypeError(
            f"Torchvision found no image in {', '.join(map(trees.field_name, paths))}. Decode the "
            "image first, or choose it with field=."
        )
    return found


def marked_copy(leaf: Any, mark: type | None) -> Any:
    """A copy, since a transform may work in place, and the dataset may keep the original."""
    if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
        raise OptionError("Torchvision would expose an array's masked values. Call .filled().")
    if isinstance(leaf, torch.Tensor):
        leaf = leaf.clone()
    elif isinstance(leaf, np.ndarray | np.generic) and dtypes.in_torch(leaf.dtype):
        leaf = dtypes.to_tensor(np.array(leaf, dtypes.native(leaf.dtype)))
    elif isinstance(leaf, PIL.Image.Image):
        leaf = leaf.copy()
    return leaf.as_subclass(mark) if mark else leaf


def unmarked(result: Any, given: list[type | None]) -> Any:
    """The result, without the classes that were added for the transform."""
    if not any(given):
        return result
    shells: list[Any] = []
    leaves, structure = trees.flatten(result, open_list=dtypes.holds_arrays, shells=shells)
    plain = (leaf.as_subclass(torch.Tensor) if type(leaf) in given else leaf for leaf in leaves)
    return structure.build(plain, shells)


def _shape(leaf: Any) -> tuple[int, ...]:
    """That of an array of numbers, or of the first entries of nested lists. Otherwise empty."""
    if isinstance(leaf, list) and leaf:
        inner = _shape(leaf[0])
        return (len(leaf), *inner) if inner or isinstance(leaf[0], int | float) else ()
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "SU":
        return ()
    return tuple(getattr(leaf, "shape", ()))


def _are_probabilities(leaf: Any) -> bool:
    if not isinstance(leaf, np.ndarray | torch.Tensor) or leaf.ndim != 2:
        return False
    return bool((abs(leaf.sum(1) - 1) < 0.01).all())


def _is_picture(leaf: Any, first: Any, is_batch: bool) -> bool:
    """A second one must be like the first, since a stack of masks has an image's axes too."""
    if not isinstance(leaf, np.ndarray | torch.Tensor) or not 3 + is_batch <= leaf.ndim <= 5:
        return False
    if first is None or isinstance(first, PIL.Image.Image):
        return first is None
    same_dtype = dtypes.parse(leaf.dtype) == dtypes.parse(first.dtype)
    return same_dtype and tuple(leaf.shape[:-2]) == tuple(first.shape[:-2])
