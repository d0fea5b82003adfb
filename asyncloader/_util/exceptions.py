"""Working with exceptions, whoever raised them."""

import importlib
from typing import Any

from asyncloader.errors import MissingPackageError


def summary(error: BaseException) -> str:
    """The type and the message on one line, with control characters escaped."""
    return printable(f"{type(error).__name__}: {error}".removesuffix(": "))


def printable(text: str) -> str:
    """Escape line ends, other control characters and bytes that were not UTF-8."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def add_note(error: BaseException, note: str) -> None:
    """Like `error.add_note`, but it skips a repeat and works on a frozen dataclass."""
    if note not in getattr(error, "__notes__", ()):
        vars(error).setdefault("__notes__", []).append(note)


def unlink(error: BaseException) -> None:
    """Drop the traceback and the causes of an error that has been handled.

    Its frames hold a batch and the error itself, and a full garbage collection may be far off.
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
