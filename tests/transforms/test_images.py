import io
import tarfile

import numpy as np
import pytest
import simplejpeg
import torch
from PIL import Image, ImageOps

import asyncloader as al
from asyncloader.transforms import DecodeImage, RandomFlip
from tests.codecs.support import decode, encoded, error, flat, photo

CLASSES = np.random.default_rng(0).choice(np.uint8([0, 2, 9]), (6, 8)).repeat(8, 0).repeat(8, 1)


def palette_png():
    image = Image.fromarray(CLASSES)
    image.putpalette([value for n in range(10) for value in (20 * n, 0, 255)])
    return encoded(image, "PNG")


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("crop", [None, "center"])
@pytest.mark.parametrize("size", [(224, 224), (100, 150), (40, 30), (600, 700), (600, 50), (1, 1)])
def test_resizing_is_close_to_pillow(kind, crop, size):
    data = encoded(photo(), kind)
    source, resize = Image.open(io.BytesIO(data)), ImageOps.fit if crop else Image.Image.resize
    wanted = resize(source, size[::-1], Image.Resampling.BILINEAR)
    assert error(decode(data, size, crop), wanted) < 6


def test_antialiasing_removes_stripes_that_are_too_fine():
    data = encoded(np.tile(np.uint8([0, 255]), (90, 45)), "PNG")
    assert error(decode(data, (30, 30)), 127) < 10
    assert error(decode(data, (30, 30), antialias=False), 127) > 100


@pytest.mark.parametrize(
    ("size", "decoded"),
    [((300, 224), (427, 640)), ((200, 224), (214, 320)), ((100, 100), (107, 160))],
)
def test_a_jpeg_is_decoded_at_the_smallest_scale_that_covers_the_size(size, decoded, monkeypatch):
    shapes, original = [], simplejpeg.decode_jpeg

    def watched(*arguments, **options):
        shapes.append((pixels := original(*arguments, **options)).shape[:2])
        return pixels

    monkeypatch.setattr(simplejpeg, "decode_jpeg", watched)
    decode(encoded(photo(), "JPEG"), size)
    assert shapes == [decoded]


def test_a_palette_gives_colours_as_a_photo_and_indices_as_a_mask():
    assert np.array_equal(decode(palette_png())[..., 0], 20 * CLASSES)
    assert np.array_equal(decode(palette_png(), mode="mask"), CLASSES)
    for size in [(13, 17), (101, 99)]:
        wanted = Image.fromarray(CLASSES).resize(size[::-1], Image.Resampling.NEAREST)
        got = decode(palette_png(), size, mode="mask")
        assert set(got.flat) == {0, 2, 9}
        assert np.mean(got != wanted) < 0.02  # centres that fall on an edge may go either way


def test_without_exif_a_turned_photo_fits_the_mask_of_its_stored_pixels():
    exif = Image.Exif()
    exif[274] = 6
    sample = encoded(flat(size=(6, 4)), "JPEG", exif=exif), encoded(flat(1, "L", (6, 4)), "PNG")
    for options, shape in [({}, (3, 6, 4)), ({"exif": False}, (3, 4, 6))]:
        image, mask = DecodeImage(field=[0, 1], mode=["rgb", "mask"], **options)(sample)
        assert (image.shape, mask.shape) == (shape, (4, 6))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "PPM"])
def test_a_colour_image_is_no_mask(kind):
    with pytest.raises(al.LoaderError, match="mask must be a palette or grey"):
        decode(encoded(flat(), kind), mode="mask")


@pytest.mark.parametrize(("layout", "axis"), [("CHW", 1), ("HWC", 3)])
def test_an_image_and_its_mask_share_the_crop_and_the_flip(layout, axis):
    samples = [{"x": palette_png(), "y": palette_png(), "key": "k"}] * 16
    both = {"field": ["x", "y"], "layout": layout}
    steps = [DecodeImage((96, 96), "random", mode=["rgb", "mask"], **both), RandomFlip(**both)]
    with al.DataLoader(samples, 16, transform=steps) as loader:
        (batch,) = loader
    assert np.mean(np.abs(batch["x"].take(0, axis) / 20 - batch["y"]) < 1) > 0.85
    assert len({mask.tobytes() for mask in batch["y"]}) == 16
    assert batch["key"] == ["k"] * 16


def test_the_images_of_a_public_shard_match_pillow(public_data):
    with tarfile.open(next(public_data.glob("webdataset/**/sample.tgz"))) as shard:
        files = [shard.extractfile(m).read() for m in shard if m.name.endswith(".png")]
    assert len(files) == 90
    for data in files:
        assert error(decode(data), Image.open(io.BytesIO(data)).convert("RGB")) == 0


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_flip_mirrors_the_width(kind):
    image = np.arange(90).reshape(3, 5, 6)
    flipped, label = RandomFlip(1)((kind(image), 7))
    assert type(flipped) is type(kind(image))
    assert (flipped.tolist(), label) == (image[..., ::-1].tolist(), 7)
    assert RandomFlip(0)(kind(image)).tolist() == image.tolist()


def test_the_share_of_flips_is_p():
    with al.DataLoader(np.tile([0, 1], (1000, 1, 1)), 1000, transform=RandomFlip(0.2)) as loader:
        (batch,) = loader
    assert 150 < batch[:, 0, 0].sum() < 250


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RandomFlip(1.5), "probability"),
        (lambda: RandomFlip(0)(np.zeros((8, 8, 3))), "layout="),
        (lambda: RandomFlip(0)((b"bytes", 1)), "Decode the image first"),
        (lambda: DecodeImage()({"key": "a", "jpg": b""}), r'field "key" is of type str.*field='),
        (lambda: DecodeImage(field="jpg")({"jpg": b""}), 'field "jpg": it is empty'),
        (lambda: DecodeImage(exif="no"), "exif must"),
        (lambda: DecodeImage(mode=["rgb", "mask"]), "one for each field"),
        (
            lambda: list(al.DataLoader(np.zeros((4, 3, 8, 8)), 2, batch_transform=RandomFlip())),
            "transform=, not batch_transform=",
        ),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(al.LoaderError, match=message):
        call()
