"""What every kind of order offers to the loader."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from asyncloader._engine.job import ExecutorKind, StageName
from asyncloader.samplers._substitutes import Substitutes

# What resuming needs beside the position: {"crc": ...}, {"state": ...} and so on.
# docs/order-and-resume.md lists the keys. Only a mark with "state" outlives its epoch.
SourceState = dict[str, Any] | None


class Position(NamedTuple):
    """Where a pass begins."""

    epoch: int
    position: int = 0  # samples of the global order that lie behind
    batches: int = 0
    source_state: SourceState = None  # set only if it came from a saved state
    done: frozenset[int] = frozenset()  # later steps that were delivered out of order
    skipped: int = 0  # bad samples in the batches delivered


class BatchItems(NamedTuple):
    """This rank's part of one step."""

    items: Any  # an int64 array of indices, or a list of a stream's samples
    position: int  # of the first item in the global order
    stride: int  # between the positions of neighbouring items
    after: int  # the global position once every rank has taken the step
    last: bool = False
    source_state: SourceState = None


class Request(NamedTuple):
    """What the sampler step leaves on a job."""

    batch: BatchItems
    step: int
    through: int  # the steps after `step`, up to this one, were delivered before a resume
    rows: Sequence[int] = ()  # if bad samples were left out: the offsets of the others


class OrderIterator(ABC):
    """One pass. Steps count from its start, and one thread at a time asks for them."""

    final_state: SourceState = None  # known once the end has been reached

    @abstractmethod
    def get(self, step: int) -> BatchItems | None:
        """A step, or None past the end. A step can be asked for until it is forgotten."""

    async def fill(self, step: int) -> None:  # noqa: B027
        """In the async lane: wait until `get` can answer for the steps up to this one."""

    def forget(self, step: int) -> None:  # noqa: B027
        """The step was delivered."""


class Order(ABC):
    stage: StageName = "sampler"
    runs_on: ExecutorKind = "inline"
    per_rank = False  # whether a place in it means something to one rank only
    per_world = False  # whether it means something to one number of ranks only
    typical_size = 1  # of a batch, for sizing defaults

    @abstractmethod
    def __len__(self) -> int:
        """Batches in an epoch on this rank. `TypeError` if that is unknown."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What a saved state must share with this order."""

    @abstractmethod
    def iterator(self, start: Position) -> OrderIterator:
        """A pass from `start`. It does no work until it is asked for a step."""

    @property
    def substitutes(self) -> Substitutes | None:
        """Draws replacements for bad samples; picklable. None where samples have no indices.

        Take it once an epoch, since a dataset may grow.
        """
        return None

    def check_resumable(self, start: Position) -> None:  # noqa: B027
        """Raise `StateError` if a pass cannot begin there."""

    def release(self) -> list[threading.Thread]:
        """Let threads of its own end. Returns them for joining."""
        return []

    def state_at_start(self, epoch: int) -> SourceState:
        """What takes the source back to the start of this epoch, if that is known."""
        return None

    def user_position(self) -> tuple[int, int] | None:
        """The epoch and position that the user has moved the sampler itself to since last asked."""
        return None
