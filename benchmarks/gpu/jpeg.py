"""`gpu-jpeg`: photographs of 500 by 375 pixels to normalised random crops on the GPU."""

import statistics
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import torch

import asyncloader as al

from .epochs import timed

NEEDED = ("PIL", "simplejpeg", "cv2", "sklearn", "nvidia", "nvidia.nvimgcodec")
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
ON_GPU, ON_CPU = 'asyncloader, `decoder="cuda"`', 'asyncloader, `decoder="cpu"`'
PEER = "torchvision's CUDA decoder and transforms"
MOST_ERROR = 0.1  # of the mean over an image, in standard deviations: about 6 levels


def loader_of(card, root, decoder, crop="random", **options):
    photos = al.datasets.ImageFolder(root, card.sizes.shape[1:], crop, decoder=decoder, **options)
    return al.DataLoader(
        photos,
        card.sizes.batch,
        shuffle=True,
        transform=al.transforms.RandomFlip(),
        batch_transform=al.transforms.Normalize(MEAN, STD),
        device="cuda",
        backend="torch",
    )


def epochs_of(loader):
    def epoch():
        if sum(len(images) for images, _ in loader) != len(loader.dataset):
            sys.exit("An epoch lost images.")

    return epoch


def torchvision_epochs(card, paths):
    """Threads read the files ahead, and each batch is decoded in one call."""
    from torchvision.io import ImageReadMode, decode_jpeg, read_file
    from torchvision.transforms import v2

    warnings.filterwarnings("ignore", ".*deprecated.*")
    crop = v2.Compose([v2.RandomResizedCrop(card.sizes.shape[1:]), v2.RandomHorizontalFlip()])
    normalize = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
    rng = np.random.default_rng(0)

    def read(indices):
        return [read_file(paths[index]) for index in indices]

    def epoch():
        with ThreadPoolExecutor(2) as pool:
            for files in pool.map(read, rng.permutation(len(paths)).reshape(-1, card.sizes.batch)):
                images = decode_jpeg(files, ImageReadMode.RGB, card.torch_device)
                normalize(torch.stack([crop(image) for image in images]))

    return epoch


def check(card, root):
    """Both decoders must give one batch. With `crop_pct`, the CPU too decodes at full scale."""
    batches = []
    for decoder in ("cuda", "cpu"):
        with loader_of(card, root, decoder, "center", crop_pct=0.875) as loader:
            batches.append(next(iter(loader)))
    (got, labels), (wanted, same_labels) = batches
    error = (got - wanted).abs().flatten(1).mean(1).max().item()
    if not error < MOST_ERROR or not torch.equal(labels, same_labels):
        sys.exit(f"The GPU's images differ from the CPU's, by up to {error:.3f} on average.")


def gpu_jpeg(card):
    if missing := next((name for name in NEEDED if not find_spec(name)), None):
        print(f'Skipped: it needs {missing}. Run: pip install ".[cuda13-images]" scikit-learn')
        return
    from ..workloads.jpeg import _load

    batches = 2 if card.simulated else card.sizes.cold_batches // 2
    count = batches * card.sizes.batch
    root = _load(card.options, 500, 375, count).root
    loaders = {ON_GPU: loader_of(card, root, "cuda"), ON_CPU: loader_of(card, root, "cpu")}
    card.begin_round(timed=False)
    check(card, root)
    contestants = {name: epochs_of(loader) for name, loader in loaders.items()}
    try:
        (peer := torchvision_epochs(card, list(loaders[ON_CPU].dataset.paths)))()
        contestants[PEER] = peer
    except (ImportError, RuntimeError) as error:
        print(f"torchvision is left out: {str(error).splitlines()[0]}\n")
    rates = {name: [] for name in contestants}
    for number in range(card.sizes.rounds + 1):
        card.begin_round(timed=number > 0)
        for name, epoch in contestants.items():
            rates[name].append(count / timed(card, name, epoch, batches))
    if others := loaders[ON_GPU].stats().decoded_on_cpu:
        sys.exit(f"Images went through the CPU's decoder: {others}")
    medians = {name: statistics.median(each[1:]) for name, each in rates.items()}
    print(f"{count:,} cached files, cropped at random, flipped and normalised to float32.\n")
    if card.simulated:
        print("nvImageCodec's CPU backend stands in for nvJPEG, so the rates mean nothing.\n")
    card.table(["contestant", "images a second"], [[n, f"{r:,.0f}"] for n, r in medians.items()])
    ours = medians[ON_GPU]
    targets = [("10,000 images a second", ours, ours >= 10_000)]
    if PEER in medians:
        targets.append(("1.5 times torchvision", ours / medians[PEER], ours >= 1.5 * medians[PEER]))
    card.targets(targets, judged=not card.simulated)
    for name, loader in loaders.items():
        if card.options.stats:
            print(f"```\n{name}\n{loader.stats()}\n```\n")
        loader.close()
