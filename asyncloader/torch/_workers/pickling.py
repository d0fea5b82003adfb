"""Pickling keys and batches as multiprocessing does, but with no descriptor for each tensor.

Torch's reducers still take sparse and nested tensors apart, and share those on a GPU. Only the
memory of tensors on the host travels our way: inside the pickle if it is small, or else in a slab.
"""

import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from asyncloader._util.layout import ALIGNMENT, aligned
from asyncloader._workers.array_pickling import SHARE_FROM, bytes_at
from asyncloader._workers.process.slabs import SHARED_FROM, OfferedMemory, Place

_MAX_SPREAD = 4  # A view takes along at most this many times its own size.
_DENSE = (torch._utils._rebuild_tensor_v2, torch._utils._rebuild_tensor_v3)


class _Memory:
    """Some bytes of a storage. It arrives as a storage of its own."""

    def __init__(self, storage: torch.UntypedStorage, start: int, size: int) -> None:
        self.bytes = bytes_at(storage.data_ptr() + start, size, storage) if size else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _storage, (b"" if self.bytes is None else pickle.PickleBuffer(self.bytes.data),)


class _Pickler(ForkingPickler):
    def __init__(self, file: io.BytesIO, keep_inside: Callable[[Any], bool] | None) -> None:
        super().__init__(file, 5, True, keep_inside)
        self._whole: dict[int, _Memory] = {}  # so that views of one storage stay so

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return self._reduce_tensor(value) if value.is_cpu else NotImplemented
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            return _same, (self._all_of(value),)
        if kind is torch.TypedStorage and value._untyped_storage.device.type == "cpu":
            return _typed, (value._untyped_storage, value.dtype)
        if kind is np.ndarray and not value.flags.writeable:  # torch's arrive writable
            return value.copy("A").__reduce_ex__(5)
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if type(tensor) is not torch.Tensor or vars(tensor):
            reduced: Any = tensor.__reduce_ex__(5)  # type: ignore[no-untyped-call]
            if reduced[0] is torch._tensor._rebuild_from_type_v2 and reduced[1][0] in _DENSE:
                _, kind, _, state = reduced[1]
                with torch._C.DisableTorchFunctionSubclass():
                    return reduced[0], (_tensor, kind, self._layout(tensor), state)
            return reduced
        if tensor.is_quantized or tensor.is_mkldnn:
            return tensor.__reduce_ex__(5)  # type: ignore[no-untyped-call]
        if tensor.layout is not torch.strided or tensor.is_nested:
            return NotImplemented
        return _tensor, self._layout(tensor)

    def _layout(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        """The arguments of `_tensor`. A row of a large table does not take the table along."""
        requires_grad = tensor.requires_grad
        tensor = tensor.resolve_conj().resolve_neg()
        storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        most = _MAX_SPREAD * tensor.nbytes
        if storage.nbytes() <= max(most, ALIGNMENT):
            memory = self._all_of(storage)
        elif (span := _span(tensor)) <= max(most, SHARE_FROM):
            memory, offset = _Memory(storage, offset * tensor.itemsize, span), 0
        else:
            tensor = tensor.detach().clone()
            memory, offset = self._all_of(tensor.untyped_storage()), 0
        return memory, tensor.dtype, offset, tuple(tensor.shape), tensor.stride(), requires_grad

    def _all_of(self, storage: torch.UntypedStorage) -> _Memory:
        if (memory := self._whole.get(storage._cdata)) is None or memory.bytes is None:
            memory = self._whole[storage._cdata] = _Memory(storage, 0, storage.nbytes())
        return memory


def dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO(), None).dump(value)
    return file.getvalue()


def dumps_to_slabs(batch: Any, memory: OfferedMemory) -> tuple[bytes, list[Place]]:
    """Large buffers stay outside the pickle. Those that lie in no slab yet are copied into one."""
    outside: list[pickle.PickleBuffer] = []

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        if not (inside := buffer.raw().nbytes < SHARED_FROM):
            outside.append(buffer)
        return inside

    _Pickler(file := io.BytesIO(), keep_inside).dump(batch)
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in outside]
    loose = [number for number, array in enumerate(arrays) if memory.place(array) is None]
    if loose:
        sizes = [aligned(len(arrays[number])) for number in loose]
        slab = memory.allocate(sum(sizes))
        free = bytes_at(slab.ptr, slab.nbytes, slab)
        for number, size in zip(loose, sizes, strict=True):
            copy, free = free[: len(arrays[number])], free[size:]
            copy[:] = arrays[number]
            arrays[number] = copy
    return file.getvalue(), list(filter(None, map(memory.place, arrays)))


def _span(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _storage(memory: Any) -> torch.UntypedStorage:
    if not len(memory):
        return torch.UntypedStorage()  # type: ignore[no-untyped-call]
    flat = torch.frombuffer(memory, dtype=torch.uint8)
    # Math libraries may round differently for data that is less aligned than torch's own.
    return (flat.clone() if isinstance(memory, bytearray) else flat).untyped_storage()


def _typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]


def _same(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return storage


def _tensor(
    storage: Any, dtype: torch.dtype, offset: int, shape: Any, strides: Any, requires_grad: bool
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)
    return tensor.requires_grad_() if requires_grad else tensor
