"""Turning any way of naming a device into a `Device` that exists."""

import numbers
import re
from typing import Any

from asyncloader.errors import DeviceError, OptionTypeError
from asyncloader.memory._device import Device
from asyncloader.memory._driver import cuda, current_device


def resolve_device(given: Any) -> Device:
    """A name, a GPU's number, or a device of ours, torch's, CuPy's or JAX's."""
    kind, index = _parse(given)
    if kind == "cpu":
        return Device("cpu")
    if kind not in ("cuda", "gpu"):
        raise DeviceError(
            f'Device {given!r} is not supported. Use "cpu", "cuda" or "cuda:N"; for another '
            'kind of accelerator, load with device="cpu" and move each batch in your framework.'
        )
    count = cuda().device_count()
    index = current_device() if index is None else index
    if not 0 <= index < count:
        raise DeviceError(
            f"There is no cuda:{index}: this process sees {count} GPU{'s' * (count != 1)}, "
            "numbered from 0. Check the index, and CUDA_VISIBLE_DEVICES."
        )
    return Device("cuda", index)


def _parse(given: Any) -> tuple[str, int | None]:
    if isinstance(given, str):
        match = re.fullmatch(r"(\w+)(?::(-?\d{1,9}))?", given.strip().lower())
        return (match[1], int(match[2]) if match[2] else None) if match else ("", None)
    if isinstance(given, numbers.Integral) and not isinstance(given, bool):
        return "cuda", int(given)
    if hasattr(given, "type") and hasattr(given, "index"):
        return given.type, given.index
    if hasattr(given, "platform"):
        return given.platform, given.local_hardware_id
    if type(given).__module__.startswith("cupy") and hasattr(given, "id"):
        return "cuda", given.id
    raise OptionTypeError(
        f'device must be a name such as "cuda:0", or a framework\'s device, not {given!r}.'
    )
