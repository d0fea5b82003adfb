"""The values in a loader's stored state, which may be damaged."""

from collections.abc import Mapping
from typing import Any

from asyncloader._order.ranks import MAX_RANKS
from asyncloader._order.remainder import Remainder
from asyncloader._order.state_packing import MERGED_VERSION, damaged, unpack
from asyncloader._util.permutation import MAX_SIZE
from asyncloader.errors import StateError

_MAX_DONE = 10_000_000
COUNTS = ("epoch", "position", "batches")
VISIBLE = ("seed", "length", "order", *COUNTS)


def checked(state: Any) -> dict[str, Any]:
    """The unpacked state, with all its keys and values of the right kinds."""
    if not isinstance(state, Mapping):
        raise StateError(f"A state is the dict from state_dict(), not a {type(state).__name__}.")
    state = unpack(state, MERGED_VERSION)
    if missing := [key for key in ("version", *VISIBLE) if key not in state]:
        raise StateError(f"The state lacks {', '.join(missing)}. Pass what state_dict() gave.")
    for key in (*COUNTS, "skipped", "parts"):
        most = MAX_RANKS if key == "parts" else MAX_SIZE
        if type(number := state.get(key, 0)) is not int or not 0 <= number <= most:
            raise damaged(key, state[key])
    for key in ("order", "mark"):
        if not isinstance(state.get(key, {}), Mapping):
            raise damaged(key, state[key])
    return dict(state)


def remainder_in(state: Mapping[str, Any]) -> Remainder | None:
    if "remainder" not in state:
        return None
    try:
        ranges = [(first, stop) for first, stop in state["remainder"]]
        edges = [0, *(edge for span in sorted(ranges) for edge in span)]
        sound = set(map(type, edges)) == {int} and edges == sorted(edges)
        if sound and (remainder := Remainder(ranges)).size:
            return remainder
    except (TypeError, ValueError):
        pass
    raise damaged("remainder", state["remainder"])


def ranges_of(steps: frozenset[int]) -> list[list[int]]:
    return list(map(list, Remainder((step, step + 1) for step in sorted(steps)).ranges))


def done_in(state: Mapping[str, Any]) -> frozenset[int]:
    try:
        ranges = [range(first, stop) for first, stop in state.get("done", ())]
        valid = all(0 < r.start < r.stop for r in ranges)
        valid = valid and sum(map(len, ranges)) <= min(state["batches"], _MAX_DONE)
    except (TypeError, ValueError, OverflowError):
        valid = False
    if not valid:
        raise damaged("done", state["done"])
    return frozenset(step for steps in ranges for step in steps)
