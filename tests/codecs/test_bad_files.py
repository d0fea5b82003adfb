import os
import struct
import sys

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile

import asyncloader as al
from asyncloader._codecs.images import decoder
from asyncloader.datasets import ImageFolder
from tests.codecs.support import decode, encoded, flat, photo, png, tiff, write

KINDS = [
    ("JPEG", {}),
    ("JPEG", {"progressive": True}),
    ("PNG", {}),
    ("WEBP", {}),
    ("BMP", {}),
    ("TIFF", {}),
    ("TIFF", {"compression": "tiff_lzw"}),
    ("GIF", {}),
    ("AVIF", {}),
    ("PPM", {}),
]


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_a_cut_anywhere_is_a_silent_error(kind, options, lenient, capfd, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    data = encoded(photo().resize((64, 48)), kind, **options)
    for end in [*range(200), *range(200, len(data) - 16, 37)]:
        with pytest.raises(al.LoaderError, match="Cannot decode the data"):
            decode(data[:end], (12, 16))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("JPEG", {}),
        ("PNG", {}),
        ("TIFF", {"compression": "tiff_adobe_deflate"}),
    ],
)
def test_a_hole_in_the_pixels_is_a_silent_error(kind, options, capfd):
    data = bytearray(encoded(photo(), kind, **options))
    data[len(data) // 2 : len(data) // 2 + 4096] = bytes(4096)
    with pytest.raises(al.LoaderError, match="corrupt"):
        decode(data)
    assert capfd.readouterr() == ("", "")


def test_a_hole_in_an_lzw_tiff_is_an_error():
    data = bytearray(encoded(photo(), "TIFF", compression="tiff_lzw"))
    data[len(data) // 2 : len(data) // 2 + 4096] = bytes(4096)
    with pytest.raises(al.LoaderError, match="corrupt"):
        decode(data)


def test_a_cut_jpeg_with_its_end_marker_is_still_an_error():
    with pytest.raises(al.LoaderError, match="truncated"):
        decode(encoded(photo(), "JPEG")[:9000] + b"\xff\xd9")


@pytest.mark.parametrize("size", [None, (16, 24)])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-9], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: b"<html>\x1b", r"starts with b'<html>\\x1b'"),
    ],
)
def test_the_error_names_the_file_and_the_index_after_earlier_batches(
    tmp_path, size, damage, cause
):
    good = encoded(flat(), "JPEG")
    write(tmp_path, {f"a/{n:02}.jpg": damage(good) if n == 57 else good for n in range(100)})
    delivered = []
    with (
        al.DataLoader(ImageFolder(tmp_path, size), 10) as loader,
        pytest.raises(al.LoaderError, match=rf"image 57 \('.*57\.jpg'\): .*{cause}"),
    ):
        delivered.extend(loader)
    assert len(delivered) == 5


def test_a_file_that_is_gone_or_is_a_pipe_is_named(tmp_path):
    write(tmp_path, ["a/gone.png"])
    os.mkfifo(tmp_path / "a/pipe.png")
    data = ImageFolder(tmp_path)
    (tmp_path / "a/gone.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"gone\.png"):
        data[0]
    with pytest.raises(al.LoaderError, match=r"pipe\.png' is a pipe"):
        data[1]


def test_a_bomb_is_refused_from_its_header():
    jpeg = encoded(flat(), "JPEG").replace(
        struct.pack(">BHH", 8, 16, 24), b"\x08" + b"\xea\x60" * 2
    )
    for data in (jpeg, png(60_000, 60_000, 8, 2, [b""])):
        with pytest.raises(al.LoaderError, match=r"60000 by 60000 pixels.*max_pixels"):
            decode(data, (8, 8))


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_the_pixel_limit_is_exact(kind, options):
    data = encoded(flat(), kind, **options)
    assert decode(data, max_pixels=16 * 24).shape == (16, 24, 3)
    with pytest.raises(al.LoaderError, match="max_pixels is 383"):
        decode(data, max_pixels=16 * 24 - 1)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int16", "uint32"])
def test_pixels_with_no_set_white_are_refused(dtype):
    with pytest.raises(al.LoaderError, match="signed, 32-bit or floating-point"):
        decode(tiff(np.ones((4, 4), dtype)))


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("planes", "options"),
    [(2, {"photometric": "minisblack", "extrasamples": [2]}), (3, {"photometric": "cielab"})],
)
def test_planes_that_pillow_misreads_are_refused(planes, options, compression):
    stored = np.ones((planes, 8, 8), np.uint8)
    with pytest.raises(al.LoaderError, match="separate planes"):
        decode(tiff(stored, planarconfig="separate", compression=compression, **options))


@pytest.mark.parametrize(
    "data", [b"P5 2 1 3\n\1\4", b"P2 2 1 3\n1 -1", b"P2 2 1 3\n1", b"P5 1 1 0\n\0", b"P1 1 1 2"]
)
def test_netpbm_values_that_break_their_header_are_refused(data):
    with pytest.raises(al.LoaderError, match="corrupt"):
        decode(data)


def test_only_max_pixels_limits_a_tiff(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert decode(encoded(flat(), "TIFF")).shape == (16, 24, 3)


def test_no_global_setting_changes():
    def settings():
        return cv2.getNumThreads(), Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES

    before = settings()
    decoder._codecs.cache_clear()
    for kind, options in KINDS:
        decode(encoded(flat(), kind, **options), (8, 8))
    assert settings() == before


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    decoder._codecs.cache_clear()
    with pytest.raises(ImportError, match="pip install pillow simplejpeg opencv-python-headless"):
        al.transforms.DecodeImage()


def test_a_gif_is_measured_before_its_background_is_allocated(monkeypatch):
    data = bytearray(encoded(flat(), "GIF", disposal=2))
    frame = data.index(b",\0\0\0\0")
    data[6:10] = data[frame + 5 : frame + 9] = struct.pack("<HH", 60_000, 60_000)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    monkeypatch.delattr(Image.core, "fill")
    with pytest.raises(al.LoaderError, match="60000 by 60000 pixels, and max_pixels"):
        decode(data)
