"""The options `dtype`, `device` and `backend`: one value, or a tree shaped like the batch."""

import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

from asyncloader._util.trees import MAX_DEPTH, Path, Structure, field_name
from asyncloader.errors import MissingPackageError, OptionError

_BACKENDS = ("numpy", "cupy", "torch", "jax")


def parse(spec: Any, parse_one: Callable[[Any], Any], depth: int = 0) -> Any:
    """The same tree, of tuples and dicts, with each value checked."""
    if depth > MAX_DEPTH:
        raise OptionError(f"A placement option is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(spec, tuple | list):
        return tuple(parse(part, parse_one, depth + 1) for part in spec)
    if isinstance(spec, Mapping):
        return {key: parse(part, parse_one, depth + 1) for key, part in spec.items()}
    return None if spec is None else parse_one(spec)


def values(spec: Any) -> list[Any]:
    """Every value in a parsed option."""
    if isinstance(spec, tuple | dict):
        parts = spec.values() if isinstance(spec, dict) else spec
        return [value for part in parts for value in values(part)]
    return [] if spec is None else [spec]


def parse_backend(name: Any) -> str:
    if not isinstance(name, str) or name.lower() not in _BACKENDS:
        raise OptionError(f"backend must be one of {list(_BACKENDS)}, not {name!r}.")
    name = name.lower()
    if name in ("torch", "jax") and importlib.util.find_spec(name) is None:
        raise MissingPackageError(f'backend="{name}" needs {name}. Run: pip install {name}')
    return str(name)


def assign(option: str, spec: Any, structure: Structure) -> list[tuple[Any, range, bool]]:
    """List each value, the leaves that it covers, and whether it was given for a single leaf."""
    found: list[tuple[Any, range, bool]] = []

    def walk(part: Any, node: Structure, path: Path, first: int) -> None:
        if part is None:
            return
        if not isinstance(part, tuple | dict):
            found.append((part, range(first, first + len(node.paths())), node.kind is None))
            return
        by_key = _by_key(option, part, node, path)
        for key, child in zip(node.keys, node.children, strict=True):
            walk(by_key.get(key), child, (*path, key), first)
            first += len(child.paths())

    walk(spec, structure, (), 0)
    return found


def _by_key(option: str, part: Any, node: Structure, path: Path) -> dict[Any, Any]:
    place = field_name(path) if path else "the batch"
    if node.kind is None:
        raise OptionError(f"{option} has several entries, but {place} is a single array.")
    if isinstance(part, dict):
        if unknown := [key for key in part if key not in node.keys]:
            raise OptionError(f"{option} names {unknown}, but {place} has only {list(node.keys)}.")
        return part
    if issubclass(node.kind, Mapping):
        raise OptionError(
            f"{option} is a tuple, but {place} is a mapping. Give a dict with keys from "
            f"{list(node.keys)}."
        )
    if len(part) != len(node.keys):
        raise OptionError(
            f"{option} has {len(part)} entries, but {place} has {len(node.keys)} fields. "
            "Give None for those to leave as they are."
        )
    return dict(zip(node.keys, part, strict=True))


def example(structure: Structure, value: str) -> str:
    """Show, for a message, the option that gives `value` to the first field only."""
    if structure.kind is None or not structure.keys:
        return repr(value)
    first = example(structure.children[0], value)
    if issubclass(structure.kind, tuple | list):
        rest = ", None" * (len(structure.keys) - 1) or ","
        return f"({first}{rest})"
    return f"{{{structure.keys[0]!r}: {first}}}"
