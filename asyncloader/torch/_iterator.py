"""The iterator that a consumer holds, for either kind of loop."""

import asyncio
import contextlib
import functools
import warnings
from concurrent.futures import Future
from time import perf_counter
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch

from asyncloader.torch._in_process import InProcess
from asyncloader.torch._position import Position
from asyncloader.torch._workers.iteration import Workers

if TYPE_CHECKING:
    from asyncloader.torch._loader import DataLoader

_END = object()


class LoaderIterator:
    """One loop over a loader, or all of them if its workers persist. Dropping it stops them."""

    _iteration: InProcess | Workers | None = None
    _position: Position | None = None

    def __init__(self, loader: "DataLoader[Any]") -> None:
        # A copy has the options as they are now. It also spares a persistent iterator, which the
        # loader holds, from holding the loader.
        self._loader = loader._frozen()
        self._history = loader._history
        self._counters = loader._history.counters
        self._request: Future[Any] | None = None  # of `async for`, until its batch is taken

    def reset(self, loader: "DataLoader[Any]", *, lazily: bool) -> None:
        """Begin an epoch: now, or with `lazily` at the first request."""
        if not lazily or self._request is not None:
            self._history.finish_requests()
        self._request = None
        self._reported = loader._IterableDataset_len_called
        self._returned: float | None = None
        self._due = True
        # Lightning calls iter() on a resume before it sets the sampler's epoch.
        if not lazily and not self._history.loaded_between_epochs(self._loader):
            self._begin()
            self._history.held = None

    @property
    def _is_latest(self) -> bool:
        """Whether the loader's state is about this loop."""
        return self._due or self._position is self._history.latest

    def _begin(self) -> None:
        began, loader, before = perf_counter(), self._loader, self._position
        position = self._history.next_position(loader, before)
        if self._iteration is None:
            self._iteration = Workers(loader) if loader.num_workers else InProcess(loader)
        self._iteration.begin(position)
        self._position, self._due = position, False
        self._may_roll_over = position.resumed and position.batches > 0
        self._counters.consumer_waited += (seconds := perf_counter() - began)
        self._counters.first_wait += seconds

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        began = perf_counter()
        if self._history.held and self._request is None and self._is_latest:
            self._history.held = None  # an earlier loop left it
        if self._request is not None:
            staged = self._take(self._request)
        elif torch._C._autograd._profiler_enabled():
            with torch.profiler.record_function("enumerate(DataLoader)#LoaderIterator.__next__"):
                staged = self._advance()
        else:
            staged = self._advance()
        if staged is _END:
            raise StopIteration
        return self._hand_over(staged, began)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        began = perf_counter()
        if (request := self._request) is None:
            if self._is_latest:
                self._history.hold(self._loader)
            modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
            advance = functools.partial(self._advance_in, *modes)
            request = self._request = self._history.submit(advance)
        await _done(request)
        if self._request is not request:  # another task took that batch
            return await self.__anext__()
        if (staged := self._take(request)) is _END:
            raise StopAsyncIteration
        return self._hand_over(staged, began)

    def _advance_in(self, grad: bool, inference: bool) -> Any:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad):
            return self._advance()

    def _take(self, request: Future[Any]) -> Any:
        request.exception()  # an interrupted wait leaves the request for the next one
        self._request = None
        if self._is_latest:
            self._history.held = None
        try:
            return request.result()
        finally:
            del request  # an error would be in a cycle with this frame

    def _advance(self) -> Any:
        """The next staged batch, or `_END`."""
        if self._due:
            self._begin()
        if self._iteration is None:
            return _END
        may_roll_over, self._may_roll_over = self._may_roll_over, False
        try:
            return self._iteration.next()
        except StopIteration:
            assert self._position is not None
            self._position.finished = True
            if self._loader.num_workers and not self._loader.persistent_workers:
                self._iteration.close()
                self._iteration = None
            if not may_roll_over:
                return _END
        self._due = True  # the state was taken after an epoch's last batch
        return self._advance()

    def _hand_over(self, staged: Any, began: float) -> Any:
        position, counters = self._position, self._counters
        assert position is not None
        batch = position.transfer.receive(staged)
        if self._reported is not None and position.batches > self._reported:
            self._warn_of_length(position.batches)
        now = perf_counter()
        counters.consumer_waited += now - began
        if self._returned is None:
            counters.first_wait += now - began
        else:
            counters.consumer_busy += began - self._returned
        self._returned = now
        return batch

    def _warn_of_length(self, batches: int) -> None:
        """In torch's words, so that people's filters go on working."""
        cause = " Each worker reads its own copy, so it must take its share by get_worker_info()."
        warnings.warn(
            f"Length of IterableDataset {self._loader.dataset} was reported to be {self._reported}"
            f"(when accessing len(dataloader)), but {batches} samples have been fetched."
            f"{cause if self._loader.num_workers else ' '}",
            stacklevel=4,
        )

    def _shutdown_workers(self) -> None:
        """End this loop. The name is torch's: it is private there, but many programs call it."""
        iteration, self._iteration, self._due = self._iteration, None, False
        if iteration is not None:
            iteration.close()

    def __len__(self) -> int:
        return len(self._loader._index_sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A loader's iterator cannot be pickled. Save its state_dict().")

    def __del__(self) -> None:
        if self._iteration is not None:
            self._iteration.close()
        if self._position is not None:
            self._position.keys.close()


async def _done(future: Future[Any]) -> None:
    """Wait for the future. Cancelling the wait leaves it running."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: Future[Any]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(wake)
    await done.wait()
