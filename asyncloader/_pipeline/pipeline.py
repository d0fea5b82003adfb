"""The Pipeline."""

import asyncio
import os
import queue
import weakref
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from asyncloader._engine.iterator import BatchIterator
from asyncloader._loader.loader import DataLoader
from asyncloader._order import layout
from asyncloader._order.state_packing import pack
from asyncloader._pipeline import checkpoint
from asyncloader._pipeline.core import PipelineCore
from asyncloader._pipeline.iteration import PipelineIteration
from asyncloader._pipeline.operations import Batch, Call, Operation, To
from asyncloader._pipeline.source import is_ours, is_sequence, is_stateful
from asyncloader._placement.placement import Placement
from asyncloader._steps import skip_policy
from asyncloader._steps.skip_policy import Skip
from asyncloader._util import checks
from asyncloader.datasets._readers import is_indexed
from asyncloader.errors import OptionError, OptionTypeError, StateError


class Pipeline:
    """Steps over any plain or async iterable, or a loader, each a stage with a bounded queue.

    Each method returns a new pipeline and starts nothing. A loop, `async for` or plain, is one
    pass over the source, under the same contracts as a loader's: an error arrives as itself after
    all earlier items, a cancelled wait consumes nothing, and `break` stops the work.
    """

    def __init__(self, source: Iterable[Any] | AsyncIterable[Any]) -> None:
        if isinstance(source, str | os.PathLike) or not isinstance(
            source, Iterable | AsyncIterable
        ):
            hint = " Call it, and pass the result." if callable(source) else ""
            hint = " Pass al.DataLoader(dataset, None)." if is_indexed(source) else hint
            if isinstance(source, asyncio.Queue | queue.Queue | queue.SimpleQueue):
                hint = " Pass a generator that yields what it gets from the queue."
            raise OptionTypeError(
                f"A pipeline's source is an iterable of items, not a {type(source).__name__}.{hint}"
            )
        self._core = PipelineCore(source, ())
        weakref.finalize(self, self._core.abandon)

    def map(
        self,
        function: Callable[[Any], Any],
        *,
        concurrency: int = 1,
        in_order: bool = True,
        on_error: Skip | None = None,
    ) -> "Pipeline":
        """Replace each item with the function's result. Plain functions run on threads.

        `concurrency` calls run at once. With `in_order=False` a result goes on when it is ready.
        `on_error=al.Skip()` logs and drops an item that the function fails on.
        """
        if (skip := skip_policy.checked(on_error)) and skip.replace:
            raise OptionError("A pipeline has no other item to draw. Leave out replace=True.")
        return self._calling("map", function, concurrency, checks.flag("in_order", in_order), skip)

    def filter(self, predicate: Callable[[Any], Any], *, concurrency: int = 1) -> "Pipeline":
        """Keep the items for which the predicate is true."""
        return self._calling("filter", predicate, concurrency, True)

    def batch(
        self,
        size: int,
        *,
        max_delay: float | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
    ) -> "Pipeline":
        """Collate `size` items, or as many as came within `max_delay` seconds of the first.

        `drop_last` leaves out a batch that the source's end cuts short.
        """
        if collate_fn is not None:
            checks.function("collate_fn", collate_fn)
        operation = Batch(
            checks.integer("size", size, minimum=1),
            None if max_delay is None else checks.seconds("max_delay", max_delay),
            checks.flag("drop_last", drop_last),
            collate_fn,
            Placement(),
        )
        return self._with(*self._core.operations, operation)

    def to(self, device: Any = None, *, dtype: Any = None, backend: Any = None) -> "Pipeline":
        """Place each item's arrays, as the loader's options of these names do."""
        placement = Placement(dtype=dtype, device=device, backend=backend)
        *earlier, last = self._core.operations or (None,)
        if isinstance(last, Batch) and not last.placement.has_options:
            return self._with(*filter(None, earlier), replace(last, placement=placement))
        return self._with(*self._core.operations, To(placement))

    def _calling(
        self, name: str, function: Any, concurrency: int, in_order: bool, skip: Skip | None = None
    ) -> "Pipeline":
        checks.function(name, function)
        width = checks.integer("concurrency", concurrency, minimum=1)
        return self._with(
            *self._core.operations, Call(function, width, in_order, name == "filter", skip)
        )

    def _with(self, *operations: Operation) -> "Pipeline":
        longer = Pipeline(self._core.source)
        longer._core.operations = operations
        return longer

    def __aiter__(self) -> BatchIterator:
        return BatchIterator(self, PipelineIteration(self._core))

    def __iter__(self) -> BatchIterator:
        return BatchIterator(self, PipelineIteration(self._core))

    def state_dict(self) -> dict[str, Any]:
        """The place after the items that left the last stage, so work in flight is not lost."""
        self._check_traceable()
        return self._packed(self._present_state())

    def _present_state(self) -> dict[str, Any]:
        return self._dump(self._core.checkpoint or self._core.next_checkpoint())

    def _upcoming_state(self) -> dict[str, Any]:
        return self._dump(self._core.next_checkpoint())

    def _dump(self, place: checkpoint.Checkpoint) -> dict[str, Any]:
        """The unpacked state, with the part of the layout that it needs."""
        state = place.dump(in_order=self._keeps_order())
        keys: tuple[str, ...] = ()
        if self._is_per_rank() and (state["position"] or self._core.is_stream):
            keys = layout.RANK_KEYS
        # The items' numbers depend on the source's batches, and so does each rank's share.
        if state["done"] or (keys and self._source_layout.get("world_size", 1) > 1):
            keys = (*layout.STEP_KEYS, "source_batch_sizes")
        return state | {"layout": layout.select(self._source_layout, keys)}

    def _packed(self, state: dict[str, Any]) -> dict[str, Any]:
        core = self._core
        visible = layout.select(state, ("position", "done", "source"))
        details = layout.select(state, ("layout",))
        if core.is_stream:
            details |= layout.select(state, ("source", "began"))
            visible["source"] = core.source_placeholders()
        elif is_ours(core.source):
            visible["source"] = core.source._packed(state["source"])
        ranks = self._source_layout
        if (ranks.get("world_size", 1) > 1 or ranks["replica"]) and self._is_per_rank():
            # The visible ones may come from other ranks.
            details |= layout.select(state, ("position", "done", "source"))
        return {"version": pack(details), **visible}

    def _is_per_rank(self) -> bool:
        """Whether ranks that have delivered equally many items may be at different places."""
        source = self._core.source
        return (
            self._core.is_stream
            or (isinstance(source, Pipeline) and source._is_per_rank())
            or any(
                (isinstance(op, Call) and (op.filters or op.skip or not op.in_order))
                or (isinstance(op, Batch) and op.max_delay is not None)
                for op in self._core.operations
            )
        )

    @cached_property
    def _source_layout(self) -> layout.Layout:
        source = self._core.source
        return source._layout() if is_ours(source) else {"replica": layout.process_replica()}

    def _layout(self) -> layout.Layout:
        """That of the items that it gives to another pipeline."""
        earlier = self._source_layout.get("source_batch_sizes", [])
        sizes = [op.size for op in self._core.operations if isinstance(op, Batch)]
        return self._source_layout | {"source_batch_sizes": earlier + sizes}

    def _check_traceable(self) -> None:
        source = self._core.source
        if not self._keeps_order() and not _repeats_its_order(source):
            raise StateError(
                "The source's items depend on timing (it has in_order=False or max_delay), so "
                "those that left a map with in_order=False cannot be told apart on a resume. "
                "Keep the map in order."
            )
        if isinstance(source, Pipeline):
            source._check_traceable()

    def _reads_loader(self) -> bool:
        source = self._core.source
        return source._reads_loader() if isinstance(source, Pipeline) else is_ours(source)

    def _gpus(self) -> set[int]:
        return self._core.gpus()

    def _keeps_order(self) -> bool:
        return all(op.in_order for op in self._core.operations if isinstance(op, Call))

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next loop yield what was still to come.

        The source must be a loader, a sequence, or have `state_dict` and `load_state_dict`. With
        a loader, a list of the states of all ranks resumes on another layout, as it does there.
        """
        if isinstance(state, list | tuple):
            state = checkpoint.joined(state, from_loader=self._reads_loader())
        (source_state, position, done, began), needed = checkpoint.parse(state)
        core, kind = self._core, type(self._core.source).__name__
        stateful = is_stateful(core.source)
        if stateful != (source_state is not None):
            had = "had no" if stateful else "had a"
            raise StateError(f"The state's source {had} state of its own, unlike this {kind}.")
        if not stateful and (position or done):
            if not is_sequence(core.source):
                raise StateError(
                    f"The state was saved within a pass, and {kind} has no state_dict and "
                    "load_state_dict to go back there with."
                )
            if (reach := done[-1].stop if done else position) > len(core.source):
                raise StateError(
                    f"The state is at item {reach}, but the source has {len(core.source)}."
                )
        cause = "a stream, a filter, Skip, max_delay or in_order=False"
        layout.check(
            needed, self._source_layout, "pipeline", cause, merges=self._reads_loader() and not done
        )
        if is_ours(core.source):
            core.source.load_state_dict(source_state)  # the last that may refuse
            source_state = core.source._upcoming_state()
        core.end("load_state_dict() was called")
        core.restored, core.checkpoint = (source_state, position, done, began), None

    def close(self) -> None:
        """End every task and thread, also those of a source that is a loader or a pipeline."""
        self._core.end("the pipeline was closed")
        self._core.executors.close(self._core.release)
        if isinstance(source := self._core.source, DataLoader | Pipeline):
            source.close()

    async def aclose(self) -> None:
        """`close` that does not block the loop. Safe to call from a cancelled task."""
        self._core.end("the pipeline was closed")
        try:
            await self._core.executors.aclose(self._core.release)
        finally:
            if isinstance(source := self._core.source, DataLoader | Pipeline):
                await source.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        source = f"Pipeline({type(self._core.source).__name__})"
        return ".".join([source, *map(str, self._core.operations)])


def _repeats_its_order(source: Any) -> bool:
    if isinstance(source, Pipeline):
        timed = any(
            isinstance(op, Batch) and op.max_delay is not None for op in source._core.operations
        )
        return not timed and source._keeps_order() and _repeats_its_order(source._core.source)
    return not isinstance(source, DataLoader) or source.options.in_order
