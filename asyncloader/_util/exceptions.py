"""Working with exceptions, whoever raised them."""

import asyncio
import contextlib
import errno
import importlib
import inspect
import os
import warnings
from typing import Any

from asyncloader.errors import MissingPackageError

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT)
# For libraries that report a shortage only in words. The last three are Python's and torch's.
_SHORTAGE_TEXTS = (
    *map(os.strerror, _SHORTAGES),
    "can't start new thread",
    "can't allocate memory",
    "CUDA out of memory",
)


def summary(error: BaseException) -> str:
    """The type and the message on one line, with control characters escaped."""
    text = type(error).__name__
    with contextlib.suppress(Exception):  # its __str__ may raise
        text = f"{text}: {error}".removesuffix(": ")
    return printable(text)


def printable(text: str) -> str:
    """Escape line ends, other control characters and bytes that were not UTF-8."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note`, once, without calling any of the class's own methods, which may raise."""
    notes = object.__getattribute__(error, "__dict__").setdefault("__notes__", [])
    if isinstance(notes, list) and note not in notes:
        notes.append(note)


def raisable(error: BaseException) -> BaseException:
    """`error`, unless it would look like the end of the data or of the consumer's own task."""
    misleading = (StopIteration, StopAsyncIteration, asyncio.CancelledError, GeneratorExit)
    if not issubclass(type(error), misleading):
        return error
    wrapped = RuntimeError(f"User code raised {type(error).__name__} while loading a batch.")
    wrapped.__cause__ = error
    return wrapped


def is_machine_fault(error: BaseException) -> bool:
    """Whether it, or an error behind it, says that the machine lacks a resource or a package."""
    pending, seen = [error], set[int]()
    while pending:
        if id(error := pending.pop()) in seen:
            continue
        seen.add(id(error))
        if isinstance(error, MemoryError | ImportError):
            return True
        if isinstance(error, OSError) and error.errno in _SHORTAGES:
            return True
        if isinstance(error, OSError | RuntimeError) and any(
            text in summary(error) for text in _SHORTAGE_TEXTS
        ):
            return True
        # An ImportError that was caught is only the way to a fallback, which then failed.
        context = None if isinstance(error.__context__, ImportError) else error.__context__
        pending += [link for link in (error.__cause__, context) if link is not None]
        pending += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return False


def unlink(error: BaseException) -> None:
    """Drop the traceback and the causes of an error that has been handled.

    Its frames hold a batch and the error itself, and a full garbage collection may be far off.
    """
    for link in ("__traceback__", "__cause__", "__context__"):
        object.__setattr__(error, link, None)
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            unlink(member)


def warn(message: str) -> None:
    """Give a warning that points at the nearest caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith("asyncloader."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def require(module: str, *, purpose: str, install: str) -> Any:
    """Import an optional package, or say how to get it. `install` names the packages for pip."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackageError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f"Run: pip install {install}"
        ) from error
