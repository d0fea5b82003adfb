"""Reading a whole batch of a `TensorDataset` in one gather for each tensor."""

import array
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from asyncloader._util.dtypes import Array

_INTEGERS = {int, np.int64, np.int32}


def gatherer(loader: DataLoader[Any]) -> Callable[[Any], list[torch.Tensor] | None] | None:
    """A function from keys to their batch, if a gather gives just what the loader would.

    It returns None for a batch that needs the plain way, such as one that ends in an error.
    """
    dataset, subsets = loader.dataset, []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    plain = (
        type(dataset) is TensorDataset
        and loader.batch_sampler is not None
        and loader.collate_fn is default_collate
        and default_collate_fn_map.get(torch.Tensor) is collate_tensor_fn
        and not {tuple, object} & default_collate_fn_map.keys()
        and not any("__getitems__" in vars(layer) for layer in (dataset, *subsets))
    )
    return functools.partial(_gather, dataset, subsets) if plain else None


def _gather(dataset: Any, subsets: list[Subset[Any]], keys: Any) -> list[torch.Tensor] | None:
    # The attributes are read for each batch, since a program may replace them within an epoch.
    if not (dataset.tensors and all(map(_stacks_plainly, dataset.tensors))):
        return None
    try:
        rows = _as_rows(keys)
        for subset in subsets:
            rows = _look_up(subset.indices, rows)
        if rows.min() < 0 or rows.max() >= min(map(len, dataset.tensors)):
            return None
        index = torch.from_numpy(rows)
        return [t.index_select(0, index.to(t.device)) for t in dataset.tensors]
    except (TypeError, ValueError, LookupError, OverflowError, NotImplementedError):
        return None


def _as_rows(keys: Any) -> Array:
    if type(keys) is torch.Tensor:
        keys = keys.numpy()
    if type(keys) is np.ndarray and keys.ndim == 1 and keys.dtype.type in _INTEGERS:
        return keys.astype(np.int64)
    if type(keys) in (list, tuple) and set(map(type, keys)) <= _INTEGERS:
        return np.frombuffer(array.array("q", keys), np.int64)
    raise TypeError("These keys are not row numbers.")


def _look_up(indices: Any, rows: Array) -> Array:
    if type(indices) is torch.Tensor:
        indices = indices.numpy()
    if type(indices) is np.ndarray:
        return _as_rows(indices[rows])
    if type(indices) in (list, tuple, range):
        return _as_rows([indices[row] for row in rows.tolist()])
    raise TypeError("Looking these indices up would run the user's code.")


def _stacks_plainly(tensor: Any) -> bool:
    """Whether stacking its rows gives a contiguous tensor with no more to it than its values."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return False
    if tensor.requires_grad or tensor.is_quantized or tensor.is_nested:
        return False
    # Stacked rows keep a channels-last layout, which has the smallest stride on axis 1.
    return tensor.ndim not in (4, 5) or tensor.stride(1) > tensor.stride(-1)
