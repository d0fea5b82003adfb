"""The last step: pinning a batch, or copying it to a GPU."""

import functools
import threading
import warnings
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from asyncloader._engine.counters import Counters
from asyncloader._engine.job import Job
from asyncloader._placement import steps
from asyncloader._placement.placement import Placement
from asyncloader._util.dtypes import Array
from asyncloader._util.threads import ThreadPool


def placement_on(device: Any) -> Placement | None:
    """What copies batches to `device`, or None if they stay where they are."""
    if device is None:
        return None
    placement = Placement(device=device, backend="torch")
    return placement if placement.gpus else None


class Transfer:
    """`stage` does the work, on any thread. `receive` then runs on the consumer's."""

    def __init__(
        self, loader: DataLoader[Any], placement: Placement | None, counters: Counters
    ) -> None:
        self._placement = placement
        self._counter = counters.stages["transfer"]
        self.gpu = placement.gpus[0] if placement else None
        self._pin: Callable[[Any], Any] | None = None
        if placement:
            self._copy = steps.transfer_step(placement).run
            self._thread = ThreadPool("transfer", 1)
        elif loader.pin_memory:
            self._pin = _pinning(loader.pin_memory_device)
        self.active = bool(placement or self._pin)

    def stage(self, batch: Any, ours: Mapping[int, Array] | None = None) -> Any:
        """Pin the batch, or copy it on a stream of its own, and wait for that.

        `BatchPlan.adopt` describes `ours`.
        """
        if not self.active:
            return batch
        began = perf_counter()
        if placement := self._placement:
            job = Job(0, placement.adopt(batch, ours=ours))
            if threading.current_thread().name.startswith("asyncloader."):
                staged = self._copy(job)
            else:  # a copy leaves its GPU selected, which the user's thread must not see
                staged = self._thread.submit(self._copy, job).result()
        elif self._pin:
            staged = self._pin(batch)
        self._counter.busy += perf_counter() - began
        return staged

    def receive(self, staged: Any) -> Any:
        """The batch, tied to the consumer's current stream."""
        return steps.receive(Job(0, staged)) if self._placement else staged


def _pinning(device: str) -> Callable[[Any], Any] | None:
    """torch's rules for `pin_memory=True`, with its warnings."""
    if torch.__version__ < "2.7":
        if device or torch.cuda.is_available():
            return functools.partial(pin_memory, device=device or None)
        return None
    if device:
        _warn(
            "pin_memory_device is deprecated, the current accelerator will be used as the device,"
            f"ignore pin_memory_device='{device}'."
        )
    accelerator = torch.accelerator.current_accelerator()
    if not torch.accelerator.is_available() or accelerator is None:
        reason = "no accelerator is found, then"
    elif accelerator.type == "mps":
        reason = "not supported on MPS now,"
    else:
        return functools.partial(_pin, accelerator.type, torch.accelerator.current_device_index())
    _warn(f"'pin_memory' argument is set as true but {reason} device pinned memory won't be used.")
    return None


def _pin(kind: str, index: int, batch: Any) -> Any:
    # A new thread starts on GPU 0, and pinning there would give every rank a context on it.
    with torch.get_device_module(kind).device(index):
        return pin_memory(batch, kind)  # type: ignore[no-untyped-call]


def _warn(message: str) -> None:
    """A plain `UserWarning` in torch's words, so that people's filters go on working."""
    warnings.warn(message, stacklevel=2)
