"""From a file or from memory to the GPU, with a consumer that does next to nothing."""

import asyncio
import itertools
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import asyncloader as al

from .epochs import TAG, Ours, compare, image_file, make_cold, print_rates, timed, torch_epochs

_DISK_THREADS = 16


def shuffled_by_threads(card, batches, buffers, read):
    """Each thread fills a buffer of its own with `read(indices, out)`. Nothing is copied on."""
    rng = np.random.default_rng(0)

    def epoch():
        order = iter(list(rng.permutation(batches * card.sizes.batch).reshape(batches, -1)))

        def work(out):
            tags = []
            for indices in order:
                read(indices, out)
                tags.append(out[TAG].copy())
            return tags

        with ThreadPoolExecutor(len(buffers)) as pool:
            tags = list(itertools.chain.from_iterable(pool.map(work, buffers)))
        return lambda: tags

    return epoch


def pinned_batches(card, count):
    return [card.pinned((card.sizes.batch, *card.sizes.shape)) for _ in range(count)]


def bare_copy(card, sources, batches):
    """Pinned buffers copied back to back on one stream. Nothing is read."""
    runtime, nbytes = card.runtime, card.sizes.batch_bytes
    target, stream = runtime.malloc(nbytes), card.cupy.cuda.Stream(non_blocking=True)

    def epoch():
        for source in itertools.islice(itertools.cycle(sources), batches):
            address = source.ctypes.data
            runtime.memcpyAsync(target, address, nbytes, runtime.memcpyDefault, stream.ptr)

    return epoch


class Images:
    """A memory map, read a sample at a time or, given a list, a batch at a time."""

    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index] if isinstance(index, list) else self.images[index].copy()


def torch_peers(card, images, workers):
    data, batch = torch.utils.data, card.sizes.batch
    sampler = data.BatchSampler(data.RandomSampler(range(len(images))), batch, False)
    dataset = Images(images)
    return {
        "torch usual": torch_epochs(card, dataset, workers, batch_size=batch, shuffle=True),
        "torch by batch": torch_epochs(card, dataset, workers, batch_size=None, sampler=sampler),
    }


def cached(card):
    sizes, batches = card.sizes, card.sizes.batches
    path = image_file(card, batches)
    images = np.asarray(np.load(path, mmap_mode="r"))

    def ours(**options):
        return Ours(card, al.datasets.NpyDataset(path), **options)

    def gather(indices, out):
        images.take(indices, axis=0, out=out, mode="clip")

    contestants = {}
    settings = {"asyncloader": None} | {
        f"asyncloader, num_workers={n}": n for n in card.options.workers
    }
    for name, workers in settings.items():
        pinned = al.memory.Pooled(al.memory.PinnedMemory())
        contestants[name] = ours(device="cuda", num_workers=workers)
        contestants[f"{name}, reads only"] = ours(memory=pinned, num_workers=workers)
    threads = contestants["asyncloader"].loader.options.num_workers
    buffers, to_torch = pinned_batches(card, threads), {"device": "cuda", "backend": "torch"}
    contestants |= {
        "asyncloader, to torch": ours(**to_torch),
        "the same with Normalize": ours(**to_torch, batch_transform=al.transforms.Normalize(0, 1)),
        "bare pinned copy": bare_copy(card, buffers, batches),
        "bare gather": shuffled_by_threads(card, batches, buffers, gather),
    }
    print(
        f"{batches} shuffled batches of {sizes.batch_bytes / 1e6:.3g} MB, to CuPy unless it says "
        f"otherwise, on {threads} threads or workers. Each figure is a median of interleaved "
        f"epochs, {sizes.rounds} of each.\n"
    )
    took = compare(card, contestants, batches, sizes.rounds)
    copy = took["bare pinned copy"]
    share = max(copy, took["bare gather"]) / took["asyncloader"]
    targets = [("0.9 of the slower of gather and copy", share, share >= 0.9)]
    for name in settings:
        hidden = min(1.0, 1 - (took[name] - took[f"{name}, reads only"]) / copy)
        targets.append((f"0.9 of copy time hidden ({name})", hidden, hidden >= 0.9))
    card.targets(targets)
    # They take ten times as long, so they come last and have one round.
    peers = compare(card, torch_peers(card, images, threads), batches, 1)
    ahead = min(peers.values()) / took["asyncloader, to torch"]
    card.targets([("2 times torch with `pin_memory=True`", ahead, ahead >= 2)])


def cold(card):
    sizes, batches = card.sizes, card.sizes.cold_batches
    path = image_file(card, batches)
    row_bytes = sizes.batch_bytes // sizes.batch
    offset = path.stat().st_size - batches * sizes.batch_bytes
    buffers, dataset = pinned_batches(card, _DISK_THREADS), al.datasets.NpyDataset(path)
    fd = os.open(path, os.O_RDONLY)

    def in_order():
        with open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
            while file.readinto(buffers[0]):
                pass

    def read_rows(indices, out):
        for index, row in zip(indices.tolist(), out, strict=True):
            os.preadv(fd, [row], offset + index * row_bytes)

    bounds = {
        "bound, one read in order": in_order,
        f"bound, {_DISK_THREADS} threads of shuffled reads": shuffled_by_threads(
            card, batches, buffers, read_rows
        ),
    }
    contestants = {"asyncloader": Ours(card, dataset, device="cuda"), **bounds}
    contestants["asyncloader"]()  # pinning its memory is no part of the disk's time
    seconds, warm = {name: [] for name in contestants}, None
    for _ in range(min(2, sizes.rounds)):
        for name, epoch in contestants.items():
            dataset.release()  # mapped pages would stay in memory
            warm = warm or make_cold(path)
            seconds[name].append(timed(card, name, epoch, batches))
    print(f"{batches} batches, dropped from the page cache before each epoch.\n")
    if warm:
        print(f"**The file was NOT cold:** {warm}.\n")
    took = print_rates(card, seconds, batches)
    share = min(took[name] for name in bounds) / took["asyncloader"]
    card.targets([("0.9 of the faster bound", share, share >= 0.9)], judged=not warm)


def by_size(card):
    """The time for one batch from memory."""
    powers, most = (range(12, 17, 4), 100) if card.options.quick else (range(12, 25, 4), 2000)
    took = {}

    def seconds_each(nbytes, backend):
        count = max(12, min(most, (2 << 30) // nbytes))
        rows = np.arange(4, dtype=np.uint8).repeat(nbytes).reshape(4, nbytes)
        sampler = al.samplers.Random(4, replacement=True, num_samples=count)

        async def epoch(loader):
            began = time.perf_counter()
            async for _ in loader:
                pass
            return (time.perf_counter() - began) / count

        with al.DataLoader(rows, sampler=sampler, device="cuda", backend=backend) as loader:
            times = [asyncio.run(epoch(loader)) for _ in range(1 + card.sizes.rounds)]
        return took.setdefault((backend, nbytes), statistics.median(times[1:]))

    def row(nbytes):
        cupy, tensors = (seconds_each(nbytes, backend) for backend in ("cupy", "torch"))
        rate = f"{nbytes / cupy / 1e9:.2f}"
        return [f"{nbytes >> 10:,} KiB", rate, f"{cupy * 1e6:,.0f}", f"{tensors * 1e6:,.0f}"]

    card.begin_round(timed=True)
    header = ["batch", "GB/s to CuPy", "µs to CuPy", "µs to torch"]
    card.table(header, (row(1 << power) for power in powers))
    each = {backend: took[backend, 4096] * 1e3 for backend in ("cupy", "torch")}
    card.targets([(f"at most 0.1 ms for 4 KiB ({b})", ms, ms <= 0.1) for b, ms in each.items()])
