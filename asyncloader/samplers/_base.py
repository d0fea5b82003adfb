"""What samplers share: epochs, a position, a saved state, and the methods that a loader calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any, Generic, TypeVar

from asyncloader._util import checks
from asyncloader._util.permutation import MAX_SIZE, Indices
from asyncloader.errors import StateError, UsageError
from asyncloader.samplers._substitutes import Substitutes, Uniform

Take = Callable[[int, int], Indices]
_Item = TypeVar("_Item")

_STATE_VERSION = 1
_STATE_KEYS = ("version", "order", "seed", "epoch", "position")
_BLOCK = 8192


class Sampler(ABC, Generic[_Item]):
    """An order for each epoch, and a position in it. A loader keeps its own position."""

    _size: int  # indices lie in range(_size)

    def __init__(self, seed: int | None) -> None:
        self._seed = None if seed is None else checks.seed(seed)
        self._epoch = 0
        self._position = 0
        self._loop: object | None = None  # identifies the loop that is in progress

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """What defines the order besides the seed and the epoch, as JSON values."""

    @abstractmethod
    def _items(self, seed: int, epoch: int, start: int) -> Iterator[_Item]:
        """An epoch's items from position `start` on."""

    def _substitutes(self) -> Substitutes:
        """The chooser of replacements for bad samples."""
        return Uniform(self._size)

    @property
    def epoch(self) -> int:
        """The present epoch. It ends when its last item is delivered."""
        return self._epoch

    @property
    def position(self) -> int:
        """How many items of the present epoch have been delivered."""
        return self._position

    def __iter__(self) -> Iterator[_Item]:
        """One epoch. A new loop is the next epoch, unless a place was chosen or restored."""
        if self._loop is not None:
            self._move(self._epoch + 1, 0)
        length = len(self)
        if length == 0:
            self._move(self._epoch + 1, 0)
            return
        self._loop = loop = object()
        for item in self._items(self._seed or 0, self._epoch, self._position):
            if self._loop is not loop:
                raise UsageError(
                    "This loop over the sampler was ended by a newer loop, set_epoch(), reset() "
                    "or load_state_dict(). Call iter(sampler) again."
                )
            self._position += 1
            if self._position == length:
                self._move(self._epoch + 1, 0)
            yield item

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. A position just restored in that epoch is kept."""
        epoch = checks.epoch(epoch)
        if self._loop is not None or epoch != self._epoch:
            self._move(epoch, 0)

    def reset(self) -> None:
        """Go back to the start of the present epoch."""
        self._move(self._epoch, 0)

    def state_dict(self) -> dict[str, Any]:
        """Return a small dict that records the place after the last item delivered."""
        return {
            "version": _STATE_VERSION,
            "order": self._identity(),
            "seed": self._seed or 0,
            "epoch": self._epoch,
            "position": self._position,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop yield what was still to come. A refused state changes nothing."""
        if not isinstance(state, Mapping):
            raise StateError(
                f"A sampler's state is the dict from state_dict(), not a {type(state).__name__}."
            )
        if state.get("version", _STATE_VERSION) != _STATE_VERSION:
            raise StateError(
                f"The sampler state has version {state['version']!r}, but this asyncloader reads "
                f"version {_STATE_VERSION}. Load it with the release that saved it."
            )
        if missing := [key for key in _STATE_KEYS if key not in state]:
            raise StateError(f"The sampler state lacks {missing}. Pass what state_dict() gave.")
        if not isinstance(state["order"], Mapping):
            raise StateError(f"The sampler state is damaged: its order is {state['order']!r}.")
        saved = {**state["order"], "seed": state["seed"]}
        own = {**self._identity(), "seed": self._seed or 0}
        for key in own | saved:
            if saved.get(key) != own.get(key):
                raise StateError(
                    f"The state belongs to another order: {key!r} is {saved.get(key)!r} there but "
                    f"{own.get(key)!r} here. Build the sampler as it was when the state was saved."
                )
        for key, last in (("epoch", MAX_SIZE), ("position", max(len(self) - 1, 0))):
            if type(state[key]) is not int or not 0 <= state[key] <= last:
                raise StateError(
                    f"The sampler state is damaged: its {key} is {state[key]!r}, "
                    f"not an integer from 0 to {last}."
                )
        self._move(state["epoch"], state["position"])

    def _move(self, epoch: int, position: int) -> None:
        self._epoch, self._position, self._loop = epoch, position, None

    def __repr__(self) -> str:
        shown = self._identity() | ({} if self._seed is None else {"seed": self._seed})
        options = (f"{key}={value!r}" for key, value in shown.items() if key != "kind")
        return f"{type(self).__name__}({', '.join(options)})"


class IndexSampler(Sampler[int]):
    """Yields one index at a time."""

    _instant: bool = True  # whether `_order` and its result are quick enough to run inline

    @abstractmethod
    def _order(self, seed: int, epoch: int) -> Take:
        """Return a pure `take(start, stop)` that slices the epoch's `len(self)` indices."""

    def _items(self, seed: int, epoch: int, start: int) -> Iterator[int]:
        take = self._order(seed, epoch)
        for first in range(start, len(self), _BLOCK):
            yield from take(first, first + _BLOCK).tolist()


class BatchSampler(Sampler[list[int]]):
    """Yields a list of indices for each batch."""

    @abstractmethod
    def _batches(self, seed: int, epoch: int) -> tuple[Indices, Indices]:
        """The epoch's indices in order, and the `len(self) + 1` boundaries of its batches. Pure."""

    def _items(self, seed: int, epoch: int, start: int) -> Iterator[list[int]]:
        indices, bounds = self._batches(seed, epoch)
        for first, stop in pairwise(bounds[start:]):
            yield indices[first:stop].tolist()
