"""A pipeline's long-lived parts. They hold no reference to it, so dropping it ends them."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

from asyncloader._engine.executors import Executors
from asyncloader._engine.iteration import Iteration
from asyncloader._order.state_packing import placeholders
from asyncloader._pipeline.checkpoint import Checkpoint, Place
from asyncloader._pipeline.operations import Operation
from asyncloader._pipeline.source import is_ours, is_stateful, next_pass_state, progress
from asyncloader._placement.placement import Placement


class PipelineCore:
    def __init__(self, source: Any, operations: Sequence[Operation]) -> None:
        self.source = source
        self.operations = operations
        self.executors = Executors()
        self.current: Iteration | None = None
        self.restored: Place | None = None  # by load_state_dict, for the next loop
        self.checkpoint: Checkpoint | None = None  # of the latest loop, unless that came to its end
        self.used = False
        self.is_stream = is_stateful(source) and not is_ours(source)  # a user's, with a state
        self._placeholders: list[Any] = []  # holds `source_placeholders()` once they are known

    def source_placeholders(self) -> Any:
        """The keys of a stream's state before its first pass, which every stored state shows."""
        if not self._placeholders:
            self._placeholders = [None]
            with contextlib.suppress(Exception):  # some have a state only while being iterated
                self._placeholders = [placeholders(self.source.state_dict())]
        return placeholders(self._placeholders[0])

    def next_checkpoint(self) -> Checkpoint:
        """The place where a new loop would begin."""
        if not is_ours(self.source):
            checkpoint = Checkpoint(*self.restored or [next_pass_state(self.source)])
            if self.is_stream:
                self.source_placeholders()
                checkpoint.watched = f"source {type(self.source).__name__}"
            return checkpoint
        source_state = next_pass_state(self.source)
        if self.restored:
            loaded, position, done, _ = self.restored
            # The loader may have been moved since, by set_epoch() for one.
            if (progress(loaded), loaded.get("epoch")) == (
                progress(source_state),
                source_state.get("epoch"),
            ):
                return Checkpoint(source_state, position, done)
        return Checkpoint(source_state)

    def end(self, reason: str) -> None:
        if current := self.current:
            current.stop(reason)
            self.current = None

    def release(self) -> list[threading.Thread]:
        return [thread for placement in self._placements() for thread in placement.release()]

    def abandon(self) -> None:
        self.end("the pipeline was dropped")
        self.executors.dismiss()
        if self.used:  # otherwise the placements are those of a longer pipeline, made from this
            for placement in self._placements():
                placement.abandon()

    def gpus(self) -> set[int]:
        """Those on which an item's arrays may lie."""
        gpus = {index for placement in self._placements() for index in placement.gpus}
        return gpus | self.source._gpus() if is_ours(self.source) else gpus

    def _placements(self) -> list[Placement]:
        return [op.placement for op in self.operations if hasattr(op, "placement")]
