"""What all checks share: how a broken rule is reported, and how a call is made on a thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from asyncloader._util.threads import join
from asyncloader.errors import ContractError

THREADS = 4
TIMEOUT = 60.0  # seconds before a call counts as deadlocked


class Violation(Exception):
    """What a check found. `rule` turns it into a `ContractError` that names the rule."""


def require(condition: bool, finding: str) -> None:
    if not condition:
        raise Violation(finding)


@contextlib.contextmanager
def rule(subject: str, name: str, fix: str = "") -> Iterator[None]:
    start = f'{subject} breaks the rule "{name}"'
    try:
        yield
    except Violation as violation:
        raise ContractError(f"{start}: {violation}. {fix}".rstrip()) from violation.__cause__
    except Exception as error:
        notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
        raise ContractError(f"{start}: it raised {error!r}{notes}. {fix}".rstrip()) from error


def in_threads(*calls: Callable[[], object], what: str = "a call") -> None:
    """Make the calls at once, each on a new thread, and raise the first error."""
    errors: list[Exception] = []

    def run(call: Callable[[], object]) -> None:
        try:
            call()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(call,), daemon=True) for call in calls]
    for thread in threads:
        thread.start()
    join(threads, TIMEOUT)
    if errors:
        raise errors[0]
    if any(thread.is_alive() for thread in threads):
        raise timed_out(what)


def timed_out(what: str) -> Violation:
    return Violation(f"{what} has not returned after {TIMEOUT:g} s")


@contextlib.contextmanager
def reporting(what: str) -> Iterator[None]:
    """Turn an error inside into a `Violation` that says that `what` raised it."""
    try:
        yield
    except Exception as error:
        raise Violation(f"{what} raised {error!r}") from error
