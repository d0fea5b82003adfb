"""Random clips of H.264 videos in class folders, resized to 224 by 224."""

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

WIDTH, HEIGHT, RATE, LENGTH = 640, 360, 30, 150
FRAMES, STRIDE, SIDE = 16, 2, 224
SPAN = (FRAMES - 1) * STRIDE + 1
BATCH = 4
DISTINCT = 4
MOST_ERROR = 4
CORES = len(os.sched_getaffinity(0))


class Videos:
    """Bare PyAV, which trusts the frame rate and checks nothing."""

    def __init__(self, root):
        self.root = root
        self.paths = sorted(root.glob("*/*.mp4"))
        self.labels = np.array([int(path.parent.name) for path in self.paths])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        start = int(np.random.default_rng().integers(LENGTH - SPAN + 1))
        return self.clip(str(self.paths[index]), start), self.labels[index]

    def clip(self, path, start):
        import av

        out = np.empty((FRAMES, 3, SIDE, SIDE), np.uint8)
        reformatter = av.video.reformatter.VideoReformatter()
        with av.open(path) as container:
            stream = container.streams.video[0]
            stream.thread_count = 1
            ticks = int(1 / (RATE * stream.time_base))
            container.seek(start * ticks, stream=stream)
            frames = container.decode(stream)
            for number, planes in zip(range(start, start + SPAN, STRIDE), out, strict=True):
                frame = next(frame for frame in frames if frame.pts == number * ticks)
                frame = reformatter.reformat(frame, SIDE, SIDE, "gbrp", threads=1)
                for channel, plane in zip((1, 2, 0), frame.planes, strict=True):
                    planes[channel] = np.frombuffer(plane, np.uint8).reshape(SIDE, -1)[:, :SIDE]
        return out


class Torchcodec(Videos):
    def __init__(self, root, seek_mode):
        super().__init__(root)
        self.seek_mode = seek_mode

    def clip(self, path, start):
        from torchcodec.decoders import VideoDecoder
        from torchcodec.transforms import Resize

        decoder = VideoDecoder(path, seek_mode=self.seek_mode, transforms=[Resize((SIDE, SIDE))])
        return decoder.get_frames_in_range(start, start + SPAN, STRIDE).data


def _encode(path, number):
    """A pan across a photograph. A plain band at the top gives every clip the same checksum."""
    import av
    from PIL import Image

    images = Path(find_spec("sklearn").origin).parent / "datasets" / "images"
    with Image.open(images / ("china.jpg", "flower.jpg")[number % 2]) as source:
        scene = np.asarray(source.resize((WIDTH, HEIGHT)))
    rng = np.random.default_rng(number)
    grain = rng.normal(0, 2, (7, HEIGHT, WIDTH, 1))
    with av.open(path, "w") as container:
        options = {"preset": "veryfast", "g": str(2 * RATE)}
        stream = container.add_stream("libx264", RATE, options, width=WIDTH, height=HEIGHT)
        for time in range(LENGTH):
            pixels = np.roll(scene, 4 * time, axis=1) + grain[time % len(grain)]
            pixels[:16] = 60 + 40 * number
            frame = av.VideoFrame.from_ndarray(pixels.clip(0, 255).astype(np.uint8), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _load(settings, count):
    originals, root = settings.cache / "h264", settings.cache / f"h264-{count}"
    if not root.exists():
        originals.mkdir(parents=True, exist_ok=True)
        with atomic(root) as partial:
            for number in range(count):
                path = partial / str(number % DISTINCT) / f"{number:05}.mp4"
                path.parent.mkdir(parents=True, exist_ok=True)
                if not (original := originals / f"{number % DISTINCT}.mp4").exists():
                    _encode(path, number)
                    path.replace(original)
                shutil.copyfile(original, path)
    return Videos(root)


def _folder(data):
    return al.datasets.VideoFolder(data.root, FRAMES, STRIDE, (SIDE, SIDE), clip="random")


def reference(data):
    """Batches from full decodes. No checksum can tell which frames a clip has, so that is checked
    here: each frame must be nearest to its own frame of the full decode, and close to it.
    """
    import av

    readers = {OURS: _folder(data), BOUND: data}
    if not peers.torchcodec_failure():
        readers |= {mode: Torchcodec(data.root, mode) for mode in ("exact", "approximate")}
    for label, first, count in zip(*np.unique(data.labels, True, False, True), strict=True):
        with av.open(data.paths[first]) as container:
            options = {"width": SIDE, "height": SIDE, "format": "rgb24"}
            whole = np.array([frame.to_ndarray(**options) for frame in container.decode(video=0)])
        whole = whole.transpose(0, 3, 1, 2)
        rows = whole[..., SIDE // 2, :].astype(int)
        for name, reader in readers.items():
            clip = np.asarray(reader[first][0])
            found = [np.abs(rows - frame[:, SIDE // 2]).sum(axis=(1, 2)).argmin() for frame in clip]
            error = np.abs(whole[found].astype(int) - clip).mean()
            if np.any(np.diff(found) != STRIDE) or error > MOST_ERROR:
                raise WrongOutput(f"{name} gave frames {found}, with a mean error of {error:.1f}")
        yield from [(whole[None, :SPAN:STRIDE], [label])] * count


def ours(data):
    return al.DataLoader(_folder(data), BATCH, shuffle=True)


def bare(data):
    return peers.thread_pool(data.__getitem__, len(data), BATCH, CORES)


def cases(settings):
    if missing := [module for module in ("av", "PIL", "sklearn") if not find_spec(module)]:
        raise SetupError(f"{', '.join(missing)} not installed: run `make bench`")

    def torchcodec(mode, data):
        return peers.torch_samples(Torchcodec(data.root, mode), BATCH, CORES)

    rivals = {f"torch with torchcodec, {mode} seeks": mode for mode in ("exact", "approximate")}
    failure, size = peers.torchcodec_failure(), settings.size(96)
    case = Case(
        "video",
        f"Random clips of {FRAMES} frames, {STRIDE} apart, from {size} cached H.264 files of "
        f"{WIDTH}x{HEIGHT} and {LENGTH // RATE} seconds to {SIDE}x{SIDE}, shuffled, batch {BATCH}. "
        f"The bound is a pool of threads that seeks and decodes with PyAV. {failure}".strip(),
        size,
        functools.partial(_load, settings),
        reference,
        [
            Contestant(BOUND, bare),
            Contestant(OURS, ours, asynchronous=True),
            *(
                Contestant(name, functools.partial(torchcodec, mode))
                for name, mode in rivals.items()
                if not failure
            ),
        ],
        [
            faster("at least 0.95 of the bound", 0.95, [BOUND]),
            faster("ahead of torch with torchcodec", 1, rivals),
        ],
        tolerance=0.03,
    )
    return [case]
