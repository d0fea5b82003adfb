"""A reducer that sends a memory map by its file's name, where NumPy would pickle its contents."""

import functools
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np

from asyncloader._util.dtypes import Array


class MemmapReducer:
    """Use one for each pickle. Views refer to their root array, so each file is mapped once."""

    def reduce(self, array: Array) -> Any:
        """Return None unless the array is known to match a file on disk."""
        root: Any = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        if type(root) is not np.memmap or not isinstance(root.base, mmap.mmap):
            return None
        if root.mode == "c" or not root.filename or not array.size:
            return None
        if root.ctypes.data - root.offset % mmap.ALLOCATIONGRANULARITY in self._deleted:
            return None
        try:
            inode = os.stat(root.filename).st_ino
        except OSError:
            return None
        if array is not root:
            start = array.ctypes.data - root.ctypes.data
            layout = (array.shape, array.dtype, start, array.strides)
            return _view, (type(array), root, *layout, array.flags.writeable)
        mode = "r" if root.mode == "r" else "r+"
        order = "C" if root.flags.c_contiguous else "F"
        path = os.fspath(root.filename)
        return _map, (inode, path, root.dtype, mode, root.offset, root.shape, order)

    @functools.cached_property
    def _deleted(self) -> set[int]:
        """The addresses of maps whose files were deleted or replaced. Only Linux reports them."""
        try:
            lines = Path("/proc/self/maps").read_bytes().splitlines()
        except OSError:
            return set()
        return {int(line.split(b"-")[0], 16) for line in lines if line.endswith(b" (deleted)")}


def _map(inode: int, *arguments: Any) -> Array:
    """`inode` makes the pickle differ when another file has taken the name."""
    return np.memmap(*arguments)


def _view(
    kind: type, root: Array, shape: Any, dtype: Any, start: int, strides: Any, writeable: bool
) -> Array:
    view: Array = np.ndarray(shape, dtype, root.ravel("K"), start, strides).view(kind)
    if not writeable:
        view.flags.writeable = False
    return view
