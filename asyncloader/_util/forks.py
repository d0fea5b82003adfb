"""State that a forked child must renew.

The child has none of its parent's other threads, so it would wait for ever for a lock that one of
them held, or for work that one of them had begun.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")

_renewals: "weakref.WeakKeyDictionary[Any, Callable[[Any], object]]" = weakref.WeakKeyDictionary()


def renew_in_child(thing: _T, renew: Callable[[_T], object]) -> None:
    """Call `renew(thing)` in each child that is forked while `thing` lives."""
    _renewals[thing] = renew


def lock() -> threading.Lock:
    """A lock that a forked child finds free. The standard library renews its own in this way."""
    made = threading.Lock()
    renew_in_child(made, type(made)._at_fork_reinit)  # type: ignore[attr-defined]
    return made


class cached_property(functools.cached_property[_T]):
    """Before Python 3.12, the standard one has a lock, which all instances of a class share."""

    def __init__(self, function: Callable[[Any], _T]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()


def _renew_all() -> None:
    for thing, renew in list(_renewals.items()):
        renew(thing)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
