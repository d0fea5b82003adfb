"""Pickling between a loader and the workers that it started. No file is ever read this way."""

import importlib
import io
import pickle
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from asyncloader._placement.copies import is_plain_tensor
from asyncloader._util import dtypes
from asyncloader._util.dtypes import Array
from asyncloader._util.exceptions import add_note, summary
from asyncloader._workers import error_pickling
from asyncloader._workers.memmap_pickling import MemmapReducer
from asyncloader.errors import WorkerError

_SHARE_FROM = 64 << 10  # the smallest array, in bytes, that is worth sharing

# A class from a script or a notebook is sent by value. If it came back by value too, it would
# overwrite the original's methods with copies, so it comes back as a key.
_originals = weakref.WeakValueDictionary[int, type]()
_keys = weakref.WeakKeyDictionary[type, int]()


class Packed(NamedTuple):
    data: Any  # the pickle
    buffers: list[Array]  # the bytes of large arrays, not copied


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles dense arrays and tensors as buffers, even with dtypes that NumPy would copy."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            if value.nbytes and value.flags.c_contiguous and not value.dtype.hasobject:
                dtype = value.dtype.char if value.dtype.isbuiltin == 1 else value.dtype
                raw = pickle.PickleBuffer(value.reshape(-1).view(np.uint8).data)
                return np.ndarray, (value.shape, dtype, raw)
        elif dtypes.is_tensor(value) and is_plain_tensor(value) and not vars(value):
            return _tensor, (dtypes.from_tensor(value),)
        elif type(value) is CodeType:  # cloudpickle leaves out the file, which tracebacks show
            return _code, (*self.dispatch_table[CodeType](value), value.co_filename)
        elif type(value) is io.TextIOWrapper and value not in (sys.stdout, sys.stderr):
            # cloudpickle would send its text, in which byte offsets lead to other lines.
            raise TypeError(f"cannot pickle the open file {getattr(value, 'name', '')!r}")
        return super().reducer_override(value)


class _TaskPickler(_Pickler):
    classes: dict[int, type]
    maps: MemmapReducer | None

    def reducer_override(self, value: Any) -> Any:
        plain = type(value) in (np.ndarray, np.memmap)
        if plain and self.maps and (mapped := self.maps.reduce(value)):
            return mapped
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.classes[id(value)] = _originals[id(value)] = value
        return reduced


class _ResultPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value in _keys:
            return _original, (_keys[value],)
        if isinstance(value, BaseException):
            return error_pickling.reduce(value)
        return super().reducer_override(value)


def collector(buffers: list[Array], minimum: int) -> Callable[[pickle.PickleBuffer], bool]:
    """A `buffer_callback` that puts buffers of `minimum` bytes or more in `buffers`."""

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if outside := raw.nbytes >= minimum:
            buffers.append(np.frombuffer(raw, np.uint8))
        return not outside

    return keep_inside


def pack(value: Any, *, apart: bool = False) -> Packed:
    """Pickle for a worker. With `apart`, large arrays and memory maps stay out of the pickle."""
    file, buffers = io.BytesIO(), list[Array]()
    pickler = _TaskPickler(file, 5, collector(buffers, _SHARE_FROM) if apart else None)
    pickler.classes, pickler.maps = {}, MemmapReducer() if apart else None
    pickler.dump(value)
    pickler.dump(dict(pickler.classes))
    return Packed(file.getvalue(), buffers)


def unpack(data: Any, buffers: Iterable[Any] = ()) -> Any:
    """In a worker, rebuild the value that `pack` was given."""
    unpickler = pickle.Unpickler(io.BytesIO(data), buffers=buffers)
    value = unpickler.load()
    for key, kind in unpickler.load().items():
        _keys[kind], _originals[key] = key, kind
    return value


def reply(value: Any, keep_inside: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    """Pickle a result for the loader, which reads it with `pickle.loads`."""
    file = io.BytesIO()
    _ResultPickler(file, 5, keep_inside).dump(value)
    return file.getvalue()


def send(connection: "Connection[Any, Any]", message: Any) -> None:
    """Replaces `connection.send`, whose failure leaks a buffer that newer Pythons warn about."""
    connection.send_bytes(pickle.dumps(message, 5))


def portable(error: BaseException) -> BaseException:
    """Make `error` picklable: turn its causes into text or, failing that, replace it."""
    try:
        pickle.loads(reply(error))
    except Exception as refusal:
        reason = summary(refusal)
    else:
        return error
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    text = _formatted(error)
    for link in ("__cause__", "__context__"):
        object.__setattr__(error, link, None)
    try:
        pickle.loads(reply(error))
    except Exception:
        error = WorkerError(f"{summary(error)} (It cannot leave the worker as itself: {reason}.)")
        add_note(error, text)
    else:
        if cause is not None:
            add_note(
                error, f"It followed this error, which cannot be pickled:\n{_formatted(cause)}"
            )
    return error


def _formatted(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()


def same(one: Packed, other: Packed) -> bool:
    """Whether two packed values hold the same bytes."""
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
    return dtypes.to_tensor(array)


def _code(factory: Any, arguments: tuple[Any, ...], file: str) -> Any:
    return factory(*arguments).replace(co_filename=file)
