"""Pickling between a loader and the workers that it started. No file is ever read this way."""

import contextlib
import hashlib
import importlib
import io
import pickle
import sys
import traceback
import weakref
from collections.abc import Callable, Container, Iterable
from multiprocessing.connection import Connection
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from asyncloader._util import dtypes
from asyncloader._util.dtypes import Array
from asyncloader._util.exceptions import add_note, summary
from asyncloader._workers import array_pickling, error_pickling
from asyncloader._workers.mapped_files import MappedFiles
from asyncloader.errors import WorkerError

_PLUGINS = ("hdf5plugin",)  # Importing one registers codecs, so workers do if the loader has.

# A class from a script or a notebook is sent by value. If it came back by value too, it would
# overwrite the original's methods with copies, so it comes back as a key.
_originals = weakref.WeakValueDictionary[int, type]()
_keys = weakref.WeakKeyDictionary[type, int]()


class InheritedClasses:
    """The classes that exist before a fork. While this lives, both sides know each by its id."""

    def __init__(self) -> None:
        found: list[Any] = [object]
        by_id: dict[int, type] = {id(object): object}
        for kind in found:
            subclasses: list[type] = type.__subclasses__(kind)
            for derived in subclasses:
                if id(derived) not in by_id:
                    by_id[id(derived)] = derived
                    found.append(derived)
        self.by_id = by_id
        _inherited[id(self)] = self


_inherited = weakref.WeakValueDictionary[int, InheritedClasses]()


class Packed(NamedTuple):
    data: Any  # the pickle
    buffers: list[Array]  # the bytes of large arrays, not copied


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    files: MappedFiles | None = None

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), np.ndarray):
            return array_pickling.reduce_array(value, self.files) or NotImplemented
        if dtypes.is_tensor(value):
            return array_pickling.reduce_tensor(value, self.files) or NotImplemented
        if type(value) is CodeType:  # cloudpickle leaves out the file, which tracebacks show
            return _code, (*self.dispatch_table[CodeType](value), value.co_filename)
        if type(value) is io.TextIOWrapper and value not in (sys.stdout, sys.stderr):
            # cloudpickle would send its text, in which byte offsets lead to other lines.
            raise TypeError(f"cannot pickle the open file {getattr(value, 'name', '')!r}")
        return super().reducer_override(value)


class _TaskPickler(_Pickler):
    classes: dict[int, type]
    inherited: Container[int]

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.inherited:
            return _original, (id(value),)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.classes[id(value)] = _originals[id(value)] = value
        return reduced


class _ResultPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value in _keys:
            return _original, (_keys[value],)
        if isinstance(value, type) and _inherited and _inherited_class(id(value)) is not None:
            return _original, (id(value),)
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


def pack(
    value: Any,
    files: MappedFiles | None = None,
    keep_inside: Any = None,
    inherited: InheritedClasses | None = None,
) -> bytes:
    """Pickle for a worker."""
    file = io.BytesIO()
    pickler = _TaskPickler(file, 5, keep_inside)
    pickler.classes, pickler.files = {}, files
    pickler.inherited = inherited.by_id if inherited else ()
    pickler.dump(value)
    pickler.dump(dict(pickler.classes))
    return file.getvalue()


def pack_apart(value: Any, *, local: bool) -> Packed:
    """Like `pack`, but memory that arrays share is sent once, and large parts stay outside.

    `local` says that the workers are on this machine.
    """
    spans, buffers = list[Array](), list[Array]()
    data = pickle.PickleBuffer(pack(value, MappedFiles(local=local), collector(spans, 1)))
    parts = data, *array_pickling.merge(spans), [name for name in _PLUGINS if name in sys.modules]
    keep_inside = collector(buffers, array_pickling.SHARE_FROM)
    return Packed(pickle.dumps(parts, 5, buffer_callback=keep_inside), buffers)


def unpack_apart(packed: Packed) -> Any:
    """In a worker, rebuild the value that `pack_apart` was given."""
    data, buffers, places, plugins = pickle.loads(packed.data, buffers=packed.buffers)
    for name in plugins:
        with contextlib.suppress(ImportError):  # Another machine may lack it, and not need it.
            importlib.import_module(name)
    views = [memoryview(buffer) for buffer in buffers]
    return unpack(data, (views[number][start:end] for number, start, end in places.tolist()))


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
    try:
        return "".join(traceback.format_exception(error)).rstrip()
    except Exception:  # it looks up `__notes__`, and the error's own `__getattr__` may raise
        return "".join(traceback.format_tb(error.__traceback__)) + summary(error)


def same(one: Packed, other: Packed) -> bool:
    """Whether two packed values hold the same bytes."""
    return bytes(one.data) == bytes(other.data) and all(map(_equal, one.buffers, other.buffers))


def digest(packed: Packed) -> int:
    hashed = hashlib.sha256(packed.data)
    for buffer in packed.buffers:
        hashed.update(buffer.data)
    return int.from_bytes(hashed.digest()[:16])


def _equal(one: Array, other: Array, step: int = 1 << 20) -> bool:
    starts = range(0, len(one), step)
    return len(one) == len(other) and all(
        np.array_equal(one[at : at + step], other[at : at + step]) for at in starts
    )


def _original(key: int) -> type:
    kind = _inherited_class(key) if _inherited else None
    return _originals[key] if kind is None else kind


def _inherited_class(key: int) -> type | None:
    for reference in _inherited.valuerefs():
        if (classes := reference()) and key in classes.by_id:
            return classes.by_id[key]
    return None


def _code(factory: Any, arguments: tuple[Any, ...], file: str) -> Any:
    return factory(*arguments).replace(co_filename=file)
