"""The interface between the loader and every kind of order."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from asyncloader._engine.job import ExecutorKind, StageName
from asyncloader._order.layout import Layout
from asyncloader._order.remainder import Remainder
from asyncloader._util.dtypes import Array
from asyncloader.datasets._streams.operations import BadRow
from asyncloader.errors import OptionError, UsageError
from asyncloader.samplers._shard import ShardSplitter
from asyncloader.samplers._substitutes import Substitutes

# What resuming needs besides the position, such as {"crc": ...} or {"state": ...}. It is saved as
# "mark", whose keys the manual's stored formats list. Only one with "state" outlives its epoch.
SourceState = dict[str, Any] | None


class Position(NamedTuple):
    """Where a pass over the data begins."""

    epoch: int
    position: int = 0  # samples of the global order that were delivered
    batches: int = 0
    source_state: SourceState = None  # set only if it came from a saved state
    done: frozenset[int] = frozenset()  # later steps that were delivered out of order
    skipped: int = 0  # bad samples in the batches delivered
    remainder: Remainder | None = None  # what was left of the epoch when the layout last changed
    parts: int = 0  # the world size for which a block shuffle was cut, if that has changed since


class BatchItems(NamedTuple):
    """This rank's part of one step. In a step, every rank takes one batch."""

    items: Any  # an array of int64 indices or of a sampler's own keys, or a list of samples
    position: int  # of the first item in the global order
    stride: int  # between the positions of neighbouring items
    after: int  # the global position once every rank has taken the step
    last: bool = False
    source_state: SourceState = None
    drawn_empty: bool = False  # by a batch sampler. Otherwise no items means no share of the step
    skipped: Sequence[BadRow] = ()  # those that the order itself left out
    positions: Sequence[int] = ()  # of the items, where they are not evenly spaced

    def position_of(self, offset: int) -> int:
        """The place of one item in the global order."""
        return self.positions[offset] if self.positions else self.position + offset * self.stride

    def at(self, positions: Array) -> "BatchItems":
        """The same, with these positions. Any further items are padding, and keep theirs."""
        padding = map(self.position_of, range(len(positions), len(self.items)))
        return self._replace(positions=[*positions.tolist(), *padding])


class Request(NamedTuple):
    """What the sampler step leaves on a job."""

    batch: BatchItems
    step: int
    through: int  # the steps after `step`, up to this one, were delivered before a resume
    rows: Sequence[int] = ()  # if bad samples were left out: the offsets of the others


def check_within_epoch(batch: int, steps: int) -> None:
    if batch > steps:
        raise OptionError(f"batch is {batch}, but an epoch has only {steps}.")


class OrderIterator(ABC):
    """One pass over an order. Steps count from its start. One thread at a time may call it."""

    final_state: SourceState = None  # known once the end has been reached

    @abstractmethod
    def get(self, step: int) -> BatchItems | None:
        """Return a step, or None past the end. A step stays available until `forget`."""

    async def fill(self, step: int) -> None:  # noqa: B027
        """For an async source: wait until `get` can return every step up to this one."""

    def forget(self, step: int) -> None:  # noqa: B027
        """Drop a step that was delivered."""


class Order(ABC):
    splitter: ShardSplitter
    stage: StageName = "sampler"
    runs_on: ExecutorKind = "inline"
    per_rank = False  # whether a saved position is valid on one rank only
    per_world = False  # whether it is valid for one number of ranks only
    merges = False  # whether `merge` can take all ranks' positions to another layout
    parts = 0  # as in `Position`, for an order that keeps them in later epochs
    needs_source_state = False  # whether every position within an epoch comes with one
    typical_size = 1  # of a batch, for sizing defaults

    @abstractmethod
    def __len__(self) -> int:
        """Batches in an epoch on this rank. `TypeError` if that is unknown."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """The values that a saved state must match to be loaded."""

    @abstractmethod
    def iterator(self, start: Position) -> OrderIterator:
        """Begin a pass at `start`. It does no work until it is asked for a step."""

    @property
    def substitutes(self) -> Substitutes | None:
        """A picklable chooser of replacements for bad samples. None if samples have no indices.

        Read it again in each epoch, since a dataset may grow.
        """
        return None

    def layout(self) -> dict[str, Any]:
        """What it knows of the job's layout, beyond the loader's options."""
        return {}

    def check_seekable(self, batch: int) -> None:
        """Raise if `seek` cannot go to that batch of an epoch, as far as is known beforehand."""
        if batch:
            raise UsageError(
                f"The loader cannot seek to batch {batch}, because it cannot find that place in a "
                "stream without reading what comes before. Seek to batch 0, or resume with "
                "state_dict() and load_state_dict()."
            )

    def seek(self, start: Position, batch: int) -> tuple[Position, OrderIterator | None]:
        """The position `batch` steps after an epoch's start, once `check_seekable` has passed.

        If a pass had to be begun to find it, that comes too, ready to go on from there.
        """
        raise NotImplementedError

    def check_resumable(self, start: Position) -> None:  # noqa: B027
        """Raise `StateError` if a pass cannot begin there."""

    def merge(self, starts: Sequence[Position], saved_by: Layout) -> Position:
        """Where this rank begins, given each rank's position under another layout."""
        raise NotImplementedError

    def adopt(self, start: Position) -> None:  # noqa: B027
        """Keep what outlasts the epoch of a position that has been loaded."""

    def reach(self, remainder: Remainder | None) -> int:
        """A position before which lies all that was delivered before a change of layout."""
        return 0

    def identity_until(
        self, identity: Mapping[str, Any], epoch: int, position: int
    ) -> Mapping[str, Any]:
        """The part of an identity, saved or its own, that decides the samples before that place."""
        return identity

    def weight_changes(self, epoch: int) -> Sequence[int]:
        """The positions within the epoch at which a mixture takes other weights, in order."""
        return ()

    def release(self) -> list[threading.Thread]:
        """Tell its threads to end, and return them for joining."""
        return []

    def fresh_state(self) -> SourceState:
        """The source's own state before its first pass, if it has one by then."""
        return None

    def state_at_start(self, epoch: int) -> SourceState:
        """The state that takes the source back to the start of this epoch, if it is known."""
        return None

    def user_position(self) -> tuple[int, int] | None:
        """The epoch and position that the user set on the sampler since the last call, if any."""
        return None
