"""Samples and batches as trees of tuples, named tuples, mappings and dataclasses."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import operator
from collections import UserDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from asyncloader.errors import DataError, OptionError

MAX_DEPTH = 32

Path = tuple[Hashable, ...]


class Structure(NamedTuple):
    """A tree without its leaves. Hashable, and holds none of the tree's data."""

    kind: Any = None  # the container's type; None for a leaf
    keys: tuple[Hashable, ...] = ()
    children: tuple[Structure, ...] = ()
    factory: Any = None  # of a defaultdict

    def build(self, leaves: Iterable[Any], shells: list[Any] | None = None) -> Any:
        """Make the tree that has these leaves, in the order that `flatten` gave them.

        `shells` are shallow copies of the original containers, also from `flatten`. They are filled
        instead of new containers, which keeps their other attributes.
        """
        return self._build(iter(leaves), iter(shells) if shells else None)

    def builder(self) -> Callable[[Sequence[Any]], Any]:
        """An equivalent of `build` that is quicker for a leaf, or a flat tuple or dict."""
        if self.kind is None:
            return operator.itemgetter(0)
        if all(child.kind is None for child in self.children):
            if self.kind is tuple:
                return tuple
            if self.kind is dict:
                keys = self.keys
                return lambda leaves: dict(zip(keys, leaves, strict=True))
        return self.build

    def flattener(self) -> Callable[[Any], Sequence[Any]]:
        """The inverse of `builder`: it gives the leaves of a tree that has this structure."""
        if self.kind is None:
            return lambda leaf: (leaf,)
        if all(child.kind is None for child in self.children):
            if self.kind is tuple:
                return tuple
            if self.kind is dict and len(self.keys) > 1:
                return operator.itemgetter(*self.keys)
        if self.kind is dict and self.children == (LEAF,):
            return lambda tree: tuple(tree.values())
        return lambda tree: flatten(tree)[0]

    def paths(self) -> list[Path]:
        """The keys that lead to each leaf."""
        if self.kind is None:
            return [()]
        pairs = zip(self.keys, self.children, strict=True)
        return [(key, *rest) for key, child in pairs for rest in child.paths()]

    def _build(self, leaves: Iterator[Any], shells: Iterator[Any] | None) -> Any:
        kind = self.kind
        if kind is None:
            return next(leaves)
        values = [next(leaves) if c is LEAF else c._build(leaves, shells) for c in self.children]
        if kind is tuple:
            return tuple(values)
        if kind is list:
            return values
        if issubclass(kind, tuple):
            return tuple_like(kind, values)
        items = dict(zip(self.keys, values, strict=True))
        if kind is dict:
            return items
        shell = next(shells) if shells else None
        if issubclass(kind, Mapping):
            return _mapping(kind, items, self.factory, shell)
        # __post_init__ checks or converts one sample; it must not run again on a batch.
        instance = object.__new__(kind) if shell is None else shell
        for name, value in items.items():
            object.__setattr__(instance, str(name), value)
        return instance


LEAF = Structure()


def tuple_like(kind: Any, values: list[Any]) -> Any:
    if hasattr(kind, "_fields"):
        return tuple.__new__(kind, values)  # its own __new__ checks or converts one sample
    with contextlib.suppress(Exception):
        made = kind(values)
        if len(made) == len(values) and all(map(operator.is_, made, values)):
            return made
    return tuple(values)  # its constructor wants something else, as torch.Size does


def _mapping(kind: Any, items: dict[Any, Any], factory: Any, shell: Any) -> Any:
    makers: list[Callable[[], Any]] = [
        lambda: kind(items),
        lambda: kind(**items),
        lambda: _fill(kind(), items),
    ]
    if issubclass(kind, defaultdict):
        makers.insert(0, lambda: kind(factory, items))
    if shell is not None:
        makers.insert(0, lambda: _fill(shell, items))
    for make in makers:
        with contextlib.suppress(Exception):  # a guess at a constructor can fail in any way
            made = make()
            if len(made) == len(items) and all(made[k] is v for k, v in items.items()):
                return made
    return items  # its constructor wants something else


def _fill(mapping: Any, items: dict[Any, Any]) -> Any:
    attributes = getattr(mapping, "__dict__", {})
    for key, value in items.items():
        # Some mappings show their entries as attributes too.
        if key in attributes and key in mapping and attributes[key] is mapping[key]:
            attributes[key] = value
        mapping[key] = value
    return mapping


def _shell(node: Any) -> Any:
    """A shallow copy of a container, or None if filling it could change the original."""
    if isinstance(node, dict | UserDict) or not isinstance(node, Mapping):
        with contextlib.suppress(Exception):
            return copy.copy(node)
    return None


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
    tree: Any,
    *,
    open_list: Callable[[list[Any]], bool] | None = None,
    shells: list[Any] | None = None,
) -> tuple[list[Any], Structure]:
    """Split a tree into its leaves and its structure.

    A list is a leaf, unless `open_list` says that it is a branch. `shells` collects what `build`
    needs to keep the attributes that a mapping or a dataclass has besides its fields.
    """
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, open_list, shells, 0)


def _flatten(
    node: Any,
    leaves: list[Any],
    open_list: Callable[[list[Any]], bool] | None,
    shells: list[Any] | None,
    depth: int,
) -> Structure:
    kind: type = type(node)
    if not (is_container(kind) or (kind is list and open_list and open_list(node))):
        leaves.append(node)
        return LEAF
    if depth == MAX_DEPTH:
        raise too_deep()
    keys = keys_of(node)
    children = [_flatten(v, leaves, open_list, shells, depth + 1) for v in values_of(node, keys)]
    if kind is dict or isinstance(node, tuple | list):
        return Structure(kind, keys, tuple(children))
    if shells is not None:
        shells.append(_shell(node))
    return Structure(kind, keys, tuple(children), factory_of(node))


def too_deep() -> DataError:
    return DataError(f"A sample is nested more than {MAX_DEPTH} levels deep, or holds itself.")


def factory_of(node: Any) -> Any:
    """The `Structure.factory` of a branch."""
    return node.default_factory if isinstance(node, defaultdict) else None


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
    prefix = find(structure, selector, option)[0]
    return [i for i, path in enumerate(structure.paths()) if path[: len(prefix)] == prefix]


def find(structure: Structure, selector: Any, option: str) -> tuple[Path, Structure]:
    """The path and the structure of the branch or leaf that such a selector names."""
    if structure.kind is None:
        if selector in (0, -1):
            return (), structure
    elif isinstance(selector, str) and selector not in structure.keys:
        selector = tuple(int(p) if p.isdecimal() else p for p in selector.split("/"))
    node, prefix = structure, []
    for key in selector if isinstance(selector, tuple) else (selector,):
        count = len(node.keys)
        if key not in node.keys and str(key) in node.keys:
            key = str(key)
        elif key not in node.keys and type(key) is int and -count <= key < count:
            key = node.keys[key]
        if key not in node.keys:
            fields = ", ".join(map(field_name, structure.paths()))
            raise OptionError(f"{option} names {selector!r}, but the batch has only {fields}.")
        prefix.append(key)
        node = node.children[node.keys.index(key)]
    return tuple(prefix), node
