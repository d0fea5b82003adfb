"""Brace patterns, as shells and WebDataset write them: `shard-{000..099}.tar`, `{train,val}`."""

import itertools
import math
import re
from collections.abc import Iterator

from asyncloader.errors import OptionError

_MAX_NAMES = 1_000_000
_MAX_GROUPS = 32
_RANGE = re.compile(r"([0-9]{1,100})\.\.([0-9]{1,100})")

# A pattern is a sequence of pieces: text, numbers with their width, or a choice of patterns.
_Piece = str | tuple[range, int] | list[list["_Piece"]]


def expand(pattern: str, shown: str) -> Iterator[str]:
    """The names in the order written. Braces around neither a range nor a choice are text.

    `shown` is the pattern as errors may give it.
    """
    if pattern.count("{") > _MAX_GROUPS:
        raise OptionError(f"{shown[:200]!r} has more than {_MAX_GROUPS} braces. Give a list.")
    pieces = _parse(pattern)
    if _count(pieces) > _MAX_NAMES:
        raise OptionError(
            f"{shown[:200]!r} stands for more than {_MAX_NAMES:,} names. Give a glob or a list."
        )
    return _names(pieces)


def _parse(pattern: str) -> list[_Piece]:
    before, brace, rest = pattern.partition("{")
    if not brace:
        return [pattern]
    depth, commas = 0, [-1]
    for end, character in enumerate(rest):
        if character == "," and depth == 0:
            commas.append(end)
        depth += (character == "{") - (character == "}")
        if depth >= 0:
            continue
        if len(commas) > 1:
            choices = [_parse(rest[a + 1 : b]) for a, b in itertools.pairwise([*commas, end])]
            return [before, choices, *_parse(rest[end + 1 :])]
        if bounds := _RANGE.fullmatch(rest[:end]):
            return [before, _numbers(*bounds.groups()), *_parse(rest[end + 1 :])]
        break
    return [before + brace, *_parse(rest)]


def _numbers(first: str, last: str) -> tuple[range, int]:
    is_padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    step = 1 if int(first) <= int(last) else -1
    return range(int(first), int(last) + step, step), max(len(first), len(last)) * is_padded


def _count(pieces: list[_Piece]) -> int:
    return math.prod(
        sum(map(_count, piece)) if isinstance(piece, list) else abs(piece[0].stop - piece[0].start)
        for piece in pieces
        if not isinstance(piece, str)
    )


def _names(pieces: list[_Piece]) -> Iterator[str]:
    return map("".join, itertools.product(*map(_spellings, pieces)))


def _spellings(piece: _Piece) -> list[str]:
    if isinstance(piece, str):
        return [piece]
    if isinstance(piece, list):
        return [name for choice in piece for name in _names(choice)]
    return [str(number).zfill(piece[1]) for number in piece[0]]
