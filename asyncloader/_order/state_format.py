"""The stored form of a loader's position. docs/order-and-resume.md describes it."""

import copy
from collections.abc import Mapping
from typing import Any

from asyncloader._order import layout as layouts
from asyncloader._order.base import Order, Position
from asyncloader._order.layout import RANK_KEYS, STEP_KEYS, Layout, differences, select
from asyncloader._order.state_packing import VERSION, pack, placeholders, unpack
from asyncloader._util.exceptions import warn
from asyncloader.errors import StateError

_MAX = 2**63 - 1
_MAX_DONE = 10_000_000
_COUNTS = ("epoch", "position", "batches")
_VISIBLE = ("seed", "length", "order", *_COUNTS)
_VERSION_1_LAYOUT = ("rank", "world_size", "in_order", "batch_size")


class StateFormat:
    """Writes and reads the states of one loader. A pipeline keeps them unpacked until it saves."""

    def __init__(self, order: Order, layout: Layout) -> None:
        self.layout = layout
        self._order = order
        keys: tuple[str, ...] = ("world_size",) if order.per_world else ()
        if order.per_rank:
            keys = (*RANK_KEYS, "shards_itself")
        if not layout["in_order"]:
            keys = (*keys, *STEP_KEYS, "in_order")
        self._needed = select(layout, keys)  # within an epoch

    def dump(self, start: Position, identity: dict[str, Any]) -> dict[str, Any]:
        """The unpacked state. To load it, `identity` must match, and so must its layout."""
        if not (start.position or start.source_state):
            start = start._replace(source_state=self._order.state_at_start(start.epoch))
        state = {
            "version": VERSION,
            **identity,
            "epoch": start.epoch,
            "position": start.position,
            "batches": start.batches,
            "saved_by": self.layout,
            "layout": self._needed if start.batches or start.position or start.source_state else {},
            "mark": start.source_state or {},
        }
        if start.done:
            state["done"] = _ranges(start.done)
        if start.skipped:
            state["skipped"] = start.skipped
        return state

    def packed(self, state: dict[str, Any]) -> dict[str, Any]:
        """What `state_dict()` returns for a state from `dump`."""
        details = {key: state[key] for key in state if key not in ("version", *_VISIBLE)}
        if state["mark"] or "rank" in self._needed:
            details |= select(state, _COUNTS)  # the visible ones may come from other ranks
        stored = {"version": pack(details), **copy.deepcopy(select(state, _VISIBLE))}
        if fresh := self._order.fresh_state():
            if layout := select(self._needed, _VERSION_1_LAYOUT):
                stored["layout"] = placeholders(layout)
            stored["mark"] = placeholders(fresh)
        return stored

    def load(self, state: Any, identity: dict[str, Any]) -> Position:
        """Return the position in `state`, after checking that it belongs to such a loader."""
        if not isinstance(state, Mapping):
            kind = type(state).__name__
            raise StateError(f"A state is the dict from state_dict(), not a {kind}.")
        state = unpack(state)
        if missing := [key for key in ("version", *_VISIBLE) if key not in state]:
            raise StateError(f"The state lacks {', '.join(missing)}. Pass what state_dict() gave.")
        for key in (*_COUNTS, "skipped"):
            if type(number := state.get(key, 0)) is not int or not 0 <= number <= _MAX:
                raise StateError(f"The state is damaged: its {key} is {state[key]!r}.")
        for key in ("order", "mark"):
            if not isinstance(state.get(key, {}), Mapping):
                raise StateError(f"The state is damaged: its {key} is {state[key]!r}.")
        if found := differences(state, select(identity, ("seed", "length"))):
            raise StateError(f"The state belongs to another loader: {found}.")
        ahead = max(_done_steps(state), default=-1) + 1
        reach = state["epoch"], state["position"] + ahead * self._order.splitter.per_step
        saved = self._order.identity_until(state["order"], *reach)
        order = dict.fromkeys(saved) | dict(self._order.identity_until(identity["order"], *reach))
        if found := differences(saved, order, "order "):
            raise StateError(f"The state belongs to another order (shuffle or sampler): {found}.")
        cause = "a stream, a block shuffle or in_order=False"
        layouts.check(state.get("layout", {}), self.layout, "loader", cause)
        if state.get("done") and self.layout["in_order"]:
            raise StateError("The state was saved with in_order=False, but here in_order=True.")
        source = copy.deepcopy(dict(state["mark"])) if state.get("mark") else None
        epoch, position, batches = (state[key] for key in _COUNTS)
        done, skipped = _done_steps(state), state.get("skipped", 0)
        start = Position(epoch, position, batches, source, done, skipped)
        if state["version"] == 1 and (position or batches):
            self._check_lost_keys(state)
        self._order.check_resumable(start)
        return start

    def _check_lost_keys(self, state: dict[str, Any]) -> None:
        """Version 1 had optional keys, which torch.distributed.checkpoint does not load."""
        order, layout = self._order, self.layout
        size = layout["batch_size"]
        expected = state["batches"] * order.splitter.per_step if size else state["position"]
        out_of_order = not layout["in_order"] and not state.get("done")
        per_world = order.per_world and "world_size" not in state["order"]
        unchecked = "layout" not in state
        lost = None
        if order.needs_source_state and state["position"] and not state.get("mark"):
            lost = "mark"
        elif out_of_order and expected > state["position"]:
            lost = "done"
        elif per_world and unchecked and expected != state["position"]:
            lost = "layout"
        cause = "torch.distributed.checkpoint drops that key from a state of version 1"
        if lost:
            raise StateError(
                f"The state lacks its {lost}, without which this loader cannot go on from "
                f"position {state['position']} after {state['batches']} batches: {cause}. Read "
                "the whole state with torch.distributed.checkpoint.format_utils.dcp_to_torch_save, "
                f"or begin the epoch again with set_epoch({state['epoch']})."
            )
        alone = size and layout["world_size"] == 1 and not layout["replica"]
        if unchecked and (per_world or (out_of_order and not alone)):
            warn(
                f"The state lacks its layout, perhaps because {cause}. If other ranks saved it "
                "with a block shuffle or in_order=False, this epoch repeats or misses samples."
            )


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
