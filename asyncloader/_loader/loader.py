"""The DataLoader."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from asyncloader._engine.iterator import BatchIterator
from asyncloader._loader.core import LoaderCore
from asyncloader._loader.epoch import Epoch
from asyncloader._loader.peek import peek
from asyncloader._order.base import Position
from asyncloader._order.layout import Layout, process_replica
from asyncloader._order.state_format import StateFormat
from asyncloader._order.third_party import has_state
from asyncloader._stats import timeline
from asyncloader._stats.report import Stats
from asyncloader._steps.options import Executor, Options, checked_options
from asyncloader._steps.skip_policy import Skip
from asyncloader._util import checks
from asyncloader._util.closeable import Closeable
from asyncloader._util.exceptions import warn
from asyncloader.datasets._readers import is_indexed
from asyncloader.errors import OptionError
from asyncloader.memory import MemoryResource
from asyncloader.samplers._shard import Shard

_Functions = Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None


class DataLoader(Closeable):
    """Delivers batches from a dataset to `async for` or a plain `for`. Each loop is one epoch.

    The constructor checks the options and starts nothing. An option that torch's loader also has
    means the same here, and torch's other options raise an error that names their replacement.

    Args:
        dataset: An indexed dataset, which has `__len__` and `__getitem__` or `get_batch`. Or a
            stream, which has `__iter__` or `__aiter__`.
        batch_size: The number of samples in a batch on this rank. None yields single samples. A
            batch that is larger than the machine's memory is refused.
        shuffle: True takes a new order each epoch. "blocks" does so in a way that decodes each
            chunk, row group or compressed shard about once.
        seed: The seed of the order and of `al.rng()`.
        drop_last: Whether to leave out a short last batch. With a `shard`, a last step is left out
            unless it is full on every rank.
        sampler: Any iterable of indices, in place of `shuffle`.
        batch_sampler: Any iterable of lists of indices. Each list becomes a batch.
        shard: An `al.Shard`, which selects this rank's part of the data.
        transform: A function of a sample, plain or `async def`, or a list of such functions.
        num_workers: How many workers may call your code at once. By default one thread does, unless
            the dataset or function sets `thread_safe = True`. For debugging, 0 runs your code on
            the event loop's own thread, whatever `executor` says.
        executor: What the workers are: "thread", "process", "fork" or an `al.RayExecutor`. The
            default is threads, except that a torch `Dataset` with `num_workers` gets processes.
        concurrency: How many calls of `async def` code may run at once. The default is 64 for code
            that takes a sample, and 4 for code that takes a batch.
        on_error: `al.Skip()` leaves out bad samples. By default their errors are raised.
        collate_fn: A function that makes a batch from a list of samples. The default stacks them.
        batch_transform: A function of a collated batch, plain or `async def`, or a list of them.
        dtype: The dtype to convert to. Like `device` and `backend`, it may be a tuple or dict with
            a value for each field. A single floating dtype converts only floating fields.
        device: "cpu", "cuda", "cuda:1", a framework's device or a `jax.sharding.Sharding`.
        backend: The framework whose arrays you get: "numpy", "cupy", "torch" or "jax". On the CPU
            the default is NumPy, or torch if the samples are tensors.
        memory: The memory resource in which batches are assembled.
        device_memory: The memory resource to which batches are copied on a GPU.
        prefetch: The most batches that may be loading or waiting for you. The default is enough to
            keep every worker busy.
        in_order: False delivers each batch as soon as it is ready. The batches stay the same.
        timeout: The seconds that each wait for a batch may take. After that, a `TimeoutError` names
            the stuck stage and sample. 0 or None sets no limit.
        background: Whether to run the stages on a private event loop, so that `async def` code goes
            on while you block your own loop.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        *,
        shuffle: bool | Literal["blocks"] = False,
        seed: int = 0,
        drop_last: bool = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        shard: Shard | None = None,
        transform: _Functions = None,
        num_workers: int | None = None,
        executor: Executor = None,
        concurrency: int | None = None,
        on_error: Skip | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        batch_transform: _Functions = None,
        dtype: Any = None,
        device: Any = None,
        backend: Any = None,
        memory: MemoryResource | None = None,
        device_memory: MemoryResource | None = None,
        prefetch: int | None = None,
        in_order: bool = True,
        timeout: float | None = None,
        background: bool = False,
        **unknown: Any,
    ) -> None:
        arguments = locals()
        given = {name: arguments[name] for name in Options.__dataclass_fields__}
        self._given = checked_options(given, unknown)
        self._core = LoaderCore(dataset, self._given)
        self._abandon = weakref.finalize(self, self._core.abandon)
        self._changes: dict[str, Any] = {}  # to the given options, by `_prepare`

    def __aiter__(self) -> BatchIterator:
        return BatchIterator(self, Epoch(self._core))

    def __iter__(self) -> BatchIterator:
        return BatchIterator(self, Epoch(self._core))

    def epoch(self, num_batches: int | None = None) -> BatchIterator:
        """Iterate over one epoch as `(index, batch)` pairs, with either kind of loop.

        The epoch ends after `num_batches`, which may not exceed `len(loader)`. After a resume, the
        index goes on from the saved one.
        """
        if num_batches is not None:
            num_batches = checks.integer("num_batches", num_batches, minimum=1)
            if (length := known_length(self)) is not None and num_batches > length:
                raise OptionError(f"num_batches is {num_batches}, but an epoch has only {length}.")
        return BatchIterator(self, Epoch(self._core, num_batches, numbered=True))

    async def peek(self, batch_size: int | None = None) -> Any:
        """Return the next batch, or the next `batch_size` samples, without consuming anything."""
        if batch_size is not None:
            batch_size = checks.integer("batch_size", batch_size, minimum=1)
            if not self.options.batched:
                raise OptionError("This loader makes no batches; call peek() without a size.")
        return await peek(self._core, batch_size)

    def __len__(self) -> int:
        """Batches in an epoch on this rank. `TypeError` for a stream of unknown length."""
        return len(self._core.order)

    def __bool__(self) -> bool:
        return known_length(self) != 0

    @property
    def dataset(self) -> Any:
        """The dataset that was given."""
        return self._core.source.dataset

    @property
    def batch_size(self) -> int | None:
        """The batch size on this rank. It is None for single samples or a `batch_sampler`."""
        return self._core.options.batch_size

    @property
    def sampler(self) -> Any:
        """The sampler or batch sampler in use, or None for a stream."""
        return self._core.source.sampler

    @property
    def batch_sampler(self) -> Any:
        """The batch sampler that was given, or None. Lightning reads it."""
        return self._core.options.batch_sampler

    @property
    def options(self) -> Options:
        """The read-only options, with the loader's choices in place of None."""
        return self._core.options

    @property
    def position(self) -> tuple[int, int]:
        """The present epoch, and how many of its batches have been delivered."""
        cursor = self._core.updated_cursor()
        return cursor.epoch, cursor.batches

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. A position just restored in that epoch is kept."""
        epoch = checks.epoch(epoch)
        self._core.updated_cursor().set_epoch(epoch, live=self._core.live is not None)

    def seek(self, epoch: int, batch: int) -> None:
        """Make the next loop begin at that batch of that epoch. A loop in progress is closed.

        No earlier sample is read. Give every rank the same numbers. `batch` counts steps as if this
        job had run the whole epoch in order, and `max_errors` counts afresh from there.

        A sampler of your own draws its earlier indices now. That matches an unbroken run only if
        its order depends on the epoch alone, which is not true of torch's `RandomSampler`. A stream
        or `ChunkDataset` can seek only to batch 0. A stream that carries on from one epoch to the
        next needs a saved state instead.
        """
        self._core.seek(checks.epoch(epoch), checks.integer("batch", batch))

    def reset(self) -> None:
        """Go back to the start of the present epoch. A loop in progress is closed."""
        self._core.end("reset() was called")
        cursor = self._core.updated_cursor()
        cursor.move_to(Position(cursor.epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return a small dict that records the place after the last batch delivered.

        It can be stored as JSON. Its keys never change, as `torch.distributed.checkpoint` requires.
        """
        return self._packed(self._present_state())

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next loop yield exactly the samples that were still to come.

        A state from another seed, order or dataset length is refused, and the loader is then
        unchanged. If a state is refused because the ranks have changed, pass a list of the states
        of all ranks that saved, in any order.
        """
        start = self._format.load(state, self._identity())
        self._warn_of_dataset_state()
        self._core.end("load_state_dict() was called")
        self._core.updated_cursor().move_to(start)
        self._core.order.adopt(start)

    def _prepare(self, **changes: Any) -> None:
        """Go on from the same place with these options, for a framework that runs the loops."""
        changes = {key: new for key, new in changes.items() if new != getattr(self._given, key)}
        if changes != self._changes:
            options = replace(self._given, **changes)
            other = DataLoader(self.dataset, **vars(options))
            start = self._core.updated_cursor().next_start()
            if start.position or start.done or start.source_state or self._core.order.parts:
                state, layout = self._upcoming_state(), self._layout()
                if self._core.order.merges and layout["world_size"] == 1:  # it knows all the data
                    other.load_state_dict([state | {"saved_by": layout | {"replica": None}}])
                else:
                    other.load_state_dict(self._packed(state))
            else:
                other.set_epoch(start.epoch)
            self.close()
            self._abandon()
            other._abandon.detach()
            self._core, self._changes = other._core, changes
            self._abandon = weakref.finalize(self, self._core.abandon)
            vars(self).pop("_format", None)
        self._core.mark_prepared()

    def _present_state(self) -> dict[str, Any]:
        return self._format.dump(self._core.updated_cursor().current(), self._identity())

    def _upcoming_state(self) -> dict[str, Any]:
        """The state at the start of a new loop, which after a `break` is the next epoch's."""
        return self._format.dump(self._core.updated_cursor().next_start(), self._identity())

    def _packed(self, state: dict[str, Any]) -> dict[str, Any]:
        self._warn_of_dataset_state()
        return self._format.packed(state)

    def _identity(self) -> dict[str, Any]:
        order, length = self._core.order.identity(), self._core.source.length()
        if (readers := self._core.source.readers) and readers.packings:
            order = {**order, "packing": list(map(dict, readers.packings))}
        if readers and readers.filters:
            order = {**order, "filters": list(readers.filters)}
        return {"seed": self.options.seed, "length": length, "order": order}

    def _layout(self) -> Layout:
        return self._format.layout

    @cached_property
    def _format(self) -> StateFormat:
        """Made on first use, since a launcher may give out the ranks after the loader was made."""
        options, order = self.options, self._core.order
        shard = options.shard or Shard(0, 1)
        layout = {
            "rank": shard.rank,
            "world_size": shard.world_size,
            "replica": None if options.shard else process_replica(),
            "batch_size": options.batch_size,
            "uneven": shard.uneven if shard.world_size > 1 else None,
            "drop_last": options.drop_last,
            "in_order": options.in_order,
        }
        return StateFormat(order, layout | order.layout())

    def _warn_of_dataset_state(self) -> None:
        readers = self._core.source.readers
        datasets = (self.dataset, *readers.unsafe) if readers else ()
        if stateful := [d for d in datasets if is_indexed(d) and has_state(d)]:
            warn(
                f"The loader's state leaves out the state_dict() of {type(stateful[0]).__name__}, "
                "because an indexed dataset is read ahead of the batches delivered. Save and load "
                "that one yourself. For random draws that resume exactly, use al.rng()."
            )

    def _gpus(self) -> set[int]:
        return set(self._core.builder.placement.gpus)

    def stats(self) -> Stats:
        """Report what each stage has done so far, and which one holds the others up."""
        return self._core.stats()

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Record a timeline during a `with` block, and write it to `path` as a Chrome trace.

        It shows each stage's work on each batch, and your loop's steps and waits. Perfetto opens
        the file. Only the latest 200,000 spans are kept.
        """
        return timeline.recording(self._core.counters, path)

    def close(self) -> None:
        """Stop loading, and release threads, processes, files and idle memory.

        Batches that were delivered stay valid. A call that is stuck is abandoned after a second,
        with a warning. You may close a loader twice, or loop over it again afterwards.
        """
        self._core.stop()
        self._core.executors.close(self._core.release)

    async def aclose(self) -> None:
        """Close without blocking the event loop. You may call this from a cancelled task."""
        self._core.stop()
        await self._core.executors.aclose(self._core.release)

    def __repr__(self) -> str:
        options, length = self.options, known_length(self)
        count = "an unknown number of" if length is None else f"{length:,}"
        size = f" of {options.batch_size} samples per batch" if options.batch_size else ""
        notes = [
            f"{name}={value}"
            for name in ("shuffle", "shard", "dtype", "device", "backend")
            if (value := getattr(options, name)) is not None and value is not False
        ]
        notes += ["mixed precision"] * options.mixed_precision + ["pinned memory"] * options.pinned
        summary = f"{type(self.dataset).__name__}, {count} batches{size}"
        return f"DataLoader({', '.join([summary, *notes])})"


def known_length(loader: Sized) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None
