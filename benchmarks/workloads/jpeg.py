"""JPEG photographs in class folders, resized or randomly cropped to 224 by 224."""

import functools
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import asyncloader as al

from .. import peers
from ..data import atomic
from ..harness.case import BOUND, OURS, Case, Contestant, SetupError, faster
from ..harness.consumer import WrongOutput

SIZE = (224, 224)
BATCH = 32
CLASSES = 8
DISTINCT = 64
MOST_ERROR = 6
CORES = len(os.sched_getaffinity(0))
PLAIN = f"{OURS}, antialias=False"


class Photographs:
    """What torchvision's ImageFolder, Resize and PILToTensor do."""

    def __init__(self, root):
        self.root = root
        self.paths = sorted(root.glob("*/*.jpg"))
        self.labels = np.array([int(path.parent.name) for path in self.paths])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        from PIL import Image

        with Image.open(self.paths[index]) as file:
            image = self.decode(file).resize(SIZE, Image.Resampling.BILINEAR)
        return np.array(image).transpose(2, 0, 1), self.labels[index]

    def decode(self, file):
        return file.convert("RGB")

    def gather(self, indices):
        return peers.stack([self[index] for index in indices])


class Drafts(Photographs):
    """Pillow at its best: it too decodes at a reduced scale."""

    def decode(self, file):
        file.draft("RGB", SIZE)
        return file


class RandomCrops(Photographs):
    """Torchvision's first transforms, on Pillow."""

    def decode(self, file):
        from torchvision.transforms import RandomResizedCrop

        return RandomResizedCrop(SIZE)(file.convert("RGB"))


def _write(root, count, width, height):
    """Crops of scikit-learn's two photographs, with the grain that enlarging them takes away."""
    from PIL import Image

    images = Path(find_spec("sklearn").origin).parent / "datasets" / "images"
    rng = np.random.default_rng(0)
    paths = [root / str(n % CLASSES) / f"{n:05}.jpg" for n in range(count)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if number >= DISTINCT:
            shutil.copyfile(paths[number % DISTINCT], path)
            continue
        across = int(rng.integers(400, 561))
        left, top = rng.integers(641 - across), rng.integers(427 - across * 3 // 4)
        with Image.open(images / ("china.jpg", "flower.jpg")[number % 2]) as source:
            box = (left, top, left + across, top + across * 3 // 4)
            pixels = np.asarray(source.resize((width, height), Image.Resampling.LANCZOS, box))
        grainy = pixels + rng.normal(0, 2, (height, width, 1))
        Image.fromarray(grainy.clip(0, 255).round().astype(np.uint8)).save(path, quality=90)


def _load(settings, width, height, count):
    root = settings.cache / f"jpeg-{count}x{width}x{height}"
    if not root.exists():
        with atomic(root) as partial:
            _write(partial, count, width, height)
    return Photographs(root)


def errors(data, antialias):
    """Each distinct image's mean error against Pillow, of 255."""
    folder = al.datasets.ImageFolder(data.root, SIZE, antialias=antialias)
    distinct = [i for i, path in enumerate(data.paths) if int(path.stem) < DISTINCT]
    return [np.abs(folder[i][0].astype(int) - data[i][0]).mean() for i in distinct]


def reference(data):
    """Pillow's batches. No checksum can bound an error for each pixel, so that is checked here."""
    for antialias in (True, False):
        if (error := np.mean(errors(data, antialias))) > MOST_ERROR:
            raise WrongOutput(f"the mean error is {error:.1f} with antialias={antialias}")
    for start in range(0, len(data), BATCH):
        yield data.gather(range(start, min(start + BATCH, len(data))))


def random_reference(data):
    """Each loader draws its own crops, so the checksums are those of the mean of two draws."""
    crops = RandomCrops(data.root)
    for start in range(0, len(data), BATCH):
        indices = range(start, min(start + BATCH, len(data)))
        images, labels = zip(*(crops.gather(indices) for _ in range(2)), strict=True)
        yield np.mean(images, axis=0).round().astype(np.uint8), labels[0]


def torchvision_v2(data, workers):
    """As its guide advises for speed: its own decoder, and the crop on uint8 tensors."""
    from torchvision import datasets, io
    from torchvision.transforms import v2

    decode = functools.partial(io.decode_image, mode="RGB")
    folder = datasets.ImageFolder(data.root, v2.RandomResizedCrop(SIZE), loader=decode)
    return peers.torch_samples(folder, BATCH, workers)


def ours(data, **options):
    folder = al.datasets.ImageFolder(data.root, SIZE, **options)
    return al.DataLoader(folder, BATCH, shuffle=True)


def bare(data):
    import cv2
    import simplejpeg

    def one(index):
        content = data.paths[index].read_bytes()
        height, width = simplejpeg.decode_jpeg_header(content)[:2]
        factor = 4 if height >= 4 * SIZE[0] else 1
        pixels = simplejpeg.decode_jpeg(
            content, min_height=height // factor, min_width=width // factor
        )
        return cv2.resize(pixels, SIZE).transpose(2, 0, 1), data.labels[index]

    return peers.thread_pool(one, len(data), BATCH, CORES)


def _case(settings, width, height, count, speedups):
    workers = {f"torch usual, {n} workers": n for n in (0, CORES, 2 * CORES)}
    usual = [
        Contestant(name, functools.partial(peers.torch_samples, batch_size=BATCH, workers=n))
        for name, n in workers.items()
    ]

    def best(name, build):
        return Contestant(name, lambda d: build(Drafts(d.root).gather, len(d), BATCH, CORES))

    size = settings.size(count)
    return Case(
        f"jpeg, {width}x{height}",
        f"{size:,} cached JPEG files of quality 90 to 224x224, shuffled, batch {BATCH}. Peers "
        "decode with Pillow, and at their best use its `draft`. The bound is a pool of threads "
        "that calls simplejpeg and OpenCV, without antialiasing.",
        size,
        functools.partial(_load, settings, width, height),
        reference,
        [
            Contestant(BOUND, bare),
            Contestant(OURS, ours, asynchronous=True),
            Contestant(PLAIN, functools.partial(ours, antialias=False), asynchronous=True),
            *usual,
            best("torch best", peers.torch_batches),
            best("SPDL best", peers.spdl_batches),
        ],
        [
            faster(f"{subject}: at least {limit} times usual torch", limit, workers, subject)
            for subject, limit in speedups.items()
        ],
        tolerance=0.05,
    )


def _random_case(settings):
    # Also in a quick run, since the checksum of fewer crops can exceed the tolerance by chance.
    size, rival = 2048, f"torch v2, {CORES} workers"
    return Case(
        "jpeg, 500x375, random crop",
        f"{size:,} cached JPEG files of quality 90 to random antialiased crops of 224x224, "
        f"shuffled, batch {BATCH}. Torch uses torchvision's ImageFolder and RandomResizedCrop, in "
        "v2 with torchvision's decoder, and in its usual form with Pillow.",
        size,
        functools.partial(_load, settings, 500, 375),
        random_reference,
        [
            Contestant(OURS, functools.partial(ours, crop="random"), asynchronous=True),
            Contestant(
                f"{OURS}, bicubic",
                functools.partial(ours, crop="random", interpolation="bicubic"),
                asynchronous=True,
            ),
            Contestant(rival, functools.partial(torchvision_v2, workers=CORES)),
            Contestant(
                f"torch usual, {CORES} workers",
                lambda data: peers.torch_samples(RandomCrops(data.root), BATCH, CORES),
            ),
        ],
        [faster("at least 1.7 times torchvision v2", 1.7, [rival])],
        tolerance=0.05,
    )


def cases(settings):
    needed = ("PIL", "cv2", "simplejpeg", "sklearn", "torchvision")
    if missing := [module for module in needed if not find_spec(module)]:
        raise SetupError(f"{', '.join(missing)} not installed: run `make bench`")
    return [
        _case(settings, 500, 375, 512, {OURS: 1.3, PLAIN: 2}),
        _random_case(settings),
        _case(settings, 1600, 1200, 128, {OURS: 4}),
    ]
