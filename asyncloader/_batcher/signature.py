"""What must be equal in two requests, so that collating them changes neither."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from asyncloader._util import dtypes, trees
from asyncloader.collate import _stacking


def signature(sample: Any, padded: bool, depth: int = 0) -> Hashable:
    """The structure, and each array's dtype and shape. If `padded`, the rank replaces the shape."""
    kind: type = type(sample)
    if kind is np.ndarray:
        return kind, sample.dtype, sample.ndim if padded else sample.shape
    if kind is str or kind is float or kind is bool or isinstance(sample, str | bytes):
        return kind
    if kind is int:
        return kind, -(2**63) <= sample < 2**63
    if kind is list:
        try:
            arrays = _stacking.as_arrays([sample], (), _stacking.by_offset)
        except ValueError:
            return object()  # it will fail, and can do so alone
        if arrays is None:
            return kind
        sample = arrays[0]
    elif trees.is_container(kind):
        if depth == trees.MAX_DEPTH:
            raise trees.too_deep()
        keys = trees.keys_of(sample)
        parts = [signature(value, padded, depth + 1) for value in trees.values_of(sample, keys)]
        # A batch has its first sample's order of keys, on which a model may depend.
        return kind, keys, tuple(parts)
    elif not (hasattr(sample, "shape") and hasattr(sample, "dtype")):
        return kind
    shape = len(sample.shape) if padded else tuple(sample.shape)
    if dtypes.is_tensor(sample):
        return kind, sample.dtype, shape, sample.device, sample.layout
    return kind, sample.dtype, shape
