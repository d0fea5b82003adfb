"""Random seconds of FLAC files in class folders, mixed to mono and resampled."""

import functools
import os
from importlib.util import find_spec

import numpy as np

import asyncloader as al

from .. import peers
from ..data import atomic
from ..harness.case import BOUND, OURS, Case, Contestant, SetupError, faster
from ..harness.consumer import WrongOutput

STORED_RATE, RATE, SECONDS = 44100, 16000, 10
BATCH = 32
DISTINCT = 8
CORES = len(os.sched_getaffinity(0))
RIVAL = "torch with torchcodec"
# The others resample a window on its own, so theirs may lie half a sample from the full decode's.
MOST_ERROR = {OURS: 1e-6, BOUND: 0.01, RIVAL: 0.01}


class Recordings:
    """Bare soundfile and soxr, which check nothing and leave the window's edges wrong."""

    def __init__(self, root):
        self.root = root
        self.paths = sorted(root.glob("*/*.flac"))
        self.labels = np.array([int(path.parent.name) for path in self.paths])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        start = np.random.default_rng().random() * (SECONDS - 1)
        return self.second(str(self.paths[index]), start), self.labels[index]

    def second(self, path, start):
        import soundfile
        import soxr

        both = soundfile.read(path, STORED_RATE, int(start * STORED_RATE), dtype="float32")[0]
        return soxr.resample((both[:, 0] + both[:, 1]) / 2, STORED_RATE, RATE)[None]


class Torchcodec(Recordings):
    def second(self, path, start):
        from torchcodec.decoders import AudioDecoder

        decoder = AudioDecoder(path, sample_rate=RATE, num_channels=1)
        # The count of samples in a range is rounded, so a few more are asked for.
        samples = decoder.get_samples_played_in_range(start, start + 1.005).data[:, :RATE]
        return samples * 0.5**0.5  # FFmpeg divides the sum of two channels by only the root of 2.


def _encode(path, number):
    """Two gliding tones in faint noise. An offset gives every window about the same checksum."""
    import soundfile

    time = np.arange(SECONDS * STORED_RATE)[:, None] / STORED_RATE
    tones = 0.05 * np.sin(2 * np.pi * ([110, 170 + 10 * number] + 20 * time) * time)
    noise = np.random.default_rng(number).normal(0, 0.003, tones.shape)
    soundfile.write(path, 0.3 + 0.05 * number + tones + noise, STORED_RATE)


def _load(settings, count):
    root = settings.cache / f"flac-{count}"
    if not root.exists():
        with atomic(root) as partial:
            paths = [partial / str(n % DISTINCT) / f"{n:05}.flac" for n in range(count)]
            for number, path in enumerate(paths):
                path.parent.mkdir(parents=True, exist_ok=True)
                if number < DISTINCT:
                    _encode(path, number)
                else:
                    os.link(paths[number % DISTINCT], path)
    return Recordings(root)


def _folder(data):
    return al.datasets.AudioFolder(data.root, RATE, 1, "random")


def _error(window, whole):
    """The mean error of a window against the part of the full decode that is most like it."""
    size, padded = len(window), 2 * len(whole)
    whole, window = whole.astype(float), window.astype(float)
    products = np.fft.irfft(np.fft.rfft(whole, padded) * np.fft.rfft(window, padded).conj())
    squares = np.concatenate([[0], np.cumsum(whole**2)])
    start = (squares[size:] - squares[:-size] - 2 * products[: len(whole) - size + 1]).argmin()
    return np.abs(whole[start : start + size] - window).mean()


def reference(data):
    """Batches from full decodes. No checksum can tell a right window, so that is checked here."""
    import soundfile
    import soxr

    readers = {OURS: _folder(data), BOUND: data}
    if not peers.torchcodec_failure():
        readers[RIVAL] = Torchcodec(data.root)
    for label, first, count in zip(*np.unique(data.labels, True, False, True), strict=True):
        both = soundfile.read(data.paths[first], dtype="float32")[0]
        whole = soxr.resample(both.mean(axis=1), STORED_RATE, RATE)
        for name, reader in readers.items():
            if (error := _error(np.asarray(reader[first][0][0]), whole)) > MOST_ERROR[name]:
                raise WrongOutput(f"{name} gave a window with a mean error of {error:.2g}")
        starts = np.random.default_rng(label).integers(len(whole) - RATE, size=count)
        yield peers.stack([(whole[None, start : start + RATE], label) for start in starts])


def ours(data):
    return al.DataLoader(_folder(data), BATCH, shuffle=True)


def bare(data):
    return peers.thread_pool(data.__getitem__, len(data), BATCH, CORES)


def torchcodec(data):
    return peers.torch_samples(Torchcodec(data.root), BATCH, CORES)


def cases(settings):
    if missing := [module for module in ("soundfile", "soxr", "av") if not find_spec(module)]:
        raise SetupError(f"{', '.join(missing)} not installed: run `make bench`")
    failure, size = peers.torchcodec_failure(), settings.size(1024)
    case = Case(
        "audio",
        f"A random second from each of {size:,} cached stereo FLAC files of {SECONDS} seconds, "
        f"from {STORED_RATE} Hz to mono at {RATE} Hz, shuffled, batch {BATCH}. The bound is a pool "
        f"of threads that calls soundfile and soxr. {failure}".strip(),
        size,
        functools.partial(_load, settings),
        reference,
        [
            Contestant(BOUND, bare),
            Contestant(OURS, ours, asynchronous=True),
            *([] if failure else [Contestant(RIVAL, torchcodec)]),
        ],
        [
            faster("at least 0.95 of the bound", 0.95, [BOUND]),
            faster("ahead of torch with torchcodec", 1, [RIVAL]),
        ],
        tolerance=0.03,
    )
    return [case]
