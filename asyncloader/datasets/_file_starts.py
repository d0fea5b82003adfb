"""Where each file begins among the samples of a dataset, also through views."""

import bisect
from collections import Counter
from typing import Any

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader.datasets import _methods
from asyncloader.datasets._dataset import Concat, Enumerate, Mapped, Subset
from asyncloader.datasets._files import FileDataset
from asyncloader.datasets._media_folder import MediaFolder
from asyncloader.datasets._protocol import RowDataset
from asyncloader.datasets._readers import is_instance
from asyncloader.errors import OptionError


def file_starts(dataset: Any) -> Array:
    """The rising indices at which a file or a part of a `Concat` begins, and then the length."""
    starts = np.array([0, len(dataset)], np.int64)
    return np.union1d(starts, np.asarray(_starts(dataset), np.int64).clip(*starts))


def _starts(dataset: Any) -> Any:
    if isinstance(dataset, Enumerate | Mapped):
        return file_starts(dataset._dataset)
    if isinstance(dataset, Subset) and dataset._al_is_random:
        raise OptionError(
            "SlidingWindows needs consecutive rows, but split() draws its rows at random. "
            "Divide the rows with slices, such as dataset[:800] and dataset[800:]."
        )
    if isinstance(dataset, Subset) or is_instance(dataset, "torch.utils.data", "Subset"):
        starts, chosen = file_starts(dataset.dataset), dataset.indices
        if isinstance(chosen, range) and 0 < chosen.step < len(dataset.dataset) > chosen.start >= 0:
            return -((chosen.start - starts) // chosen.step)
        files = starts.searchsorted(np.asarray(chosen, np.int64) % max(1, starts[-1]), "right")
        return np.flatnonzero(np.diff(files)) + 1
    if isinstance(dataset, Concat) or is_instance(dataset, "torch.utils.data", "ConcatDataset"):
        return np.concatenate([np.diff(file_starts(part)) for part in dataset.datasets]).cumsum()
    if isinstance(dataset, FileDataset | MediaFolder):
        return np.arange(len(dataset))
    # A built-in that knows where its files begin says so, and need not be searched.
    if (starts := _methods.attribute(dataset, "_al_file_starts")) is not None:
        return starts
    return _located(dataset) if isinstance(dataset, RowDataset) else []


def _located(dataset: RowDataset) -> list[int]:
    """Search with `locate`, which may say more than the path. A file's rows lie together."""
    name, paths = type(dataset).__name__, Counter(file.path for file in dataset._al_files)
    if paths.total() == 1:
        return []
    for path, count in paths.items():
        if count > 1:
            raise OptionError(
                f"This {name} lists {path!r} {count} times, so SlidingWindows cannot tell where "
                "the file ends. List it once, or join datasets with Concat."
            )

    def file_of(index: int) -> str | None:
        place = dataset.locate(index)
        if place is None and paths:
            raise OptionError(
                f"{name} has {len(paths)} files, and SlidingWindows must know where each ends. "
                "Define locate(index), to return the path of the file that holds a row."
            )
        if place is None or place in paths:
            return place
        return max((path for path in paths if path in str(place)), key=len, default=place)

    def end_of(start: int) -> int:
        file = file_of(start)
        return bisect.bisect(rows, False, start + 1, key=lambda row: file_of(row) != file)

    starts, rows = [0], range(len(dataset))
    while starts[-1] < len(rows):
        starts.append(end_of(starts[-1]))
    return starts
