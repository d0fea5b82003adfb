"""One pass over a sampler or a stream, which can be saved and taken up again."""

import copy
import zlib
from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from asyncloader._engine.counters import Counters
from asyncloader._order import third_party
from asyncloader._util.exceptions import warn
from asyncloader.errors import StateError
from asyncloader.torch._randomness import GLOBALS, States
from asyncloader.torch._sources import Source, Stream, digest

OTHER_RANKS_STREAM = (
    "The state holds the position of another rank's stream. Load each rank's own state."
)


class KeySource:
    """Draws in the caller's thread, and only when asked, so that the timing is the caller's.

    A source with `state_dict()` is resumed by that. Any other is drawn from again, with the
    generators as they were when the pass began, and is refused unless it repeats itself.
    """

    def __init__(self, source: Source, counters: Counters, *, ahead: bool) -> None:
        """`ahead` says that keys are drawn before their batch is asked for."""
        self.source = source
        # Loaded with the state of a pass's end, one source starts afresh and another ends at once.
        self.may_start_at_end = False
        self._ahead = ahead
        self._counter = counters.stages["fetch" if isinstance(source, Stream) else "sampler"]
        self._holders: list[Any] = []  # the layers that have a state, and perhaps the iterator
        self._batches: Iterator[Any] = iter(())
        self._drawn = 0
        self._last: Any = None
        self._digest = 0  # of batches 0, 1, 2, 4, 8 and so on, which costs next to nothing
        self._ended = False
        self._failed = False
        self._raised_at: int | None = None  # the batch whose draw last raised an `Exception`
        # The holders' states, from a resume to its first draw.
        self._loaded: list[Any] | None = None
        self._at_iter: States = {}
        self._at_first_draw: States = {}
        # For each batch that is drawn but not delivered, the holders' states before it.
        self._pending: dict[int, list[Any] | None] = {}
        self._redrawn: deque[tuple[int, Any]] = deque()

    def open(self) -> None:
        """Call the source's `__iter__`."""
        before = self.source.randomness.get()
        self._open()
        self._at_iter = self.source.randomness.used_since(before, keep_own=False)

    def _open(self) -> Iterator[Any]:
        iterable = self.source.iterable
        iterator: Iterator[Any] = iter(iterable)
        self._batches = self.source.batches(iterator)
        self._holders = self.source.holders()
        if third_party.iterator_has_state(iterable, iterator):
            self._holders.append(iterator)
        return iterator

    def draw(self) -> tuple[int, Any]:
        """The next batch's number and keys, or `StopIteration`.

        After a resume, those that were in flight come first.
        """
        if self._redrawn:
            return self._redrawn.popleft()
        number, began = self._drawn, perf_counter()
        states = self._states() if self._ahead and self._holders else None
        before = None if number else self.source.randomness.get()
        try:
            self._last = keys = next(self._batches)
        except StopIteration:
            if self.may_start_at_end and self._holders and not number:
                self.may_start_at_end, self._loaded = False, None
                self._open()
                return self.draw()
            self._ended = True
            raise
        except BaseException as error:
            self._failed = True
            self._raised_at = number if isinstance(error, Exception) else None
            raise
        finally:
            if self._loaded is not None:
                self._loaded = None
                third_party.forget_loaded_state(self.source.iterable)
        if not number & (number - 1):
            self._digest = digest(keys, self._digest)
        if before:
            self._at_first_draw = self.source.randomness.used_since(before, keep_own=True)
        self._drawn = number + 1
        if self._ahead:
            self._pending[number] = states
        self._counter.busy += perf_counter() - began
        return number, keys

    def done(self, number: int) -> None:
        """That batch, or its error, has reached the consumer."""
        self._pending.pop(number, None)

    def stopped_at_error(self) -> bool:
        """Whether a source with a state has raised, and has given no batch since."""
        return bool(self._holders) and self._raised_at == self._drawn

    def close(self) -> None:
        """Let go of the iterator, unless that could change what a state must say."""
        if not self._holders:
            self._batches = iter(())

    def _states(self) -> list[Any]:
        if self._loaded is not None:  # many a source takes its state up only at the first draw
            return self._loaded
        return [copy.deepcopy(holder.state_dict()) for holder in self._holders]

    def save(self) -> dict[str, Any]:
        pending, source = sorted(self._pending), self.source
        saved: dict[str, Any] = {
            "drawn": self._drawn,
            "pending": pending,
            "ended": self._ended,
            # A consumer may have changed a stream's samples in place.
            "last": None if isinstance(source, Stream) or not self._drawn else digest(self._last),
        }
        if self._holders:
            saved["states"] = self._pending[pending[0]] if pending else self._states()
            saved["ended"] |= self._last is not None and source.ends_with(self._last)
            return saved
        if isinstance(source, Stream):
            saved["generators"] = _digests(source.randomness.get())
        saved.update(at_iter=self._at_iter, at_first_draw=self._at_first_draw)
        return {**saved, "digest": self._digest, "failed": self._failed}

    def resume(self, saved: dict[str, Any], *, same_rank: bool) -> None:
        """Instead of `open`. The global generators are left as they were."""
        if "states" in saved:
            self._load(saved, same_rank)
        else:
            with self.source.randomness.preserved():
                self._replay(saved, same_rank)

    def _load(self, saved: dict[str, Any], same_rank: bool) -> None:
        source, states, pending = self.source, saved["states"], saved["pending"]
        if isinstance(source, Stream) and not same_rank:
            raise StateError(OTHER_RANKS_STREAM)
        layers = source.holders()
        self._drawn = pending[0] if pending else saved["drawn"]
        if saved["ended"] and not pending:
            self._holders, self._ended = layers, True
            load_between_passes(layers, states)
            return
        for layer, state in zip(layers, states, strict=False):
            layer.load_state_dict(copy.deepcopy(state))
        iterator = self._open()
        if len(self._holders) != len(states):
            raise StateError(
                f"The state was saved from a {source.name} with other state_dict() methods than "
                f"{type(source.layers[-1]).__name__} has."
            )
        if len(states) > len(layers):
            iterator.load_state_dict(copy.deepcopy(states[-1]))  # type: ignore[attr-defined]
        self._loaded, self.may_start_at_end = states, True
        self._redraw(saved["drawn"], pending)
        if pending and same_rank and digest(self._last) != saved["last"]:
            raise self._refusal("gave other keys than when the state was saved")

    def _replay(self, saved: dict[str, Any], same_rank: bool) -> None:
        randomness, drawn = self.source.randomness, saved["drawn"]
        if saved["failed"]:
            raise self._refusal("raised an error before the state was saved")
        randomness.set(saved["at_iter"])
        self.open()
        self._holders = []
        randomness.set(saved["at_first_draw"])
        self._redraw(min(1, drawn), saved["pending"])
        after_first = _digests(randomness.get())
        self._redraw(drawn, saved["pending"])
        if same_rank and "generators" in saved:
            for name, now in _digests(randomness.get()).items():
                if now not in (after_first[name], saved["generators"].get(name)):
                    raise self._refusal(f"draws from a generator ({name}) that other code uses too")
        same = saved["digest"] == self._digest and saved["last"] in (None, digest(self._last))
        if same_rank and not same:
            raise self._refusal("gave other values than when the state was saved")
        if same and not same_rank and any(name in GLOBALS for name in self._at_first_draw):
            warn(
                "This state is another rank's, and gives this rank that rank's shuffle. Load each "
                "rank's own state, or use a DistributedSampler."
            )
        if saved["ended"]:
            self._batches, self._ended = iter(()), True

    def _redraw(self, drawn: int, pending: list[int]) -> None:
        """Draw up to that batch, and keep the keys of those that are still to be delivered."""
        redrawn, self._redrawn = self._redrawn, deque()
        while self._drawn < drawn:
            try:
                number, keys = self.draw()
            except StopIteration:
                raise self._refusal(f"ended after {self._drawn} of {drawn} batches") from None
            if number in pending:
                redrawn.append((number, copy.copy(keys)))  # a sampler may fill one list again
            else:
                self.done(number)
        self._redrawn = redrawn

    def _refusal(self, fault: str) -> StateError:
        name = f"{self.source.name} {type(self.source.layers[-1]).__name__}"
        return StateError(
            f"The epoch cannot be resumed, because the {name} {fault}. Make it as it was then, "
            "and give it a generator of its own, or state_dict() and load_state_dict()."
        )


def load_between_passes(holders: list[Any], states: list[Any]) -> None:
    """Load states that were taken after the end of a pass."""
    for holder, state in zip(holders, states, strict=False):
        if not third_party.starts_from_epoch(holder):
            holder.load_state_dict(copy.deepcopy(state))


def _digests(states: States) -> dict[str, int]:
    return {k: zlib.crc32(v) for k, v in states.items() if isinstance(v, bytes)}
