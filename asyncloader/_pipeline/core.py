"""A pipeline's long-lived parts. They hold no reference to it, so dropping it ends them."""

import contextlib
import hashlib
import secrets
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from asyncloader._engine.executors import Executors
from asyncloader._engine.iteration import Iteration
from asyncloader._order import layout
from asyncloader._order.state_packing import placeholders
from asyncloader._pipeline.checkpoint import Checkpoint
from asyncloader._pipeline.operations import Call, Operation
from asyncloader._pipeline.source import is_ours, is_stateful, next_pass_state, progress
from asyncloader._pipeline.state_format import Place
from asyncloader._pipeline.stats import Description, PipelineCounters
from asyncloader._placement.placement import Placement
from asyncloader._stats.report import Stats
from asyncloader._workers.steps import worker_pool

_SOURCE = Description("source", 1, "", "the source is slowest: move its slow work into a map")


def new_seed() -> int:
    """Random, so that pipelines made for each epoch or actor do not all draw the same numbers."""
    return secrets.randbits(53)


class PipelineCore:
    def __init__(
        self, source: Any, operations: Sequence[Operation], max_in_flight: int | None
    ) -> None:
        self.source = source
        inner = source._core if is_ours(source) else None
        self.inner: PipelineCore | None = inner if isinstance(inner, PipelineCore) else None
        self.operations = operations
        self.max_in_flight = max_in_flight
        self.executors = Executors()
        self.pools = {  # by the operation's number. They start their workers on first use.
            number: worker_pool(op.executor, op.concurrency, gpu=None)
            for number, op in enumerate(operations, 1)
            if isinstance(op, Call) and op.executor
        }
        self.counters = PipelineCounters([_SOURCE, *(op.description() for op in operations)])
        self.next_epoch = 0  # of a source that counts none itself
        self.own_seed = new_seed()  # for a source that has none
        self.current: Iteration | None = None
        self.restored: Place | None = None  # by load_state_dict, for the next loop
        self.checkpoint: Checkpoint | None = None  # of the latest loop, unless that came to its end
        self.used = False
        self.is_stream = is_stateful(source) and not is_ours(source)  # a user's, with a state
        self._placeholders: list[Any] = []  # holds `source_placeholders()` once they are known

    @cached_property
    def source_layout(self) -> layout.Layout:
        source = self.source
        return source._layout() if is_ours(source) else {"replica": layout.process_replica()}

    def nesting(self) -> list["PipelineCore"]:
        """This one, that of the pipeline that is its source, and so on."""
        return [self, *self.inner.nesting()] if self.inner else [self]

    def seed(self, number: int) -> int:
        """That of `al.rng()` in one operation. It differs between operations, and between ranks."""
        ranks, nesting = self.source_layout, self.nesting()
        number, first = number + sum(len(inner.operations) for inner in nesting[1:]), nesting[-1]
        seed = first.source.options.seed if is_ours(first.source) else first.own_seed
        rank = ranks["rank"] if ranks.get("world_size", 1) > 1 else (ranks["replica"] or [0])[0]
        digest = hashlib.blake2b(f"{seed} {rank} {number}".encode(), digest_size=7)
        return int.from_bytes(digest.digest())

    def stats(self) -> Stats:
        kernels = (placement.kernel() for placement in self._placements())
        return self.counters.stats(self.max_in_flight, next(kernels, ""))

    def source_placeholders(self) -> Any:
        """The keys of a stream's state before its first pass, which every stored state shows."""
        if not self._placeholders:
            self._placeholders = [None]
            with contextlib.suppress(Exception):  # some have a state only while being iterated
                self._placeholders = [placeholders(self.source.state_dict())]
        return placeholders(self._placeholders[0])

    def present_checkpoint(self) -> Checkpoint:
        return self.checkpoint or self.next_checkpoint()

    def next_checkpoint(self) -> Checkpoint:
        """The place where a new loop would begin."""
        if not is_ours(self.source):
            if self.restored:
                checkpoint = Checkpoint(*self.restored)
            else:
                checkpoint = Checkpoint(next_pass_state(self.source), epoch=self.next_epoch)
            if self.is_stream:
                self.source_placeholders()
                checkpoint.watched = f"source {type(self.source).__name__}"
            return checkpoint
        source_state = next_pass_state(self.source)
        epoch = source_state["epoch"]
        if place := self.restored:
            loaded = place.source_state
            # The loader may have been moved since, by set_epoch() for one.
            if (progress(loaded), loaded["epoch"]) == (progress(source_state), epoch):
                return Checkpoint(*place._replace(source_state=source_state, epoch=epoch))
        return Checkpoint(source_state, epoch=epoch)

    def end(self, reason: str) -> None:
        if current := self.current:
            current.stop(reason)
            self.current = None

    def release(self) -> list[threading.Thread]:
        threads = [thread for pool in self.pools.values() for thread in pool.close()]
        return threads + [t for placement in self._placements() for t in placement.release()]

    def abandon(self) -> None:
        self.end("the pipeline was dropped")
        self.executors.dismiss()
        for pool in self.pools.values():
            pool.dismiss()
        if self.used:  # otherwise the placements are those of a longer pipeline, made from this
            for placement in self._placements():
                placement.abandon()

    def gpus(self) -> set[int]:
        """Those on which an item's arrays may lie."""
        gpus = {index for placement in self._placements() for index in placement.gpus}
        return gpus | self.source._gpus() if is_ours(self.source) else gpus

    def _placements(self) -> list[Placement]:
        return [op.placement for op in self.operations if hasattr(op, "placement")]
