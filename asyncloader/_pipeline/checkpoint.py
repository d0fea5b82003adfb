"""Which items have left a pipeline."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from asyncloader._order import restart
from asyncloader._order.state_packing import VERSION
from asyncloader._pipeline.items import ItemId, Parent, describe, lineage, origin, parents
from asyncloader.errors import StateError

# The ids that are inside with the source's state before each, and the pieces of their parents.
Savepoint = tuple[dict[ItemId, Any], dict[Parent, "_Items"]]


class _Items:
    """The items of the source's pass, or the pieces of one parent, numbered from 0."""

    def __init__(self, read: int = 0, done: Iterable[range] = ()) -> None:
        """The items in `done` had left before a resume."""
        self.read = read
        self.source_state: Any = None  # after the last item read
        self.done = list(done)
        self.pending: dict[int, Any] = {}  # each item inside, and the source's state before it
        self.ended = False

    def count(self, source_state: Any = None) -> int | None:
        """The number of an item that was just read. None if it is to be passed over."""
        number = self.read
        while self.done and self.done[0].stop <= number:
            del self.done[0]
        repeated = bool(self.done) and number in self.done[0]
        if not repeated:
            self.pending[number] = self.source_state
        self.read, self.source_state = number + 1, source_state
        return None if repeated else number

    def left(self, start: int, inside: list[int]) -> list[list[int]]:
        """The ranges of items from `start` on that have left, given those that have not."""
        firsts, stops = [start, *(number + 1 for number in inside)], [*inside, self.read]
        unread = [range(max(r.start, self.read), r.stop) for r in self.done]
        return [[r.start, r.stop] for r in (*map(range, firsts, stops), *unread) if r]


class Checkpoint(_Items):
    """An item that a `flat_map` took is inside until its last piece has left.

    A signal handler may call `dump` while its thread holds the lock. Python runs those at calls
    and at the turns of a loop, and at each of them the fields describe a true place.
    """

    def __init__(
        self,
        source_state: Any,
        position: int = 0,
        done: Iterable[range] = (),
        began: int | None = None,
        pieces: Mapping[Parent, Sequence[range]] | None = None,
        epoch: int = 0,
    ) -> None:
        """`source_state` is that at `position`. `done` and `pieces` had left before a resume."""
        super().__init__(position, done)
        self.source_state = source_state
        self.epoch = epoch  # the number of the pass
        self.watched = ""  # the name of a user's stream, until its first item shows if it resumed
        self.on_left: Callable[[list[int]], None] | None = None  # is told of the source's items
        self._began = began  # the digest of that stream's state after the first item of its pass
        self._inherits = bool(self.done)
        self._pieces = {parent: _Items(0, left) for parent, left in (pieces or {}).items()}
        self._saved_parents = {member: parent for parent in self._pieces for member in parent}
        self._leaving: Sequence[ItemId] = ()  # what `mark_done` is removing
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
            return self.count(source_state)

    def end(self, source_state: Any) -> None:
        """The source has nothing more, and `source_state` is its state for the next pass."""
        with self._lock:
            self.source_state, self.ended = source_state, True

    def begin_pieces(self, parent: Parent) -> None:
        if any(self._saved_parents.get(member, parent) != parent for member in parent):
            raise StateError(
                f"The state was saved inside a batch that held {describe(parent[0])} with other "
                "items than now. Resume with the same steps and batch sizes."
            )
        with self._lock:
            self._pieces.setdefault(parent, _Items())

    def enter_piece(self, parent: Parent) -> int | None:
        """The number of a piece that was just made. None if it is to be passed over."""
        with self._lock:
            return self._pieces[parent].count()

    def end_pieces(self, parent: Parent) -> None:
        with self._lock:
            self._pieces[parent].ended = True
            if not self._pieces[parent].pending:
                self.mark_done(parent)
                del self._pieces[parent]

    def mark_done(self, items: Sequence[ItemId]) -> None:
        """These items left the last stage, or a filter dropped them."""
        with self._lock:
            finished = self._finished_parents(items) if self._pieces else ()
            self._leaving = leaving = [*items, *(item for parent in finished for item in parent)]
            for item in leaving:
                if isinstance(item, int):
                    del self.pending[item]
                else:
                    del self._pieces[item[0]].pending[item[1]]
            for parent in finished:
                del self._pieces[parent]
            if self.on_left:
                self.on_left([item for item in leaving if isinstance(item, int)])

    def _finished_parents(self, items: Sequence[ItemId]) -> list[Parent]:
        """Those that have no piece left once these items are gone."""
        counts = Counter(item[0] for item in items if not isinstance(item, int))
        found = [
            parent
            for parent, count in counts.items()
            if self._pieces[parent].ended and count == len(self._pieces[parent].pending)
        ]
        return found and found + self._finished_parents([i for parent in found for i in parent])

    def all_within(self, groups: Sequence[Sequence[ItemId]], count: int) -> bool:
        """Whether `count` of the source's items are inside, and the groups hold all of them.

        They hold an item that a `flat_map` took if its iterable has ended, and they hold each of
        its pieces that is still inside.
        """
        with self._lock:
            if len(self.pending) != count:
                return False
            held = {item for group in groups for item in list(group)}
            ended = {
                member: p for p, pieces in self._pieces.items() if pieces.ended for member in p
            }

            def is_held(item: ItemId) -> bool:
                if (parent := ended.get(item)) is None:
                    return item in held
                return all(is_held((parent, number)) for number in self._pieces[parent].pending)

            return all(map(is_held, reversed(self.pending)))

    def savepoint(self, items: Sequence[ItemId]) -> Savepoint:
        """What `roll_back` needs to undo `mark_done(items)`."""
        if not self._pieces:
            return {item: self.pending[origin(item)] for item in items}, {}
        states = {item: self.pending[origin(item)] for item in lineage(items)}
        return states, {parent: self._pieces[parent] for parent in parents(items)}

    def roll_back(self, savepoint: Savepoint) -> None:
        states, pieces = savepoint
        with self._lock:
            self._leaving = list(states)
            self._pieces |= pieces
            for item, state in states.items():
                if isinstance(item, int):
                    self.pending[item] = state
                else:
                    self._pieces[item[0]].pending[item[1]] = None
            self._leaving = ()

    def dump(self, *, in_order: bool) -> dict[str, Any]:
        """In order, whatever lies after the oldest item inside is simply read again."""
        with self._lock:
            leaving = set(self._leaving)
            inside = sorted(self.pending.keys() - leaving)
            over = self.ended and not inside
            position = inside[0] if inside else 0 if over else self.read
            source_state = self.pending[position] if inside else self.source_state
            pieces = [] if over else self._dump_pieces(leaving, set(inside))
            exact = pieces or self._inherits or not in_order
            done = self.left(inside[0] if inside else self.read, inside) if exact else []
        return {
            "version": VERSION,
            "position": position,
            "done": done,
            "source": source_state,
            "began": self._began,
            "pieces": pieces,
            "epoch": self.epoch + over,
        }

    def _dump_pieces(self, leaving: set[ItemId], inside: set[int]) -> list[Any]:
        """Each parent that is still to finish, with the ranges of its pieces that have left."""
        found = []
        for parent, pieces in list(self._pieces.items()):
            if (number := origin(parent[0])) in inside or number >= self.read:
                waiting = sorted(n for n in pieces.pending if (parent, n) not in leaving)
                if left := pieces.left(0, waiting):
                    found.append([_as_lists(parent), left])
        return found


def _as_lists(node: Any) -> Any:
    return node if isinstance(node, int) else list(map(_as_lists, node))
