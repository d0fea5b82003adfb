"""The Pipeline."""

import copy
import os
import weakref
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from asyncloader import _checks
from asyncloader._engine.handle import Handle
from asyncloader._errors import OptionError, OptionTypeError, StateError
from asyncloader._loader import DataLoader
from asyncloader._piping import ledger
from asyncloader._piping.intake import is_sequence, is_stateful
from asyncloader._piping.looping import Loop, Works
from asyncloader._piping.sections import Batch, Call, Move, Operation
from asyncloader._placement.placement import Placement
from asyncloader.datasets._access import is_indexed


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
            raise OptionTypeError(
                f"A pipeline's source is an iterable of items, not a {type(source).__name__}.{hint}"
            )
        self._works = Works(source, ())
        weakref.finalize(self, self._works.abandon)

    def map(
        self,
        function: Callable[[Any], Any],
        *,
        concurrency: int = 1,
        in_order: bool = True,
        on_error: None = None,
    ) -> "Pipeline":
        """Replace each item with the function's result. Plain functions run on threads.

        `concurrency` calls run at once. With `in_order=False` a result goes on when it is ready.
        """
        if on_error is not None:
            raise OptionError(f"on_error must be None, not {on_error!r}: an error ends the loop.")
        return self._calling("map", function, concurrency, _checks.flag("in_order", in_order))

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
            _checks.function("collate_fn", collate_fn)
        operation = Batch(
            _checks.integer("size", size, minimum=1),
            None if max_delay is None else _checks.seconds("max_delay", max_delay),
            _checks.flag("drop_last", drop_last),
            collate_fn,
            Placement(),
        )
        return self._with(*self._works.operations, operation)

    def to(self, device: Any = None, *, dtype: Any = None, backend: Any = None) -> "Pipeline":
        """Place each item's arrays, as the loader's options of these names do."""
        placement = Placement(dtype=dtype, device=device, backend=backend)
        *earlier, last = self._works.operations or (None,)
        if isinstance(last, Batch) and not last.placement.asks:
            return self._with(*filter(None, earlier), replace(last, placement=placement))
        return self._with(*self._works.operations, Move(placement))

    def _calling(self, name: str, function: Any, concurrency: int, in_order: bool) -> "Pipeline":
        _checks.function(name, function)
        width = _checks.integer("concurrency", concurrency, minimum=1)
        return self._with(
            *self._works.operations, Call(function, width, in_order, name == "filter")
        )

    def _with(self, *operations: Operation) -> "Pipeline":
        longer = Pipeline(self._works.source)
        longer._works.operations = operations
        return longer

    def __aiter__(self) -> Handle:
        return Handle(self, Loop(self._works))

    def __iter__(self) -> Handle:
        return Handle(self, Loop(self._works))

    def state_dict(self) -> dict[str, Any]:
        """The place after the items that left the last stage, so work in flight is not lost."""
        works = self._works
        return self._dump(works.planned or works.ledger or works.upcoming())

    def _upcoming_state(self) -> dict[str, Any]:
        return self._dump(self._works.upcoming())

    def _dump(self, place: ledger.Ledger) -> dict[str, Any]:
        in_order = self._keeps_order()
        if not in_order and not _repeats_its_order(self._works.source):
            raise StateError(
                "With in_order=False both in the source and in a map, the items that have left "
                "cannot be told apart on a resume. Keep one of the two in order."
            )
        return place.dump(in_order=in_order)

    def _keeps_order(self) -> bool:
        return all(op.in_order for op in self._works.operations if isinstance(op, Call))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop yield what was still to come.

        The source must be a loader, a sequence, or have `state_dict` and `load_state_dict`.
        """
        mark, position, done = ledger.parse(state)
        works, kind = self._works, type(self._works.source).__name__
        stateful = is_stateful(works.source)
        if stateful != (mark is not None):
            had = "had no" if stateful else "had a"
            raise StateError(f"The state's source {had} state of its own, unlike this {kind}.")
        if not stateful and (position or done):
            if not is_sequence(works.source):
                raise StateError(
                    f"The state was saved within a pass, and {kind} has no state_dict and "
                    "load_state_dict to go back there with."
                )
            if position > len(works.source):
                raise StateError(
                    f"The state is at item {position}, but the source has {len(works.source)}."
                )
        works.end("load_state_dict() was called")
        if stateful:
            works.source.load_state_dict(copy.deepcopy(mark))
        works.planned = ledger.Ledger(mark, position, done)

    def close(self) -> None:
        """End every task and thread, also those of a source that is a loader or a pipeline."""
        self._works.end("the pipeline was closed")
        self._works.lanes.close(self._works.release)
        if isinstance(source := self._works.source, DataLoader | Pipeline):
            source.close()

    async def aclose(self) -> None:
        """`close` that does not block the loop. Safe to call from a cancelled task."""
        self._works.end("the pipeline was closed")
        try:
            await self._works.lanes.aclose(self._works.release)
        finally:
            if isinstance(source := self._works.source, DataLoader | Pipeline):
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
        source = f"Pipeline({type(self._works.source).__name__})"
        return ".".join([source, *map(str, self._works.operations)])


def _repeats_its_order(source: Any) -> bool:
    if isinstance(source, Pipeline):
        return source._keeps_order() and _repeats_its_order(source._works.source)
    return not isinstance(source, DataLoader) or source.options.in_order
