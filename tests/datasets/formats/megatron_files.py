"""Writes Megatron's files from the layout that its `indexed_dataset.py` describes."""

import struct
from pathlib import Path

import numpy as np

CODES = {"u1": 1, "i1": 2, "i2": 3, "i4": 4, "i8": 5, "f8": 6, "f4": 7, "u2": 8}
SEQUENCES = [[1, 2, 3], [], [4], [5, 6, 7, 8, 9], [10, 11], []]


def contents(sequences=SEQUENCES, dtype="u2", *, modes=(), code=None):
    """The bytes of the `.idx` file and of the `.bin` file."""
    pieces, count = [np.array(ids, dtype).tobytes() for ids in sequences], len(sequences)
    offsets = np.cumsum([0, *map(len, pieces)])[:-1]
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code or CODES[dtype], count, count + 1)
    index += np.array(list(map(len, sequences)), "<i4").tobytes() + offsets.astype("<i8").tobytes()
    return index + np.arange(count + 1, dtype="<i8").tobytes() + bytes(modes), b"".join(pieces)


def write(prefix, *arguments, **options):
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    for suffix, content in zip((".idx", ".bin"), contents(*arguments, **options), strict=True):
        Path(f"{prefix}{suffix}").write_bytes(content)
    return prefix
