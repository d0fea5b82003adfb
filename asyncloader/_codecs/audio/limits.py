"""The largest audio that is decoded."""

from asyncloader._codecs.undecodable import Undecodable

MAX_SAMPLES = 1 << 30  # of all channels together, which is 4 GiB
MAX_RATE = 3_072_000


def check_size(frames: int, channels: int) -> None:
    if frames * channels > MAX_SAMPLES:
        raise Undecodable(
            f"it would decode to {frames * channels:,} samples, and the limit is {MAX_SAMPLES:,}. "
            "Read a part of it with seconds="
        )
