"""Pickling between a loader and the workers that it started. No file is ever read this way."""

import importlib
import io
import mmap
import os
import pickle
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from asyncloader import _dtypes
from asyncloader._dtypes import Array
from asyncloader._errors import WorkerError, summary
from asyncloader._placement.copies import is_plain_tensor

_APART_FROM = 64 << 10  # bytes of an array that is worth sharing

# A class from a script or a notebook goes out by value. Coming back the same way, it would
# overwrite the original's methods with copies, so it comes back as a key.
_originals = weakref.WeakValueDictionary[int, type]()
_keys = weakref.WeakKeyDictionary[type, int]()


class Packed(NamedTuple):
    data: Any  # the pickle
    buffers: list[Array]  # the bytes of large arrays, still where they were


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Gives every dense array and tensor as a buffer, also of the dtypes that NumPy does not."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            if value.nbytes and value.flags.c_contiguous and not value.dtype.hasobject:
                dtype = value.dtype.char if value.dtype.isbuiltin == 1 else value.dtype
                raw = pickle.PickleBuffer(value.reshape(-1).view(np.uint8))
                return np.ndarray, (value.shape, dtype, raw)
        elif _dtypes.is_tensor(value) and is_plain_tensor(value) and not vars(value):
            return _tensor, (_dtypes.from_tensor(value),)
        return super().reducer_override(value)


class _Outward(_Pickler):
    classes: dict[int, type]

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap) and (mapped := _as_mapping(value)):
            return mapped
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.classes[id(value)] = _originals[id(value)] = value
        return reduced


class _Homeward(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value in _keys:
            return _original, (_keys[value],)
        return super().reducer_override(value)


def pack(value: Any, *, apart: bool = False) -> Packed:
    """For a worker. With `apart`, large arrays stay out of the pickle."""
    file, buffers = io.BytesIO(), []

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if outside := apart and raw.nbytes >= _APART_FROM:
            buffers.append(np.frombuffer(raw, np.uint8))
        return not outside

    pickler = _Outward(file, 5, keep_inside)
    pickler.classes = {}
    pickler.dump(value)
    pickler.dump(dict(pickler.classes))
    return Packed(file.getvalue(), buffers)


def unpack(data: Any, buffers: Iterable[Any] = ()) -> Any:
    """In a worker, what `pack` was given."""
    unpickler = pickle.Unpickler(io.BytesIO(data), buffers=buffers)
    value = unpickler.load()
    for key, kind in unpickler.load().items():
        _keys[kind], _originals[key] = key, kind
    return value


def reply(value: Any, keep_inside: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    """For the loader, which reads it with `pickle.loads`."""
    file = io.BytesIO()
    _Homeward(file, 5, keep_inside).dump(value)
    return file.getvalue()


def portable(error: BaseException) -> BaseException:
    """`error` with its traceback and causes made picklable, or else a stand-in for it."""
    try:
        importlib.import_module("tblib.pickling_support").install(error)
        pickle.loads(reply(error))
    except Exception as cause:
        stand_in = WorkerError(
            f"{summary(error)} (It cannot leave the worker as itself: {summary(cause)}.)"
        )
        stand_in.add_note("".join(traceback.format_exception(error)).rstrip())
        return stand_in
    return error


def same(one: Packed, other: Packed) -> bool:
    """Whether two hold the same bytes."""
    return bytes(one.data) == bytes(other.data) and all(map(_equal, one.buffers, other.buffers))


def _equal(one: Array, other: Array, step: int = 1 << 20) -> bool:
    starts = range(0, len(one), step)
    return len(one) == len(other) and all(
        np.array_equal(one[at : at + step], other[at : at + step]) for at in starts
    )


def _original(key: int) -> type:
    return _originals[key]


def _tensor(array: Array) -> Any:
    importlib.import_module("torch")
    return _dtypes.to_tensor(array)


def _as_mapping(array: Array) -> Any:
    """How to map the file under `array` again, where NumPy would pickle all of its contents."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if type(root) is not np.memmap or not isinstance(root.base, mmap.mmap) or not array.size:
        return None
    if root.mode == "c" or not root.filename or not os.path.exists(root.filename):
        return None  # the file does not hold what the array does
    place = (os.fspath(root.filename), root.offset, root.nbytes)
    start = array.ctypes.data - root.ctypes.data
    return _map, (*place, array.shape, array.dtype, start, array.strides)


def _map(path: str, offset: int, nbytes: int, shape: Any, dtype: Any, *layout: Any) -> Array:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "c", offset, nbytes), *layout)
