"""The weights of a `Mix`: checking those that are given, and comparing those of a state."""

import math
import numbers
from collections.abc import Iterable, Mapping, Set
from fractions import Fraction
from typing import Any

from asyncloader._util import checks
from asyncloader.datasets._mixture import MIN_SHARE, PERIOD, Schedule
from asyncloader.errors import OptionError, OptionTypeError, StateError

Stages = list[tuple[int, tuple[float, ...]]]


def is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Set)


def stages_of(weights: Any, count: int) -> Stages:
    """Each position that has weights, in rising order, with the shares of `count` datasets."""
    if not isinstance(weights, Mapping):
        return [(0, _shares(weights, count, "weights"))]
    name = "A position in weights"
    starts = {checks.integer(name, key, maximum=PERIOD - 1): row for key, row in weights.items()}
    if 0 not in starts:
        raise OptionError(
            "weights has no position 0, so the Mix has none to begin with. "
            "Write them as {0: [0.8, 0.2], 5_000_000: [0.5, 0.5]}."
        )
    return [(at, _shares(starts[at], count, f"weights[{at}]")) for at in sorted(starts)]


def _shares(weights: Any, count: int, name: str) -> tuple[float, ...]:
    given = weights.tolist() if hasattr(weights, "tolist") else weights
    if not is_list(given):
        raise OptionTypeError(f"{name} must be a list of numbers, not {weights!r}.")
    exact = [_exact(f"{name}[{number}]", weight) for number, weight in enumerate(given)]
    where = "" if name == "weights" else f" in {name}"
    if len(exact) != count:
        raise OptionError(
            f"Mix needs a weight for each of {count} datasets, but got {len(exact)}{where}."
        )
    if not (total := sum(exact)):
        raise OptionError(f"None of the {count} weights{where} is above 0: nothing can be drawn.")
    for number, weight in enumerate(exact):
        if 0 < weight / total < MIN_SHARE:
            raise OptionError(
                f"{name}[{number}] is less than {MIN_SHARE:g} of their sum, which is too little "
                "to be drawn. Raise it, or make it 0."
            )
    return tuple(float(weight / total) for weight in exact)


def _exact(name: str, weight: Any) -> Fraction:
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
        raise OptionTypeError(f"{name} must be a number, not {weight!r}.")
    if weight < 0 or not weight < math.inf:
        raise OptionError(f"{name} is {weight}, but must be finite and 0 or more.")
    if isinstance(weight, numbers.Rational):
        return Fraction(int(weight.numerator), int(weight.denominator))
    # As it was written, so that 0.7 and 0.3 make the same mixture as 7 and 3.
    return Fraction(repr(float(weight)))


def described(schedule: Schedule) -> list[str]:
    """The weights, for a `repr`."""
    details = [f"weights {', '.join(f'{share:.3g}' for share in schedule.shares)}"]
    if changes := len(schedule.stages) - 1:
        details.append(f"{changes} change{'s' * (changes > 1)} from {schedule.stages[1][0]} on")
    return details


def stored(schedule: Schedule) -> list[Any]:
    """The weights in a state: the shares, or `[position, shares]` pairs if they change.

    Both have one key, since torch.distributed.checkpoint loads only the keys that it expects.
    """
    stages = [[start, list(shares)] for start, shares in schedule.stages]
    return stages if len(stages) > 1 else list(schedule.shares)


def check_agreement(schedule: Schedule, saved: Any, reached: int) -> None:
    """Raise unless a state's weights are the schedule's at every position before `reached`."""
    try:
        pairs = saved if isinstance(saved[0], list | tuple) else [(0, saved)]
        there = {start: list(shares) for start, shares in pairs if start < reached}
        theirs = there[0]
    except (TypeError, ValueError, LookupError):
        raise StateError(f"The state is damaged: its weights are {saved!r}.") from None
    here = {start: list(shares) for start, shares in schedule.stages if start < reached}
    ours = here[0]
    for start in sorted(there | here):
        theirs, ours = there.get(start, theirs), here.get(start, ours)
        if theirs != ours:
            raise StateError(
                f"The state belongs to another Mix: from position {start}, weights is {theirs} "
                f"there and {ours} here. Keep the weights that it was saved with, and change "
                f"them at position {reached} or later."
            )
