"""A mask has the numbers that its file stores, at every depth."""

import struct

import numpy as np
import pytest

import asyncloader as al
from tests.codecs.support import decode, encoded, flat, packed, png, tiff


def classes(bits):
    values = np.random.default_rng(bits).integers(0, 2**bits, (5, 7))
    values[0, :2] = 0, 2**bits - 1
    return values.astype(np.uint8 if bits <= 8 else np.uint16)


def assert_mask(data, stored):
    got = decode(data, mode="mask")
    assert (got.dtype, got.tolist(), got.flags.writeable) == (stored.dtype, stored.tolist(), True)


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 16])
def test_a_grey_png_is_not_stretched(bits):
    stored = classes(bits)
    assert_mask(png(7, 5, bits, 0, map(bytes, packed(stored, bits))), stored)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize("bits", [1, 2, 4, 8, 12])
def test_a_grey_tiff_is_neither_stretched_nor_inverted(bits, photometric, compression):
    stored, tags = classes(bits), {"ImageWidth": 7, "BitsPerSample": bits}
    data = tiff(packed(stored, bits), tags, photometric=photometric, compression=compression)
    assert_mask(data, stored)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int16", "uint32", "int32", "float32"])
def test_a_tiff_keeps_wide_and_signed_numbers(dtype, byteorder, compression):
    stored = np.array([[0, 1, -1, 100, -100]]).astype(dtype)
    data = tiff(stored, byteorder=byteorder, compression=compression)
    assert_mask(data, stored.astype(np.int32) if dtype == "int16" else stored)


@pytest.mark.parametrize("bits", [1, 2, 8, 10, 16])
def test_a_pgm_is_not_stretched(bits):
    stored, header = classes(bits), b" 7 5 %d\n" % (2**bits - 1)
    assert_mask(b"P5" + header + stored.astype(stored.dtype.newbyteorder(">")).tobytes(), stored)
    assert_mask(b"P2" + header + b" ".join(b"%d" % value for value in stored.flat), stored)


def test_a_pbm_gives_its_bits():
    assert_mask(b"P4 7 5\n" + packed(classes(1), 1).tobytes(), classes(1))


@pytest.mark.parametrize(
    ("bits", "levels"), [(1, [0, 255]), (4, [0, 255]), (8, [0, 255]), (4, range(16)), (8, range(4))]
)
def test_a_bmp_with_a_grey_palette_gives_its_indices_and_its_greys(bits, levels):
    stored, levels = classes(bits) % len(levels), np.uint8(levels)
    rows = packed(stored, bits)[::-1]
    pixels = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 4)]).tobytes()
    header = struct.pack("<I2i2H16xI4x", 40, 7, 5, 1, bits, len(levels))
    start = 14 + len(header) + 4 * len(levels)
    data = struct.pack("<2sI4xI", b"BM", start + len(pixels), start)
    data += header + levels.repeat(4).tobytes() + pixels
    assert_mask(data, stored)
    assert np.array_equal(decode(data)[..., 0], levels[stored])


def test_an_avif_is_no_mask():
    with pytest.raises(al.LoaderError, match="does not keep a mask's numbers"):
        decode(encoded(flat(3, "L"), "AVIF"), mode="mask")
