"""Checks of plain arguments, worded the same everywhere."""

import numbers

import numpy as np

from asyncloader._errors import OptionError, OptionTypeError


def integer(name: str, value: object, *, minimum: int = 0, maximum: int | None = None) -> int:
    """Return `value` as an int within the bounds. A bool or a float is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise OptionTypeError(f"{name} must be an integer, not {value!r}.")
    number = int(value)
    if number < minimum:
        raise OptionError(f"{name} must be at least {minimum}, not {number}.")
    if maximum is not None and number > maximum:
        raise OptionError(f"{name} must be at most {maximum}, not {number}.")
    return number


def flag(name: str, value: object) -> bool:
    """Return `value` as a bool. Other truthy things, such as "false", are refused."""
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise OptionTypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def seed(value: object) -> int:
    """Return `value` as an unsigned 64-bit seed."""
    return integer("seed", value, maximum=2**64 - 1)


def layout(value: object) -> None:
    """Refuse anything but the two orders of an image's axes."""
    if value not in ("CHW", "HWC"):
        raise OptionError(f'layout must be "CHW" or "HWC", not {value!r}.')
