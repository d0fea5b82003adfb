"""Audio and video files, which `open` tells by their names."""

import os
import re
from collections.abc import Mapping
from typing import Any

from asyncloader._codecs.video.decoder import EXTENSIONS as VIDEO
from asyncloader.datasets._audio_folder import EXTENSIONS as AUDIO
from asyncloader.datasets._io.file import File
from asyncloader.datasets._open.sniff import Kind

KINDS: tuple[Kind, ...] = ("audio", "video")

_WEBM_HEAD = 4096
_VIDEO_TRACK = re.compile(rb"\x86[\x80-\xff]V_")  # Matroska's CodecID, its size, and its start


def asked_for(options: Mapping[str, Any]) -> Kind | None:
    """The kind that an option implies, since no other dataset takes it."""
    if "frames" in options:
        return "video"
    return "audio" if options.keys() & {"sample_rate", "seconds", "mono"} else None


def by_name(path: str) -> Kind | None:
    """WebM counts as video here, though it may hold only audio."""
    extension = os.path.splitext(path)[1].lower()
    return "video" if extension in VIDEO else "audio" if extension in AUDIO else None


def kind_of(file: File) -> Kind | None:
    if file.path.lower().endswith(".webm"):
        return "video" if _VIDEO_TRACK.search(file._head(_WEBM_HEAD)) else "audio"
    return by_name(file.path)
