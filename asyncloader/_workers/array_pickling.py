"""Reducers for arrays and tensors that keep their class, their strides and what they share.

NumPy and torch would copy each view on its own, and NumPy would drop a subclass's attributes.
"""

import ctypes
import importlib
import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from asyncloader._util import dtypes, subclasses
from asyncloader._util.dtypes import Array
from asyncloader._workers.mapped_files import MappedFiles

SHARE_FROM = 64 << 10  # the smallest array, in bytes, that is worth sharing
_MAX_SPREAD = 4  # A view is copied if it spans more than this many times its own size.
_ALIGNMENT = 16  # as malloc gives
_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")


def reduce_array(array: Array, files: MappedFiles | None) -> Any:
    """With `files`, a view keeps the memory that it shares. None leaves the array to NumPy."""
    kind = type(array)
    if kind is not np.ndarray and kind is not np.memmap:
        if _pickles_itself(kind, np.ndarray):
            return None
        return _with_attributes(array, np.ndarray.view, (np.asarray(array), kind))
    if not array.nbytes or array.dtype.hasobject:
        return None
    dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype
    if files and (found := files.find(array)):
        file, offset = found
        layout = array.shape, dtype, file, offset, array.strides
        reduced = _view, (kind, *layout, not array.__array_interface__["data"][1])
        return _with_attributes(array, *reduced, _mmap=file) if kind is np.memmap else reduced
    if kind is np.ndarray and array.flags.c_contiguous:
        is_plain = array.dtype.kind in "biufc" and isinstance(dtype, str)  # others export no buffer
        memory = array if is_plain else array.reshape(-1).view(np.uint8)
        return np.ndarray, (array.shape, dtype, _buffer(memory))
    span, first = _span(array)
    if len(span) > (max(_MAX_SPREAD * array.nbytes, SHARE_FROM) if files else array.nbytes):
        span, first = _span(array := array.copy("K"))
    return _view, (kind, array.shape, dtype, _buffer(span), first, array.strides, True)


def reduce_tensor(tensor: Any, files: MappedFiles | None) -> Any:
    """Like `reduce_array`. None leaves the tensor to torch."""
    kind = type(tensor)
    if not dtypes.is_host_tensor(tensor) or _pickles_itself(kind, sys.modules["torch"].Tensor):
        return None
    array = dtypes.from_tensor(tensor)
    # torch also calls a private map of a file shared.
    if files and tensor.is_shared() and not (files.is_private(array) or files.find(array)):
        warnings.warn(
            "A tensor in shared memory reaches these workers as a copy. They see changes to it "
            "only from the next loop, and this process never sees theirs. Tensors are shared "
            'with executor="thread", and on Linux with executor="process".',
            RuntimeWarning,
            stacklevel=1,
        )
    if not tensor.requires_grad and subclasses.of(tensor) is None:
        return _tensor, (array,)
    return _with_attributes(tensor, _special_tensor, (array, kind, tensor.requires_grad))


def merge(spans: Sequence[Array]) -> tuple[list[pickle.PickleBuffer], Array]:
    """Buffers that hold the bytes of all spans once, and each span's buffer, start and end.

    Spans that overlap form a region. The first buffer is a copy of all the small regions.
    """
    starts = np.array([span.ctypes.data for span in spans], np.int64)
    lengths = np.array(list(map(len, spans)), np.int64)
    order = starts.argsort(kind="stable")
    reach = np.maximum.accumulate((starts + lengths)[order])
    opens = np.flatnonzero(starts[order] >= np.r_[0, reach][:-1])
    counts = np.diff(np.r_[opens, len(spans)])
    firsts = order[opens]
    sizes = reach[opens + counts - 1] - starts[firsts]
    is_small = sizes < SHARE_FROM
    numbers, shifts = np.zeros((2, len(opens)), np.int64)
    turns = firsts.argsort()  # The result must not depend on the addresses.
    taken = np.where(is_small, sizes + -sizes % _ALIGNMENT, 0)[turns]
    shifts[turns] = taken.cumsum() - taken
    small = np.zeros(taken.sum(), np.uint8)
    moves = np.array([small.ctypes.data + shifts, starts[firsts], sizes])[:, is_small]
    for move in zip(*moves.tolist(), strict=True):
        ctypes.memmove(*move)
    buffers = [small]
    for region in turns[~is_small[turns]].tolist():
        numbers[region], shifts[region] = len(buffers), 0
        buffers.append(bytes_at(int(starts[firsts[region]]), int(sizes[region]), spans))
    shifts -= starts[firsts]
    owners = np.arange(len(opens)).repeat(counts)[order.argsort()]
    offsets = starts + shifts[owners]
    return list(map(_buffer, buffers)), np.c_[numbers[owners], offsets, offsets + lengths]


def _pickles_itself(kind: type, base: type) -> bool:
    return kind is not base and any(getattr(kind, h) is not getattr(base, h) for h in _HOOKS)


def _with_attributes(value: Any, make: Callable[..., Any], arguments: Any, **changed: Any) -> Any:
    attributes = subclasses.attributes_of(value) | changed
    return make, arguments, attributes or None, None, None, subclasses.assign


def _span(array: Array) -> tuple[Array, int]:
    """The bytes from an array's lowest address to its highest, and its first element's offset."""
    address, readonly = array.__array_interface__["data"]
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    first = -sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + array.itemsize
    return bytes_at(address - first, size, array, readonly), first


def bytes_at(address: int, size: int, owner: object, readonly: bool = False) -> Array:
    interface = {"data": (address, readonly), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def _buffer(span: Any) -> pickle.PickleBuffer:
    return pickle.PickleBuffer(span)


def _view(
    kind: Any, shape: Any, dtype: Any, memory: Any, offset: int, strides: Any, writeable: bool
) -> Array:
    view: Array = np.ndarray.__new__(kind, shape, dtype, memory, offset, strides)
    if not writeable:
        view.flags.writeable = False
    return view


def _tensor(array: Array) -> Any:
    importlib.import_module("torch")
    return dtypes.to_tensor(array)


def _special_tensor(array: Array, kind: type, requires_grad: bool) -> Any:
    tensor = _tensor(array)
    if type(tensor) is not kind:
        tensor = tensor.as_subclass(kind)
    if requires_grad:
        tensor.requires_grad = True
    return tensor
