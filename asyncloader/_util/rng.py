"""Random numbers that depend on a sample's position in the epoch, never on who loads it."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import numpy as np

# One stream for each kind of user function. The numbers are part of the state format.
READ, TRANSFORM, COLLATE, BATCH_TRANSFORM, SUBSTITUTE, GLOBALS = range(6)


class RngScope:
    """What seeds `rng()` in the running call of user code. The caller advances `offset`."""

    __slots__ = (
        "_at",
        "_generator",
        "epoch",
        "offset",
        "position",
        "positions",
        "seed",
        "stream",
        "stride",
    )

    def __init__(
        self, seed: int, epoch: int, stream: tuple[int, int], position: int, stride: int = 1
    ) -> None:
        self.seed = seed
        self.epoch = epoch
        self.stream = stream  # the kind of function, and its place in a list of them
        self.position = position
        self.stride = stride
        self.positions: Sequence[int] = ()  # in place of those two, where they are uneven
        self.offset = 0
        self._at = -1

    def generator(self) -> np.random.Generator:
        """The generator of the sample at `offset`; the same object until `offset` moves."""
        if self._at != self.offset:
            if self.positions:
                position = self.positions[self.offset]
            else:
                position = self.position + self.offset * self.stride
            key = struct.pack("<3Q2I", self.seed, self.epoch, position, *self.stream)
            words = np.frombuffer(key, "<u4").astype(np.uint32)
            self._generator = np.random.Generator(np.random.PCG64(words))
            self._at = self.offset
        return self._generator


class _RowsScope(RngScope):
    """The scope of a call that reads only some rows of the batch."""

    __slots__ = ("offsets",)
    offsets: Sequence[int]


current_scope: ContextVar[RngScope | None] = ContextVar("asyncloader.scope", default=None)


def narrowed(scope: RngScope, rows: Sequence[int]) -> RngScope:
    """The scope of a call that takes only these rows."""
    inner = _RowsScope(scope.seed, scope.epoch, scope.stream, scope.position, scope.stride)
    inner.positions = scope.positions
    if isinstance(scope, _RowsScope):
        inner.offsets = [scope.offsets[row] for row in rows]
    else:
        inner.offsets = [scope.offset + row for row in rows]
    inner.offset = inner.offsets[0]
    return inner


@contextlib.contextmanager
def at_rows(rows: Sequence[int]) -> Iterator[None]:
    """Make `rng()` that of the first of these rows of the current call. Uses may be nested.

    The outer scope is not changed, since other tasks may be reading other rows under it.
    """
    scope = current_scope.get()
    if scope is None:
        yield
        return
    token = current_scope.set(narrowed(scope, rows))
    try:
        yield
    finally:
        current_scope.reset(token)


def rng() -> np.random.Generator:
    """Return the NumPy random generator of the sample that is being loaded.

    Its draws depend only on the seed, the epoch, which of the loader's functions calls it, and the
    sample's position in the order. They are therefore the same for any number of workers, and after
    a resume. A second call in the same function continues the same sequence.

    Code that handles a whole batch gets the generator of the batch's first position, so its draws
    change with the batch size. Outside a loader or a pipeline's step the generator is unseeded, so
    `dataset[0]` still works.
    """
    scope = current_scope.get()
    return np.random.default_rng() if scope is None else scope.generator()
