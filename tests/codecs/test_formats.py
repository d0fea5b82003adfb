import io
import struct
import zlib

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from tests.codecs.support import RED, chunk, decode, encoded, error, flat, photo, png, tiff

WHITE = (255, 255, 255)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# Its red primary is sRGB's blue, and the reverse.
SWAPPED = SRGB.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("JPEG", {}),
        ("JPEG", {"progressive": True}),
        ("JPEG", {"subsampling": 0}),
        ("JPEG", {"keep_rgb": True}),
        ("JPEG", {"restart_marker_rows": 1}),
        ("PNG", {}),
        ("WEBP", {}),
        ("BMP", {}),
        ("GIF", {}),
        ("AVIF", {}),
        ("PPM", {}),
        ("TIFF", {}),
        ("TIFF", {"big_tiff": True}),
        ("TIFF", {"compression": "tiff_lzw"}),
        ("TIFF", {"compression": "tiff_adobe_deflate"}),
        ("TIFF", {"compression": "jpeg"}),
    ],
)
def test_a_photograph_has_the_pixels_that_pillow_gives(kind, options):
    data = encoded(photo().crop((200, 100, 331, 197)), kind, **options)
    assert error(decode(data), Image.open(io.BytesIO(data)).convert("RGB")) < 0.1


@pytest.mark.parametrize("size", [None, (8, 8)])
@pytest.mark.parametrize(
    ("image", "kinds", "shown"),
    [
        (flat(1, "1"), "PNG BMP TIFF PPM", WHITE),
        (flat(90, "L"), "JPEG PNG BMP TIFF PPM AVIF", (90, 90, 90)),
        (flat((90, 255), "LA"), "PNG TIFF", (90, 90, 90)),
        (flat((90, 0), "LA"), "PNG TIFF", WHITE),
        (flat().quantize(), "PNG BMP TIFF GIF", RED),
        (flat((*RED, 255), "RGBA"), "PNG WEBP TIFF BMP", RED),
        (flat((0, 0, 0, 128), "RGBA"), "PNG WEBP TIFF AVIF", (127, 127, 127)),
        (flat((0, 255, 255, 0), "CMYK"), "JPEG TIFF", (255, 0, 0)),
        (flat(90 * 257, "I;16"), "PNG TIFF PPM", (90, 90, 90)),
        (np.full((16, 24), 90 * 257, ">u2"), "TIFF", (90, 90, 90)),
        (flat().convert("LAB"), "TIFF", RED),
        (flat().convert("YCbCr"), "TIFF", RED),
    ],
)
def test_every_colour_mode_gives_the_colour_that_is_shown(image, kinds, shown, size):
    for kind in kinds.split():
        got = decode(encoded(image, kind), size)
        assert (got.shape, got.dtype) == ((*(size or (16, 24)), 3), np.uint8)
        assert error(got, shown) < 2, kind


def test_ycck_is_still_red():
    inverted = np.full((16, 16, 4), (255, 0, 0, 255), np.uint8)
    data = simplejpeg.encode_jpeg(inverted, colorspace="CMYK")
    assert simplejpeg.decode_jpeg_header(data)[2] == "YCCK"
    assert error(decode(data), (255, 0, 0)) < 2


@pytest.mark.parametrize("options", [{}, {"tile": (16, 16)}, {"compression": "zlib"}])
@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2"])
@pytest.mark.parametrize("photometric", ["rgb", "separated"])
def test_a_tiff_in_separate_planes_has_the_stored_colours(photometric, dtype, options):
    shown = np.random.default_rng(0).integers(0, 256, (3, 21, 37))
    planes = shown if photometric == "rgb" else np.stack([*255 - shown, 0 * shown[0]])
    stored = (planes * (np.iinfo(dtype).max // 255)).astype(dtype)
    data = tiff(stored, photometric=photometric, planarconfig="separate", **options)
    assert np.array_equal(decode(data), shown.transpose(1, 2, 0))


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2"])
def test_a_tiff_where_white_is_zero_is_shown_so(dtype):
    stored = np.array([[0, np.iinfo(dtype).max]], dtype)
    assert decode(tiff(stored, photometric="miniswhite"))[..., 0].tolist() == [[255, 0]]


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (b"P1\n2 1\n01", [WHITE, (0, 0, 0)]),
        (b"P2\n# made by hand\n2 1\n15\n15 # white\n5\n", [WHITE, (85, 85, 85)]),
        (b"P3 1 1 255 200 30 40", [RED]),
        (b"P5 2 1 255\n\n ", [(10, 10, 10), (32, 32, 32)]),
        (b"P6\n1 1\n1023\n" + struct.pack(">3H", 1023, 341, 0), [(255, 85, 0)]),
    ],
    ids=["text bitmap", "comments", "text colour", "pixels like spaces", "ten bits"],
)
def test_netpbm_is_scaled_by_its_largest_value(data, shown):
    assert np.array_equal(decode(data), [shown])


def test_an_avif_may_name_its_brand_among_others():
    data = encoded(flat(), "AVIF")
    assert error(decode(data[:8] + b"mif1" + data[12:]), RED) < 2


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize(("name", "start"), [(b"zTXt", b"k\0\0"), (b"iTXt", b"k\0\1\0\0\0")])
def test_a_huge_text_does_not_keep_a_png_from_loading(name, start, place):
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    text = chunk(name, start + zlib.compress(b"x" * 2_000_000))
    assert decode(png(1, 1, 8, 2, [bytes(RED)], **{place: text})).tolist() == [[list(RED)]]
    assert PngImagePlugin.MAX_TEXT_CHUNK == limit < 2_000_000


def test_a_huge_profile_in_a_png_is_applied():
    data = encoded(flat(), "PNG", icc_profile=SWAPPED + bytes(2_000_000))
    assert error(decode(data), RED[::-1]) < 2


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "clear", "other"),
    [(2, 0, b"\x60", b"\0\1", 170), (16, 2, b"\1\2" * 3 + b"\2\2" * 3, b"\1\2" * 3, 2)],
    ids=["2 bits", "16 bits"],
)
def test_the_transparent_colour_has_the_depth_of_the_pixels(depth, colour_type, row, clear, other):
    data = png(2, 1, depth, colour_type, [row], chunk(b"tRNS", clear))
    assert decode(data)[..., 0].tolist() == [[255, other]]


def test_sixteen_bit_colour_is_scaled():
    row = struct.pack(">3H", *(257 * value for value in RED))
    assert decode(png(1, 1, 16, 2, [row])).tolist() == [[list(RED)]]


@pytest.mark.parametrize(
    ("image", "clear"), [(flat().quantize(), 0), (flat(), RED), (flat(999, "I;16"), 999)]
)
def test_a_transparent_colour_shows_white(image, clear):
    assert error(decode(encoded(image, "PNG", transparency=clear)), WHITE) == 0


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "TIFF", "MPO", "AVIF"])
def test_an_animation_gives_its_first_frame(kind):
    data = encoded(flat(), kind, save_all=True, append_images=[flat("blue")])
    assert error(decode(data), RED) < 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_comes_before_the_crop_and_the_size(kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = encoded(photo().resize((96, 64)), kind, exif=exif)
    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert shown.size == ((64, 96) if orientation > 4 else (96, 64))
    assert error(decode(data), shown) < 0.1
    wanted = ImageOps.fit(shown, (48, 24), Image.Resampling.BILINEAR)
    assert error(decode(data, (24, 48), "center"), wanted) < 6
    unturned = encoded(photo().resize((96, 64)), kind)
    for arguments in [(), ((24, 48), "center")]:
        assert error(decode(data, *arguments, exif=False), decode(unturned, *arguments)) == 0


@pytest.mark.parametrize("exif", [b"", b"II*\0\xff\xff\xff\xff", b"MM\0*\0\0\0\x08\x7f\x7f"])
def test_damaged_exif_is_ignored_without_a_warning(exif):
    assert error(decode(encoded(flat(), "JPEG", exif=b"Exif\0\0" + exif)), RED) < 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize(
    ("profile", "shown"),
    [(SRGB, RED), (SWAPPED, RED[::-1]), (SWAPPED + bytes(70_000), RED[::-1]), (b"junk", RED)],
    ids=["srgb", "other", "in two segments", "damaged"],
)
def test_an_embedded_profile_is_applied(kind, profile, shown):
    assert error(decode(encoded(flat(), kind, icc_profile=profile), (8, 8)), shown) < 2


def test_a_profile_for_other_channels_is_ignored():
    assert error(decode(encoded(flat(90, "L"), "JPEG", icc_profile=SWAPPED)), 90) < 1


@pytest.mark.parametrize(
    "quirk",
    [
        lambda data: data + b"a video that a phone appended",
        lambda data: data.replace(b"\xff\xdb", b"stray\xff\xdb", 1),
        lambda data: data.replace(b"\xff\xdb", b"\xff\xff\xff\xdb", 1),
        lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\2", 1),
        lambda data: data.replace(b"\3\x11\0\x3f\0", b"\3\x11\0\0\0", 1),
        lambda data: data[:-2] + bytes(100) + data[-2:],
    ],
    ids=["trailer", "stray bytes", "fill bytes", "version", "scan parameters", "padding"],
)
def test_harmless_quirks_of_cameras_change_nothing_and_hide_no_cut(quirk):
    clean = encoded(photo(), "JPEG")
    assert quirk(clean) != clean
    assert np.array_equal(decode(quirk(clean)), decode(clean))
    with pytest.raises(ValueError, match="truncated"):
        decode(quirk(clean)[: len(clean) // 2])


def test_unusual_chroma_subsampling_is_read():
    data = encoded(flat((128, 128, 128), size=(24, 8)), "JPEG", subsampling=0)
    header = data[: data.index(b"\xff\xda") + 14].replace(b"\3\1\x11\0", b"\3\1\x31\0", 1)
    blocks = int("001010" * 3 + "0000" * 2 + "111111", 2).to_bytes(4)  # no coefficient is set
    got = decode(header + blocks + b"\xff\xd9")
    assert (got.shape, error(got, 128)) == ((8, 24, 3), 0)
