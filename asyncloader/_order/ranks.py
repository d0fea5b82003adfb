"""Checks on the states of all ranks of a job."""

from collections.abc import Sequence

from asyncloader._order.base import Position
from asyncloader.errors import StateError


def check_same_step(starts: Sequence[Position]) -> None:
    """Refuse the ranks' positions unless all lie after the same steps, and after no others."""
    first = starts[0]
    for rank, start in enumerate(starts):
        if start.done:
            raise StateError(
                f"Rank {rank} had delivered batches out of order (in_order=False), which this "
                "order can only pass over with the same world_size, batch_size and uneven."
            )
        if (start.epoch, start.position) != (first.epoch, first.position):
            raise StateError(
                f"The ranks saved at different steps: {_place(0, first)}, but "
                f"{_place(rank, start)}. This order can only go on with another layout from one "
                "step. Save after the same step on every rank."
            )


def _place(rank: int, start: Position) -> str:
    return f"rank {rank} after {start.batches} batches of epoch {start.epoch}"
