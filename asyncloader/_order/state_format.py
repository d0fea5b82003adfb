"""The stored form of a loader's position. docs/reference/stored-formats.md describes it."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from asyncloader._order import layout as layouts
from asyncloader._order import ranks
from asyncloader._order.base import Order, Position
from asyncloader._order.layout import RANK_KEYS, STEP_KEYS, Layout, differences, select
from asyncloader._order.state_packing import MERGED_VERSION, VERSION, pack, placeholders
from asyncloader._order.state_values import (
    COUNTS,
    VISIBLE,
    checked,
    done_in,
    ranges_of,
    remainder_in,
)
from asyncloader._util.exceptions import warn
from asyncloader.errors import StateError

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
            state["done"] = ranges_of(start.done)
        if start.skipped:
            state["skipped"] = start.skipped
        if start.remainder:
            state["remainder"] = [list(span) for span in start.remainder.ranges]
        if parts := start.parts or self._order.parts:
            state["parts"] = parts
        if start.remainder or parts:
            state["version"] = MERGED_VERSION
        return state

    def packed(self, state: dict[str, Any]) -> dict[str, Any]:
        """What `state_dict()` returns for a state from `dump`."""
        details = {key: state[key] for key in state if key not in ("version", *VISIBLE)}
        if state["mark"] or "rank" in self._needed or "remainder" in state:
            details |= select(state, COUNTS)  # the visible ones may come from other ranks
        stored = {
            "version": pack(details, state["version"]),
            **copy.deepcopy(select(state, VISIBLE)),
        }
        if fresh := self._order.fresh_state():
            if layout := select(self._needed, _VERSION_1_LAYOUT):
                stored["layout"] = placeholders(layout)
            stored["mark"] = placeholders(fresh)
        return stored

    def load(self, state: Any, identity: dict[str, Any]) -> Position:
        """Return the position in a state, or in a list of all ranks' states, after checking it."""
        if isinstance(state, list | tuple):
            return self._load_all(state, identity)
        state = checked(state)
        start = self._position_in(state, identity)
        cause = "a stream, a block shuffle or in_order=False"
        needed = state.get("layout", {})
        layouts.check(needed, self.layout, "loader", cause, merges=self._order.merges)
        if state.get("done") and self.layout["in_order"]:
            advice = f" {layouts.LIST_ADVICE}" * self._order.merges
            raise StateError(
                f"The state was saved with in_order=False, but here in_order=True.{advice}"
            )
        if state["version"] == 1 and (start.position or start.batches):
            self._check_lost_keys(state)
        self._order.check_resumable(start)
        return start

    def completed(self, own: Any, others: Iterable[Any]) -> Any:
        """For a framework: `own`, or the list of all ranks' states if only that can serve.

        `others` is read no further than needed, and may repeat a rank.
        """
        order, saved_by = self._order, checked(own).get("saved_by")
        if not (order.merges and saved_by and ranks.is_sound(saved_by)) or saved_by == self.layout:
            return own
        if saved_by["in_order"] and not (order.per_rank or order.per_world):
            return own
        found = {}
        for state in others:
            if ranks.is_sound(layout := checked(state).get("saved_by", {})):
                found[ranks.rank_of(layout)] = state
            if len(found) == ranks.rank_of(saved_by)[1]:
                return list(found.values())
        return own

    def _load_all(self, states: Sequence[Any], identity: dict[str, Any]) -> Position:
        unpacked = []
        for number, state in enumerate(states):
            with _naming(f"State {number} of the list"):
                unpacked.append(checked(state))
        states, starts = ranks.by_rank(unpacked), []
        saved_by = states[0]["saved_by"]
        if "world_size" in identity["order"]:
            identity = identity | {"order": identity["order"] | select(saved_by, ("world_size",))}
        for rank, state in enumerate(states):
            with _naming(f"The state of rank {rank}"):
                starts.append(self._position_in(state, identity))
        rank, count = ranks.rank_of(self.layout)
        merges = self._order.merges and not saved_by.get("replica")
        if ranks.shared_part(saved_by) == ranks.shared_part(self.layout):
            same_step = len({(start.epoch, start.batches) for start in starts}) == 1
            if same_step or not merges or saved_by["uneven"] == "exact":
                return self.load(states[rank], identity)
        if merges:
            start = self._order.merge(starts, saved_by)
            self._order.check_resumable(start)
            return start
        if not self._order.per_rank:
            ranks.check_same_step(starts)
            if not (self._order.merges or saved_by.get("replica")):
                self._order.check_resumable(starts[0])
                return starts[0]
        elif count != len(states) and any(state["layout"] for state in states):
            raise StateError(
                f"The states were saved by {len(states)} ranks, and this job has {count}. Only "
                "the stream itself knows its place, so it needs the same world_size. A "
                "JSONLStream with a shard, or an indexed dataset, resumes on any."
            )
        return self.load(states[rank % len(states)], identity)

    def _position_in(self, state: dict[str, Any], identity: dict[str, Any]) -> Position:
        """The position in a checked state, which must be of this order but may be of any layout."""
        if found := differences(state, select(identity, ("seed", "length"))):
            raise StateError(f"The state belongs to another loader: {found}.")
        source = copy.deepcopy(dict(state["mark"])) if state.get("mark") else None
        epoch, position, batches = (state[key] for key in COUNTS)
        done, skipped, parts = done_in(state), state.get("skipped", 0), state.get("parts", 0)
        start = Position(
            epoch, position, batches, source, done, skipped, remainder_in(state), parts
        )
        reach = epoch, self._reach(start, state.get("saved_by"))
        saved = self._order.identity_until(state["order"], *reach)
        order = dict.fromkeys(saved) | dict(self._order.identity_until(identity["order"], *reach))
        if found := differences(saved, order, "order "):
            # The partitions decide other parts of the order, which would only hide the cause.
            cause = differences(saved, select(order, ("partitions",)), "order ") or found
            message = f"The state belongs to another order (shuffle or sampler): {cause}."
            only_ranks = found == differences(saved, select(order, ("world_size",)), "order ")
            raise StateError(f"{message} {layouts.LIST_ADVICE}" if only_ranks else message)
        return start

    def _reach(self, start: Position, saved_by: Any) -> int:
        """A position before which lies every sample that was delivered."""
        reach, order = start.position, self._order
        if start.done:
            per_step = order.splitter.per_step
            if ranks.is_sound(saved_by):
                per_step = (saved_by["batch_size"] or 1) * saved_by["world_size"]
            reach += (max(start.done) + 1) * per_step
        if start.remainder or (start.parts and reach):
            reach = max(reach, order.reach(start.remainder))
        return reach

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


@contextlib.contextmanager
def _naming(which: str) -> Iterator[None]:
    try:
        yield
    except StateError as error:
        raise StateError(f"{which} is refused. {error}") from None
