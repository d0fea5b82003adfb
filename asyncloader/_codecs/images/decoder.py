"""Encoded bytes to pixels of the wanted size and layout."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from asyncloader._codecs.images import crop_options, formats, geometry
from asyncloader._codecs.undecodable import Undecodable
from asyncloader._util import checks
from asyncloader._util.dtypes import Array
from asyncloader._util.exceptions import require
from asyncloader._util.rng import rng
from asyncloader.errors import OptionError

Crop = Literal["center", "random"] | None
DecoderName = Literal["cpu", "cuda"]
Interpolation = Literal["bilinear", "bicubic"]
Layout = Literal["CHW", "HWC"]

MAX_PIXELS = 89_000_000  # under the count at which Pillow warns
_REDUCING_GAP = 2  # Before Pillow's filter, a random crop keeps this many times the target.


@functools.cache
def _codecs() -> SimpleNamespace:
    """Import the modules that need the `images` extra."""
    for module in ("PIL", "simplejpeg", "cv2"):
        require(
            module, purpose="Decoding images", install="pillow simplejpeg opencv-python-headless"
        )
    from asyncloader._codecs.images import colour, jpeg, netpbm, pillow, png, resample, tiff

    readers = {"Jpeg": jpeg.read, "Png": png.read, "Tiff": tiff.read, "Netpbm": netpbm.read}
    for kind in ("WebP", "Bmp", "Gif", "Avif"):
        readers[kind] = functools.partial(pillow.read, kind=kind)
    return SimpleNamespace(colour=colour, readers=readers, resample=resample)


@contextlib.contextmanager
def _reading(data: bytes) -> Iterator[None]:
    try:
        yield
    except (Undecodable, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many types
        reason = f"{str(formats.format_of(data)).upper()}: {str(error).rstrip('.')}"
        raise Undecodable(f"it is truncated, corrupt or unsupported ({reason})") from error


class Decoder:
    """Checked options, and the decoding that they describe. Any thread may call it."""

    # The defaults, which a pickle takes if it is older than an option.
    exif = icc = True
    scale, ratio, crop_pct = geometry.SCALE, geometry.RATIO, 1.0
    interpolation: Interpolation = "bilinear"
    decoder: DecoderName = "cpu"

    def __init__(
        self,
        size: Any,
        crop: Crop,
        antialias: bool,
        layout: Layout,
        max_pixels: int,
        exif: bool,
        *,
        icc: bool,
        scale: geometry.Bounds,
        ratio: geometry.Bounds,
        crop_pct: float,
        interpolation: Interpolation,
        decoder: DecoderName,
    ) -> None:
        self.size = checks.size_and_crop(size, crop)
        self.crop = crop
        self.antialias = checks.flag("antialias", antialias)
        checks.layout(layout)
        self.layout = layout
        self.max_pixels = checks.integer("max_pixels", max_pixels, minimum=1)
        self.exif = checks.flag("exif", exif)
        self.icc = checks.flag("icc", icc)
        self.scale = crop_options.check_bounds("scale", scale, 1, "(0.08, 1.0)")
        self.ratio = crop_options.check_bounds("ratio", ratio, math.inf, "(3 / 4, 4 / 3)")
        self.crop_pct = crop_options.check_crop_pct(crop_pct)
        for name, needed in [("scale", "random"), ("ratio", "random"), ("crop_pct", "center")]:
            if crop != needed and getattr(self, name) != getattr(Decoder, name):
                raise OptionError(f'{name} applies only to crop="{needed}", and crop is {crop!r}.')
        if interpolation not in ("bilinear", "bicubic"):
            raise OptionError(
                f'interpolation must be "bilinear" or "bicubic", not {interpolation!r}.'
            )
        if interpolation != "bilinear" and size is None:
            raise OptionError(
                f"interpolation={interpolation!r} needs size=(height, width) as well."
            )
        self.interpolation = interpolation
        if decoder not in ("cpu", "cuda"):
            raise OptionError(f'decoder must be "cpu" or "cuda", not {decoder!r}.')
        if decoder == "cuda" and size is None:
            raise OptionError('decoder="cuda" needs size=(height, width) as well.')
        self.decoder = decoder
        _codecs()

    @property
    def follows_pillow(self) -> bool:
        """Whether it resizes with Pillow's own filter, and rounds a centre crop as timm does."""
        return self.antialias and (self.interpolation == "bicubic" or self.crop_pct < 1)

    def shape(self, height: int, width: int) -> tuple[int, int, int]:
        return (3, height, width) if self.layout == "CHW" else (height, width, 3)

    def draw(self) -> list[float]:
        """Draw the random numbers that choose the current sample's crop."""
        return rng().random(geometry.DRAWS).tolist() if self.crop == "random" else []

    def box(self, height: int, width: int, randoms: Sequence[float]) -> geometry.Box:
        """The crop of an upright image of this size, for the numbers that `draw` gave."""
        if self.size and self.crop == "center" and (self.follows_pillow or self.crop_pct < 1):
            return geometry.resized_centre((height, width), self.size, self.crop_pct)
        return geometry.crop((height, width), self.size, self.crop, randoms, self.scale, self.ratio)

    def image(self, data: bytes, randoms: Sequence[float], out: Array | None = None) -> Array:
        """Decode to uint8 sRGB, into `out` if it is given."""
        codecs = _codecs()
        header, pixels, box = self._decoded(data, randoms, mask=False)
        if self.size and self.follows_pillow:
            if self.crop == "random":  # As in torchvision, nothing outside the crop is blended in.
                pixels, box = box.of(pixels), geometry.Box()
            pixels = codecs.resample.filtered(pixels, *self.size, self.interpolation, box)
            pixels = codecs.colour.to_srgb(pixels, header.profile)
        else:
            # Rotation and colour conversion come last, when there are the fewest pixels.
            pixels = geometry.as_stored(box.of(pixels), header.orientation)
            if self.size:
                size = self.size[::-1] if geometry.is_sideways(header.orientation) else self.size
                pixels = codecs.resample.smooth(
                    pixels, *size, self.interpolation, antialias=self.antialias
                )
            pixels = codecs.colour.to_srgb(pixels, header.profile)
            pixels = geometry.upright(pixels, header.orientation)
        if out is None:
            out = np.empty(self.shape(*pixels.shape[:2]), np.uint8)
        if self.layout == "CHW":
            codecs.resample.write_planes(pixels, out)
        else:
            out[...] = pixels
        return out

    def mask(self, data: bytes, randoms: Sequence[float]) -> Array:
        """Decode the stored numbers as (H, W). Resizing never blends them."""
        _, pixels, box = self._decoded(data, randoms, mask=True)
        pixels = box.of(pixels)
        return np.array(
            _codecs().resample.nearest(pixels, *self.size) if self.size else pixels, order="C"
        )

    def header(
        self, data: bytes, randoms: Sequence[float], *, mask: bool = False
    ) -> tuple[formats.ImageHeader, geometry.Box, float]:
        """The checked header, and what `_plan` makes of it."""
        codecs, kind = _codecs(), formats.format_of(data)
        if kind is None:
            start = f"it starts with {data[:16]!r}, and no {formats.NAMES} file does"
            raise Undecodable(start if data else "it is empty")
        with _reading(data):
            header: formats.ImageHeader = codecs.readers[kind](data, mask=mask)
        if not self.exif:
            header = header._replace(orientation=1)
        if not self.icc:
            header = header._replace(profile=None)
        return header, *self._plan(header, randoms)

    def _decoded(
        self, data: bytes, randoms: Sequence[float], *, mask: bool
    ) -> tuple[formats.ImageHeader, Array, geometry.Box]:
        """The header, an upright view of the pixels, and the part that is wanted."""
        header, box, shrink = self.header(data, randoms, mask=mask)
        with _reading(data):
            pixels = header.pixels(shrink)
        if mask and pixels.ndim == 3:
            raise Undecodable("a mask must be a palette or grey image, and this one has colours")
        return header, geometry.upright(pixels, header.orientation), box

    def _plan(
        self, header: formats.ImageHeader, randoms: Sequence[float]
    ) -> tuple[geometry.Box, float]:
        """The crop, and the most that the format's own decoder may shrink the image by."""
        height, width = header.height, header.width
        if height * width > self.max_pixels:
            raise Undecodable(
                f"it has {height} by {width} pixels, and max_pixels is {self.max_pixels:,}. "
                "Raise that if you trust the file"
            )
        if height * width == 0:
            raise Undecodable("it has no pixels")
        if self.size is None:
            return geometry.Box(), 1
        if geometry.is_sideways(header.orientation):
            height, width = width, height
        down, across = height / self.size[0], width / self.size[1]
        box = self.box(height, width, randoms)
        shrink = min(down * box.height, across * box.width)
        if self.follows_pillow:  # A reduced JPEG would move evaluation pixels by several levels.
            shrink = shrink / _REDUCING_GAP if self.crop == "random" else 1
        return box, shrink

    def details(self) -> list[str]:
        details = [f"size={self.size}", f"crop={self.crop!r}", f"layout={self.layout!r}"]
        for name in ("scale", "ratio", "crop_pct", "interpolation", "exif", "icc", "decoder"):
            if (value := getattr(self, name)) != getattr(Decoder, name):
                details.append(f"{name}={value!r}")
        return details
