"""The policy for bad samples, and the record of those that were left out."""

from dataclasses import dataclass

from asyncloader._util import checks
from asyncloader.errors import OptionTypeError


@dataclass(frozen=True)
class Skip:
    """An `on_error` that leaves out a sample whose read or `transform` raises.

    Each such sample is a warning on the `asyncloader` logger, and `stats().skipped` lists the
    latest 10,000.

    Args:
        max_errors: How many samples each rank may leave out in an epoch. The next error is raised.
            A resumed epoch goes on with the saved count.
        replace: Whether to fill each gap with another sample, which is drawn from the seed, the
            epoch and the position. A replacement that is bad also counts towards `max_errors`. A
            stream has nothing to draw from, nor has a sampler whose keys are not indices. The
            loader then repeats a good sample of the same batch, and raises if there is none.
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
    """The epoch in which it was left out."""
    index: int
    """Its index. In a stream this is its position in the epoch, and in a `JSONLStream` its line."""
    file: str | None
    """Its file, if the dataset knows it."""
    error: str
    """The error's type and message."""


def checked(on_error: object) -> Skip | None:
    if on_error is None or isinstance(on_error, Skip):
        return on_error
    raise OptionTypeError(f"on_error must be None or an al.Skip(), not {on_error!r}.")
