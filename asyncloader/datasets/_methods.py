"""Which of a dataset's reading methods count.

Everything is looked up without `__getattr__`: a wrapper that forwards unknown names would otherwise
offer the fast paths of what it wraps, and its own `__getitem__` would be passed over.
"""

import inspect
from typing import Any, NamedTuple

_PREFERENCE = ("read_into", "get_batch", "__getitems__", "__getitem__")
_ABSENT = object()


class _Definition(NamedTuple):
    depth: int  # It counts along the method resolution order, and is -1 on the instance.
    owner: Any
    value: Any


def attribute(thing: Any, name: str) -> Any:
    """The value of an attribute that the object itself has, or None."""
    if inspect.getattr_static(thing, name, _ABSENT) is _ABSENT:
        return None
    return getattr(thing, name, None)


def owner(dataset: Any, name: str) -> Any:
    """The class, or the instance, whose definition of `name` is in force; None without one."""
    found = _definitions(dataset, name)
    return found[0].owner if found else None


def readers(dataset: Any, *, without: str = "") -> dict[str, Any]:
    """The bound reading methods that a subclass has not made stale, best first."""
    names = [name for name in _PREFERENCE if name != without]
    found = {name: each for name in names if (each := _definitions(dataset, name))}
    found = {name: each for name, each in found.items() if each[0].value is not None}
    if "read_into" in found and attribute(dataset, "schema") is None:
        del found["read_into"]

    def outdates(newer: str, older: str) -> bool:
        if found[newer][0].depth >= found[older][0].depth:
            return False
        # A subclass that only adds a faster reader leaves the slower ones valid.
        return len(found[newer]) > 1 or _PREFERENCE.index(newer) > _PREFERENCE.index(older)

    return {
        name: _bind(each[0], dataset)
        for name, each in found.items()
        if not any(outdates(other, name) for other in found)
    }


def _definitions(dataset: Any, name: str) -> list[_Definition]:
    found = []
    if not name.startswith("__") and type(dataset).__dictoffset__:
        own = object.__getattribute__(dataset, "__dict__")
        if name in own:
            found.append(_Definition(-1, dataset, own[name]))
    for depth, kind in enumerate(type(dataset).__mro__):
        value = vars(kind).get(name, _ABSENT)
        # See through the slicing of `Dataset`. None there means that the class defined nothing.
        if (value := getattr(value, "_al_unsliced", value)) is _ABSENT:
            continue
        is_placeholder = (
            getattr(value, "__isabstractmethod__", False)
            or (value is None and vars(kind)[name] is not None)
            or (kind.__module__, kind.__name__) == ("torch.utils.data.dataset", "Dataset")
        )
        if not is_placeholder:
            found.append(_Definition(depth, kind, value))
    return found


def _bind(definition: _Definition, dataset: Any) -> Any:
    value = definition.value
    if definition.depth < 0 or not hasattr(type(value), "__get__"):
        return value
    return value.__get__(dataset, type(dataset))
