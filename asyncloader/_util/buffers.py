"""Copying the arrays that user code returned and may write to again."""

import copy
import dataclasses
import sys
from collections import UserDict
from typing import Any

import numpy as np

from asyncloader._util import dtypes, subclasses, trees

_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_SOLE = 3  # references to a child that only its parent has: that, our list and the argument

Contents = dict[int, Any]  # by address. It keeps them alive, so that no address is used again


def contents(item: Any, found: Contents | None = None, depth: int = 0) -> Contents:
    """The containers and the memory of an item that is about to go to a function."""
    found = {} if found is None else found
    if type(item) not in _PLAIN and (address := _address(item)) not in found:
        found[address] = item
        for child in _children(item) if depth < trees.MAX_DEPTH else ():
            contents(child, found, depth + 1)
    return found


def unshared(box: list[Any], given: Contents | None = None) -> Any:
    """The value in `box`, with a copy of each host array that other code can still reach.

    The caller must have no other reference to the value. Memory that was `given` to the function
    is not copied, and a container is only copied if an array in it is.
    """
    if type(box[0]) in _PLAIN:
        return box[0]
    given = given or {}
    if type(box[0]) is list and sys.getrefcount(box[0]) >= _SOLE and id(box[0]) not in given:
        box[0] = box[0].copy()
    return _unshared(box, False, given, {}, 0)[0]


def detached(leaf: Any) -> Any:
    """A shallow copy of a list or of a host array. The rest as it is."""
    if type(leaf) is list or isinstance(leaf, bytearray):
        return leaf.copy()
    if isinstance(leaf, np.ndarray):
        return subclasses.like(leaf, leaf.copy("K"))
    return subclasses.like(leaf, leaf.clone()) if _is_buffer(leaf) else leaf


def _unshared(node: Any, shared: bool, given: Contents, seen: Contents, depth: int) -> Any:
    if _is_buffer(node):
        reachable = shared or not _has_own_memory(node)
        return detached(node) if reachable and _address(node) not in given else node
    if id(node) in seen or depth > trees.MAX_DEPTH or not (children := _children(node)):
        return seen.get(id(node), node)
    seen[id(node)], ours = node, id(node) in given
    counts = list(map(sys.getrefcount, children))
    made = [
        _unshared(child, (shared and not ours) or count > _SOLE, given, seen, depth + 1)
        for child, count in zip(children, counts, strict=True)
    ]
    if any(new is not old for new, old in zip(made, children, strict=True)):
        seen[id(node)] = _with_children(node, made, in_place=ours or not shared)
    return seen[id(node)]


def _children(node: Any) -> list[Any]:
    """None of a container of plain values, or of a mapping that may be a file to read."""
    if isinstance(node, tuple | list):
        children = list(node)
    elif isinstance(node, dict | UserDict):
        children = list(node.values())
    elif dataclasses.is_dataclass(type(node)):
        children = [getattr(node, field.name, None) for field in dataclasses.fields(node)]
    else:
        return []
    return [] if _PLAIN.issuperset(map(type, children)) else children


def _with_children(node: Any, children: list[Any], *, in_place: bool) -> Any:
    if isinstance(node, tuple):
        return trees.tuple_like(type(node), children)
    made = node if in_place else copy.copy(node)
    for key, old, new in zip(trees.keys_of(node), _children(node), children, strict=True):
        if new is old:
            continue
        if isinstance(node, list | dict | UserDict):
            made[key] = new
        else:
            object.__setattr__(made, str(key), new)
    return made


def _is_buffer(node: Any) -> bool:
    """A mapped file is none: it can be larger than the memory."""
    if dtypes.is_tensor(node):
        return not node.requires_grad and dtypes.is_host_tensor(node)
    return isinstance(node, np.ndarray | bytearray) and not isinstance(node, np.memmap)


def _has_own_memory(buffer: Any) -> bool:
    """Whether it can only be written through this object. Torch has no public way to tell."""
    if not isinstance(buffer, np.ndarray):
        return isinstance(buffer, bytearray)
    if isinstance(buffer.base, np.ndarray):
        return sys.getrefcount(buffer.base) < _SOLE and _has_own_memory(buffer.base)
    return buffer.flags.owndata or isinstance(buffer.base, bytes)


def _address(node: Any) -> int:
    if dtypes.is_tensor(node) and dtypes.is_host_tensor(node):
        return int(node.untyped_storage().data_ptr())
    while isinstance(node, np.ndarray) and isinstance(node.base, np.ndarray):
        node = node.base
    return id(node)
