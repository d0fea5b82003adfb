"""The stored form of a loader's position. docs/order-and-resume.md describes it."""

import copy
from collections.abc import Mapping
from typing import Any

from asyncloader._order.base import Position
from asyncloader.errors import StateError

VERSION = 1
_MAX = 2**63 - 1
_MAX_DONE = 10_000_000


def dump(start: Position, identity: dict[str, Any], layout: dict[str, Any]) -> dict[str, Any]:
    """Make a state. To load it, `identity` must match, and within an epoch so must `layout`."""
    state = {
        "version": VERSION,
        **identity,
        "epoch": start.epoch,
        "position": start.position,
        "batches": start.batches,
    }
    if layout and (start.batches or start.position or start.source_state):
        state["layout"] = layout
    if start.source_state:
        state["mark"] = copy.deepcopy(start.source_state)
    if start.done:
        state["done"] = _ranges(start.done)
    if start.skipped:
        state["skipped"] = start.skipped
    return state


def load(state: Any, identity: dict[str, Any], layout: dict[str, Any]) -> Position:
    """Return the position in `state`, after checking that it belongs to such a loader."""
    if not isinstance(state, Mapping):
        raise StateError(f"A state is the dict from state_dict(), not a {type(state).__name__}.")
    if state.get("version", VERSION) != VERSION:
        raise StateError(
            f"The state has version {state['version']!r}, but this asyncloader reads version "
            f"{VERSION}. Upgrade asyncloader."
        )
    numbers = ("epoch", "position", "batches")
    if missing := [key for key in ("version", *identity, *numbers) if key not in state]:
        raise StateError(f"The state lacks {', '.join(missing)}. Pass what state_dict() gave.")
    for key in (*numbers, "skipped"):
        if type(number := state.get(key, 0)) is not int or not 0 <= number <= _MAX:
            raise StateError(f"The state is damaged: its {key} is {state[key]!r}.")
    for key in ("order", "layout", "mark"):
        if not isinstance(state.get(key, {}), Mapping):
            raise StateError(f"The state is damaged: its {key} is {state[key]!r}.")
    _compare(state, {"seed": identity["seed"], "length": identity["length"]}, "another loader")
    order = dict.fromkeys(state["order"]) | identity["order"]
    _compare(state["order"], order, "another order (shuffle or sampler)", prefix="order ")
    if saved := state.get("layout"):
        _compare(
            saved,
            {key: layout[key] for key in saved if key in layout} or dict.fromkeys(saved),
            "another layout, and a stream, a block shuffle or in_order=False resumes only on the "
            "same one",
        )
    if state.get("done") and "in_order" not in layout:
        raise StateError("The state was saved with in_order=False, but here in_order=True.")
    source = copy.deepcopy(dict(state["mark"])) if state.get("mark") else None
    epoch, position, batches = (state[key] for key in numbers)
    return Position(epoch, position, batches, source, _done_steps(state), state.get("skipped", 0))


def _compare(saved: Mapping[str, Any], own: dict[str, Any], owner: str, prefix: str = "") -> None:
    names = {"length": "the dataset's length"}
    differences = [
        f"{prefix}{names.get(key, key)} is {saved.get(key)!r} there and {value!r} here"
        for key, value in own.items()
        if saved.get(key) != value
    ]
    if differences:
        raise StateError(f"The state belongs to {owner}: {'; '.join(differences)}.")


def _ranges(steps: frozenset[int]) -> list[list[int]]:
    ranges: list[list[int]] = []
    for step in sorted(steps):
        if ranges and ranges[-1][1] == step:
            ranges[-1][1] += 1
        else:
            ranges.append([step, step + 1])
    return ranges


def _done_steps(state: Mapping[str, Any]) -> frozenset[int]:
    try:
        ranges = [range(first, stop) for first, stop in state.get("done", ())]
        valid = all(0 < r.start < r.stop for r in ranges)
        valid = valid and sum(map(len, ranges)) <= min(state["batches"], _MAX_DONE)
    except (TypeError, ValueError, OverflowError):
        valid = False
    if not valid:
        raise StateError(f"The state is damaged: its done is {state['done']!r}.")
    return frozenset(step for steps in ranges for step in steps)
