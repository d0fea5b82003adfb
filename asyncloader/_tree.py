"""Samples and batches as trees of tuples, named tuples, mappings and dataclasses."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from asyncloader._errors import DataError, OptionError

MAX_DEPTH = 32

Path = tuple[Hashable, ...]


class Structure(NamedTuple):
    """A tree without its leaves. Hashable, and holds none of the tree's data."""

    kind: Any = None  # the container's type; None for a leaf
    keys: tuple[Hashable, ...] = ()
    children: tuple[Structure, ...] = ()
    factory: Any = None  # of a defaultdict

    def build(self, leaves: Iterable[Any]) -> Any:
        """Make the tree that has these leaves, in the order that `flatten` gave them."""
        return self._build(iter(leaves))

    def paths(self) -> list[Path]:
        """The keys that lead to each leaf."""
        if self.kind is None:
            return [()]
        pairs = zip(self.keys, self.children, strict=True)
        return [(key, *rest) for key, child in pairs for rest in child.paths()]

    def _build(self, leaves: Iterator[Any]) -> Any:
        kind = self.kind
        if kind is None:
            return next(leaves)
        values = [next(leaves) if c is LEAF else c._build(leaves) for c in self.children]
        if kind is tuple:
            return tuple(values)
        if issubclass(kind, tuple | list):
            return kind(*values) if hasattr(kind, "_fields") else kind(values)
        items = dict(zip(self.keys, values, strict=True))
        if kind is dict:
            return items
        if issubclass(kind, Mapping):
            return _mapping(kind, items, self.factory)
        # __post_init__ checks or converts one sample; it must not run again on a batch.
        instance = object.__new__(kind)
        for name, value in items.items():
            object.__setattr__(instance, str(name), value)
        return instance


LEAF = Structure()


def _mapping(kind: Any, items: dict[Any, Any], factory: Any) -> Any:
    if issubclass(kind, defaultdict):
        return kind(factory, items)
    for by_keyword in (False, True):
        try:
            made = kind(**items) if by_keyword else kind(items)
        except TypeError:
            continue
        if len(made) == len(items) and all(made.get(k) is v for k, v in items.items()):
            return made
    return items  # its constructor wants something else


def _is_container(kind: type) -> bool:
    """Whether values of this type are branches of a sample. Lists are not."""
    return issubclass(kind, tuple | Mapping) or dataclasses.is_dataclass(kind)


is_container: Callable[[type], bool] = functools.lru_cache(maxsize=1024)(_is_container)


def keys_of(node: Any) -> tuple[Hashable, ...]:
    """The keys of a branch: positions, field names or mapping keys."""
    if isinstance(node, tuple | list):
        return getattr(node, "_fields", None) or tuple(range(len(node)))
    if isinstance(node, Mapping):
        return tuple(node)
    return tuple(field.name for field in dataclasses.fields(node))


def values_of(node: Any, keys: tuple[Hashable, ...]) -> Iterable[Any]:
    """The children of a branch, in the order of `keys`."""
    if isinstance(node, tuple | list):
        return node
    if isinstance(node, Mapping):
        return [node[key] for key in keys]
    return [getattr(node, str(key)) for key in keys]


def flatten(
    tree: Any, *, open_list: Callable[[list[Any]], bool] | None = None
) -> tuple[list[Any], Structure]:
    """Split a tree into its leaves and its structure.

    A list is a leaf, unless `open_list` says that it is a branch.
    """
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, open_list, 0)


def _flatten(
    node: Any, leaves: list[Any], open_list: Callable[[list[Any]], bool] | None, depth: int
) -> Structure:
    kind: type = type(node)
    if not (is_container(kind) or (kind is list and open_list and open_list(node))):
        leaves.append(node)
        return LEAF
    if depth == MAX_DEPTH:
        raise DataError(f"A sample is nested more than {MAX_DEPTH} levels deep, or holds itself.")
    keys = keys_of(node)
    children = tuple(_flatten(v, leaves, open_list, depth + 1) for v in values_of(node, keys))
    factory = node.default_factory if isinstance(node, defaultdict) else None
    return Structure(kind, keys, children, factory)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same tree with `function` applied to each leaf."""
    leaves, structure = flatten(tree)
    return structure.build(map(function, leaves))


def field_name(path: Path) -> str:
    """A leaf as messages name it: `field 0`, `field "meta/id"`, or `the data` for a bare leaf."""
    if not path:
        return "the data"
    if len(path) == 1 and isinstance(path[0], int):
        return f"field {path[0]}"
    return f'field "{repr("/".join(map(str, path)))[1:-1]}"'


def select(structure: Structure, selector: Any, option: str) -> list[int]:
    """The numbers of the leaves at or below a key, a position, "a/b" or a tuple of keys."""
    if structure.kind is None:
        if selector == 0:
            return [0]
    elif isinstance(selector, str) and selector not in structure.keys:
        selector = tuple(int(p) if p.isdecimal() else p for p in selector.split("/"))
    node, prefix = structure, []
    for key in selector if isinstance(selector, tuple) else (selector,):
        if key not in node.keys and str(key) in node.keys:
            key = str(key)
        elif key not in node.keys and type(key) is int and 0 <= key < len(node.keys):
            key = node.keys[key]
        if key not in node.keys:
            fields = ", ".join(map(field_name, structure.paths()))
            raise OptionError(f"{option} names {selector!r}, but the batch has only {fields}.")
        prefix.append(key)
        node = node.children[node.keys.index(key)]
    return [i for i, path in enumerate(structure.paths()) if list(path[: len(prefix)]) == prefix]
