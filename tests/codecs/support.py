"""Image files, made by Pillow or byte by byte."""

import functools
import io
import struct
import zlib

import numpy as np
import tifffile
from PIL import Image
from sklearn.datasets import load_sample_image

import asyncloader as al

RED = (200, 30, 40)


@functools.cache
def photo():
    return Image.fromarray(load_sample_image("china.jpg"))


def encoded(image, kind, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def flat(colour=RED, mode="RGB", size=(24, 16)):
    return Image.new(mode, size, colour)


def decode(data, *arguments, **options):
    return al.transforms.DecodeImage(*arguments, layout="HWC", **options)(data)


def error(got, wanted):
    """The mean error. `wanted` is an image or one colour."""
    return np.abs(got.astype(int) - np.asarray(wanted)).mean()


def write(root, files):
    """`files` maps names to bytes, or lists names for a small PNG each."""
    contents = files if isinstance(files, dict) else dict.fromkeys(files, encoded(flat(), "PNG"))
    for name, data in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def packed(values, bits):
    """The rows of `values` with `bits` bits for each, padded to whole bytes."""
    digits = values[..., None].astype(int) >> np.arange(bits)[::-1] & 1
    return np.packbits(digits.reshape(len(values), -1), axis=1)


def tiff(array, tags=(), **options):
    """Written by tifffile, after which `tags` replace the values that it chose."""
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    file.seek(0)
    with tifffile.TiffFile(file) as written:
        for name, value in dict(tags).items():
            written.pages[0].tags[name].overwrite(value)
    return file.getvalue()


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + zlib.crc32(name + body).to_bytes(4)


def png(width, height, depth, colour_type, rows, before=b"", after=b""):
    header = chunk(b"IHDR", struct.pack(">IIBBxxx", width, height, depth, colour_type))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + before + pixels + after + chunk(b"IEND", b"")
