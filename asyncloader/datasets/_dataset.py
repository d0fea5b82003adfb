"""`Dataset`, and the views that its methods return."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from asyncloader._util import checks, dtypes, forks, trees
from asyncloader._util.dtypes import Array
from asyncloader._util.skipping import skipping_if
from asyncloader.datasets import _combine, _concat, _indices, _select
from asyncloader.datasets._readers import (
    Readers,
    batched_readers,
    defines_readers,
    is_async,
    is_indexed,
    mixture_of,
    readers_of,
    refuse_mixture,
)
from asyncloader.errors import OptionError, OptionTypeError

_Sample = TypeVar("_Sample", covariant=True)


def _with_slices(method: Any, *, inherited: bool) -> Any:
    @functools.wraps(method, updated=())
    def __getitem__(self: Any, index: Any) -> Any:
        if isinstance(index, slice):
            return Subset(self, range(len(self))[index])
        return method.__get__(self, type(self))(index)

    vars(__getitem__)["_al_unsliced"] = None if inherited else method
    return __getitem__


class Dataset(Generic[_Sample]):
    """An optional base that adds slices, `map`, `filter`, `split` and `+`.

    A subclass defines `__len__`, and `__getitem__` for integers or `get_batch`, plain or
    `async def`. It sets `thread_safe = True` if several threads may call it at once.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        method = inspect.getattr_static(cls, "__getitem__")
        is_own = "__getitem__" in vars(cls)
        is_wrapped = hasattr(method, "_al_unsliced") and not is_own
        if hasattr(method, "__get__") and not is_wrapped:
            wrapper = _with_slices(method, inherited=not is_own)
            wrapper.__isabstractmethod__ = getattr(method, "__isabstractmethod__", False)
            cls.__getitem__ = wrapper  # type: ignore[method-assign]

    def __getitem__(self, index: Any) -> Any:
        """One sample (to be awaited, if the dataset is async), or a `Subset` for a slice."""
        read = _combine.item_reader(batched_readers(self))
        length = len(self)  # type: ignore[arg-type]
        return read(_indices.one(index, length, type(self).__name__))

    __getitem__ = _with_slices(__getitem__, inherited=True)

    def __add__(self, other: Any) -> Concat:
        if not is_indexed(other):
            return NotImplemented
        # The members of a Concat are not checked again, or a long sum would take quadratic time.
        left, right = (s if type(s) is Concat else Concat([s]) for s in (self, other))
        total = Concat.__new__(Concat)
        total._datasets = left._datasets + right._datasets
        total._starts = left._starts + [len(left) + start for start in right._starts]
        total._al_length = len(left) + len(right)
        return total

    def __radd__(self, other: Any) -> Concat:
        return Concat([other, self]) if is_indexed(other) else NotImplemented

    def map(self, function: Callable[[Any], Any]) -> Dataset[Any]:
        """A view whose samples are `function(sample)`, computed at each read.

        The function is plain or `async def`, and may use `al.rng()`. One thread at a time calls
        it, unless it has `thread_safe = True`.
        """
        return Mapped(self, function)

    def filter(self, predicate: Callable[[Any], Any]) -> Any:
        """Read every sample now, and return the `Subset` for which `predicate(sample)` is true.

        If the dataset or the predicate is async, await the result.
        """
        _check_callable("filter", predicate)
        refuse_mixture(self, "filter")
        readers = readers_of(self, plain=True)
        length = len(self)  # type: ignore[arg-type]
        if not readers.is_async and not is_async(predicate):
            return Subset(self, _select.matches(readers, length, predicate))

        async def select() -> Subset:
            return Subset(self, await _select.matches_async(readers, length, predicate))

        return select()

    def split(self, sizes: Sequence[float], *, seed: int = 0) -> list[Subset]:
        """Divide the samples at random into subsets that do not overlap and leave none out.

        `sizes` are counts that add up to the length, or fractions that add up to 1. The result
        depends only on them, the length and the seed.
        """
        refuse_mixture(self, "split")
        length = len(self)  # type: ignore[arg-type]
        parts = [Subset(self, part) for part in _select.split(length, sizes, checks.seed(seed))]
        for part in parts:
            part._al_is_random = True
        return parts


class CheckedDataset(Dataset[Any]):
    """The base of formats and views, whose public methods check their arguments."""

    _al_length: int

    def _al_readers(self, plain: bool) -> Readers:
        """Its readers. Any that `_al_reading` keeps must not refer to `self`."""
        raise NotImplementedError

    @forks.cached_property
    def _al_reading(self) -> Readers:
        with skipping_if(False):
            readers, mixture = self._al_readers(True), mixture_of(self)
        return _combine.computed(readers, mixture.unshuffled) if mixture else readers

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_al_reading"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_al_length" not in state and "_length" in state:  # The first release pickled it.
            self._al_length = vars(self).pop("_length")

    def __len__(self) -> int:
        return self._al_length

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join([f'{len(self)} samples', *self._al_details()])})"

    def _al_details(self) -> list[str]:
        return []

    def __getitem__(self, index: Any) -> Any:
        """One sample (to be awaited, if what lies beneath is async), or a `Subset` for a slice."""
        return self._al_sample(_indices.one(index, self._al_length, type(self).__name__))

    def _al_index(self, index: Any) -> int:
        return _indices.one(index, self._al_length, type(self).__name__)

    def _al_sample(self, index: int) -> Any:
        return _combine.item_reader(self._al_reading)(index)

    @property
    def schema(self) -> Any:
        """The `shape` and `dtype` of each field of a sample; None unless `read_into` works."""
        return self._al_schema

    @forks.cached_property
    def _al_schema(self) -> Any:
        with skipping_if(False):
            return self._al_readers(True).schema

    def get_batch(self, indices: Any) -> Any:
        """The samples at `indices`, stacked along a new first axis."""
        read = self._al_batch_reader()
        if read is None:
            raise OptionTypeError(
                f"{self!r} can only be read sample by sample. A DataLoader will batch it."
            )
        checked = _indices.many(indices, self._al_length, type(self).__name__)
        if len(checked) == 0:
            raise OptionError("get_batch needs at least one index.")
        return read(checked)

    def _al_batch_reader(self) -> Callable[[Array], Any] | None:
        return _combine.batch_reader(self._al_reading)

    def read_into(self, indices: Any, out: Any) -> None:
        """Write the samples at `indices` into `out`: C-contiguous arrays, shaped like a batch."""
        if self._al_schema is None:
            raise OptionTypeError(f"{self!r} has no fixed numeric schema, which read_into needs.")
        checked = _indices.many(indices, self._al_length, type(self).__name__)
        arrays = _destinations(self._al_schema, len(checked), out)
        if len(checked):
            self._al_fill(checked, arrays)

    def _al_fill(self, indices: Array, out: Any) -> None:
        assert self._al_reading.read_into is not None
        self._al_reading.read_into(indices, out)


def _destinations(schema: Any, rows: int, out: Any) -> Any:
    fields, structure = trees.flatten(schema)
    leaves, given = trees.flatten(out, open_list=lambda _: True)
    by_path = dict(zip(given.paths(), leaves, strict=True))
    if by_path.keys() != set(structure.paths()):
        raise OptionError(f"out must have the fields of the schema, {schema!r}.")
    arrays = []
    for path, field in zip(structure.paths(), fields, strict=True):
        leaf, wanted = by_path[path], field.batched(rows)
        array = dtypes.from_tensor(leaf) if dtypes.is_tensor(leaf) and leaf.is_cpu else leaf
        if not (
            isinstance(array, np.ndarray)
            and (array.shape, array.dtype) == (wanted.shape, wanted.dtype)
            and array.flags.c_contiguous
            and array.flags.writeable
        ):
            raise OptionError(
                f"In out, {trees.field_name(path)} must be a writable, C-contiguous array "
                f"of {wanted!r} on the CPU."
            )
        arrays.append(array)
    return structure.build(arrays)


def _length_of(dataset: Any) -> int:
    if not defines_readers(type(dataset)):
        readers_of(dataset)  # This refuses what cannot be read.
    return len(dataset)


def _check_callable(name: str, function: object) -> None:
    if not callable(function):
        raise OptionTypeError(f"{name} needs a function of one sample, not {function!r}.")


class Subset(CheckedDataset):
    """The samples of `dataset` at `indices`: integers, a range, a slice or a boolean mask.

    Indices may repeat, and negative ones count from the end. A range takes no memory.
    """

    _al_is_random = False  # Whether `split` drew the indices.

    def __init__(self, dataset: Any, indices: Any) -> None:
        refuse_mixture(dataset, "A Subset or a slice")
        length, name = _length_of(dataset), type(dataset).__name__
        if isinstance(indices, slice):
            indices = range(length)[indices]
        chosen: range | Array
        if isinstance(indices, range) and (not indices or min(indices[0], indices[-1]) >= 0):
            chosen = indices
            if indices:
                _indices.one(max(indices[0], indices[-1]), length, name)
        elif isinstance(indices, Iterable):
            chosen = _indices.many(indices, length, name)
            chosen.flags.writeable = False
        else:
            raise OptionTypeError(
                f"Subset needs a sequence of indices, not {indices!r}. "
                "For the first n samples pass range(n)."
            )
        self._dataset, self._chosen, self._al_length = dataset, chosen, len(chosen)

    @property
    def dataset(self) -> Any:
        """The dataset beneath."""
        return self._dataset

    @property
    def indices(self) -> range | Array:
        """Where each sample lies in `dataset`."""
        return self._chosen

    def _al_readers(self, plain: bool) -> Readers:
        return _combine.subset(readers_of(self._dataset, plain=plain), self._chosen)

    def _al_details(self) -> list[str]:
        return [f"of {type(self._dataset).__name__}"]


class Concat(CheckedDataset):
    """The samples of each of `datasets` in turn, which is also what `a + b` gives.

    If their dtypes differ, a batch's dtype depends on its samples. The loader's `dtype=` makes it
    constant.
    """

    def __init__(self, datasets: Iterable[Any]) -> None:
        if isinstance(datasets, Dataset) or not isinstance(datasets, Iterable):
            raise OptionTypeError("Concat takes a list of datasets: Concat([first, second]).")
        self._datasets = tuple(datasets)
        if not self._datasets:
            raise OptionError("Concat needs at least one dataset.")
        for dataset in self._datasets:
            refuse_mixture(dataset, "Concat")
        *self._starts, self._al_length = 0, *itertools.accumulate(map(_length_of, self._datasets))

    @property
    def datasets(self) -> tuple[Any, ...]:
        """The datasets beneath."""
        return self._datasets

    def _al_readers(self, plain: bool) -> Readers:
        parts = [readers_of(dataset, plain=plain) for dataset in self._datasets]
        if not plain and len({part.is_async for part in parts}) > 1:
            blocking = [readers_of(dataset, plain=True) for dataset in self._datasets]
            parts = parts if any(part.is_async for part in blocking) else blocking
        return _concat.concatenated(parts, self._starts, self._al_length)

    def _al_details(self) -> list[str]:
        return [f"of {len(self._datasets)} datasets"]


class Enumerate(CheckedDataset):
    """Samples are `(index, sample)`, so a shuffled batch says where its rows came from."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._al_length = dataset, _length_of(dataset)
        self._al_mixture = mixture_of(dataset)

    def _al_readers(self, plain: bool) -> Readers:
        return _combine.enumerated(readers_of(self._dataset, plain=plain))

    def _al_details(self) -> list[str]:
        return [f"of {type(self._dataset).__name__}"]


class Mapped(CheckedDataset):
    """What `Dataset.map` returns."""

    def __init__(self, dataset: Any, function: Callable[[Any], Any]) -> None:
        _check_callable("map", function)
        self._dataset, self._function, self._al_length = dataset, function, _length_of(dataset)
        self._al_mixture = mixture_of(dataset)

    def _al_readers(self, plain: bool) -> Readers:
        # A plain function needs a thread anyway, so the read shares its trip there.
        base = readers_of(self._dataset, plain=not is_async(self._function))
        return _combine.mapped(base, self._function)

    def _al_details(self) -> list[str]:
        return [f"of {type(self._dataset).__name__}"]
