"""The resizing kernel's arithmetic, the decoder's fences, and what `decoder="cuda"` refuses."""

import io
import pickle
import sys

import numpy as np
import pytest
from PIL import Image

import asyncloader as al
from asyncloader._codecs.images import encoded, jpeg
from asyncloader._placement.cuda import image_copy, jpeg_decoder, markers, resize_kernel
from asyncloader._placement.cuda.kernels import Conversion
from asyncloader._util import dtypes
from asyncloader.memory._driver import Driver
from asyncloader.transforms import DecodeImage, Normalize
from tests.placement.cuda.decoding import (  # noqa: F401
    NORMALIZE,
    SIZE,
    assert_alike,
    folder_of,
    load,
    needs_the_decoders,
    picture,
    refusing,
)
from tests.placement.cuda.host_decoder import SimulatedDecoder

SHAPES = [(1, 1), (5, 3), (24, 32), (23, 90), (200, 31), (375, 500)]


def decoded(gpu, files, size=SIZE, **options):
    decode = DecodeImage(size, decoder="cuda", **options)
    return load(gpu, [(data, 0) for data in files], len(files), transform=decode)[0]


def noisy(least, most):
    """Files of noise, in which one wrong weight shows, and their pixels."""
    files = []
    for shape in SHAPES:
        pixels = np.random.default_rng(0).integers(least, most, (*shape, 3), np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", subsampling=0)
        files.append(file.getvalue())
    return files, [Image.open(io.BytesIO(data)) for data in files]


@pytest.fixture(scope="module")
def noise():
    """Pillow clips between its two directions, in an order that varies, so this never clips."""
    return noisy(64, 192)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_antialiased_pixels_are_pillows(gpu, noise, interpolation):
    got = decoded(gpu, noise[0], interpolation=interpolation, layout="HWC")
    kind = Image.Resampling[interpolation.upper()]
    errors = np.abs(got.astype(int) - [np.asarray(i.resize(SIZE[::-1], kind)) for i in noise[1]])
    assert errors.max() <= 2 and errors.mean() < 0.1


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_pixels_without_antialiasing_are_opencvs(gpu, interpolation):
    import cv2

    noise = noisy(0, 256)
    got = decoded(gpu, noise[0], interpolation=interpolation, layout="HWC", antialias=False)
    kind = cv2.INTER_CUBIC if interpolation == "bicubic" else cv2.INTER_LINEAR
    wanted = [cv2.resize(np.asarray(image), SIZE[::-1], interpolation=kind) for image in noise[1]]
    assert np.abs(got.astype(int) - wanted).max() <= 1


@pytest.mark.parametrize("crop", ["center", "random"])
def test_a_crop_has_the_very_pixels_of_the_cpus(gpu, noise, crop):
    """When enlarging, the two paths have one filter, so a crop that is a pixel off would show."""
    samples, size = [(noise[0][2], 0)] * 8, (64, 48)
    got = load(gpu, samples, 8, transform=DecodeImage(size, crop, decoder="cuda"))[0]
    ((wanted, _),) = al.DataLoader(samples, 8, transform=DecodeImage(size, crop))
    assert np.abs(got.astype(int) - wanted).max() <= 2


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_evaluation_pixels_are_the_cpus(gpu, noise, interpolation):
    options = {"crop": "center", "crop_pct": 0.875, "interpolation": interpolation}
    wanted = [DecodeImage(SIZE, **options)((data,))[0] for data in noise[0]]
    assert np.abs(decoded(gpu, noise[0], **options).astype(int) - wanted).max() <= 2


@pytest.mark.parametrize("capability", ["75", "90"])
def test_nvrtc_compiles_the_kernel(capability):
    pytest.importorskip("cupy")
    byte, ones = np.dtype("uint8"), np.ones(3, "float32")
    half = dtypes.parse("bfloat16")
    for conversion in (
        Conversion.cast(byte, byte),
        Conversion.affine(byte, half, half, ones, ones, 9),
    ):
        assert Driver().compile(resize_kernel.code(conversion), capability).startswith(b"\x7fELF")
    assert Driver().compile(markers.CODE, capability).startswith(b"\x7fELF")


def test_the_real_decoder_is_made_with_arguments_that_the_library_takes(simulator, monkeypatch):
    decoder, real = SimulatedDecoder(0), SimulatedDecoder.__mro__[-2]
    make, seen = decoder._library.Decoder, []

    def on_the_cpu(device, threads, backends):
        seen.extend([device, *(backend.backend_kind.name for backend in backends)])
        return make(decoder._library.NVIMGCODEC_DEVICE_CPU_ONLY, threads, backends)

    monkeypatch.setattr(decoder._library, "Decoder", on_the_cpu)
    with pytest.raises(al.errors.DeviceError, match="nvJPEG is missing"):  # none of them works here
        real(1)
    assert seen == [1, "HW_GPU_ONLY", "GPU_ONLY", "HYBRID_CPU_GPU"]


@pytest.mark.parametrize("fence", ["wait", "synchronize"])
def test_each_fence_is_needed(gpu, simulator, monkeypatch, fence):
    files = [picture(n) for n in range(4)]
    refusing(monkeypatch, *files[:1] * (fence == "synchronize"))
    monkeypatch.setattr(image_copy, "SCRATCH_BYTES", 30_000)
    decode = image_copy.ImageCopy._decode

    def without_it(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(simulator, fence, lambda *_: None)
            return decode(*arguments)

    monkeypatch.setattr(image_copy.ImageCopy, "_decode", without_it)
    decoded(gpu, files)
    simulator.expect("race")


def test_an_absurd_header_is_refused_before_anything_is_allocated(gpu, simulator):
    data = bytearray(picture(0))
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 4] = b"\xf0\x00\xf0\x00"
    with pytest.raises(al.errors.DataError, match="61440 by 61440 pixels, and max_pixels is"):
        decoded(gpu, [bytes(data)])
    assert simulator.blocks == []


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("marker", [0xC1, 0xC3, 0xC9])
def test_only_the_usual_codings_go_to_nvjpeg(mode, marker):
    data = picture(0, mode=mode).replace(b"\xff\xc0", bytes([0xFF, marker]), 1)
    reason = encoded._reason_for_cpu(data, jpeg.read(data, mask=False))
    assert reason == ("" if marker == 0xC1 else "lossless or arithmetic coding")


def test_a_very_large_image_takes_no_scratch(gpu, monkeypatch):
    monkeypatch.setattr(encoded, "MAX_GPU_PIXELS", 1000)
    stats = load(gpu, [(picture(0), 0)], transform=DecodeImage(SIZE, decoder="cuda"))[2]
    assert stats.decoded_on_cpu == {"very large": 1}


def test_single_samples_and_pipelines_are_decoded_too(gpu):
    sample, decode = (picture(0), 0), DecodeImage(SIZE, decoder="cuda")
    wanted = decoded(gpu, sample[:1])
    with al.DataLoader([sample], None, transform=decode, device="cuda") as loader:
        np.testing.assert_array_equal([gpu.read(image) for image, _ in loader], wanted)
    with al.Pipeline([sample]).map(decode).batch(1).to("cuda") as pipeline:
        np.testing.assert_array_equal([gpu.read(images)[0] for images, _ in pipeline], wanted)


def test_a_state_resumes_with_the_other_decoder(gpu, tmp_path):
    root = folder_of(tmp_path, map(picture, range(6)))
    cpu, cuda = (al.datasets.ImageFolder(root, SIZE, "random", decoder=d) for d in ("cpu", "cuda"))
    with al.DataLoader(cpu, 3, shuffle=True) as loader:
        (_, state), (wanted, _) = [(batch[0], loader.state_dict()) for batch in loader]
    with al.DataLoader(cuda, 3, shuffle=True, device="cuda") as loader:
        loader.load_state_dict(state)
        ((images, _),) = loader
        assert_alike(gpu.read(images), wanted)


def test_a_table_of_paths_and_a_pickled_transform(gpu, tmp_path):
    folder_of(tmp_path, [picture(0)])
    decode = pickle.loads(pickle.dumps(DecodeImage(SIZE, root=tmp_path, decoder="cuda")))
    got = load(gpu, [("000/image.jpg", 0)], transform=decode)[0]
    np.testing.assert_array_equal(got, decoded(gpu, [picture(0)]))
    assert "decoder='cuda'" in repr(decode)


@pytest.mark.parametrize(
    "options",
    [
        {"transform": lambda s: (s[0].astype("float32"), s[1])},
        {"transform": lambda s: (s[0][:, ::2], s[1])},
        {"transform": lambda s: (s[0] / 255, s[1]), "on_error": al.Skip(9)},
        {"transform": Normalize(0.5, 0.2)},
        {"collate_fn": lambda samples: np.stack([image for image, _ in samples])},
        {"batch_transform": [NORMALIZE, lambda batch: batch]},
        {"batch_transform": [NORMALIZE, NORMALIZE]},
        {"device": None, "backend": None},
        {"device": ("cpu", "cuda")},
    ],
)
def test_what_needs_pixels_on_the_host_is_refused(gpu, tmp_path, options):
    dataset = al.datasets.ImageFolder(folder_of(tmp_path, [picture(0)]), SIZE, decoder="cuda")
    with pytest.raises((al.errors.OptionError, al.errors.OptionTypeError), match='decoder="cuda"'):
        load(gpu, dataset, **options)


@pytest.mark.parametrize("option", ["transform", "batch_transform"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_torchvision_never_passes_over_an_encoded_image(gpu, tmp_path, option, wrapped):
    from torchvision.transforms import v2

    dataset = al.datasets.ImageFolder(folder_of(tmp_path, [picture(0)]), SIZE, decoder="cuda")
    transform = al.transforms.Torchvision(v2.Grayscale()) if wrapped else v2.Grayscale()
    with pytest.raises(al.errors.OptionTypeError, match='decoder="cuda"'):
        load(gpu, dataset, **{option: transform})


def test_bad_options_are_refused(gpu):
    with pytest.raises(al.errors.OptionError, match="needs size="):
        DecodeImage(decoder="cuda")
    with pytest.raises(al.errors.OptionError, match="decoder must be"):
        DecodeImage(SIZE, decoder="gpu")
    with pytest.raises(al.errors.OptionError, match="masks"):
        DecodeImage(SIZE, mode="mask", decoder="cuda")
    sample, decode = (picture(0), 0), DecodeImage(SIZE, decoder="cuda")
    for other in (DecodeImage((8, 8), decoder="cuda"), DecodeImage(SIZE)):
        for samples in ([decode(sample), other(sample)], [other(sample), decode(sample)]):
            with pytest.raises(al.errors.CollateError, match="field"):
                load(gpu, samples)


def test_a_missing_library_is_named(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", None)
    with pytest.raises(al.errors.MissingPackageError, match="pip install 'nvidia-nvimgcodec-cu13"):
        decoded(gpu, [picture(0)])
    assert jpeg_decoder._decoders == {}
