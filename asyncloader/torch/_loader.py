"""The subclass of torch's loader."""

from collections.abc import Callable, Iterable, Mapping
from time import perf_counter
from types import SimpleNamespace
from typing import Any, Self, TypeVar, cast

import torch
from torch.utils.data import Dataset, Sampler

from asyncloader._stats.report import Stats
from asyncloader.errors import UsageError
from asyncloader.torch import _verdict
from asyncloader.torch._history import History
from asyncloader.torch._iterator import LoaderIterator

T_co = TypeVar("T_co", covariant=True)

_OPTIONS = (
    *("dataset", "batch_size", "batch_sampler", "_index_sampler", "drop_last", "generator"),
    *("collate_fn", "pin_memory", "pin_memory_device", "_batch_device", "_history"),
    *("num_workers", "worker_init_fn", "multiprocessing_context", "timeout", "in_order"),
    *("prefetch_factor", "persistent_workers"),
)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """A subclass of torch's `DataLoader` that gives the same results under the same seeds.

    It adds `async for`, `state_dict()`, `load_state_dict()` and `stats()`. With `device`, which
    must be a CUDA GPU, a batch's arrays and dense tensors arrive as tensors on that GPU. They are
    copied on a stream of their own, and ahead of your loop if there are workers.

    Under `async for`, a cancelled wait loses no batch. Without workers, your code then runs on
    another thread, and the epoch begins at the first request.
    """

    device: Any = None
    _iterator: Any  # that of persistent workers; Lightning stops them by setting it to None

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: Any = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self.in_order = in_order  # torch's constructor takes it only from 2.6 on
        self._was_given_device = device is not None
        if device is not None or type(self) is DataLoader:
            self.device = device
        self._history = History()
        self._history.placement(device)

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        return self._iterate(lazily=False)

    def __aiter__(self) -> LoaderIterator:
        """Iterate without blocking the event loop. A cancelled wait consumes nothing."""
        began = perf_counter()
        # Only a fork belongs on this thread.
        iterator = self._iterate(lazily=not self.num_workers or self._iterator is not None)
        self._history.counters.stalled(perf_counter() - began)
        return iterator

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the latest loop delivered. It draws nothing."""
        return self._history.save(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next loop give what was still to come, or the next epoch if nothing was.

        A state that does not fit raises `StateError`, here or as that loop begins.
        """
        self._history.load(self, state_dict)
        self._iterator = None

    def stats(self) -> Stats:
        """Where the time went, over all epochs, and the argument to change."""
        placement = self._history.placement(self._batch_device)
        return _verdict.report(self, self._history.counters, placement.gpus if placement else [])

    def _iterate(self, *, lazily: bool) -> LoaderIterator:
        if type(self)._get_iterator is not torch.utils.data.DataLoader._get_iterator:
            raise UsageError(
                f"{type(self).__name__} overrides _get_iterator, which only torch's own loader "
                "calls. Override __iter__ instead, or derive it from torch's class."
            )
        if not self.num_workers and self.timeout:
            raise AssertionError("timeout needs num_workers > 0, as it does in torch.")
        persistent = self.persistent_workers and self.num_workers > 0
        iterator: LoaderIterator | None = self._iterator if persistent else None
        if iterator is None:
            self.check_worker_number_rationality()
            iterator = LoaderIterator(self)
        iterator.reset(self, lazily=lazily)
        if persistent:
            self._iterator = iterator
        return iterator

    @property
    def _batch_device(self) -> Any:
        """A subclass that was written for torch may have a `device` for a purpose of its own."""
        return self.device if self._was_given_device or type(self) is DataLoader else None

    def _frozen(self) -> Self:
        """The options as they are now. An instance would run a subclass's `__del__`."""
        return cast(Self, SimpleNamespace(**{name: getattr(self, name) for name in _OPTIONS}))

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no workers and no statistics, and keeps a state that is loaded but unused."""
        return {**vars(self), "_iterator": None, "_history": self._history.loaded}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _history=History())
        self._history.loaded = state["_history"]
