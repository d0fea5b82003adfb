"""What a loader keeps from loop to loop: its latest position, its counters and its GPU memory."""

import contextvars
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from asyncloader._engine.counters import Counters
from asyncloader._placement.placement import Placement
from asyncloader._util.threads import ThreadPool
from asyncloader.torch import _state
from asyncloader.torch._position import Position
from asyncloader.torch._sources import source_of
from asyncloader.torch._transfer import Transfer, placement_on

if TYPE_CHECKING:
    from asyncloader.torch._loader import DataLoader


class History:
    """It refers to no iterator, so that dropping one stops its workers."""

    def __init__(self) -> None:
        self.counters = Counters()
        self.latest: Position | None = None
        self.loaded: dict[str, Any] | None = None  # the saved epoch, until a loop takes it up
        self.held: dict[str, Any] | None = None  # the state while `async for` has a batch under way
        # One for all of the loader's loops, so that a dataset is never read by two at once.
        self._thread: ThreadPool | None = None
        self._last_request: Callable[[], Future[Any] | None] = lambda: None
        self._device: Any = None
        self._placement: Placement | None = None

    def placement(self, device: Any) -> Placement | None:
        if device is not self._device:
            self._placement, self._device = placement_on(device), device
            if self._placement:
                weakref.finalize(self, self._placement.abandon).atexit = False
        return self._placement

    def next_position(self, loader: "DataLoader[Any]", before: Position | None) -> Position:
        """Begin an epoch, or resume the loaded one. `before` is the iterator's last epoch."""
        transfer = Transfer(loader, self.placement(loader._batch_device), self.counters)
        position, loaded = Position(loader, transfer, self.counters), self.loaded
        if loaded and not loaded["finished"]:
            position.resume(loaded)
        elif loaded and loader.persistent_workers:
            position.begin(loaded)
        else:
            position.begin(before.persisting() if before and loader.persistent_workers else None)
        if loaded or (self.latest and self.latest.resumed):
            position.keys.may_start_at_end = True
        self.latest, self.loaded = position, None
        return position

    def loaded_between_epochs(self, loader: "DataLoader[Any]") -> bool:
        """Whether the next loop begins a new epoch from a state, and `set_epoch` bears on it."""
        finished = self.loaded is not None and self.loaded["finished"]
        return finished and source_of(loader).randomness.has_epoch

    def submit(self, request: Callable[[], Any]) -> Future[Any]:
        """Run a request of `async for` off the event loop."""
        self._thread = self._thread or ThreadPool("torch", 1)
        future = self._thread.submit(contextvars.copy_context().run, request)
        self._last_request = weakref.ref(future)
        return future

    def finish_requests(self) -> None:
        """Wait for what cancelled waits have left running."""
        if (future := self._last_request()) is not None:
            future.exception()

    def hold(self, loader: "DataLoader[Any]") -> None:
        """Keep the present state as the loader's, until `held` is cleared."""
        self.held = self.held or self.capture(loader)

    def save(self, loader: "DataLoader[Any]") -> dict[str, Any]:
        return _state.encode(self.held or self.capture(loader))

    def load(self, loader: "DataLoader[Any]", state: Mapping[str, Any]) -> None:
        self.finish_requests()
        self.loaded = _state.restore(loader, state)
        self.latest = self.held = None

    def capture(self, loader: "DataLoader[Any]") -> dict[str, Any]:
        return _state.capture(loader, self.latest.save() if self.latest else self.loaded)
