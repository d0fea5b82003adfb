"""Our adapter on nvImageCodec's own CPU backend, in the place of nvJPEG."""

import numpy as np

from asyncloader._placement.cuda import jpeg_decoder
from asyncloader.memory import _driver


class HostDecoder(jpeg_decoder.JpegDecoder):
    """It writes at once, as the JPEG engine may, into memory that the host can reach."""

    _interface = "__array_interface__"

    def _create(self, device):
        library = self._library
        backends = [library.Backend(library.BackendKind.CPU_ONLY)]
        return library.Decoder(library.NVIMGCODEC_DEVICE_CPU_ONLY, 1, backends)


class SimulatedDecoder(HostDecoder):
    """Its pixels reach the simulator's memory as late as they may."""

    def decode(self, files, targets, stream):
        arrays = [np.full((t.height, t.width, 3), 0x5A, np.uint8) for t in targets]
        mine = [t._replace(ptr=a.ctypes.data) for t, a in zip(targets, arrays, strict=True)]
        decoded = super().decode(files, mine, stream)
        for target, array, done in zip(targets, arrays, decoded, strict=True):
            _driver.cuda().decoded(target.ptr, array, stream, failed=not done)
        return decoded


def install(patch, kind=SimulatedDecoder):
    patch.setattr(jpeg_decoder, "JpegDecoder", kind)
    patch.setattr(jpeg_decoder, "_decoders", {})
