"""Every call that we make to nvImageCodec."""

import io
import threading
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from asyncloader._util.cores import own_cores
from asyncloader._util.exceptions import require
from asyncloader.errors import DeviceError

_INSTALL = "'nvidia-nvimgcodec-cu13[nvjpeg]>=0.9', with cu12 in place of cu13 for CUDA 12"


class Target(NamedTuple):
    """Device memory for an image's RGB pixels, as they are stored."""

    ptr: int
    height: int
    width: int


class JpegDecoder:
    """nvJPEG on one GPU, which must be current. Any thread may call it."""

    _interface = "__cuda_array_interface__"

    def __init__(self, device: int) -> None:
        from PIL import Image

        self._library = require("nvidia.nvimgcodec", purpose='decoder="cuda"', install=_INSTALL)
        self._params = self._library.DecodeParams(apply_exif_orientation=False)
        self._lock = threading.Lock()
        self._decoder = self._create(device)
        # Without nvJPEG it fails on every file, and all would quietly go to the CPU.
        Image.new("RGB", (64, 64)).save(probe := io.BytesIO(), "JPEG")
        if self._decoder.decode([probe.getvalue()], params=self._params)[0] is None:
            raise DeviceError(
                f"nvImageCodec cannot decode a JPEG on cuda:{device}, most likely because nvJPEG "
                f"is missing or is for another CUDA. Run: pip install {_INSTALL}."
            )

    def _create(self, device: int) -> Any:
        """The first backend that can decode a file always does, so that its pixels repeat.

        The library's CPU backend is left out, since ours notices more kinds of damage.
        """
        library, kinds = self._library, self._library.BackendKind
        chosen = (kinds.HW_GPU_ONLY, kinds.GPU_ONLY, kinds.HYBRID_CPU_GPU)
        return library.Decoder(device, own_cores(), [library.Backend(kind) for kind in chosen])

    def decode(self, files: Sequence[bytes], targets: Sequence[Target], stream: Any) -> list[bool]:
        """Say which files were decoded. Work that is queued on `stream` later sees their pixels.

        The JPEG engine does not wait for the stream, so the targets must be idle already.
        """
        library = self._library
        views = [SimpleNamespace(**{self._interface: _described(target)}) for target in targets]
        images = library.as_images(views, stream.ptr, sample_format=library.SampleFormat.I_RGB)
        with self._lock:
            decoded = self._decoder.decode(
                files, images=images, params=self._params, cuda_stream=stream.ptr
            )
        return [image is not None for image in decoded]


def _described(target: Target) -> dict[str, Any]:
    shape = (target.height, target.width, 3)
    return {"shape": shape, "typestr": "|u1", "data": (target.ptr, False), "version": 3}


_decoders: dict[int, JpegDecoder] = {}
_creating = threading.Lock()


def on(device: int) -> JpegDecoder:
    """The decoder that all loaders of a GPU share, since each has threads and memory of its own."""
    with _creating:
        if device not in _decoders:
            _decoders[device] = JpegDecoder(device)
        return _decoders[device]
