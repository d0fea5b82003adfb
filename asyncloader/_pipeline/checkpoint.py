"""Which of the source's items have left a pipeline, and the stored form of that."""

import copy
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from asyncloader.errors import StateError

VERSION = 1

Place = tuple[Any, int, list[range]]  # the arguments of a `Checkpoint`


class Checkpoint:
    """Items are numbered from the start of the source's pass."""

    def __init__(self, source_state: Any, position: int = 0, done: Iterable[range] = ()) -> None:
        """`source_state` is that at `position`. The items in `done` had left before a resume."""
        self.read = position
        self.source_state = source_state  # the source's state after the last item read
        self._done = list(done)
        self._inherits = bool(self._done)
        self._pending: dict[int, Any] = {}  # each item inside, and the source's state before it
        self._ended = False
        self._lock = threading.Lock()

    def enter(self, source_state: Any) -> int | None:
        """The number of an item that was just read. None if it is to be passed over."""
        with self._lock:
            number, self.read = self.read, self.read + 1
            while self._done and self._done[0].stop <= number:
                del self._done[0]
            repeated = bool(self._done) and number in self._done[0]
            if not repeated:
                self._pending[number] = self.source_state
            self.source_state = source_state
            return None if repeated else number

    def mark_done(self, numbers: Iterable[int]) -> None:
        """These items left the last stage, or a filter dropped them."""
        with self._lock:
            for number in numbers:
                del self._pending[number]

    def end(self, source_state: Any) -> None:
        """The source has nothing more, and `source_state` is its state for the next pass."""
        with self._lock:
            self.source_state, self._ended = source_state, True

    def dump(self, *, in_order: bool) -> dict[str, Any]:
        """In order, whatever lies after the oldest item inside is simply read again."""
        with self._lock:
            inside = list(self._pending)
            position = inside[0] if inside else 0 if self._ended else self.read
            source_state = self._pending[position] if inside else self.source_state
            stops = [*inside[1:], self.read]
            gaps = [range(first + 1, stop) for first, stop in zip(inside, stops, strict=False)]
            unread = [range(max(r.start, self.read), r.stop) for r in self._done]
        ranges = () if in_order and not self._inherits else (*gaps, *unread)
        done = [[r.start, r.stop] for r in ranges if r]
        return {
            "version": VERSION,
            "position": position,
            "done": done,
            "source": copy.deepcopy(source_state),
        }


def parse(state: Any) -> Place:
    """The place that a stored state describes."""
    if isinstance(state, Mapping) and state.get("version", VERSION) != VERSION:
        raise StateError(
            f"The state has version {state['version']!r}, but this asyncloader reads version "
            f"{VERSION}. Upgrade asyncloader."
        )
    keys = {"version", "position", "done", "source"}
    if not isinstance(state, Mapping) or not keys <= state.keys():
        raise StateError("This is not a pipeline's state. Pass what its state_dict() gave.")
    position = state["position"]
    try:
        done = [range(first, stop) for first, stop in state["done"]]
        edges = [0, position, *(edge for r in done for edge in (r.start, r.stop))]
        sound = type(position) is int and edges == sorted(edges)
    except (TypeError, ValueError):
        sound = False
    if not sound:
        raise StateError(
            f"The state is damaged: its position is {position!r} and its done {state['done']!r}."
        )
    return copy.deepcopy(state["source"]), position, done
