"""What `decoder="cuda"` promises. Runs on the simulator and on a card, as `contract` does."""

import io
import tarfile
from importlib.util import find_spec

import numpy as np
import pytest

import asyncloader as al
from asyncloader._placement.cuda import image_copy, jpeg_decoder
from asyncloader.memory import DeviceMemory, Limited, Pooled, Tracked
from asyncloader.transforms import DecodeImage, Normalize, RandomFlip

SIZE = (40, 48)
NORMALIZE = Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


@pytest.fixture(autouse=True)
def needs_the_decoders():
    for name in ("PIL", "simplejpeg", "cv2", "nvidia", "nvidia.nvimgcodec"):
        if not find_spec(name):
            pytest.skip(f'decoder="cuda" needs {name}: pip install ".[cuda13-images]"')


def picture(number, height=60, width=80, kind="JPEG", mode="RGB", **options):
    """Smooth colours, in which a wrong crop, turn or flip is off by tens of levels."""
    from PIL import Image

    coarse = np.random.default_rng(number).integers(0, 256, (3, 4, 3), np.uint8)
    image = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
    image.convert(mode).save(file := io.BytesIO(), kind, **{"quality": 95} | options)
    return file.getvalue()


def turned(number, orientation):
    from PIL import Image

    exif = Image.Exif()
    exif[0x0112] = orientation
    return picture(number, 50 + 3 * number, 90 - 2 * number, exif=exif)


def folder_of(root, files):
    """Each file is a class, so a label is its file's number."""
    for number, data in enumerate(files):
        (root / f"{number:03}").mkdir()
        (root / f"{number:03}" / "image.jpg").write_bytes(data)
    return root


def load(gpu, dataset, batch_size=4, **options):
    """An epoch on the host, as the images, the labels and the statistics."""
    options = {"device": "cuda", "backend": gpu.backend} | options
    with al.DataLoader(dataset, batch_size, **options) as loader:
        batches = [[gpu.read(field) for field in batch] for batch in loader]
        return *map(np.concatenate, zip(*batches, strict=True)), loader.stats()


def on_cpu(dataset, **options):
    with al.DataLoader(dataset, len(dataset), **options) as loader:
        return next(iter(loader))[0]


def assert_alike(got, wanted):
    """The decoders round and smooth chroma differently, and the CPU has a faster filter."""
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    errors = np.abs(got.astype(int) - wanted).reshape(len(got), -1).mean(1)
    assert errors.max() < 6, errors


def refusing(monkeypatch, *files):
    """nvJPEG is given junk in place of these files."""
    decode = jpeg_decoder.JpegDecoder.decode

    def with_junk(self, given, *rest):
        return decode(self, [data[:40] if data in files else data for data in given], *rest)

    monkeypatch.setattr(jpeg_decoder.JpegDecoder, "decode", with_junk)


def damaged(number):
    """Its header and its end are whole, but its scan stops early."""
    data = picture(number)
    return data[: data.rindex(b"\xff\xda") + 60] + b"\xff\xd9"


@pytest.mark.parametrize(
    "options",
    [
        {"crop": "random"},
        {"crop": "random", "scale": (0.3, 0.6), "ratio": (1, 2), "interpolation": "bicubic"},
        {"crop": "center", "crop_pct": 0.8, "layout": "HWC"},
        {"antialias": False, "exif": False},
    ],
    ids=str,
)
def test_crops_turns_and_flips_are_the_cpus(gpu, tmp_path, options):
    files = [turned(n, n + 1) for n in range(8)]
    root = folder_of(tmp_path, [*files, picture(8, mode="L"), picture(9, progressive=True)])
    loading = {"transform": RandomFlip(layout=options.get("layout", "CHW")), "seed": 3}
    dataset = al.datasets.ImageFolder(root, SIZE, decoder="cuda", **options)
    images, labels, stats = load(gpu, dataset, **loading)
    assert_alike(images, on_cpu(al.datasets.ImageFolder(root, SIZE, **options), **loading))
    assert labels.tolist() == list(range(10))
    assert (stats.decoded_on_gpu, stats.decoded_on_cpu) == (10, {})


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_normalising_gives_the_bits_of_the_cpu(gpu, tmp_path, dtype):
    root = folder_of(tmp_path, map(picture, range(3)))
    dataset = al.datasets.ImageFolder(root, SIZE, decoder="cuda")
    got = load(gpu, dataset, batch_transform=NORMALIZE, dtype=(dtype, None))[0]
    wanted = NORMALIZE((load(gpu, dataset)[0],))[0].astype(dtype)
    np.testing.assert_array_equal(got, wanted, strict=True)


def test_other_files_get_the_cpus_pixels_and_are_counted(gpu, tmp_path, monkeypatch):
    from PIL import Image, ImageCms

    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    Image.fromarray(np.arange(4000, dtype="u2").reshape(50, 80) * 16).save(
        deep := io.BytesIO(), "PNG"
    )
    files = [
        picture(0, kind="PNG"),
        deep.getvalue(),
        picture(2, mode="CMYK"),
        picture(3, icc_profile=swapped),
        picture(4),
        picture(5, icc_profile=srgb),
        picture(6) + b"a trailer",
    ]
    refusing(monkeypatch, files[4])
    root, options = folder_of(tmp_path, files), {"transform": RandomFlip(1)}
    images, _, stats = load(gpu, al.datasets.ImageFolder(root, SIZE, decoder="cuda"), 7, **options)
    wanted = on_cpu(al.datasets.ImageFolder(root, SIZE), **options)
    np.testing.assert_array_equal(images[:5], wanted[:5])
    assert_alike(images, wanted)
    reasons = {"not a JPEG": 2, "CMYK or RGB coding": 1, "ICC profile": 1, "refused by nvJPEG": 1}
    assert (stats.decoded_on_gpu, stats.decoded_on_cpu) == (2, reasons)
    assert "images decoded: 2 on the GPU, 2 on the CPU (not a JPEG)" in str(stats)


@pytest.mark.parametrize("rows_written", [0, 32])
def test_an_image_that_nvjpeg_leaves_unwritten_never_shows_an_earlier_one(
    gpu, tmp_path, monkeypatch, rows_written
):
    files = [picture(n) for n in range(8)]
    decode = jpeg_decoder.JpegDecoder.decode

    def passing_over(self, given, targets, stream):
        pairs = [pair for pair in zip(given, targets, strict=True) if pair[0] != files[6]]
        if rows_written and files[6] in given:
            top = targets[given.index(files[6])]._replace(height=rows_written)
            pairs.append((picture(6, rows_written), top))
        assert all(decode(self, *zip(*pairs, strict=True), stream))
        return [True] * len(given)

    monkeypatch.setattr(jpeg_decoder.JpegDecoder, "decode", passing_over)
    root = folder_of(tmp_path, files)
    images, _, stats = load(gpu, al.datasets.ImageFolder(root, SIZE, decoder="cuda"))
    assert_alike(images, on_cpu(al.datasets.ImageFolder(root, SIZE)))
    assert (stats.decoded_on_gpu, stats.decoded_on_cpu) == (7, {"left unwritten by nvJPEG": 1})


@pytest.fixture
def with_bad_files(tmp_path, monkeypatch):
    """File 1 is found bad when it is read, and 2 and 7 only when nvJPEG has refused them."""
    files = [picture(n) for n in range(9)]
    files[1], files[2], files[7] = files[1][:-200], damaged(2), damaged(7)
    refusing(monkeypatch, files[2], files[7])
    return al.datasets.ImageFolder(folder_of(tmp_path, files), SIZE, decoder="cuda")


@pytest.mark.parametrize("bad", [1, 2])
def test_a_bad_file_is_an_error_that_names_it(gpu, with_bad_files, bad):
    with pytest.raises(al.errors.DataError, match=rf"Cannot decode .*00{bad}/image.jpg.*truncated"):
        load(gpu, with_bad_files, sampler=[0, 3, bad])


@pytest.mark.parametrize("batch_size", [1, 4])
def test_skip_leaves_bad_files_out(gpu, with_bad_files, batch_size):
    images, labels, stats = load(gpu, with_bad_files, batch_size, on_error=al.Skip(3))
    good = [0, 3, 4, 5, 6, 8]
    assert labels.tolist() == good
    np.testing.assert_array_equal(images, load(gpu, with_bad_files, sampler=good)[0])
    assert [skipped.index for skipped in stats.skipped] == [1, 2, 7]
    assert stats.items == stats.decoded_on_gpu == 6
    with pytest.raises(al.errors.DataError, match=r"007/image\.jpg"):
        load(gpu, with_bad_files, batch_size, on_error=al.Skip(2))


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_resume_goes_on_exactly_past_skipped_files(gpu, with_bad_files, batch_size):
    options = {"transform": RandomFlip(), "device": "cuda", "backend": gpu.backend, "seed": 1}

    def from_state(state):
        with al.DataLoader(with_bad_files, batch_size, on_error=al.Skip(3), **options) as loader:
            if state:
                loader.load_state_dict(state)
            return [([gpu.read(f).tobytes() for f in b], loader.state_dict()) for b in loader]

    whole = from_state(None)
    for done, (_, state) in enumerate(whole[:-1], 1):
        assert from_state(state) == whole[done:]


def test_skip_can_keep_the_batch_full(gpu, with_bad_files):
    skip = al.Skip(2, replace=True)
    images, labels, _ = load(gpu, with_bad_files, sampler=[0, 2, 7, 3], on_error=skip)
    assert len(labels) == 4 and set(labels.tolist()) == {0, 3}
    np.testing.assert_array_equal(images, load(gpu, with_bad_files, sampler=labels.tolist())[0])


def test_skip_does_not_guess_the_rows_of_a_users_batch(gpu, with_bad_files):
    options = {"on_error": al.Skip(3), "batch_transform": lambda b: (b[0][::-1], b[1][::-1])}
    with pytest.raises(
        al.errors.DataError, match=r"(?s)002/image\.jpg.*Skip cannot take this image"
    ):
        load(gpu, with_bad_files, **options)


def test_scratch_is_bounded_and_all_memory_returns(gpu, tmp_path, monkeypatch):
    root = folder_of(tmp_path, [picture(n, 100 + n, 120) for n in range(24)])
    dataset = al.datasets.ImageFolder(root, SIZE, "random", decoder="cuda")
    wanted = load(gpu, dataset, 12)[0]
    monkeypatch.setattr(image_copy, "SCRATCH_BYTES", 100_000)  # two of these images
    memory = Tracked(Pooled(Limited(DeviceMemory(), 400_000)))
    np.testing.assert_array_equal(load(gpu, dataset, 12, device_memory=memory)[0], wanted)
    assert memory.stats.current_bytes == 0


def test_a_slow_consumer_sees_each_batch_whole(gpu, tmp_path):
    if gpu.backend == "jax":
        pytest.skip("JAX gets a copy of its own")
    dataset = al.datasets.ImageFolder(
        folder_of(tmp_path, map(picture, range(24))), SIZE, decoder="cuda"
    )
    wanted = load(gpu, dataset, 2)[0]
    with al.DataLoader(dataset, 2, device="cuda", backend=gpu.backend) as loader:
        results = [gpu.read_later(images) for images, _ in loader]
    seen = np.concatenate([result().ravel() for result in results])
    np.testing.assert_array_equal(seen, wanted.ravel())


def test_bytes_come_from_tar_shards_through_worker_processes(gpu, tmp_path):
    with tarfile.open(tmp_path / "shard.tar", "w") as tar:
        for number in range(6):
            mask = picture(number, kind="PNG", mode="L")
            photo = picture(number, kind="PNG" if number == 5 else "JPEG")
            for suffix, data in (("jpg", photo), ("png", mask)):
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    dataset, fields = al.datasets.TarDataset(tmp_path / "shard.tar"), ["jpg", "png"]

    def transform(decoder):
        decode = DecodeImage(SIZE, "random", field=fields, mode=["rgb", "mask"], decoder=decoder)
        return [decode, RandomFlip(field=fields)]

    options = {"device": "cuda", "backend": gpu.backend, "executor": "process", "num_workers": 1}
    with (
        al.DataLoader(dataset, 6, transform=transform("cuda"), **options) as loader,
        al.DataLoader(dataset, 6, transform=transform("cpu")) as plain,
    ):
        (got,), (wanted,) = loader, plain
        assert_alike(gpu.read(got["jpg"]), wanted["jpg"])
        np.testing.assert_array_equal(gpu.read(got["png"]), wanted["png"])
        assert got["__key__"] == wanted["__key__"]
        assert (loader.stats().decoded_on_gpu, loader.stats().decoded_on_cpu) == (
            5,
            {"not a JPEG": 1},
        )
