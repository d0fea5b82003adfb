"""Class numbers as one-hot rows."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from asyncloader._util import checks, dtypes
from asyncloader._util.dtypes import Array
from asyncloader.errors import DataError, OptionError
from asyncloader.transforms._fields import map_arrays


class OneHot:
    """Gives a field of class numbers a new last axis, with 1 at the class and 0 elsewhere.

    It takes a sample or a batch. `field` is a position, a key or a path such as "targets/digit".
    The default is the last field.
    """

    thread_safe = True
    """A loader may call it on several threads at once."""

    def __init__(self, num_classes: int, *, field: Hashable = -1, dtype: Any = "float32") -> None:
        self._classes = checks.integer("num_classes", num_classes, minimum=1)
        self._field = field
        self._dtype = dtypes.parse(dtype)

    def __call__(self, batch: Any) -> Any:
        """A batch or a sample like this one, with the field encoded in a new array."""
        return map_arrays(batch, "OneHot", self._field, self._dtype, self._encode)

    def _encode(self, labels: Array, name: str) -> Array:
        if labels.size and labels.dtype.kind not in "iub":
            raise OptionError(
                f"OneHot needs integer class numbers, but {name} is {labels.dtype}. "
                "Choose the labels with field=."
            )
        flat = labels.ravel()
        if (outside := flat[(flat < 0) | (flat.astype(np.uint64) >= self._classes)]).size:
            raise DataError(
                f"{name} holds the class {outside[0]}, "
                f"but OneHot({self._classes}) takes 0 to {self._classes - 1}."
            )
        rows = np.zeros((flat.size, self._classes), self._dtype)
        rows[np.arange(flat.size), flat.astype(np.intp)] = 1
        return rows.reshape(*labels.shape, self._classes)

    def __repr__(self) -> str:
        return f"OneHot({self._classes}, field={self._field!r})"
