"""What identifies an item inside a pipeline. A job's `request` lists the ids that it was made of.

An item of the source is known by its number in the pass. A piece, which is an item that a
`flat_map` made, is known by its parent and its number among that parent's pieces. So no id depends
on timing.
"""

from collections.abc import Sequence
from typing import TypeAlias

Parent: TypeAlias = "tuple[ItemId, ...]"  # what a `flat_map` was given: several ids for a batch
ItemId: TypeAlias = "int | tuple[Parent, int]"

_SPREAD = 0x9E3779B97F4A7C15  # odd and large, so that the pieces of two parents lie far apart


def origin(item: ItemId) -> int:
    """The number of the first item of the source that it was made from."""
    return item if isinstance(item, int) else origin(item[0][0])


def parents(items: Sequence[ItemId]) -> list[Parent]:
    """Those of the pieces among the items, and theirs in turn."""
    found = list({item[0]: None for item in items if not isinstance(item, int)})
    return found and found + parents([member for parent in found for member in parent])


def lineage(items: Sequence[ItemId]) -> list[ItemId]:
    """The items, and all that they were made from."""
    return [*items, *(member for parent in parents(items) for member in parent)]


def rng_position(item: ItemId) -> int:
    """What seeds its `al.rng()`. States rely on it to draw the same again."""
    if isinstance(item, int):
        return item
    return (rng_position(item[0][0]) * _SPREAD + item[1]) % 2**64


def describe(item: ItemId) -> str:
    return f"item {item}" if isinstance(item, int) else f"piece {item[1]} of {describe(item[0][0])}"
