"""The public surface, found in the code: its names, their members, parameters and docstrings."""

import ast
import functools
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import asyncloader as al
import asyncloader.torch
from asyncloader._batcher.stats import BatcherStats, Percentiles
from asyncloader._engine.iterator import BatchIterator
from asyncloader._stats.report import StageStats, Stats
from asyncloader._steps.options import Options
from asyncloader._steps.skip_policy import Skipped
from asyncloader.datasets._dataset import CheckedDataset
from asyncloader.memory._tracked import MemoryStats

MODULES = (
    *(al, al.datasets, al.samplers, al.collate),
    *(al.transforms, al.memory, al.testing, al.torch, al.errors),
)
# Users get these from public calls. They cannot import them, but they do read their members.
RETURNED = (
    *(CheckedDataset, BatchIterator, Options),
    *(Stats, StageStats, Skipped, BatcherStats, Percentiles, MemoryStats),
)
# Their methods only extend those of another library's class.
MIXINS = (al.torch.TrainerMixin,)
_SYNTAX = {
    "__len__": "len()",
    "__getitem__": "[]",
    "__add__": "+",
    "__iter__": "for",
    "__aiter__": "async for",
    "__enter__": "with",
    "__aenter__": "async with",
}


@dataclass(frozen=True)
class Member:
    name: str
    owner: type
    """The class that documents it, or else the nearest that has it."""
    doc: str
    function: Any = None
    """None for an attribute or a property."""

    @property
    def label(self) -> str:
        if self.function is None:
            return self.name
        awaited = "await " if inspect.iscoroutinefunction(self.function) else ""
        return f"{awaited}{self.name}({', '.join(parameters(self.function))})"


def names(module: ModuleType) -> dict[str, Any]:
    """What the module offers, apart from other modules."""
    found = sorted(vars(module).items(), key=lambda item: item[0].lower())
    return {n: value for n, value in found if not n.startswith("_") and not inspect.ismodule(value)}


def prefix(module: ModuleType) -> str:
    return module.__name__.replace("asyncloader", "al")


def docstring(thing: Any) -> str:
    """Its own: neither inherited nor made up by `dataclass`."""
    if inspect.isclass(thing):
        return ast.get_docstring(_definition(thing)) or ""
    return inspect.cleandoc(thing.__doc__ or "")


def parameters(function: Any) -> list[str]:
    """As they are written in a call's signature, without annotations."""
    if inspect.isclass(function) and issubclass(function, BaseException):
        return []
    # DataLoader's `**unknown` takes nothing: it is there to explain what it refuses.
    kept = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in ("self", "unknown")
    ]
    text = str(inspect.Signature(kept))[1:-1].replace("'", '"')
    # A comma within brackets belongs to a default that is a tuple.
    return re.split(r", (?![^()]*\))", text) if text else []


def syntax(cls: type) -> list[str]:
    """The statements and operators that its instances support."""
    return [text for method, text in _SYNTAX.items() if hasattr(cls, method)]


def members(cls: type) -> list[Member]:
    """Methods, properties and attributes, inherited ones too, in the order of the source."""
    found: dict[str, Member] = {}
    for owner in cls.__mro__:
        if owner.__module__.partition(".")[0] != "asyncloader" or owner in MIXINS:
            continue
        for name, doc in _declared(owner):
            if name.startswith("_") and name != "__call__":
                continue
            if name not in found or (doc and not found[name].doc):
                value = getattr(cls, name, None)
                found[name] = Member(name, owner, doc, value if inspect.isroutine(value) else None)
    return list(found.values())


@functools.cache
def _definition(cls: type) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]


def _declared(cls: type) -> Iterator[tuple[str, str]]:
    body = _definition(cls).body
    for statement, following in itertools.pairwise([*body, None]):
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            yield statement.name, ast.get_docstring(statement) or ""
            for node in ast.walk(statement):
                match node:
                    case ast.Attribute(ast.Name("self"), name, ast.Store()):
                        yield name, ""
        match statement:
            case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
                yield name, _text(following)


def _text(statement: ast.stmt | None) -> str:
    match statement:
        case ast.Expr(ast.Constant(str(text))):
            return inspect.cleandoc(text)
    return ""
