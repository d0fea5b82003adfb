"""Copying the arrays that user code returned and may write to again."""

import copy
import dataclasses
import functools
import sys
from collections import UserDict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from asyncloader._util import dtypes, subclasses, trees

_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_SOLE = 3  # references to a child that only its parent has: that, our list and the argument

Contents = dict[int, Any]  # by address. It keeps them alive, so that no address is used again
_ValuesGetter = Callable[[Any], Collection[Any]]


def contents(item: Any) -> Contents:
    """The containers and the memory of an item that is about to go to a function."""
    found: Contents = {}
    if type(item) not in _PLAIN:
        _collect(item, found, 0)
    return found


def unshared(box: list[Any], given: Contents | None = None) -> Any:
    """The value in `box`, with a copy of each host array that other code can still reach.

    The caller must have no other reference to the value. Memory that was `given` to the function
    is not copied. A list or a dict that is the value itself is copied like an array, and any other
    container only if an array in it is.
    """
    if (kind := type(box[0])) in _PLAIN:
        return box[0]
    given, shared = given or {}, sys.getrefcount(box[0]) >= _SOLE
    if kind in (list, dict) and shared and id(box[0]) not in given:
        box[0], shared = box[0].copy(), False
    return _unshared(box[0], shared, given, {}, 1)


def detached(leaf: Any) -> Any:
    """A shallow copy of a list or of a host array. The rest as it is."""
    if type(leaf) is list or isinstance(leaf, bytearray):
        return leaf.copy()
    if isinstance(leaf, np.ndarray):
        return subclasses.like(leaf, leaf.copy("K"))
    return subclasses.like(leaf, leaf.clone()) if _is_buffer(leaf) else leaf


def _collect(node: Any, found: Contents, depth: int) -> None:
    if (values := _values_getter(type(node))) is None:
        found[_address(node)] = node
    elif id(node) not in found:
        found[id(node)] = node
        if depth < trees.MAX_DEPTH and not _PLAIN.issuperset(map(type, children := values(node))):
            for child in children:
                if type(child) not in _PLAIN:
                    _collect(child, found, depth + 1)


def _unshared(node: Any, shared: bool, given: Contents, seen: Contents, depth: int) -> Any:
    if (values := _values_getter(type(node))) is None:
        reachable = _is_buffer(node) and (shared or not _has_own_memory(node))
        return detached(node) if reachable and _address(node) not in given else node
    if (address := id(node)) in seen:
        return seen[address]
    if depth > trees.MAX_DEPTH or _PLAIN.issuperset(map(type, values(node))):
        return node
    seen[address], ours, changed = node, address in given, False
    children = list(values(node))
    for number, count in enumerate(list(map(sys.getrefcount, children))):
        if type(old := children[number]) not in _PLAIN:
            new = _unshared(old, (shared and not ours) or count > _SOLE, given, seen, depth + 1)
            if new is not old:
                children[number], changed = new, True
    if changed:
        seen[address] = _with_children(node, list(values(node)), children, ours or not shared)
    return seen[address]


def _find_values_getter(kind: type) -> _ValuesGetter | None:
    """How to list what such an object holds. None for a leaf, or a mapping that may be a file."""
    if issubclass(kind, tuple | list):
        return tuple
    if issubclass(kind, dict | UserDict):
        return kind.values
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        return lambda node: [getattr(node, name, None) for name in names]
    return None


_values_getter: Callable[[type], _ValuesGetter | None]
_values_getter = functools.lru_cache(maxsize=1024)(_find_values_getter)


def _with_children(node: Any, before: list[Any], children: list[Any], in_place: bool) -> Any:
    if isinstance(node, tuple):
        return trees.tuple_like(type(node), children)
    made = node if in_place else copy.copy(node)
    for key, old, new in zip(trees.keys_of(node), before, children, strict=True):
        if new is old:
            continue
        if isinstance(node, list | dict | UserDict):
            made[key] = new
        else:
            object.__setattr__(made, str(key), new)
    return made


def _is_buffer(node: Any) -> bool:
    """A mapped file is none: it can be larger than the memory."""
    if isinstance(node, (np.ndarray, bytearray)):
        return type(node) is np.ndarray or not isinstance(node, np.memmap)
    return dtypes.is_tensor(node) and not node.requires_grad and dtypes.is_host_tensor(node)


def _has_own_memory(buffer: Any) -> bool:
    """Whether it can only be written through this object."""
    if not isinstance(buffer, np.ndarray):
        return isinstance(buffer, bytearray) or _has_own_storage(buffer)
    if buffer.base is None:
        return buffer.flags.owndata
    if isinstance(buffer.base, np.ndarray):
        return sys.getrefcount(buffer.base) < _SOLE and _has_own_memory(buffer.base)
    return buffer.flags.owndata or isinstance(buffer.base, bytes)


def _has_own_storage(tensor: Any) -> bool:
    """Torch has no public way to count the users of a storage, so a release may lack this one."""
    storage = tensor.untyped_storage()
    count = getattr(sys.modules["torch"]._C, "_storage_Use_Count", None)
    if count is None or count(storage._cdata) > 2:  # the tensor, and `storage`
        return False
    return bool(storage.resizable() or storage.is_shared() or tensor.is_pinned())  # not borrowed


def _address(node: Any) -> int:
    if isinstance(node, np.ndarray):
        while isinstance(node.base, np.ndarray):
            node = node.base
    elif dtypes.is_tensor(node) and dtypes.is_host_tensor(node):
        return int(node.untyped_storage().data_ptr())
    return id(node)
