"""What a sample held at one moment, without keeping the sample."""

import hashlib
import io
import pickle
import reprlib
from typing import Any

import numpy as np

from asyncloader._util import dtypes, trees


class Snapshot:
    """Compares bit for bit, so a NaN equals itself."""

    def __init__(self, sample: Any) -> None:
        leaves, structure = trees.flatten(sample)
        self._fields = {
            path: (_digest(leaf), _shown(leaf))
            for path, leaf in zip(structure.paths(), leaves, strict=True)
        }

    def change_to(self, later: "Snapshot") -> str | None:
        """The first difference in words, or None."""
        if odd := self._fields.keys() ^ later._fields.keys():
            return f"{min(map(trees.field_name, odd))} was there only once"
        for path, (digest, shown) in self._fields.items():
            other, other_shown = later._fields[path]
            if digest != other:
                how = "changed" if shown == other_shown else f"was {shown}, then {other_shown}"
                return f"{trees.field_name(path)} {how}"
        return None


class _ValuePickler(pickle.Pickler):
    """Writes arrays and tensors as their values alone, wherever and however those are stored."""

    def reducer_override(self, value: Any) -> Any:
        if dtypes.is_tensor(value):
            return tuple, ([str(value.dtype), dtypes.from_tensor(value.cpu().to_dense())],)
        if type(value) in (np.ndarray, np.memmap):
            data = value.tolist() if value.dtype.hasobject else value.tobytes()
            return tuple, ([str(value.dtype), value.shape, data],)
        return NotImplemented


def _digest(leaf: Any) -> object:
    pickler = _ValuePickler(stream := io.BytesIO())
    pickler.fast = True  # no memo, so that a repeated object pickles like two equal ones
    try:
        pickler.dump(bytes(leaf) if isinstance(leaf, memoryview) else leaf)
    except Exception:  # an open file, say: it has no value to compare
        return type(leaf)
    return hashlib.sha256(stream.getbuffer()).digest()


def _shown(leaf: Any) -> str:
    return " ".join(reprlib.repr(leaf).split())
