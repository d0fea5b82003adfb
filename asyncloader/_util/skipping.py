"""Whether `Skip` is in force, which a dataset can ask through any wrapper."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

# While it is true, a table raises for a row that lacks a number, where it would give NaN.
skipping = ContextVar("asyncloader.skipping", default=False)


@contextlib.contextmanager
def skipping_if(wanted: bool) -> Iterator[None]:
    token = skipping.set(wanted)
    try:
        yield
    finally:
        skipping.reset(token)
