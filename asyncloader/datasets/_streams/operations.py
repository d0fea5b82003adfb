"""Applying a stream's functions to a chunk of rows, in whichever thread or process has it."""

from collections.abc import Callable, Iterable, Sequence
from types import CoroutineType
from typing import Any, Literal, NamedTuple

from asyncloader._util import checks
from asyncloader._util.exceptions import add_note, raisable
from asyncloader._util.rng import READ, RngScope, current_scope
from asyncloader.datasets._readers import is_async
from asyncloader.errors import OptionTypeError, UsageError

_NO_ASYNC = "A stream's {} takes a plain function. Pass an `async def` one as transform=."


class Operation(NamedTuple):
    # "parse" is ours: its function takes a whole chunk's `Lines`.
    kind: Literal["parse", "map", "filter"]
    function: Callable[[Any], Any]

    @classmethod
    def checked(cls, kind: Literal["map", "filter"], function: Any) -> "Operation":
        checks.function(kind, function)
        if is_async(function):
            raise OptionTypeError(_NO_ASYNC.format(kind))
        return cls(kind, function)


Operations = tuple[Operation, ...]


class Lines(list[Any]):
    """Lines of one file as bytes, or None for one that is too long."""

    path: str
    numbers: Sequence[int]  # from 1

    @classmethod
    def of(cls, path: str, numbers: Sequence[int], texts: Iterable[bytes | None]) -> "Lines":
        lines = cls(texts)
        lines.path, lines.numbers = path, numbers
        return lines

    def place(self, offset: int) -> str:
        return f"line {self.numbers[offset]} of {self.path!r}"


class Chunk(NamedTuple):
    """Neighbouring rows of one partition, and what seeds their `al.rng()`."""

    rows: list[Any]
    seed: int
    epoch: int
    first: int  # how many rows of the partition come before them


class LeftOut:
    """Takes the place of a row that failed or, without an error, that a filter refused."""

    def __init__(self, error: BaseException | None = None) -> None:
        self.error = error


class BadRow(NamedTuple):
    error: BaseException
    line: tuple[str, int] | None  # the file's path and the line's number, if it has only one


def user_functions(operations: Operations) -> list[Callable[[Any], Any]]:
    return [function for kind, function in operations if kind != "parse"]


def apply(operations: Operations, chunk: Chunk, run: Any) -> list[Any]:
    """A result or a `LeftOut` for each row. It gives up once `run.stopped` is true."""
    rows, lines = chunk.rows, chunk.rows if isinstance(chunk.rows, Lines) else None
    for number, (kind, function) in enumerate(operations):
        if kind == "parse":
            rows = function(rows)
            continue
        rows, scope = list(rows), RngScope(chunk.seed, chunk.epoch, (READ, number), chunk.first)
        token = current_scope.set(scope)
        try:
            for scope.offset, row in enumerate(rows):
                if run.stopped:
                    raise UsageError("This pass over the stream was closed.")
                if type(row) is LeftOut:
                    continue
                try:
                    rows[scope.offset] = _call(kind, function, row)
                except Exception as error:
                    place = f", at {lines.place(scope.offset)}" if lines else ""
                    rows[scope.offset] = LeftOut(failure := raisable(error))
                    add_note(failure, f"asyncloader: raised in the stream's {kind}{place}")
        finally:
            current_scope.reset(token)
    return rows


def _call(kind: str, function: Callable[[Any], Any], row: Any) -> Any:
    result = function(row)
    if type(result) is CoroutineType:
        result.close()
        raise OptionTypeError(_NO_ASYNC.format(kind))
    if kind == "map":
        return result
    return row if result else LeftOut()
