"""The workers' part of a state: where each one was when it made its last delivered batch."""

import pickle
from typing import Any, NamedTuple

import numpy as np

from asyncloader._util.exceptions import warn
from asyncloader.errors import StateError
from asyncloader.torch._keys import OTHER_RANKS_STREAM
from asyncloader.torch._position import Position
from asyncloader.torch._workers.draws import Draws
from asyncloader.torch._workers.reader import Resume, Snapshot


class _Mark(NamedTuple):
    """One worker. It is stored as a plain tuple, so new fields go last."""

    draws: Draws | None = None  # None while they are as seeded
    states: dict[str, Any] | None = None
    taken: int = 0  # batches and errors, in this epoch
    has_ended: bool = False
    needs_replay: bool = False
    first_draws: Draws | None = None  # as this epoch began, if a replay may need them


class Progress:
    """Keeps `position.workers` up to date for one epoch."""

    def __init__(self, position: Position, count: int, *, is_stream: bool) -> None:
        self._position, self._is_stream = position, is_stream
        saved = position.workers or {"marks": [()] * count, "turn": 0}
        marks = [_Mark(*mark) for mark in saved["marks"]]
        self.turn: int = saved["turn"] if position.resumed else 0  # whose batch is due
        # Workers whose stream the loop before left unfinished, and that have given nothing since.
        self._cut = set(saved.get("cut", ()))
        if not position.resumed:
            if is_stream and position.workers:
                self._cut = {worker for worker, mark in enumerate(marks) if not mark.has_ended}
            marks = [self._fresh(mark.draws, mark.states) for mark in marks]
        elif any(marks[worker].states for worker in self._cut):
            warn(
                "The state was saved after a break, before each persistent worker had begun the "
                "stream again. If the stream starts over in each epoch, this resume misses some "
                "of its first samples. Load a later state."
            )
        if not position.same_rank:
            if is_stream and position.resumed and any(mark.states for mark in marks):
                raise StateError(OTHER_RANKS_STREAM)
            marks = [mark._replace(draws=None, first_draws=None) for mark in marks]
            if is_stream:
                marks = [mark._replace(states=None, has_ended=False) for mark in marks]
            entropy = [position.base_seed, position.rank, position.batches]
            (seed,) = np.random.SeedSequence(entropy).generate_state(1, "u8")
            position.base_seed = int(seed) >> 2
        self._marks = marks
        self._raised = set(saved.get("raised", ()))  # workers, as in `Snapshot.has_raised`
        self._publish()

    def resume(self, worker: int) -> Resume:
        """What a new worker needs to go on."""
        mark = self._marks[worker]
        if mark.needs_replay and not mark.has_ended:
            return Resume(mark.first_draws, replay=mark.taken)
        return Resume(mark.draws, mark.states, mark.taken > 0, mark.has_ended)

    def restart(self, worker: int, snapshot: Snapshot) -> None:
        """A persistent worker begins an epoch. It may have run ahead in the one before."""
        self._marks[worker] = self._fresh(snapshot.draws, _states(snapshot))
        self._publish()

    def advance(self, worker: int, snapshot: Snapshot | None) -> None:
        """That worker's batch, its error or the end of its stream has reached the consumer."""
        self.turn = (worker + 1) % len(self._marks)
        if snapshot is not None:
            mark = self._marks[worker]
            draws: Any = snapshot.draws
            if mark.draws:
                draws = tuple(new or old for new, old in zip(draws, mark.draws, strict=True))
            (self._raised.add if snapshot.has_raised else self._raised.discard)(worker)
            self._cut.discard(worker)
            flags = snapshot.has_ended, snapshot.needs_replay
            self._marks[worker] = _Mark(
                draws, _states(snapshot), mark.taken + 1, *flags, mark.first_draws
            )
        self._publish()

    def _fresh(self, draws: Draws | None, states: dict[str, Any] | None) -> _Mark:
        states = {name: state for name, state in (states or {}).items() if name != "iterator"}
        return _Mark(draws, states or None, first_draws=draws if self._is_stream else None)

    def _publish(self) -> None:
        saved = {"marks": list(map(tuple, self._marks)), "turn": self.turn}
        doubts = {"raised": sorted(self._raised), "cut": sorted(self._cut)}
        self._position.workers = saved | {key: found for key, found in doubts.items() if found}


def _states(snapshot: Snapshot) -> dict[str, Any] | None:
    if isinstance(snapshot.states, str):
        return {"failure": _Unsaved(snapshot.states)}
    return pickle.loads(snapshot.states) if snapshot.states else None


class _Unsaved:
    """Stands for a state that a worker could not give. Only an attempt to save it fails."""

    def __init__(self, cause: str) -> None:
        self._cause = cause

    def __deepcopy__(self, memo: object) -> None:
        raise StateError(
            f"The dataset's state_dict() failed in a worker, or cannot be pickled ({self._cause})."
        )
