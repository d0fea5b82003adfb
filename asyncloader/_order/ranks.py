"""The states of all ranks of a job: checks on the list, and the steps that each rank has taken."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from asyncloader._order.base import Position
from asyncloader._order.layout import Layout, differences
from asyncloader.errors import StateError

_MAX_STEPS_AHEAD = 200_000  # of all ranks together. Each may add a range to later states.
MAX_RANKS = 2**24


def rank_of(layout: Layout) -> tuple[int, int]:
    """Whose layout it is, and the number of ranks."""
    rank, ranks = layout.get("replica") or (layout["rank"], layout["world_size"])
    return rank, ranks


def shared_part(layout: Layout) -> Layout:
    """What the layouts of a job's ranks have in common."""
    shared = {key: value for key, value in layout.items() if key not in ("rank", "replica")}
    return shared | {"the number of ranks": rank_of(layout)[1]}


def by_rank(states: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sort unpacked states, after checking that they are of one job, and one of each rank."""
    if not states:
        raise StateError("The list of states is empty. Pass the state_dict() of every rank.")
    for number, state in enumerate(states):
        if state["version"] == 1:
            raise StateError(
                f"State {number} of the list has version 1, which does not say who saved it. Load "
                "each rank's state by itself, under the layout that saved it, and save it again."
            )
        if not is_sound(saved_by := state.get("saved_by")):
            raise StateError(f"State {number} of the list is damaged: saved_by is {saved_by!r}.")
        own, first = shared_part(state["saved_by"]), shared_part(states[0]["saved_by"])
        if found := differences(own, dict.fromkeys(own) | first):
            raise StateError(
                f"State {number} of the list, of rank {rank_of(state['saved_by'])[0]}, belongs to "
                f"another job than the first: {found.replace(' here', ' in the first')}."
            )
    counts = Counter(rank_of(state["saved_by"])[0] for state in states)
    ranks = rank_of(states[0]["saved_by"])[1]
    faults = []
    if repeated := sorted(rank for rank, count in counts.items() if count > 1):
        faults.append(f"has {_named(repeated)} more than once")
    if missing := [rank for rank in range(ranks) if rank not in counts]:
        faults.append(f"lacks {_named(missing)}")
    if faults:
        raise StateError(
            f"The list of states {' and '.join(faults)}. It needs one state from each of the "
            f"{ranks} ranks that saved."
        )
    return sorted(states, key=lambda state: rank_of(state["saved_by"]))


def check_same_step(starts: Sequence[Position]) -> None:
    """Refuse the ranks' positions unless all lie after the same steps, and after no others."""
    for rank, start in enumerate(starts):
        if start.done:
            raise StateError(
                f"Rank {rank} had delivered batches out of order (in_order=False), which this "
                "order can only pass over with the same world_size, batch_size and uneven."
            )
    for rank, start in enumerate(starts):
        if (start.epoch, start.position) != (starts[0].epoch, starts[0].position):
            raise too_far_apart(starts, 0, rank)


def too_far_apart(starts: Sequence[Position], *ranks: int) -> StateError:
    first, second = (
        f"rank {rank} after {starts[rank].batches} batches of epoch {starts[rank].epoch}"
        for rank in sorted(ranks)
    )
    return StateError(
        f"The ranks saved at different steps: {first}, but {second}. This order cannot go on from "
        "both. Pass the states of one checkpoint, saved after the same step on every rank."
    )


def steps_ahead(
    starts: Sequence[Position], slowest: int, behind: Sequence[int], per_step: int, total: int
) -> Iterator[tuple[int, int]]:
    """The rank and the first unit of each step that a rank has taken beyond the slowest's position.

    `behind` counts each rank's position in units, of which an epoch has `total`.
    """
    first, low, count = starts[slowest], behind[slowest], 0
    for rank, start in enumerate(starts):
        if start.epoch == first.epoch:
            high = behind[rank]
            fits = (start.remainder, start.parts) == (first.remainder, first.parts)
        else:
            high = total
            fits = start.epoch == first.epoch + 1 and not (start.position or start.done)
        steps = range(low, high, per_step)
        count += len(steps)
        if not fits or (high < total and (high - low) % per_step) or count > _MAX_STEPS_AHEAD:
            raise too_far_apart(starts, slowest, rank)
        yield from ((rank, begin) for begin in steps)
        yield from ((rank, high + step * per_step) for step in start.done)


def is_sound(layout: Any) -> bool:
    """Whether a saved layout has the values that a merge needs."""
    if not isinstance(layout, Mapping):
        return False
    try:
        rank, ranks = rank_of(dict(layout))
        size = 1 if layout["batch_size"] is None else layout["batch_size"]
        return (
            {type(n) for n in (rank, ranks, size, layout["world_size"])} == {int}
            and 0 <= rank < ranks <= MAX_RANKS
            and min(size, layout["world_size"]) > 0
            and layout["uneven"] in (None, "pad", "drop", "exact")
            and type(layout["drop_last"]) is bool
        )
    except (KeyError, TypeError, ValueError):
        return False


def _named(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
