"""What one rank saves of a stream of partitions. The manual describes the stored form.

Position `p` of an epoch is a row of partition `p % partitions`, and belongs to rank `p % ranks`.
The order never depends on a cursor: one only spares a rank the reading of the rows before it.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asyncloader._order.base import SourceState
from asyncloader._order.state_packing import damaged
from asyncloader.errors import StateError

FORMAT = 1
FINISHED = 2**63 - 1  # as the next position of a rank that has had all of its rows


class Place(NamedTuple):
    row: int  # how many rows of the partition come before the cursor
    cursor: Any


class Mark(NamedTuple):
    places: dict[int, Place]  # by partition
    # Only for a single pass, in which ranks move apart once some partitions have ended:
    next: int = 0  # this rank has had its positions before this one
    earlier: tuple[tuple[int, ...], ...] = ()  # the `next` of each rank of each earlier layout

    def dump(self, *, endless: bool) -> dict[str, Any]:
        """Under the key "state", it outlives its epoch."""
        cursors = [[number, *place] for number, place in self.places.items()]
        stored = {"format": FORMAT, "cursors": cursors}
        if endless:
            return {"state": stored}
        return stored | {"next": self.next, "earlier": list(map(list, self.earlier))}

    @classmethod
    def load(cls, saved: SourceState) -> "Mark":
        if not saved:
            return cls({})
        try:
            stored = saved.get("state", saved)
            if stored["format"] != FORMAT:
                raise StateError(
                    f"The state's place in the stream has format {stored['format']!r:.40}, but "
                    f"this asyncloader reads {FORMAT}. Upgrade asyncloader."
                )
            places = {number: Place(row, cursor) for number, row, cursor in stored["cursors"]}
            earlier = tuple(map(tuple, stored.get("earlier", ())))
            mark = cls(places, stored.get("next", 0), earlier)
            counts = [mark.next, *places, *(row for row, _ in places.values())]
            counts += [position for ranks in earlier for position in ranks]
            if all(earlier) and all(type(n) is int and 0 <= n <= FINISHED for n in counts):
                return mark
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            if isinstance(error, StateError):
                raise
        raise damaged("mark", saved)


def as_lists(cursor: Any) -> Any:
    """A state stores lists in a fifth of the space that tuples take."""
    return [as_lists(part) for part in cursor] if type(cursor) in (tuple, list) else cursor


def earliest(marks: Iterable[Mark]) -> dict[int, Place]:
    """For each partition, the place from which every one of these ranks could go on."""
    places: dict[int, Place] = {}
    for mark in marks:
        for number, place in mark.places.items():
            if number not in places or place.row < places[number].row:
                places[number] = place
    return places
