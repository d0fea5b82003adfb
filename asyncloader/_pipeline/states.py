"""Saving a pipeline's place as a state, and going back there."""

from typing import Any

from asyncloader._order import layout
from asyncloader._order.state_packing import VERSION, pack
from asyncloader._pipeline import state_format
from asyncloader._pipeline.checkpoint import Checkpoint
from asyncloader._pipeline.core import PipelineCore, new_seed
from asyncloader._pipeline.items import origin
from asyncloader._pipeline.operations import Batch, Call, FlatMap, Operation, is_timed, is_unordered
from asyncloader._pipeline.source import is_ours, is_sequence, is_stateful
from asyncloader.errors import StateError


def save(core: PipelineCore) -> dict[str, Any]:
    for nested in core.nesting():
        _check_traceable(nested)
    return _packed(core, dump(core, core.present_checkpoint()), with_seed=False)


def dump(core: PipelineCore, place: Checkpoint) -> dict[str, Any]:
    """The unpacked state, with the part of the layout that it needs."""
    state = place.dump(in_order=_keeps_order(core))
    keys: tuple[str, ...] = ()
    if is_ours(core.source):
        state["epoch"] = state["source"]["epoch"]
    else:
        state["seed"] = core.own_seed
    if _is_per_rank(core) and (state["position"] or state["pieces"] or core.is_stream):
        keys = layout.RANK_KEYS
    # The items' numbers depend on the source's batches, and so does each rank's share.
    if state["done"] or state["pieces"] or (keys and core.source_layout.get("world_size", 1) > 1):
        keys = (*layout.STEP_KEYS, "source_batch_sizes")
    return state | {"layout": layout.select(core.source_layout, keys)}


def load(core: PipelineCore, state: Any) -> None:
    if isinstance(state, list | tuple):
        state = state_format.joined(state, from_loader=_reads_loader(core))
    place, needed, seed = state_format.parse(state)
    source_state, position, done, _, pieces, _ = place
    kind = type(core.source).__name__
    if pieces and not _has_flat_map(core):
        raise StateError("The state was saved inside a flat_map, and this pipeline has none.")
    stateful = is_stateful(core.source)
    if stateful != (source_state is not None):
        had = "had no" if stateful else "had a"
        raise StateError(f"The state's source {had} state of its own, unlike this {kind}.")
    if not stateful and (position or done or pieces):
        if not is_sequence(core.source):
            raise StateError(
                f"The state was saved within a pass, and {kind} has no state_dict and "
                "load_state_dict to go back there with."
            )
        ends = [position, *(r.stop for r in done), *(origin(ids[-1]) + 1 for ids in pieces)]
        if (reach := max(ends)) > len(core.source):
            raise StateError(
                f"The state is at item {reach}, but the source has {len(core.source)}."
            )
    cause = "a stream, a filter, flat_map, Skip, max_delay or in_order=False"
    merges = _reads_loader(core) and not (done or pieces)
    layout.check(needed, core.source_layout, "pipeline", cause, merges=merges)
    if is_ours(core.source):
        core.source.load_state_dict(source_state)  # the last that may refuse
        source_state = core.source._upcoming_state()
    core.end("load_state_dict() was called")
    core.restored, core.checkpoint = place._replace(source_state=source_state), None
    core.own_seed = new_seed() if seed is None else seed


def _packed(core: PipelineCore, state: dict[str, Any], *, with_seed: bool) -> dict[str, Any]:
    with_seed |= _has_flat_map(core)  # which must make the same pieces again
    visible = layout.select(state, ("position", "done", "source"))
    details = layout.select(state, ("layout",))
    if core.is_stream:
        details |= layout.select(state, ("source", "began"))
        visible["source"] = core.source_placeholders()
    elif core.inner:
        visible["source"] = _packed(core.inner, state["source"], with_seed=with_seed)
    elif is_ours(core.source):
        visible["source"] = core.source._packed(state["source"])
    ranks = core.source_layout
    if (ranks.get("world_size", 1) > 1 or ranks["replica"]) and _is_per_rank(core):
        # The visible ones may come from other ranks.
        details |= layout.select(state, ("position", "done", "source"))
    added = {"pieces": state["pieces"]} if state["pieces"] else {}
    if with_seed and "seed" in state:
        added |= layout.select(state, ("seed", "epoch"))
    version = state_format.PIECES_VERSION if added else VERSION
    return {"version": pack(details | added, version), **visible}


def _check_traceable(core: PipelineCore) -> None:
    alike, overtaken = _source_repeats_its_order(core), False
    if not alike and not _keeps_order(core):
        raise StateError(
            "The source's items depend on timing (it has in_order=False or max_delay), so "
            "those that left a map with in_order=False cannot be told apart on a resume. "
            "Keep the map in order."
        )
    for op in core.operations:
        overtaken |= is_unordered(op)
        if is_timed(op) or (overtaken and isinstance(op, Batch)):
            alike = False
        if isinstance(op, FlatMap) and not alike:
            raise StateError(
                f"What reaches {op} depends on timing, so a resume could not find its place "
                "there. Before it, keep the source in order, and give a batch no max_delay and "
                "no items from a map with in_order=False."
            )


def _source_repeats_its_order(core: PipelineCore) -> bool:
    nesting = core.nesting()
    if any(is_timed(op) or is_unordered(op) for inner in nesting[1:] for op in inner.operations):
        return False
    return not _reads_loader(core) or nesting[-1].source.options.in_order


def _is_per_rank(core: PipelineCore) -> bool:
    """Whether ranks that have delivered equally many items may be at different places."""
    return any(
        nested.is_stream or any(map(_drifts, nested.operations)) for nested in core.nesting()
    )


def _drifts(op: Operation) -> bool:
    drops = isinstance(op, Call) and bool(op.filters or op.skip)
    return drops or is_unordered(op) or is_timed(op) or isinstance(op, FlatMap)


def _reads_loader(core: PipelineCore) -> bool:
    return is_ours(core.nesting()[-1].source)


def _keeps_order(core: PipelineCore) -> bool:
    return not any(map(is_unordered, core.operations))


def _has_flat_map(core: PipelineCore) -> bool:
    return any(isinstance(op, FlatMap) for op in core.operations)
