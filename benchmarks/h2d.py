"""From a cached file to the GPU: `python -m benchmarks.h2d`. Needs only CuPy, and torch as peer."""

import argparse
import asyncio
import statistics
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np

import asyncloader as al

SHAPE = (3, 224, 224)
BATCH = 256
BATCH_BYTES = BATCH * int(np.prod(SHAPE))


def write_images(path, count):
    """Random images, each with its number in its first four bytes."""
    images = np.lib.format.open_memmap(path, "w+", np.uint8, (count, *SHAPE))
    noise = np.random.default_rng(0).integers(0, 256, (BATCH, *SHAPE), np.uint8)
    for start in range(0, count, BATCH):
        images[start : start + BATCH] = noise
    images[:, 0, 0, :4] = np.arange(count, dtype="<u4").view(np.uint8).reshape(-1, 4)
    images.flush()


def check(name, tags, count):
    numbers = np.concatenate(tags).view("<u4").ravel()
    if not np.array_equal(np.sort(numbers), np.arange(count)) or (np.diff(numbers) == 1).all():
        sys.exit(f"{name} did not deliver each image once, shuffled")


def pinned_batch(cupy):
    memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(BATCH_BYTES), 0)
    return np.frombuffer(memory, np.uint8, BATCH_BYTES).reshape(BATCH, *SHAPE)


def bare_gather(cupy, images, threads):
    """Threads that gather into pinned buffers of their own. Nothing is copied to the GPU."""
    buffers = [pinned_batch(cupy) for _ in range(threads)]
    rng = np.random.default_rng(0)

    def epoch():
        batches, tags = iter(list(rng.permutation(len(images)).reshape(-1, BATCH))), []

        def work(out):
            for indices in batches:
                images.take(indices, axis=0, out=out, mode="clip")
                tags.append(out[:, 0, 0, :4].copy())

        copiers = [threading.Thread(target=work, args=(out,)) for out in buffers]
        for thread in copiers:
            thread.start()
        for thread in copiers:
            thread.join()
        return lambda: tags

    return epoch


def bare_copy(cupy, batches):
    """Pinned buffers copied back to back on one stream. Nothing is read."""
    sources, target = [pinned_batch(cupy) for _ in range(8)], cupy.empty(BATCH_BYTES, np.uint8)
    stream = cupy.cuda.Stream(non_blocking=True)

    def epoch():
        for number in range(batches):
            source = sources[number % len(sources)]
            target.data.copy_from_host_async(source.ctypes.data, BATCH_BYTES, stream)
        stream.synchronize()

    return epoch


def ours(runner, path, keep, to_host, **options):
    loader = al.DataLoader(al.datasets.NpyDataset(path), BATCH, shuffle=True, **options)

    async def consume():
        return [keep(batch[:, 0, 0, :4]) async for batch in loader]

    def epoch():
        tags = runner.run(consume())
        return lambda: [to_host(tag) for tag in tags]

    epoch.loader = loader
    return epoch


class Images:
    """A memory map, read a sample at a time or, given a list, a batch at a time."""

    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index] if isinstance(index, list) else self.images[index].copy()


def torch_loader(torch, images, workers, *, by_batch):
    data = torch.utils.data
    options = {"batch_size": BATCH, "shuffle": True}
    if by_batch:
        sampler = data.BatchSampler(data.RandomSampler(range(len(images))), BATCH, False)
        options = {"batch_size": None, "sampler": sampler}
    loader = data.DataLoader(
        Images(images), pin_memory=True, num_workers=workers, persistent_workers=True, **options
    )

    def epoch():
        tags = [b.to("cuda", non_blocking=True)[:, 0, 0, :4].clone() for b in loader]
        return lambda: [tag.cpu().numpy() for tag in tags]

    return epoch


def contestants(cupy, torch, runner, path, threads):
    images = np.asarray(np.load(path, mmap_mode="r"))

    def as_cupy(**options):
        return ours(runner, path, cupy.copy, cupy.asnumpy, device="cuda", **options)

    def as_torch(to_host=lambda tag: tag.cpu().numpy(), **options):
        return ours(runner, path, torch.clone, to_host, device="cuda", backend="torch", **options)

    def reads_only(**options):
        pinned = al.memory.Pooled(al.memory.PinnedMemory())
        return ours(runner, path, np.copy, np.asarray, memory=pinned, **options)

    default = as_cupy()
    count = default.loader.options.num_workers
    entries = {
        "asyncloader, CuPy": default,
        "asyncloader, torch": as_torch(),
        "asyncloader, torch, Normalize to float32": as_torch(
            lambda tag: (tag * 255).round().byte().cpu().numpy(),
            batch_transform=al.transforms.Normalize(0, 1),
        ),
        "asyncloader, reads only": reads_only(),
        "bare pinned copy": bare_copy(cupy, len(images) // BATCH),
        "bare gather": bare_gather(cupy, images, count),
        "bare gather, 1 thread": bare_gather(cupy, images, 1),
        "torch usual": torch_loader(torch, images, count, by_batch=False),
        "torch by batch": torch_loader(torch, images, count, by_batch=True),
    }
    for n in threads:
        entries[f"asyncloader, num_workers={n}"] = as_cupy(num_workers=n)
        entries[f"asyncloader, num_workers={n}, reads only"] = reads_only(num_workers=n)
    return entries, count


def measure(cupy, entries, count, rounds):
    seconds = {name: [] for name in entries}
    for number in range(rounds + 1):  # the first round warms up
        for name, epoch in entries.items():
            began = time.perf_counter()
            tags = epoch()
            cupy.cuda.runtime.deviceSynchronize()
            if number:
                seconds[name].append(time.perf_counter() - began)
            if tags:
                check(name, tags(), count)
    return seconds


def report(seconds, batches, threads):
    took = {name: statistics.median(times) for name, times in seconds.items()}
    print("| contestant | GB/s | spread | images a second |\n|---|--:|--:|--:|")
    for name, times in seconds.items():
        rate, spread = batches / took[name], (max(times) - min(times)) / took[name]
        print(f"| {name} | {rate * BATCH_BYTES / 1e9:.1f} | {spread:.0%} | {rate * BATCH:,.0f} |")
    copy = took["bare pinned copy"]
    bound, peer = max(copy, took["bare gather"]), min(took["torch usual"], took["torch by batch"])

    def hidden(both, reads):
        return min(1.0, 1 - (took[both] - took[reads]) / copy)

    targets = [
        ("of the slower of gather and copy", bound / took["asyncloader, CuPy"], 0.9),
        ("times torch with pin_memory=True", peer / took["asyncloader, torch"], 2),
        ("of copy time hidden", hidden("asyncloader, CuPy", "asyncloader, reads only"), 0.9),
    ]
    for name in (f"asyncloader, num_workers={n}" for n in threads):
        targets.append((f"of copy time hidden ({name})", hidden(name, f"{name}, reads only"), 0.9))
    print("\n| target | measured | |\n|---|--:|---|")
    for text, value, limit in targets:
        print(f"| {limit} {text} | {value:.2f} | {'met' if value >= limit else 'MISSED'} |")


def sweep(cupy):
    """Bandwidth of one batch at a time, by its size."""
    print("\n| batch | GB/s through the loader | µs a batch |\n|--:|--:|--:|")
    for power in range(12, 29, 4):
        rows = np.ones((4, 1 << power), np.uint8)
        count = max(24, min(2000, (4 << 30) >> power))
        sampler = al.samplers.Random(4, replacement=True, num_samples=count)
        with al.DataLoader(rows, sampler=sampler, device="cuda") as loader:
            for _ in range(2):
                began = time.perf_counter()
                for _ in loader:
                    pass
                each = (time.perf_counter() - began) / count
        print(f"| {1 << power >> 10:,} KiB | {(1 << power) / each / 1e9:.2f} | {each * 1e6:,.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=256, help="in an epoch; each is 38.5 MB")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workers", type=int, nargs="*", default=[2], help="further settings")
    parser.add_argument("--stats", action="store_true", help="print each loader's stats()")
    arguments = parser.parse_args()
    try:
        al.DataLoader([0], device="cuda", backend="torch")
    except al.LoaderError as error:
        sys.exit(str(error))
    import cupy
    import torch

    warnings.filterwarnings("ignore", ".*multi-threaded.*fork")
    count = arguments.batches * BATCH
    with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as runner:
        path = Path(folder, "images.npy")
        write_images(path, count)
        entries, threads = contestants(cupy, torch, runner, path, arguments.workers)
        print(
            f"{torch.cuda.get_device_name()}, CuPy {cupy.__version__}, torch {torch.__version__}; "
            f"{arguments.batches} batches of {BATCH_BYTES / 1e6:.1f} MB; {threads} threads or "
            f"workers; medians of {arguments.rounds} interleaved epochs\n"
        )
        report(
            measure(cupy, entries, count, arguments.rounds), arguments.batches, arguments.workers
        )
        for name, epoch in entries.items():
            if loader := getattr(epoch, "loader", None):
                if arguments.stats:
                    print(f"\n{name}\n{loader.stats()}")
                loader.close()
    sweep(cupy)


if __name__ == "__main__":
    main()
