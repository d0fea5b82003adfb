"""Reading a pipeline's stored state. docs/reference/pipeline.md describes its format."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from asyncloader._order.layout import select
from asyncloader._order.state_packing import VERSION, unpack
from asyncloader._pipeline.items import Parent
from asyncloader.errors import StateError

PIECES_VERSION = 3  # only for a state with `pieces` or `seed`, which version 2 does not have


class Place(NamedTuple):
    """The arguments of a `Checkpoint`."""

    source_state: Any
    position: int
    done: list[range]
    began: int | None
    pieces: dict[Parent, list[range]]
    epoch: int


def parse(state: Any) -> tuple[Place, Any, int | None]:
    """The place that a stored state describes, the layout that it needs, and any seed."""
    state = unpack(state, PIECES_VERSION) if isinstance(state, Mapping) else {}
    keys = {"version", "position", "done", "source"}
    if not keys <= state.keys():
        raise StateError("This is not a pipeline's state. Pass what its state_dict() gave.")
    try:
        position, epoch = _number(state["position"]), _number(state.get("epoch", 0))
        seed = _number(state["seed"]) if "seed" in state else None
        done = _ranges(state["done"], position)
        pieces = {_parent(ids): _ranges(left, 0) for ids, left in state.get("pieces", ())}
    except (TypeError, ValueError, RecursionError):
        shown = select(state, ("position", "done", "pieces", "epoch", "seed"))
        raise StateError(f"The state is damaged: it has {shown!r:.300}.") from None
    place = Place(copy.deepcopy(state["source"]), position, done, state.get("began"), pieces, epoch)
    return place, state.get("layout", {}), seed


def joined(states: Sequence[Any], *, from_loader: bool) -> dict[str, Any]:
    """One state from those of all ranks. Its source's state is the list of theirs."""
    places = [parse(state)[0] for state in states]
    causes = {
        "its source is no loader": not from_loader,
        "one was saved inside an iterable of a flat_map": any(place.pieces for place in places),
        "items left a map out of order": any(place.done for place in places),
    }
    if cause := next(filter(causes.get, causes), None):
        raise StateError(
            f"This pipeline cannot resume from a list of states, because {cause}. Give each rank "
            "its own state, under the layout that saved it."
        )
    sources = [place.source_state for place in places]
    position = max((place.position for place in places), default=0)
    return {"version": VERSION, "position": position, "done": [], "source": sources, "layout": {}}


def _number(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError
    return value


def _ranges(stored: Any, start: int) -> list[range]:
    ranges = [range(first, stop) for first, stop in stored]
    edges = [start, *(edge for r in ranges for edge in (r.start, r.stop))]
    if edges != sorted(edges):
        raise ValueError
    return ranges


def _parent(ids: Any) -> Parent:
    if not ids:
        raise ValueError
    return tuple(_number(i) if isinstance(i, int) else _piece(*i) for i in ids)


def _piece(ids: Any, number: Any) -> tuple[Parent, int]:
    return _parent(ids), _number(number)
