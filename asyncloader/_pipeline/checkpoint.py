"""Which of the source's items have left a pipeline, and the stored form of that."""

import copy
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from asyncloader._order import restart
from asyncloader._order.state_packing import VERSION, unpack
from asyncloader.errors import StateError

Place = tuple[Any, int, list[range], int | None]  # the arguments of a `Checkpoint`


class Checkpoint:
    """Items are numbered from the start of the source's pass.

    A signal handler may call `dump` while its thread holds the lock. Python runs those at calls
    and at the turns of a loop, and at each of them the fields describe a true place.
    """

    def __init__(
        self,
        source_state: Any,
        position: int = 0,
        done: Iterable[range] = (),
        began: int | None = None,
    ) -> None:
        """`source_state` is that at `position`. The items in `done` had left before a resume."""
        self.read = position
        self.source_state = source_state  # the source's state after the last item read
        self.watched = ""  # the name of a user's stream, until its first item shows if it resumed
        self._began = began  # the digest of that stream's state after the first item of its pass
        self._done = list(done)
        self._inherits = bool(self._done)
        self._pending: dict[int, Any] = {}  # each item inside, and the source's state before it
        self._leaving: Sequence[int] = ()  # those of them that `mark_done` is removing
        self._ended = False
        self._lock = threading.RLock()

    def enter(self, source_state: Any) -> int | None:
        """The number of an item that was just read. None if it is to be passed over."""
        if self.watched:
            name, self.watched = self.watched, ""
            if self.read:
                restart.warn_if_restarted(name, source_state, self._began)
            else:
                self._began = restart.digest(source_state)
        with self._lock:
            number = self.read
            while self._done and self._done[0].stop <= number:
                del self._done[0]
            repeated = bool(self._done) and number in self._done[0]
            if not repeated:
                self._pending[number] = self.source_state
            self.read, self.source_state = number + 1, source_state
            return None if repeated else number

    def mark_done(self, numbers: Sequence[int]) -> None:
        """These items left the last stage, or a filter dropped them."""
        with self._lock:
            self._leaving = numbers
            for number in numbers:
                del self._pending[number]

    def savepoint(self, numbers: Iterable[int]) -> dict[int, Any]:
        """What `roll_back` needs to undo `mark_done(numbers)`."""
        return {number: self._pending[number] for number in numbers}

    def roll_back(self, savepoint: dict[int, Any]) -> None:
        with self._lock:
            self._pending, self._leaving = dict(sorted((self._pending | savepoint).items())), ()

    def end(self, source_state: Any) -> None:
        """The source has nothing more, and `source_state` is its state for the next pass."""
        with self._lock:
            self.source_state, self._ended = source_state, True

    def dump(self, *, in_order: bool) -> dict[str, Any]:
        """In order, whatever lies after the oldest item inside is simply read again."""
        with self._lock:
            inside = sorted(self._pending.keys() - self._leaving)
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
            "source": source_state,
            "began": self._began,
        }


def parse(state: Any) -> tuple[Place, Any]:
    """The place that a stored state describes, and the layout that it needs."""
    state = unpack(state) if isinstance(state, Mapping) else {}
    keys = {"version", "position", "done", "source"}
    if not keys <= state.keys():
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
    place = copy.deepcopy(state["source"]), position, done, state.get("began")
    return place, state.get("layout", {})


def joined(states: Sequence[Any], *, from_loader: bool) -> dict[str, Any]:
    """One state from those of all ranks. Its source's state is the list of theirs."""
    places = [parse(state)[0] for state in states]
    if not from_loader or any(done for _, _, done, _ in places):
        cause = "items left a map out of order" if from_loader else "its source is no loader"
        raise StateError(
            f"This pipeline cannot resume from a list of states, because {cause}. Give each rank "
            "its own state, under the layout that saved it."
        )
    sources = [source for source, *_ in places]
    position = max((position for _, position, *_ in places), default=0)
    return {"version": VERSION, "position": position, "done": [], "source": sources, "layout": {}}
