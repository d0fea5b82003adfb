"""Packing the variable parts of a state into one value, so that its keys never change.

`torch.distributed.checkpoint` loads only the keys that a fresh state has, at every depth, and fails
if one of those was not saved. Of a key that several ranks save it keeps one value, from any rank.
So a stored state has the keys of a fresh one of version 1, and its "version" carries the rest.
"""

import base64
import copy
import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncloader._util import dtypes
from asyncloader.errors import StateError

VERSION = 2
MERGED_VERSION = 3  # only for a state with details that a reader of version 2 would overlook
_USER_DEFINED = 2  # such a dtype, as bfloat16 is, does not come back from np.save


def damaged(key: str, value: Any) -> StateError:
    """The error for a value that no saved state can have."""
    return StateError(f"The state is damaged: its {key} is {value!r:.200}.")


def pack(details: dict[str, Any], version: int = VERSION) -> str | tuple[Any, ...]:
    """The value of "version": a text, or a tuple of that and the objects that no text can hold."""
    objects: list[Any] = []
    text = f"{version}:" + json.dumps(_encode(details, objects), separators=(",", ":"))
    return (text, *objects) if objects else text


def unpack(state: Mapping[str, Any], newest: int = VERSION) -> dict[str, Any]:
    """The state with its details as keys of their own, and a number as its version."""
    version = state.get("version", 1)
    prefixes = tuple(f"{number}:" for number in range(VERSION, newest + 1))
    text, *objects = version if isinstance(version, list | tuple) and version else [version]
    if isinstance(text, str) and text.startswith(prefixes):
        try:
            details = json.loads(text[2:], object_hook=lambda d: _decode(d, objects))
            return {**state, **details, "version": int(text[0])}
        except (TypeError, ValueError, LookupError, EOFError, RecursionError, MemoryError) as error:
            raise damaged("version", text) from error
    if type(version) is int and (version == 1 or (f"{version}:" in prefixes and "layout" in state)):
        return dict(state)
    raise StateError(
        f"The state has version {version!r:.40}, but this asyncloader reads 1 to "
        f'"{newest}:...". Pass what state_dict() gave, or upgrade asyncloader.'
    )


def placeholders(tree: Any) -> Any:
    """A tree with the same flattened keys and no values. Tensors stay, as they load in place."""
    if isinstance(tree, Mapping):
        return {str(key): placeholders(value) for key, value in tree.items()}
    if isinstance(tree, list):
        entries = list(map(placeholders, tree))
        return entries if any(entry is not None for entry in entries) else None
    return tree.detach().clone() if dtypes.is_tensor(tree) else None


def _encode(value: Any, objects: list[Any]) -> Any:
    """JSON values from which `_decode` makes the same types again."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [_encode(entry, objects) for entry in value]
    if kind is dict and "$" not in value and all(type(key) is str for key in value):
        return {key: _encode(entry, objects) for key, entry in value.items()}
    if kind in (dict, tuple, set):
        entries = map(list, value.items()) if kind is dict else value
        return {"$": [kind.__name__, _encode(list(entries), objects)]}
    if kind is bytes:
        return {"$": ["bytes", base64.b64encode(value).decode()]}
    numpy = kind is np.ndarray or isinstance(value, np.generic)
    if numpy and not value.dtype.hasobject and value.dtype.isbuiltin != _USER_DEFINED:
        np.save(file := io.BytesIO(), value)
        return {"$": ["array" if kind is np.ndarray else "scalar", _encode(file.getvalue(), [])]}
    objects.append(copy.deepcopy(value))
    return {"$": ["object", len(objects) - 1]}


def _decode(node: dict[str, Any], objects: list[Any]) -> Any:
    if "$" not in node:
        return node
    kind, content = node["$"]
    if kind in ("array", "scalar"):
        array = np.load(io.BytesIO(content), allow_pickle=False)
        return array if kind == "array" else array[()]
    makers: dict[str, Any] = {"dict": dict, "tuple": tuple, "set": set, "bytes": base64.b64decode}
    return objects[content] if kind == "object" else makers[kind](content)
