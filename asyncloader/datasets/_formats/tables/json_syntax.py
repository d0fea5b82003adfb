"""Checks of JSON text before a parser sees it, which protect the stack and the memory."""

import json
import re

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader.datasets._formats.tables.arrow import MAX_DEPTH
from asyncloader.errors import DataError

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}\r\n'))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_KEY = re.compile(rb'"([^"]*)" ?:')
_SAMPLE_BYTES = 1 << 16
SPARSE = 50  # A key is rare if fewer than one in this many rows have it.


def _scan(data: bytes) -> tuple[Array, Array, Array]:
    """The quotes, brackets and line ends, whether each is inside a string, and the depth there."""
    bare = data.replace(b"\\\\", b"").replace(b'\\"', b"") + b"\n"
    marks = np.frombuffer(bare.translate(None, _NOT_STRUCTURE), np.uint8)
    in_text = np.logical_xor.accumulate(marks == ord('"'))
    return marks, in_text, np.where(in_text, 0, _STEPS[marks]).cumsum(dtype=np.int32)


def is_deeper(data: bytes, limit: int) -> bool:
    """Whether values nest past the limit. The start of a long text often shows it."""
    return any(_scan(part)[2].max() > limit for part in (data[:_SAMPLE_BYTES], data))


def has_whole_lines(data: bytes, rows: list[bytes]) -> bool:
    """Whether each line opens and closes an object, within the limit of depth."""
    marks, in_text, depths = _scan(data)
    ends = marks <= ord("\r")
    if depths.max() > MAX_DEPTH or depths.min() < 0 or depths[ends].any() or in_text[ends].any():
        return False
    return all(row.lstrip()[:1] == b"{" and row.rstrip()[-1:] == b"}" for row in rows)


def has_sparse_keys(data: bytes) -> bool:
    """Whether rows seldom share keys. Arrow would give every row room for all of them."""
    rows = (sample := data[:_SAMPLE_BYTES]).splitlines()
    if not has_inner_objects(sample) and len({(*_KEY.findall(r),) for r in rows[:-1:SPARSE]}) < 2:
        return False  # A few rows settle the usual case.
    keys = _KEY.findall(sample)
    return len(set(keys)) * len(rows) > SPARSE * len(keys)


def has_inner_objects(data: bytes) -> bool:
    sample = data[:_SAMPLE_BYTES]
    return sample.count(b"{") > len(sample.splitlines())


def depth_error(place: str) -> DataError:
    return DataError(f"The JSON in {place} is nested more than {MAX_DEPTH} levels deep.")


def fault(error: ValueError) -> str:
    """What the `json` module found, without its own account of the place."""
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at")
    return str(error)[:100]
