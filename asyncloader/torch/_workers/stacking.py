"""Making torch's collate stack into the loader's slabs, in a worker process."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import collate as torch_collate

from asyncloader._workers.array_pickling import bytes_at
from asyncloader._workers.process.slabs import SHARED_FROM, OfferedMemory

_FUNCTIONS = torch_collate.default_collate_fn_map
_layout_of = operator.attrgetter("dtype", "shape", "strides")


class Collator:
    """Calls `collate_fn`. From now on, `default_collate` takes nothing from /dev/shm here.

    Only if that is the whole `collate_fn` are its results in slabs. Other code may keep them, and a
    slab is used again as soon as the loader's process has dropped its batch.
    """

    def __init__(self, collate_fn: Callable[[Any], Any], memory: OfferedMemory) -> None:
        self._collate_fn = collate_fn
        self._memory = memory
        self._to_slabs = False
        if _FUNCTIONS.get(torch.Tensor) is torch_collate.collate_tensor_fn:
            _FUNCTIONS[torch.Tensor] = self._stack_tensors
        if _FUNCTIONS.get(np.ndarray) is torch_collate.collate_numpy_array_fn:
            _FUNCTIONS[np.ndarray] = self._stack_arrays

    def __call__(self, samples: Any) -> Any:
        self._to_slabs = self._collate_fn is default_collate
        try:
            return self._collate_fn(samples)
        finally:
            self._to_slabs = False

    def _stack_tensors(self, batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        is_dense = first.layout is torch.strided and not (first.is_nested or first.is_quantized)
        if not (is_dense and first.is_cpu):
            return torch_collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
        # As in torch's workers, `out` makes the result contiguous and of the first sample's dtype.
        out = self._empty(len(batch) * first.nbytes, first.dtype)
        if type(first) is not torch.Tensor:
            out = first.new(out._typed_storage())  # type: ignore[no-untyped-call]
        return torch.stack(batch, 0, out=out.resize_(len(batch), *first.shape))  # type: ignore[arg-type]

    def _stack_arrays(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        """Torch wraps each array in a tensor first, which takes longer than copying a small one."""
        first = batch[0]
        layout = _layout_of(first)
        if not (
            first.dtype.kind in "biufc"
            and first.size
            and first.flags.c_contiguous
            and min(first.strides, default=1) > 0
            and (collate_fn_map or {}).get(torch.Tensor) == self._stack_tensors
            and all(type(a) is np.ndarray and _layout_of(a) == layout for a in batch)
        ):
            return torch_collate.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)
        dtype = torch.as_tensor(first).dtype
        out = self._empty(len(batch) * first.nbytes, dtype).resize_(len(batch), *first.shape)
        if first.ndim:
            np.concatenate(batch, out=out.numpy().reshape(-1, *first.shape[1:]))
        else:
            out.numpy()[:] = batch
        return out

    def _empty(self, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
        if not self._to_slabs or nbytes < SHARED_FROM:
            return torch.empty(nbytes // dtype.itemsize, dtype=dtype, device="cpu")
        slab = self._memory.allocate(nbytes)
        return torch.frombuffer(bytes_at(slab.ptr, nbytes, slab), dtype=dtype)
