"""Crops and pixels beside those of timm and torchvision."""

import io
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from scipy.stats import ks_2samp
from timm.data import create_transform
from torchvision import transforms

import asyncloader as al
from asyncloader._codecs.images import geometry
from asyncloader.transforms import DecodeImage
from tests.codecs.support import decode, encoded, error, photo, write

SHAPES = [(500, 375), (333, 500), (301, 299), (90, 67), (1603, 1201)]


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def assert_same(got, wanted):
    """We resize only the crop, whose edges are floats, so a few values round the other way."""
    difference = np.abs(got.astype(int) - np.asarray(wanted))
    assert difference.mean() < 0.05
    assert difference.max() <= 2


@pytest.mark.parametrize("size", [(224, 224), (160, 256)])
@pytest.mark.parametrize(
    ("interpolation", "crop_pct"), [("bicubic", 1.0), ("bicubic", 0.95), ("bilinear", 0.875)]
)
def test_evaluation_pixels_are_those_of_timm(tmp_path, size, interpolation, crop_pct):
    options = {"interpolation": interpolation, "crop_pct": crop_pct}
    files = {f"a/{n}.jpg": encoded(photo().resize(s), "JPEG") for n, s in enumerate(SHAPES)}
    files["a/7.jpg"] = encoded(photo().convert("L"), "JPEG")
    files["a/8.jpg"] = encoded(photo().convert("CMYK"), "JPEG")
    files["a/9.png"] = encoded(photo().resize((90, 400)).convert("1"), "PNG")  # bicubic overshoots
    folder = al.datasets.ImageFolder(write(tmp_path, files), size, "center", **options)
    theirs = create_transform((3, *size), use_prefetcher=True, **options)
    images, _ = pickle.loads(pickle.dumps(folder)).get_batch(range(len(files)))
    for image, data in zip(images, files.values(), strict=True):
        assert_same(image, theirs(opened(data)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("resize", [232, 256])
def test_evaluation_pixels_are_those_of_torchvision(shape, resize):
    data = encoded(photo().resize(shape), "JPEG")
    wanted = transforms.CenterCrop(224)(transforms.Resize(resize)(opened(data)))
    assert_same(decode(data, (224, 224), "center", crop_pct=224 / resize), wanted)


def test_a_thin_strip_is_cropped_before_it_is_widened():
    data = encoded(np.full((100_000, 1), 7, np.uint8), "PNG")
    decode(data)  # imports the codecs
    tracemalloc.start()
    try:
        image = decode(data, (224, 224), "center", crop_pct=0.9)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.all(image == 7)
    assert peak < 5_000_000


def test_a_turned_image_is_cropped_upright():
    exif = Image.Exif()
    exif[274] = 6
    upright = encoded(photo().transpose(Image.Transpose.ROTATE_270), "PNG")
    step = DecodeImage((50, 80), "center", crop_pct=0.9, interpolation="bicubic")
    assert np.array_equal(step(encoded(photo(), "PNG", exif=exif)), step(upright))


def test_bicubic_smooths_unless_antialias_is_off():
    stripes = encoded(np.tile(np.uint8([0, 255]), (90, 45)), "PNG")
    assert error(decode(stripes, (30, 30), interpolation="bicubic"), 127) < 5
    assert error(decode(stripes, (30, 30), antialias=False, interpolation="bicubic"), 127) > 100


@pytest.mark.parametrize(
    ("scale", "ratio"),
    [(geometry.SCALE, geometry.RATIO), ((0.2, 0.4), (1, 3)), ((0.9, 1), (0.9, 1.1))],
)
def test_random_crops_are_distributed_as_in_torchvision(scale, ratio):
    image, count = (3750, 5000), 3000
    pixels = torch.empty(()).expand(3, *image)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        theirs = [
            transforms.RandomResizedCrop.get_params(pixels, scale, ratio) for _ in range(count)
        ]
    draws = np.random.default_rng(0).random((count, geometry.DRAWS)).tolist()
    ours = [geometry.random_resized(image[0] / image[1], each, scale, ratio) for each in draws]

    def measures(boxes):
        top, left, height, width = np.floor(np.transpose(boxes) + 1e-6) // 4
        return top, left, height, width, height * width, width / height

    for got, wanted in zip(measures(np.multiply(ours, image * 2)), measures(theirs), strict=True):
        assert ks_2samp(got, wanted).statistic < 0.05


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_scale_and_ratio_reach_the_pixels_of_an_image_and_its_mask(interpolation):
    columns = encoded(np.tile(np.arange(200, dtype=np.uint8), (200, 1)), "PNG")
    options = {"scale": (0.125, 0.125), "ratio": (2, 2), "interpolation": interpolation}
    step = DecodeImage((100, 100), "random", field=[0, 1], mode=["rgb", "mask"], **options)
    with al.DataLoader([(columns, columns)] * 8, 8, transform=step, seed=0) as loader:
        ((images, masks),) = loader
    assert np.array_equal(masks[:, 0], masks[:, 0, :1] + np.arange(100))
    assert np.array_equal(images[:, 0], masks)
    assert len(set(masks[:, 0, 0])) > 4


def test_icc_false_keeps_the_stored_colours():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    data = encoded(photo(), "JPEG", icc_profile=swapped)
    assert error(decode(data), opened(data)) > 5
    assert np.array_equal(decode(data, icc=False), opened(data))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 0.5}, r"scale must be \(least, most\)"),
        ({"scale": (0.5, 2)}, "at most 1"),
        ({"ratio": (2, 1)}, "ratio must be"),
        ({"ratio": (1, float("inf"))}, "ratio must be"),
        ({"crop_pct": 87.5}, "crop_pct must be"),
        ({"crop_pct": float("nan")}, "crop_pct must be"),
        ({"crop_pct": 0.9}, 'only to crop="center"'),
        ({"crop": "center", "scale": (0.5, 1)}, 'only to crop="random"'),
        ({"interpolation": "lanczos"}, '"bilinear" or "bicubic"'),
        ({"size": None, "crop": None, "interpolation": "bicubic"}, "needs size"),
        ({"icc": "no"}, "icc must"),
    ],
)
def test_an_option_that_is_wrong_or_would_do_nothing_is_refused(options, message):
    with pytest.raises(al.LoaderError, match=message):
        DecodeImage(**{"size": (8, 8), "crop": "random"} | options)
