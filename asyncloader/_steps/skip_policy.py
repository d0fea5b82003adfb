"""The policy for bad samples, and the record of those that were left out."""

from dataclasses import dataclass

from asyncloader._util import checks
from asyncloader.errors import OptionTypeError


@dataclass(frozen=True)
class Skip:
    """An `on_error` that leaves out a sample whose read or `transform` raises.

    Each is logged and listed in `stats().skipped`.

    Args:
        max_errors: How many may be left out in an epoch, on each rank. The next one raises.
        replace: Fill the gap with a seeded draw, so that shapes and step counts hold.
    """

    max_errors: int = 100
    replace: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_errors", checks.integer("max_errors", self.max_errors))
        object.__setattr__(self, "replace", checks.flag("replace", self.replace))


@dataclass(frozen=True)
class Skipped:
    """A sample that was left out."""

    epoch: int
    """In which it was met."""
    index: int
    """In the dataset. For a stream, its position in the epoch, or a `JSONLStream`'s line."""
    file: str | None
    """Where the dataset knows it."""
    error: str
    """The type and the message."""


def checked(on_error: object) -> Skip | None:
    if on_error is None or isinstance(on_error, Skip):
        return on_error
    raise OptionTypeError(f"on_error must be None or an al.Skip(), not {on_error!r}.")
