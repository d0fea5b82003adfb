"""Arrays in memory."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncloader._util import dtypes, subclasses, trees
from asyncloader._util.columns import ArrayColumn, is_dense
from asyncloader._util.dtypes import Array
from asyncloader.datasets._formats.rows import ColumnDataset
from asyncloader.errors import DataError, OptionError, OptionTypeError

_LAZY_LIBRARIES = ("h5py", "zarr", "dask", "netCDF4", "tables")  # Their arrays stay in storage.
_WARN_FROM = 16 << 20  # A smaller one, in bytes, is read without a warning.


class ArrayDataset(ColumnDataset):
    """Rows of arrays or CPU tensors of one length, which are used without being copied.

    `ArrayDataset(x, y)` gives tuples, also for a single array, and `ArrayDataset(x=x, y=y)` gives
    dicts. Tensors stay tensors, and subclasses keep their class. An h5py or zarr array is read into
    memory whole, so use `HDF5Dataset` or `ZarrDataset` for a large one. Lists work too.
    """

    _al_subclasses: tuple[subclasses.Subclass | None, ...] = ()  # An older pickle has none.

    def __init__(self, /, *arrays: Any, **named: Any) -> None:
        if arrays and named:
            raise OptionError("Give ArrayDataset its arrays all by position or all by name.")
        if not arrays and not named:
            raise OptionError("ArrayDataset needs at least one array.")
        sources: dict[Any, Any] = dict(named.items() or enumerate(arrays))
        names = [trees.field_name((key,)) for key in sources]
        columns = list(map(_column, names, sources.values()))
        for name, column in zip(names, columns, strict=True):
            if column.length != columns[0].length:
                raise DataError(
                    f"The arrays of an ArrayDataset must be of one length, but {names[0]} has "
                    f"{columns[0].length} rows and {name} has {column.length}."
                )
        super().__init__(dict(zip(named, columns, strict=True)) if named else tuple(columns))
        self._al_subclasses = tuple(
            subclass if subclass and subclasses.fits_batches(subclass.kind) else None
            for subclass in map(subclasses.of, sources.values())
        )
        self._al_mixed |= any(self._al_subclasses)  # Slabs hold only plain arrays.

    def _al_batch(self, indices: Array) -> Any:
        return self._al_wrapped(super()._al_batch(indices))

    def _al_sample(self, index: int) -> Any:
        sample = super()._al_sample(index)
        return self._al_wrapped(sample) if self._al_mixed else sample

    def _al_wrapped(self, tree: Any) -> Any:
        leaves = list(tree.values() if isinstance(tree, dict) else tree)
        for number, subclass in enumerate(self._al_subclasses):
            if subclass:
                leaf = leaves[number]
                array = np.asarray(leaf) if isinstance(leaf, np.generic) else leaf
                leaves[number] = subclass.wrap(array)
        return self._al_fields.build(leaves)


def _column(name: str, source: Any) -> ArrayColumn:
    if isinstance(source, Mapping):
        raise OptionTypeError(f"In ArrayDataset, {name} is a mapping. Use ArrayDataset(**columns).")
    if isinstance(source, np.ma.MaskedArray):
        raise OptionTypeError(
            f"In ArrayDataset, {name} is a masked array, and batches have no masks. "
            "Pass array.filled(value), and np.ma.getmaskarray(array) as a further field."
        )
    if dtypes.is_tensor(source):
        if not is_dense(source):
            raise OptionTypeError(
                f"In ArrayDataset, {name} must be a dense CPU tensor of a numeric dtype, not "
                f"{source.layout} {source.dtype} on {source.device}. Try .cpu() or .to_dense()."
            )
        array = source
    elif isinstance(source, list | tuple):
        array = _from_list(source)
    else:
        _warn_if_stored(name, source)
        array = np.asarray(source)
    if array.ndim == 0:
        raise OptionTypeError(
            f"In ArrayDataset, {name} ({type(source).__name__}) has no first axis of samples."
        )
    return ArrayColumn(array)


def _warn_if_stored(name: str, source: Any) -> None:
    """It cannot be read lazily, because the caller may close its file once the dataset is made."""
    library = type(source).__module__.partition(".")[0]
    if library not in _LAZY_LIBRARIES or not isinstance(getattr(source, "dtype", None), np.dtype):
        return
    if (nbytes := math.prod(source.shape or ()) * source.dtype.itemsize) >= _WARN_FROM:
        warnings.warn(
            f"ArrayDataset reads all {nbytes >> 20:,} MiB of {name}, an array of {library}, into "
            "memory. If you want that, pass np.asarray(array). To read rows as they are needed, "
            "use HDF5Dataset, or give the array itself to the loader.",
            RuntimeWarning,
            stacklevel=4,
        )


def _from_list(values: Any) -> Array:
    """Numbers become an array. Text, ragged rows and the rest stay the objects that they are."""
    if not any(isinstance(value, str | bytes) or dtypes.is_tensor(value) for value in values):
        try:
            array = dtypes.from_list(values)
        except ValueError:
            pass
        else:
            if dtypes.category(array.dtype) != "other":
                return array
    return np.fromiter(values, object, len(values))
