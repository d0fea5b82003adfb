"""Reading a whole batch of a `TensorDataset` in one gather for each tensor."""

import array
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

_INTEGERS = {int, np.int64, np.int32}


class TensorGather:
    """Gives the batch for some keys, or None if it needs the plain way, as an error does."""

    def __init__(self, dataset: TensorDataset, subsets: list[Subset[Any]]) -> None:
        self._dataset = dataset
        self._subsets = subsets
        self._checked: Any = None
        self._plain = self._on_cpu = False

    def __call__(self, keys: Any) -> list[torch.Tensor] | None:
        # A program may replace the tensors or the indices within an epoch.
        if (tensors := self._dataset.tensors) is not self._checked:
            self._plain = bool(tensors) and all(map(_stacks_plainly, tensors))
            self._on_cpu = self._plain and all(tensor.is_cpu for tensor in tensors)
            self._checked = tensors if type(tensors) is tuple else None
        if not self._plain:
            return None
        try:
            rows = _as_rows(keys)
            for subset in self._subsets:
                rows = _look_up(subset.indices, rows)
            if self._on_cpu:
                return [tensor.index_select(0, rows) for tensor in tensors]
            if rows.min() < 0 or rows.max() >= min(map(len, tensors)):  # a GPU would abort
                return None
            return [tensor.index_select(0, rows.to(tensor.device)) for tensor in tensors]
        except (TypeError, ValueError, LookupError, OverflowError, RuntimeError):
            return None


def tensor_gather(loader: DataLoader[Any]) -> TensorGather | None:
    """The gather for this loader, if one gives just what its dataset and collate would."""
    dataset, subsets = loader.dataset, []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    if (
        type(dataset) is TensorDataset
        and loader.batch_sampler is not None
        and loader.collate_fn is default_collate
        and default_collate_fn_map.get(torch.Tensor) is collate_tensor_fn
        and not {tuple, object} & default_collate_fn_map.keys()
        and not any("__getitems__" in vars(layer) for layer in (dataset, *subsets))
    ):
        return TensorGather(dataset, subsets)
    return None


def _as_rows(keys: Any) -> torch.Tensor:
    if type(keys) in (list, tuple) and set(map(type, keys)) <= _INTEGERS:
        return torch.frombuffer(array.array("q", keys), dtype=torch.int64)
    if type(keys) is torch.Tensor:
        keys = keys.numpy()
    if type(keys) is np.ndarray and keys.ndim == 1 and keys.size and keys.dtype.type in _INTEGERS:
        return torch.from_numpy(keys.astype(np.int64))
    raise TypeError("These keys are not row numbers.")


def _look_up(indices: Any, rows: torch.Tensor) -> torch.Tensor:
    if type(indices) is torch.Tensor:
        indices = indices.numpy()
    if type(indices) is np.ndarray:
        return _as_rows(indices[rows.numpy()])
    if type(indices) in (list, tuple, range):
        return _as_rows([indices[row] for row in rows.tolist()])
    raise TypeError("Looking these indices up would run the user's code.")


def _stacks_plainly(tensor: Any) -> bool:
    """Whether stacking its rows gives a contiguous tensor with no more to it than its values."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or not tensor.ndim:
        return False
    if tensor.requires_grad or tensor.is_quantized or tensor.is_nested:
        return False
    # Stacked rows keep a channels-last layout, which has the smallest stride on axis 1.
    return tensor.ndim not in (4, 5) or tensor.stride(1) > tensor.stride(-1)
