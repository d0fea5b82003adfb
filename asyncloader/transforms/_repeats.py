"""Finding the draws of a transform that its seed does not decide.

A global generator that moves during a call proves nothing, since any thread may have moved it. So
the call is repeated with the same seed, and only a different result is an error.
"""

import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncloader._util import dtypes, trees
from asyncloader.errors import OptionError

_FIRST_CALLS = 8  # are repeated in any case, to find a generator that the transform holds
_REPEATS_OF_A_CALL = 16
_REPEATS_IN_ALL = 512  # limits the cost in a program whose other threads draw all the time
_TORCH = "torch's global generator"


class RepeatCheck:
    """Watches the calls of one transform. Its counts need not be exact under threads."""

    def __init__(self) -> None:
        self._calls = 0
        self._repeats = 0
        self._fault = ""  # fails every later call too, or Skip would hide it

    def call(self, run: Callable[[set[str] | None], Any], transform: Any) -> Any:
        """The result of `run`, which can note the torch functions that draw in a set."""
        if self._fault:
            raise OptionError(self._fault)
        if self._repeats >= _REPEATS_IN_ALL:
            return run(None)
        self._calls += 1
        is_early = self._calls <= _FIRST_CALLS
        result, moved = _watching(run, None)
        if not (moved or is_early):
            return result
        for _ in range(_REPEATS_OF_A_CALL):
            functions: set[str] = set()
            again, moved_again = _watching(run, functions)
            moved &= moved_again  # a transform that draws does so each time, given one seed
            if _contents(result) != _contents(again):
                self._fault = _fault(transform, moved, functions)
                raise OptionError(self._fault)
            self._repeats += 1
            if not moved:
                break
        return result


def _watching(
    run: Callable[[set[str] | None], Any], functions: set[str] | None
) -> tuple[Any, set[str]]:
    before = _states()
    result = run(functions)
    return result, {name for name, state in _states().items() if state != before[name]}


def _states() -> dict[str, Any]:
    return {
        "Python's random module": random.getstate(),
        "NumPy's global generator (np.random)": pickle.dumps(np.random.get_state(legacy=False)),
        _TORCH: sys.modules["torch"].get_rng_state().numpy().tobytes(),
    }


def _contents(result: Any) -> list[Any]:
    """The numbers in a result. Other objects may differ just by their identity."""
    contents: list[Any] = []
    for leaf in trees.flatten(result, open_list=lambda _: True)[0]:
        if dtypes.is_tensor(leaf) or hasattr(leaf, "__array_interface__"):
            array = dtypes.from_tensor(leaf) if dtypes.is_tensor(leaf) else np.asarray(leaf)
            contents.append((array.shape, array.dtype.hasobject or array.tobytes()))
        elif isinstance(leaf, int | float | str | bytes):
            contents.append(repr(leaf))
    return contents


def _fault(transform: Any, moved: set[str], functions: set[str]) -> str:
    name = getattr(transform, "__qualname__", type(transform).__name__)
    inside = f" in {', '.join(sorted(functions))}()" if functions else ""
    sources = " and ".join(source + inside * (source == _TORCH) for source in sorted(moved))
    cause = f"draws from {sources}" if moved else "has a generator or other state of its own"
    advice = ', or call it without Torchvision and with executor="process"' if moved else ""
    return (
        f"Torchvision cannot make {name} repeatable, because it {cause}. Draw with al.rng() or "
        f"with functions such as torch.rand instead{advice}."
    )
