"""A reducer that pickles an exception with its causes and its traceback, which `pickle` drops.

tblib does not fit: it skips the constructor, so a `UnicodeDecodeError` arrives with no message.
"""

import ast
import traceback
from collections.abc import Iterator
from types import CodeType, FunctionType, TracebackType
from typing import Any

# File, function, line, number of extra lines, first column and last column (-1 if unknown).
_FrameInfo = tuple[str, str, int, int, int, int]
_LINKS = ("__cause__", "__context__", "__suppress_context__")  # setting a cause sets the last


def reduce(error: BaseException) -> tuple[Any, ...]:
    reduced: Any = error.__reduce_ex__(5)
    factory, arguments, *rest = reduced
    state = rest[0] if rest else None
    links = {name: getattr(error, name) for name in _LINKS}
    notes = vars(error).get("__notes__")  # its own __getattr__ may raise anything
    frames = [_frame_info(frame) for frame in traceback.extract_tb(error.__traceback__)]
    has_reducer = any(_is_python(type(error), name) for name in ("__reduce__", "__reduce_ex__"))
    constructor = (
        (factory, arguments) if has_reducer else (_construct, (factory, arguments, error.args))
    )
    return *constructor, (state, links, notes, frames), None, None, _restore


def _is_python(kind: type, method: str) -> bool:
    return isinstance(getattr(kind, method), FunctionType)


def _construct(kind: Any, arguments: tuple[Any, ...], args: tuple[Any, ...]) -> Any:
    """Rebuild an error, even if its constructor does not accept its own `args`."""
    try:
        error = kind(*arguments)
    except Exception:
        base: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        error = base.__new__(kind, *arguments)
        base.__init__(error, *arguments)
    object.__setattr__(error, "args", args)
    return error


def _restore(error: BaseException, parts: tuple[Any, ...]) -> None:
    """Restore the rest. This avoids `setattr`, which a frozen dataclass refuses."""
    state, links, notes, frames = parts
    if state and _is_python(type(error), "__setstate__"):
        error.__setstate__(state)
    elif state:
        links = state | links
    if notes is not None:
        links["__notes__"] = notes
    for name, value in links.items():
        object.__setattr__(error, name, value)
    trace = None
    for info in reversed(frames):
        entry = _tb_entry(*info)
        entry.tb_next, trace = trace, entry
    BaseException.with_traceback(error, trace)


def _frame_info(frame: traceback.FrameSummary) -> _FrameInfo:
    line = frame.lineno or 1
    known = frame.colno is not None and frame.end_colno is not None
    columns = (frame.colno or 0, frame.end_colno or 0) if known else (-1, -1)
    return frame.filename, frame.name, line, (frame.end_lineno or line) - line, *columns


def _tb_entry(file: str, name: str, line: int, more: int, first: int, last: int) -> TracebackType:
    """Only running code has a frame, so run a `raise` that is compiled for that location."""
    span: Any = {"lineno": 1, "end_lineno": 1 + more, "col_offset": first}
    span["end_col_offset"] = last
    statement = ast.Raise(ast.Name("LookupError", ast.Load(), **span), **span)
    code = compile(ast.Module([statement], []), file, "exec")
    (entry,) = _run_raise(code.replace(co_name=name, co_qualname=name, co_firstlineno=line))
    return entry


def _run_raise(code: CodeType) -> Iterator[TracebackType]:
    """This is a generator so that its frame does not keep its callers and their batches alive."""
    try:
        exec(code, {})
    except LookupError as error:
        assert error.__traceback__ is not None and error.__traceback__.tb_next is not None
        yield error.__traceback__.tb_next
