"""The Pipeline."""

import asyncio
import os
import queue
import weakref
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from asyncloader._engine.iterator import BatchIterator
from asyncloader._loader.loader import DataLoader
from asyncloader._order.layout import Layout
from asyncloader._pipeline import states
from asyncloader._pipeline.core import PipelineCore
from asyncloader._pipeline.iteration import PipelineIteration
from asyncloader._pipeline.limit import check_limit
from asyncloader._pipeline.operations import Batch, Call, FlatMap, Operation, To, batch_sizes
from asyncloader._placement.placement import Placement
from asyncloader._stats.report import Stats
from asyncloader._steps import skip_policy
from asyncloader._steps.skip_policy import Skip
from asyncloader._util import checks
from asyncloader._util.closeable import Closeable
from asyncloader.datasets._readers import is_indexed
from asyncloader.errors import OptionError, OptionTypeError


class Pipeline(Closeable):
    """Runs a chain of steps over the items of a source. All steps work at the same time.

    The methods that add a step return a new pipeline and start nothing. Each loop, `async for` or
    plain, is one pass over the source.

    Args:
        source: A plain or async iterable, a loader, or another pipeline.
        max_in_flight: The most items that may have been taken from the source and not yet
            delivered. An item that you receive keeps its place until you ask for the next. The
            limit must allow enough items to fill a batch.
    """

    def __init__(
        self, source: Iterable[Any] | AsyncIterable[Any], max_in_flight: int | None = None
    ) -> None:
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
        if max_in_flight is not None:
            max_in_flight = checks.integer("max_in_flight", max_in_flight, minimum=1)
        self._set_core(PipelineCore(source, (), max_in_flight))

    def _set_core(self, core: PipelineCore) -> None:
        self._core = core
        weakref.finalize(self, self._core.abandon)

    def map(
        self,
        function: Callable[[Any], Any],
        *,
        concurrency: int = 1,
        in_order: bool = True,
        on_error: Skip | None = None,
        executor: Literal["thread", "process", "fork"] | None = None,
    ) -> "Pipeline":
        """Replace each item with the function's result.

        Args:
            function: A plain function runs on threads, and an `async def` on the event loop.
            concurrency: How many calls run at once.
            in_order: If false, a result goes on as soon as it is ready.
            on_error: With `al.Skip()`, an item that the function fails on is logged and dropped.
                Each `map` has its own `max_errors` for a pass, and `replace=True` is refused.
            executor: With `"process"` or `"fork"`, the function runs in `concurrency` worker
                processes, which start as the loader's do.
        """
        if (skip := skip_policy.checked(on_error)) and skip.replace:
            raise OptionError("A pipeline has no other item to draw. Leave out replace=True.")
        if executor not in (None, "thread", "process", "fork"):
            raise OptionError(
                f'A map\'s executor must be "thread", "process", "fork" or None, not {executor!r}.'
            )
        operation = Call(
            function,
            _checked_call("map", function, concurrency),
            checks.flag("in_order", in_order),
            skip=skip,
            executor=None if executor == "thread" else executor,
        )
        return self._with(*self._core.operations, operation)

    def flat_map(self, function: Callable[[Any], Any], *, concurrency: int = 1) -> "Pipeline":
        """Replace each item with the items of the iterable that the function returns.

        The iterable may be plain or async, and may be endless. Up to `concurrency` iterables are
        open at once, and each is read up to 16 items ahead. Their items keep their order: all of
        the first iterable's come before any of the second's.
        """
        width = _checked_call("flat_map", function, concurrency)
        return self._with(*self._core.operations, FlatMap(function, width))

    def filter(self, predicate: Callable[[Any], Any], *, concurrency: int = 1) -> "Pipeline":
        """Keep the items for which the predicate is true. It runs as a `map`'s function does."""
        width = _checked_call("filter", predicate, concurrency)
        return self._with(*self._core.operations, Call(predicate, width, filters=True))

    def batch(
        self,
        size: int,
        *,
        max_delay: float | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
    ) -> "Pipeline":
        """Collate `size` items, or as many as came within `max_delay` seconds of the first.

        Items that are already waiting always join the batch, even with `max_delay=0`. `drop_last`
        leaves out a batch that the source's end or an error cuts short, but not one that the delay
        cuts short.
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
        """Convert and move each item's arrays, as the loader's options of these names do.

        Put it right after `batch`, so that each item is copied only once.
        """
        placement = Placement(dtype=dtype, device=device, backend=backend)
        *earlier, last = self._core.operations or (None,)
        if isinstance(last, Batch) and not last.placement.has_options:
            return self._with(*filter(None, earlier), replace(last, placement=placement))
        return self._with(*self._core.operations, To(placement))

    def _with(self, *operations: Operation) -> "Pipeline":
        if limit := self._core.max_in_flight:
            check_limit(limit, operations)
        longer = Pipeline.__new__(Pipeline)
        longer._set_core(PipelineCore(self._core.source, operations, limit))
        return longer

    def __aiter__(self) -> BatchIterator:
        return BatchIterator(self, PipelineIteration(self._core))

    def __iter__(self) -> BatchIterator:
        return BatchIterator(self, PipelineIteration(self._core))

    def stats(self) -> Stats:
        """What each step has done, over all loops so far, and which of them is the bottleneck.

        The first row is `"source"`. The others are named by their function, or `"batch"` and
        `"to"`. A name that is taken gets a number, as in `"decode#2"`.
        """
        return self._core.stats()

    def state_dict(self) -> dict[str, Any]:
        """The place after the items that you have received. Items in flight will come again."""
        return states.save(self._core)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next loop yield what was still to come when the state was saved.

        If the source is a loader, you can pass a list of the states of all ranks to resume on
        another number of ranks. A state that is refused changes nothing.
        """
        states.load(self._core, state)

    def close(self) -> None:
        """End all tasks, threads and processes, and close a source that is a loader or pipeline."""
        self._core.end("the pipeline was closed")
        self._core.executors.close(self._core.release)
        if isinstance(source := self._core.source, DataLoader | Pipeline):
            source.close()

    async def aclose(self) -> None:
        """Like `close`, but without blocking the event loop. A cancelled task may call it."""
        self._core.end("the pipeline was closed")
        try:
            await self._core.executors.aclose(self._core.release)
        finally:
            if isinstance(source := self._core.source, DataLoader | Pipeline):
                await source.aclose()

    def __repr__(self) -> str:
        source = f"Pipeline({type(self._core.source).__name__})"
        return ".".join([source, *map(str, self._core.operations)])

    # What a loader has too, for a pipeline whose source this is.

    def _present_state(self) -> dict[str, Any]:
        return states.dump(self._core, self._core.present_checkpoint())

    def _upcoming_state(self) -> dict[str, Any]:
        return states.dump(self._core, self._core.next_checkpoint())

    def _layout(self) -> Layout:
        ranks = self._core.source_layout
        sizes = ranks.get("source_batch_sizes", []) + batch_sizes(self._core.operations)
        return ranks | {"source_batch_sizes": sizes}

    def _gpus(self) -> set[int]:
        return self._core.gpus()


def _checked_call(method: str, function: Any, concurrency: int) -> int:
    """Returns the concurrency."""
    checks.function(method, function)
    return checks.integer("concurrency", concurrency, minimum=1)
