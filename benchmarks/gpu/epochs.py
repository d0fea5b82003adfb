"""Files of numbered images, and timing and checking epochs over them.

A contestant is a function that runs one epoch. It may return a function that gives the tags of the
images that arrived, which is called once the clock has stopped.
"""

import asyncio
import statistics
import sys
import time
import warnings

import numpy as np
import torch

import asyncloader as al

from .. import data
from ..harness.case import SetupError

TAG = np.s_[:, 0, 0, :4]  # where each image holds its number


def image_file(card, batches):
    sizes = card.sizes

    def fill(images):
        noise = np.random.default_rng(0).integers(0, 256, (sizes.batch, *sizes.shape), np.uint8)
        for start in range(0, len(images), sizes.batch):
            numbers = np.arange(start, start + sizes.batch, dtype="<u4")
            noise[TAG] = numbers.view(np.uint8).reshape(-1, 4)
            images[start : start + sizes.batch] = noise

    shape = (batches * sizes.batch, *sizes.shape)
    return data.cached_array(card.options, "images", shape, np.uint8, fill)


def make_cold(path):
    """Drop the file from the page cache. If that fails, return why."""
    try:
        data.drop_from_page_cache(path)
    except SetupError as error:
        return str(error)
    return None


def check(name, numbers, count):
    if not np.array_equal(np.sort(numbers), np.arange(count)) or (np.diff(numbers) == 1).all():
        sys.exit(f"{name} did not deliver each image once, shuffled.")


class Ours:
    """Epochs of a loader, in `async for`."""

    def __init__(self, card, dataset, **options):
        self.loader = al.DataLoader(dataset, card.sizes.batch, shuffle=True, **options)
        self._card = card

    def __call__(self):
        async def consume():
            return [_kept(batch[TAG]) async for batch in self.loader]

        tags = asyncio.run(consume())
        return lambda: [_on_host(self._card, tag) for tag in tags]


def torch_epochs(card, dataset, workers, **options):
    warnings.filterwarnings("ignore", ".*multi-threaded.*fork")
    options |= {"num_workers": workers, "persistent_workers": True}
    loader = torch.utils.data.DataLoader(dataset, pin_memory=not card.simulated, **options)

    def epoch():
        tags = [_kept(batch.to(card.torch_device, non_blocking=True)[TAG]) for batch in loader]
        return lambda: [_on_host(card, tag) for tag in tags]

    return epoch


def _kept(tag):
    return tag.clone() if isinstance(tag, torch.Tensor) else tag.copy()


def _on_host(card, tag):
    if not isinstance(tag, torch.Tensor):
        return card.cupy.asnumpy(tag)
    return (tag if tag.dtype == torch.uint8 else (tag * 255).round().byte()).cpu().numpy()


def timed(card, name, epoch, batches, *, checked=True):
    began = time.perf_counter()
    tags = epoch()
    card.runtime.deviceSynchronize()
    seconds = time.perf_counter() - began
    if tags and checked:
        numbers = np.ascontiguousarray(np.concatenate(tags())).view("<u4").ravel()
        check(name, numbers, batches * card.sizes.batch)
    print(f"{name}: {seconds:.3f} s", file=sys.stderr)
    return seconds


def compare(card, contestants, batches, rounds):
    """Warm up, time interleaved epochs, and print them. Returns each one's median seconds."""
    seconds = {name: [] for name in contestants}
    for number in range(rounds + 1):
        checked = card.begin_round(timed=number > 0)
        for name, epoch in contestants.items():
            seconds[name].append(timed(card, name, epoch, batches, checked=checked))
    medians = print_rates(card, {name: times[1:] for name, times in seconds.items()}, batches)
    for name, epoch in contestants.items():
        if isinstance(epoch, Ours):
            if card.options.stats:
                print(f"```\n{name}\n{epoch.loader.stats()}\n```\n")
            epoch.loader.close()
    return medians


def print_rates(card, seconds, batches):
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    card.table(
        ["contestant", "GB/s", "spread", "images a second"],
        [
            [
                name,
                f"{batches * card.sizes.batch_bytes / medians[name] / 1e9:.2f}",
                f"{(max(times) - min(times)) / medians[name]:.0%}" if len(times) > 1 else "",
                f"{batches * card.sizes.batch / medians[name]:,.0f}",
            ]
            for name, times in seconds.items()
        ],
    )
    return medians
