"""Our errors. Each derives from `LoaderError` and from the built-in that callers would catch."""

import importlib
from typing import Any


class LoaderError(Exception):
    """The base of every error that asyncloader itself raises."""


class OptionError(LoaderError, ValueError):
    """An argument has a value that cannot work."""


class OptionTypeError(LoaderError, TypeError):
    """An argument has the wrong type, or does not exist."""


class DataError(LoaderError, ValueError):
    """A file or a dataset does not hold what it claims to."""


class MissingFileError(LoaderError, FileNotFoundError):
    """A path names nothing."""


class DownloadError(LoaderError, OSError):
    """A download failed, or its checksum is wrong."""


class SampleIndexError(LoaderError, IndexError):
    """An index lies outside its dataset."""


class CollateError(LoaderError, ValueError):
    """Samples do not fit together in one batch."""


class CastError(LoaderError, OverflowError, ValueError):
    """A value does not fit the dtype that it must take."""


class StateError(LoaderError, ValueError):
    """A saved state is damaged, or belongs to another loader."""


class UsageError(LoaderError, RuntimeError):
    """A call came at a time when it cannot be served."""


class BatchTimeoutError(LoaderError, TimeoutError):
    """A batch did not arrive in time."""


class DeviceError(LoaderError, RuntimeError):
    """A device is missing, unsupported or failing."""


class MissingPackageError(LoaderError, ImportError):
    """An optional package is not installed."""


class OutOfMemory(LoaderError, MemoryError):
    """A memory resource cannot serve an allocation."""


class WorkerError(LoaderError, RuntimeError):
    """A worker process or a Ray actor died, or could not send its result."""


class Overloaded(LoaderError, RuntimeError):
    """A batcher's queue is full, so the request was not accepted."""


def summary(error: BaseException) -> str:
    """The type and the message on one line, with nothing in it that a terminal would obey."""
    return printable(f"{type(error).__name__}: {error}".removesuffix(": "))


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note`, once, which also works on a frozen dataclass."""
    if note not in getattr(error, "__notes__", ()):
        vars(error).setdefault("__notes__", []).append(note)


def unlink(error: BaseException) -> None:
    """Cut an error that has been dealt with from its frames.

    They hold a batch and the error itself, and a full garbage collection may be far off.
    """
    for link in ("__traceback__", "__cause__", "__context__"):
        object.__setattr__(error, link, None)
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            unlink(member)


def require(module: str, *, purpose: str, install: str) -> Any:
    """Import an optional package, or say which `pip install` argument provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackageError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f"Run: pip install {install}"
        ) from error
