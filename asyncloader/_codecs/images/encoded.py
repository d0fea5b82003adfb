"""An image that travels encoded, to be decoded on a GPU, and the choice of those that can be."""

import copy
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from asyncloader._codecs.images import formats, geometry
from asyncloader._codecs.images.decoder import Decoder
from asyncloader._util.dtypes import Array
from asyncloader.errors import OptionTypeError

MAX_GPU_PIXELS = 1 << 24  # The CPU decodes a larger image at a reduced scale, in less memory.
_SCAN, _END = b"\xff\xda", b"\xff\xd9"
_USUAL_FRAMES = b"\xff\xc0", b"\xff\xc2", b"\xff\xc1"  # baseline, progressive, extended
_ARRAYS_HAVE = frozenset(name for name in dir(np.ndarray) if not name.startswith("_"))


class EncodedImage:
    """What `decoder="cuda"` puts in a sample. It has a `shape`, and refuses to give pixels.

    It holds the file's `data`, or else the final `pixels` and the `reason` for decoding them here.
    """

    dtype = np.dtype(np.uint8)
    ndim = 3
    name = ""  # for an error, where its file is known

    def __init__(self, decoder: Decoder, data: bytes, randoms: Sequence[float]) -> None:
        """Read the header. Raises `Undecodable`, as the CPU's decoding would."""
        assert decoder.size is not None
        self._decoder, self._randoms = decoder, randoms
        self.size = decoder.size
        self.shape = decoder.shape(*self.size)
        self.width_axis = -1 if decoder.layout == "CHW" else -2
        self.data = data
        self.pixels: Array | None = None
        self.flipped = False
        header, box, _ = decoder.header(data, randoms)
        self.reason = _reason_for_cpu(data, header)
        if self.reason:
            self._decode()
        else:
            self.stored = header.height, header.width
            exact = decoder.follows_pillow and decoder.crop != "random"
            self.crop = _described(box, self.stored, header.orientation, exact=exact)

    def _decode(self) -> None:
        pixels = self._decoder.image(self.data, self._randoms)
        if self._decoder.layout == "CHW":
            pixels = pixels.transpose(1, 2, 0)
        self.data, self.pixels, self.stored = b"", np.ascontiguousarray(pixels), self.size
        self.crop = _described(geometry.Box(), self.size, 1, exact=False)

    def decoded_on_cpu(self, reason: str) -> "EncodedImage":
        other = copy.copy(self)
        other.reason = reason
        other._decode()
        return other

    def mirrored(self) -> "EncodedImage":
        other = copy.copy(self)
        other.flipped = not self.flipped
        return other

    def switches(self) -> tuple[bool, bool, bool, bool]:
        """Whether it is flipped, bicubic, antialiased and planar."""
        decoder = self._decoder
        cubic = decoder.interpolation == "bicubic"
        return self.flipped, cubic, decoder.antialias, decoder.layout == "CHW"

    def _no_pixels(self, *_: Any, **__: Any) -> NoReturn:
        _refuse()

    __array__ = __getitem__ = __setitem__ = _no_pixels
    __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _no_pixels
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _no_pixels
    __truediv__ = __floordiv__ = __pow__ = _no_pixels

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        _refuse()

    def __getattr__(self, name: str) -> Any:
        if name in _ARRAYS_HAVE:
            _refuse()
        raise AttributeError(f'An image with decoder="cuda" is still encoded, and has no {name}.')

    def __repr__(self) -> str:
        return f'<an image of shape {self.shape} that waits for decoder="cuda">'


def images_in(leaf: Any) -> list[EncodedImage]:
    """The images of a batch's field, or the one of a single sample. Empty for any other leaf."""
    if type(leaf) is list:
        return leaf if EncodedImage in map(type, leaf) else []
    return [leaf] if type(leaf) is EncodedImage else []


def refuse_encoded(leaves: Iterable[Any]) -> None:
    """For code that needs pixels, and would pass over an encoded image in silence."""
    if any(map(images_in, leaves)):
        _refuse()


def _refuse() -> NoReturn:
    raise OptionTypeError(
        'This code needs the pixels of an image, but with decoder="cuda" they exist only on '
        "the GPU, once the batch is there. Only RandomFlip, and a Normalize at the end of "
        "batch_transform, work before that. Move other work into the training loop, or pass "
        'decoder="cpu".'
    )


def _reason_for_cpu(data: bytes, header: formats.ImageHeader) -> str:
    """Why nvJPEG might not give the CPU's image or its error. Empty if there is no such reason."""
    import simplejpeg  # type: ignore[import-untyped]

    from asyncloader._codecs.images import colour

    if formats.format_of(data) != "Jpeg":
        return "not a JPEG"
    if header.height * header.width > MAX_GPU_PIXELS:
        return "very large"
    if not data.endswith(_END) and data.rfind(_END) < data.rfind(_SCAN):
        return "no end marker"
    try:
        colours = simplejpeg.decode_jpeg_header(data)[2]
    except (ValueError, KeyError):  # KeyError is for a subsampling that it has no name for
        return "unusual header"
    if colours not in ("YCbCr", "Gray"):
        return "CMYK or RGB coding"
    # nvJPEG gives zeros for some lossless files: https://github.com/NVIDIA/nvImageCodec/issues/50
    frame = struct.pack(">HBHH", 11 if colours == "Gray" else 17, 8, header.height, header.width)
    if not any(marker + frame in data for marker in _USUAL_FRAMES):
        return "lossless or arithmetic coding"
    if header.profile and colour.conversion(header.profile, "L" if colours == "Gray" else "RGB"):
        return "ICC profile"
    return ""


def _described(
    box: geometry.Box, stored: tuple[int, int], orientation: int, *, exact: bool
) -> tuple[Any, ...]:
    """The upright crop of stored RGB pixels: its offset, then the kernel's two `Axis` structs.

    An `exact` box may cut through pixels, and the filter reaches beyond it.
    """

    # The CPU's own code picks the view, of an array that has strides but is never read.
    whole = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), stored, (3 * stored[1], 3))
    view = geometry.upright(whole, orientation)
    if not exact:
        view, box = box.of(view), geometry.Box()
    rows, columns = view.shape
    down = rows, view.strides[0], box.top * rows, box.height * rows
    across = columns, view.strides[1], box.left * columns, box.width * columns
    return view.ctypes.data - whole.ctypes.data, *down, *across
