"""Noticing a stream or sampler that ignores the state which was loaded into it."""

import zlib
from typing import Any

from asyncloader._util.exceptions import warn


def digest(state: Any) -> int:
    return zlib.crc32(repr(state).encode(errors="backslashreplace"))


def warn_if_restarted(name: str, state: Any, began: Any) -> None:
    """`state` follows the first item after a resume, and `began` digests that of the pass's first.

    This is no error, because an endless stream that has just finished a lap looks the same.
    """
    if digest(state) == began:
        warn(
            f"The {name} seems to have started again from its beginning, so this resume repeats "
            "samples: its state is the same as after the first one of the saved pass. state_dict "
            "must hold its position, and after load_state_dict, __iter__ must go on from there."
        )
