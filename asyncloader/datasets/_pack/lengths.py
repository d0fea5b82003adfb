"""Finding and checking the lengths of an indexed dataset's documents."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader._util.progress import Progress
from asyncloader.collate._stacking import unstack
from asyncloader.datasets import _combine, _methods
from asyncloader.datasets._dataset import Concat, Subset
from asyncloader.datasets._pack.documents import Document, parse
from asyncloader.datasets._readers import Readers
from asyncloader.errors import DataError, OptionError, OptionTypeError

_AT_ONCE = 256  # documents that are read in one call


def name_of(readers: Readers, index: int) -> str:
    place = readers.locate(index)
    return f"document {index}" + (f" ({place!r})" if place else "")


def list_reader(readers: Readers) -> Callable[[list[int]], list[Any]]:
    """A function that reads several samples of a plain dataset, in one call if it can."""
    readers = _combine.with_own_buffers(readers)
    if readers.get_items:
        return readers.get_items
    if readers.get_item is None and (batch := _combine.batch_reader(readers)):
        return lambda indices: unstack(batch(np.array(indices)), len(indices), "The dataset")
    read = _combine.item_reader(readers)
    return lambda indices: list(map(read, indices))


def parsed(readers: Readers, indices: list[int], samples: Sequence[Any]) -> list[Document]:
    pairs = zip(indices, samples, strict=True)
    return [parse(sample, functools.partial(name_of, readers, index)) for index, sample in pairs]


def check(readers: Readers, indices: Sequence[int], found: Array, stated: Array) -> None:
    """Refuse the first of these documents whose length was stated wrongly."""
    if len(wrong := np.flatnonzero(found != stated)):
        at = int(wrong[0])
        raise DataError(
            f"Pack expects {stated[at]} tokens in {name_of(readers, int(indices[at]))}, but it has "
            f"{found[at]}. lengths must count each document's ids, without eos_id, and a document "
            "must be the same each time it is read."
        )


def lengths_of(dataset: Any, readers: Readers, given: Any) -> Array:
    """The length of each document, from the argument, the dataset, or reading them all."""
    own = _stated(dataset) if given is None or readers.read_spans else None
    if given is None and own is None:
        if readers.is_async:
            raise OptionError(
                "Pack cannot read async documents before a loader runs. Pass their lengths=."
            )
        return _measured(readers, range(len(dataset)))
    lengths = own if given is None else _checked(given, len(dataset), "lengths")
    assert lengths is not None
    if readers.read_spans and own is not None:
        if given is not None:
            check(readers, range(len(own)), own, lengths)
        return own
    # No row has an empty document, so a wrong 0 would lose its tokens unnoticed.
    if empty := np.flatnonzero(lengths == 0).tolist():
        if readers.is_async:
            raise OptionError(
                f"The length of {name_of(readers, empty[0])} is 0, which Pack cannot check in an "
                "async dataset. Leave the empty documents out with a Subset."
            )
        check(readers, empty, _measured(readers, empty), lengths[empty])
    return lengths


def _stated(dataset: Any) -> Array | None:
    if type(dataset) is Subset:
        whole, chosen = _stated(dataset.dataset), dataset.indices
        if isinstance(chosen, range):
            chosen = np.arange(chosen.start, chosen.stop, chosen.step)
        return None if whole is None else whole[chosen]
    if type(dataset) is Concat:
        parts = [part for part in map(_stated, dataset.datasets) if part is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    if (lengths := _methods.attribute(dataset, "lengths")) is None or callable(lengths):
        return None
    return _checked(lengths, len(dataset), f"{type(dataset).__name__}.lengths")


def _checked(given: Any, count: int, name: str) -> Array:
    lengths = np.asarray(given)
    if lengths.ndim != 1 or (lengths.size and lengths.dtype.kind not in "iu"):
        raise OptionTypeError(
            f"{name} must have an integer for each document, but it is {lengths.dtype} of shape "
            f"{lengths.shape}."
        )
    if len(lengths) != count:
        raise OptionError(f"{name} has {len(lengths)} values, but there are {count} documents.")
    if lengths.dtype not in (np.int32, np.int64) or lengths.flags.writeable:
        lengths = lengths.astype(np.int32 if lengths.dtype == np.int32 else np.int64)
    if lengths.min(initial=0) < 0:
        raise OptionError(f"{name} is {lengths.min()} for document {lengths.argmin()}.")
    return lengths


def _measured(readers: Readers, indices: Sequence[int]) -> Array:
    read, lengths = list_reader(readers), np.empty(len(indices), np.int64)
    with Progress("Measuring documents", len(indices)) as progress:
        for first in range(0, len(indices), _AT_ONCE):
            some = list(indices[first : first + _AT_ONCE])
            try:
                samples = read(some)
            except Exception as error:
                error.add_note(f"In Pack, while it measured documents {some[0]} to {some[-1]}.")
                raise
            documents = parsed(readers, some, samples)
            lengths[first : first + len(some)] = [len(document.ids) for document in documents]
            progress.advance("", len(some))
    return lengths
