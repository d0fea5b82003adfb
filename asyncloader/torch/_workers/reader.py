"""One epoch of a worker's copy of the dataset, and where that worker is in it."""

import contextlib
import itertools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from asyncloader._order import third_party
from asyncloader._util.exceptions import summary
from asyncloader.torch._sources import fetch
from asyncloader.torch._workers import draws
from asyncloader.torch._workers.draws import Draws


class Snapshot(NamedTuple):
    """What a worker reports with each batch."""

    draws: Draws
    states: bytes | str | None  # the pickled `Resume.states`, or why there are none
    has_ended: bool
    needs_replay: bool  # it reads a stream that has no `state_dict`
    has_raised: bool  # its stream has one, has raised, and has given no sample since


class Resume(NamedTuple):
    """Where a new worker goes on. It restores the draws and states, and then replays."""

    draws: Draws | None = None
    states: dict[str, Any] | None = None  # under "dataset" and "iterator"
    is_within: bool = False  # whether those date from after the stream's `__iter__` was called
    has_ended: bool = False
    replay: int = 0  # batches


class Reader:
    """Reads samples as torch's fetchers do."""

    def __init__(
        self, dataset: Any, is_stream: bool, batch_size: int | None, drop_last: bool
    ) -> None:
        """Of an indexed dataset, `batch_size` only says whether keys come in batches."""
        self._dataset, self._is_stream = dataset, is_stream
        self._batch_size, self._drop_last = batch_size, drop_last
        self._stateful = {"dataset": dataset} if _is_stateful(dataset) else {}
        self._recorder = draws.DrawRecorder()
        self.has_loaded = False
        self._has_raised = False
        self._may_start_at_end = False  # as in `KeySource`
        self.has_ended = False
        self.count = 0  # of the samples that were read last

    def start(self, resume: Resume, collate: Callable[[Any], object], *, after_load: bool) -> None:
        """`after_load` says that the dataset was given a state in the epoch before."""
        is_between = resume.has_ended or not resume.is_within
        if not (is_between and third_party.starts_from_epoch(self._dataset)):
            self._load("dataset", resume)
        if resume.draws and not resume.is_within:
            draws.restore(resume.draws)
        if self._is_stream:
            self._open()
            self._load("iterator", resume)
            self._may_start_at_end = after_load or (self.has_loaded and not resume.is_within)
        if resume.draws and resume.is_within:
            draws.restore(resume.draws)
        for _ in range(resume.replay):
            with contextlib.suppress(Exception):  # the earlier run has raised it
                collate(self.read(None))
        self.has_ended |= resume.has_ended

    def read(self, keys: Any) -> Any:
        """What `collate_fn` is given. At a stream's end this raises StopIteration."""
        size = self._batch_size
        if not self._is_stream:
            self.count = len(keys) if size and hasattr(keys, "__len__") else 1
            return fetch(self._dataset, keys, size is not None)
        if self.has_ended:
            raise StopIteration
        may_restart, self._may_start_at_end = self._may_start_at_end, False
        try:
            # Slicing the iterator itself would call its `__iter__`, which may start it again.
            samples = list(map(next, itertools.repeat(self._iterator, size or 1)))
        except Exception:
            self._has_raised = bool(self._stateful)
            raise
        if may_restart and not samples:
            self._open()
            return self.read(keys)
        self.count, self.has_ended = len(samples), len(samples) < (size or 1)
        if samples:
            self._has_raised = False
        if self.has_ended and (self._drop_last or not samples):
            raise StopIteration
        return samples if size else samples[0]

    def snapshot(self) -> Snapshot:
        states: bytes | str | None = None
        if self._stateful:
            try:
                states = pickle.dumps({k: v.state_dict() for k, v in self._stateful.items()}, 5)
            except Exception as error:  # only a program that asks for the state must see this
                states = summary(error)
        needs_replay = self._is_stream and not self._stateful
        flags = self.has_ended, needs_replay, self._has_raised
        return Snapshot(self._recorder.changes(), states, *flags)

    def finish(self) -> None:
        """Before the same dataset is read again."""
        if self.has_loaded:
            third_party.forget_loaded_state(self._dataset)

    def _open(self) -> None:
        self._iterator = iter(self._dataset)
        if third_party.iterator_has_state(self._dataset, self._iterator):
            self._stateful["iterator"] = self._iterator

    def _load(self, name: str, resume: Resume) -> None:
        if resume.states and name in resume.states:
            owner = self._dataset if name == "dataset" else self._iterator
            owner.load_state_dict(resume.states[name])
            self.has_loaded = True


def _is_stateful(thing: Any) -> bool:
    with contextlib.suppress(Exception):  # its own __getattr__ may raise anything
        return third_party.has_state(thing)
    return False
