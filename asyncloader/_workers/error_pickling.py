"""A reducer that pickles an exception with its causes and its traceback, which `pickle` drops.

tblib does not fit: it skips the constructor, so a `UnicodeDecodeError` arrives with no message.
"""

import ast
import traceback
from collections.abc import Iterator
from types import CodeType, FunctionType, TracebackType
from typing import Any

# File, function, line, further lines, first column and last column; -1 for an unknown column.
_Place = tuple[str, str, int, int, int, int]
_LINKS = ("__cause__", "__context__", "__suppress_context__")  # a cause sets the last one


def reduce(error: BaseException) -> tuple[Any, ...]:
    reduced: Any = error.__reduce_ex__(5)
    maker, arguments, *rest = reduced
    state = rest[0] if rest else None
    links = {name: getattr(error, name) for name in _LINKS}
    notes = getattr(error, "__notes__", None)
    places = [_place(frame) for frame in traceback.extract_tb(error.__traceback__)]
    own_way = any(_is_python(type(error), name) for name in ("__reduce__", "__reduce_ex__"))
    making = (maker, arguments) if own_way else (_make, (maker, arguments, error.args))
    return *making, (state, links, notes, places), None, None, _finish


def _is_python(kind: type, method: str) -> bool:
    return isinstance(getattr(kind, method), FunctionType)


def _make(kind: Any, arguments: tuple[Any, ...], args: tuple[Any, ...]) -> Any:
    """Many a constructor takes other arguments than the `args` that it passes on."""
    try:
        error = kind(*arguments)
    except Exception:
        base: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        error = base.__new__(kind, *arguments)
        base.__init__(error, *arguments)
    object.__setattr__(error, "args", args)
    return error


def _finish(error: BaseException, parts: tuple[Any, ...]) -> None:
    """It goes round `__setattr__`, which a frozen dataclass refuses."""
    state, links, notes, places = parts
    if state and _is_python(type(error), "__setstate__"):
        error.__setstate__(state)
    elif state:
        links = state | links
    if notes is not None:
        links["__notes__"] = notes
    for name, value in links.items():
        object.__setattr__(error, name, value)
    trace = None
    for place in reversed(places):
        entry = _entry(*place)
        entry.tb_next, trace = trace, entry
    BaseException.with_traceback(error, trace)


def _place(frame: traceback.FrameSummary) -> _Place:
    line = frame.lineno or 1
    known = frame.colno is not None and frame.end_colno is not None
    columns = (frame.colno or 0, frame.end_colno or 0) if known else (-1, -1)
    return frame.filename, frame.name, line, (frame.end_lineno or line) - line, *columns


def _entry(file: str, name: str, line: int, further: int, first: int, last: int) -> TracebackType:
    """Only running code has a frame, so this runs a `raise` that claims to stand in that place."""
    span: Any = {"lineno": 1, "end_lineno": 1 + further, "col_offset": first}
    span["end_col_offset"] = last
    statement = ast.Raise(ast.Name("LookupError", ast.Load(), **span), **span)
    code = compile(ast.Module([statement], []), file, "exec")
    (entry,) = _raising(code.replace(co_name=name, co_qualname=name, co_firstlineno=line))
    return entry


def _raising(code: CodeType) -> Iterator[TracebackType]:
    """A generator, since its frame forgets its callers, which would be kept with their batches."""
    try:
        exec(code, {})
    except LookupError as error:
        assert error.__traceback__ is not None and error.__traceback__.tb_next is not None
        yield error.__traceback__.tb_next
