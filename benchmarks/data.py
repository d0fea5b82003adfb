"""The benchmarks' input, made without asyncloader and kept in the cache folder."""

import contextlib
import ctypes
import gzip
import mmap
import os
import shutil

import numpy as np

from .harness.case import SetupError

FASHION_MNIST_SIZE = 60_000
_FASHION_MNIST_FILES = {
    "images": ("train-images-idx3-ubyte.gz", 16, (1, 28, 28), np.uint8),
    "labels": ("train-labels-idx1-ubyte.gz", 8, (), np.int64),
}


@contextlib.contextmanager
def atomic(path):
    """Where to write a file or folder, which becomes `path` only if the block succeeds."""
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        partial.unlink(missing_ok=True)


def cached_array(settings, name, shape, dtype, fill):
    """Return the path of a `.npy` file, which `fill(array)` writes the first time."""
    path = settings.cache / f"{name}-{'x'.join(map(str, shape))}.npy"
    if not path.exists():
        settings.cache.mkdir(parents=True, exist_ok=True)
        with atomic(path) as partial:
            array = np.lib.format.open_memmap(partial, "w+", dtype, shape)
            fill(array)
            array.flush()
    return path


def fashion_mnist(settings):
    """Return a function that gives n training images and labels in RAM, repeating if it must."""
    for file, *_ in _FASHION_MNIST_FILES.values():
        if not (settings.fashion_mnist / file).is_file():
            raise SetupError(
                f"{file} is not in {str(settings.fashion_mnist)!r}. Run `apt install "
                "dataset-fashion-mnist`, or download the files from "
                "https://github.com/zalandoresearch/fashion-mnist and pass --fashion-mnist FOLDER"
            )

    def field(name, size):
        file, header, shape, dtype = _FASHION_MNIST_FILES[name]

        def fill(array):
            content = gzip.decompress((settings.fashion_mnist / file).read_bytes())
            stored = np.frombuffer(content, np.uint8, offset=header).reshape(-1, *shape)
            array[:] = np.resize(stored, array.shape)

        # Loading a finished file leaves no freed memory behind for a loader to reuse unseen.
        return np.load(cached_array(settings, f"fashion-{name}", (size, *shape), dtype, fill))

    return lambda size: (field("images", size), field("labels", size))


def drop_from_page_cache(path):
    """Make the next read of `path` go to the disk, and make sure that it will."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if (share := _cached_share(path)) > 0.01:
        raise SetupError(
            f"{share:.0%} of {str(path)!r} stays in memory, so reads would not be cold. End other "
            "programs that use it, or pass --cache with a folder on a real disk"
        )
    # A virtual machine hands free memory back to its host, and getting it again can take longer
    # than the read. Touch some now, so that the page cache is not charged for that.
    np.ones(2 * os.path.getsize(path), np.uint8)


def _cached_share(path):
    mapped = np.memmap(path, np.uint8, "r")
    pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mincore(mapped.ctypes, ctypes.c_size_t(len(mapped)), pages.ctypes):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    return (pages & 1).mean()
