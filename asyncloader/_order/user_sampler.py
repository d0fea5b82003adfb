"""Orders from a user's sampler or batch sampler."""

import operator
import zlib
from collections.abc import Callable, Iterator, Sized
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from asyncloader._order import third_party
from asyncloader._order.base import (
    BatchItems,
    OrderIterator,
    Position,
    SourceState,
    check_within_epoch,
)
from asyncloader._order.iterable import BufferedIterator, IterableOrder
from asyncloader._util.dtypes import Array
from asyncloader.errors import OptionError, OptionTypeError, SampleIndexError, StateError
from asyncloader.samplers._shard import ShardSplitter
from asyncloader.samplers._substitutes import FromIndices, Substitutes, Uniform


class Accepts(NamedTuple):
    """What the dataset and the collate function take besides indices."""

    own_keys: bool  # such as tuples and text
    any_keys: bool  # also lists, floats and integers outside the dataset, as in torch
    empty_batches: bool


class SamplerOrder(IterableOrder):
    """A sampler without state methods is replayed to resume, and a checksum verifies that."""

    needs_source_state = True

    def __init__(
        self,
        sampler: Any,
        splitter: ShardSplitter,
        length: Callable[[], int],
        *,
        batches: bool,
        keys: bool,
        accepts: Accepts,
    ) -> None:
        """`batches` is for a batch sampler. With `keys`, a yielded list is one sample's key."""
        super().__init__(sampler, splitter)
        self.length = length
        self.batches = batches
        self.keys = keys
        self.accepts = accepts
        self.name = "batch_sampler" if batches else "sampler"
        self.rank_info = third_party.replica(sampler, batches=batches)
        self.first_step = (-1, 0)  # the latest epoch begun, and its first step's checksum
        if batches:
            size = getattr(sampler, "batch_size", None)
            self.typical_size = size if isinstance(size, int) else 32

    def iterator(self, start: Position) -> OrderIterator:
        return _SamplerIterator(self, start)

    @property
    def substitutes(self) -> Substitutes:
        # A list of indices, or torch's SubsetRandomSampler, may be holding a validation set back.
        inner = getattr(self.source, "sampler", self.source)
        listed = getattr(inner, "indices", inner)
        if isinstance(listed, range):
            return FromIndices(listed)
        if isinstance(listed, list | tuple) or hasattr(listed, "shape"):
            nested = inner is self.source and (self.batches or self.keys)
            keys = [k for part in listed for k in _members(part)] if nested else list(listed)
            indices = (key for key in keys if hasattr(key, "__index__"))
            return FromIndices(np.fromiter(map(operator.index, indices), np.int64))
        return Uniform(self.length())

    def layout(self) -> dict[str, Any]:
        layout: dict[str, Any] = {"sampler_batch_size": self.typical_size} if self.batches else {}
        if self.rank_info.get("num_replicas", 1) > 1:
            layout["replica"] = [self.rank_info["rank"], self.rank_info["num_replicas"]]
        return layout

    def user_position(self) -> tuple[int, int] | None:
        epoch = third_party.epoch_chosen(self.source)
        return None if epoch is None else (epoch, 0)

    def state_at_start(self, epoch: int) -> SourceState:
        # With in_order=False, later steps may be delivered before there is a position to check.
        state, (begun, crc) = super().state_at_start(epoch), self.first_step
        if self.stateful or begun != epoch:
            return state
        return {**(state or {"crc": 0}), "first": crc, **self.rank_info}

    def check_seekable(self, batch: int) -> None:
        if isinstance(self.source, Sized):
            check_within_epoch(batch, self.splitter.steps_of_any_rank(len(self.source)))

    def seek(self, start: Position, batch: int) -> tuple[Position, OrderIterator]:
        iterator = _SamplerIterator(self, start)
        try:
            iterator.pass_over(batch)
        except BaseException:
            iterator.close()
            raise
        return iterator.start, iterator

    def check_resumable(self, start: Position) -> None:
        state = start.source_state or {}
        saved, own = state.get("num_replicas"), self.rank_info.get("num_replicas")
        if (start.position or start.done) and saved is not None and saved != own:
            raise StateError(
                f"The state belongs to another {self.name}: num_replicas is {saved!r} there and "
                f"{own!r} here. To resume on any number of ranks, use shard=al.Shard.from_env()."
            )
        if not (start.position or state):
            return
        if self.saved_with_state(state) != self.stateful or not state.keys() & {"state", "crc"}:
            raise StateError(
                f"The state was saved with a {self.name} that "
                f"{'had no' if self.stateful else 'had'} state_dict and load_state_dict, "
                f"but this one {'has them' if self.stateful else 'has not'}."
            )


class _SamplerIterator(BufferedIterator):
    order: SamplerOrder

    def __init__(self, order: SamplerOrder, start: Position) -> None:
        super().__init__(order, start)
        self._crc = 0

    def units_read(self) -> int | None:
        return None if self.order.batches else self.position

    def skip(self, iterator: Iterator[Any]) -> None:
        left = self.start.position
        while left > 0:
            count = 1 if self.order.batches or self.order.keys else min(left, 65536)
            if not (chunk := list(islice(iterator, count))):
                break
            left -= _positions(self._convert(chunk))
        state, own = self.start.source_state or {}, self.order.rank_info.get("rank")
        ours = state.get("rank", own) == own  # or else the rank that saved it does the checking
        if self.start.position and (left or (ours and self._crc != state.get("crc"))):
            raise self._order_changed()

    def _order_changed(self) -> StateError:
        return StateError(
            f"The {self.order.name} gives another order than when the state was saved, so "
            "resuming would repeat some samples and miss others. Seed it from its epoch, give "
            "it state_dict and load_state_dict, or use one of al.samplers."
        )

    def cut(self, chunk: list[Any], share: tuple[int, int]) -> BatchItems:
        arrays, begin = self._convert(chunk), self.position
        if begin == 0:
            saved = self.start.source_state or {}
            if self.start.done and saved.get("first", self._crc) != self._crc:
                raise self._order_changed()
            self.order.first_step = self.start.epoch, self._crc
        self.position += _positions(arrays)
        first, stop = share
        if self.order.batches or self.order.keys:
            number = first % len(arrays)
            position = begin + _positions(arrays[:number])
            indices = arrays[number] if stop > first else arrays[0][:0]
        else:
            position = begin + first
            indices = arrays[0].take(np.arange(first, stop), mode="wrap")
        state = {"crc": self._crc, **self.order.rank_info}
        empty = stop > first and not len(indices)
        return BatchItems(indices, position, 1, self.position, False, state, empty)

    def _convert(self, chunk: list[Any]) -> list[Array]:
        """Make an array of each batch or key, or one of all the indices. Updates the checksum."""
        if self.order.batches:
            arrays = [self._batch(batch) for batch in chunk]
        elif self.order.keys:
            arrays = [self._key(key) for key in chunk]
        else:
            arrays = [self._indices(chunk)]
        for array in arrays:
            self._crc = zlib.crc32(_as_bytes(array), self._crc)
        return arrays

    def _key(self, key: Any) -> Array:
        return self._indices(list(key))[None] if _is_list(key) else self._indices([key])

    def _batch(self, batch: Any) -> Array:
        try:
            members = list(batch)
        except TypeError:
            raise OptionTypeError(
                f"The batch_sampler yielded {batch!r}, not a list of indices. "
                "Pass a sampler of single indices as sampler=."
            ) from None
        if not members and not self.order.accepts.empty_batches:
            raise OptionError(
                "The batch_sampler yielded an empty batch. Only a collate_fn of your own can say "
                "what that looks like."
            )
        return self._indices(members)

    def _indices(self, members: list[Any]) -> Array:
        length, accepts = self.order.length(), self.order.accepts
        try:
            numbers = list(map(operator.index, members))
        except TypeError:
            wrong = next((m for m in members if not hasattr(m, "__index__")), members[0])
            mistaken = _is_list(wrong) or isinstance(wrong, float | np.floating)
            if accepts.any_keys or (accepts.own_keys and not mistaken):
                return np.fromiter(members, object, len(members))
            raise OptionTypeError(
                f"The {self.order.name} yielded {wrong!r}, which is not an integer index. "
                "A sampler of lists goes in batch_sampler=, and other keys need a dataset that "
                "is read by its own __getitem__."
            ) from None
        if numbers and not 0 <= min(numbers) <= max(numbers) < length:
            if accepts.any_keys:
                return np.array(numbers, object)
            wrong = next(number for number in numbers if not 0 <= number < length)
            raise SampleIndexError(
                f"The {self.order.name} yielded index {wrong}, but the dataset has "
                f"{length} samples (0 to {length - 1})."
            )
        return np.array(numbers, np.int64)


def _is_list(key: Any) -> bool:
    return isinstance(key, list | range) or getattr(key, "ndim", 0) == 1


def _members(part: Any) -> Any:
    return part if _is_list(part) or isinstance(part, tuple) else [part]


def _positions(arrays: list[Array]) -> int:
    """An empty batch takes up one position, so that a resume can tell whether it has come."""
    return sum(len(array) or 1 for array in arrays)


def _as_bytes(array: Array) -> bytes:
    """The same for the same indices, however they are grouped into arrays."""
    if not array.dtype.hasobject:
        return array.astype("<i8", copy=False).tobytes()
    return b"".join(map(_key_bytes, array.flat))


def _key_bytes(key: Any) -> bytes:
    try:
        return operator.index(key).to_bytes(8, "little", signed=True)
    except (TypeError, OverflowError):
        return ascii(key).encode()
