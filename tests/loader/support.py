"""Drives a loader from a plain test through each of its fronts, and watches what it leaves."""

import asyncio
import contextlib
import itertools
import json
import threading
import time

import numpy as np
import pytest

import asyncloader as al

FRONTS = ["async", "plain", "background", "uvloop"]
PATIENCE = 10  # seconds; only a failing test waits this long
_END = object()


class Front:
    """Owns a loop, and closes the loaders that it made. The loop stands still between batches."""

    def __init__(self, name):
        self.name = name
        self._loaders = []
        self._runner = None
        if name != "plain":
            factory = pytest.importorskip("uvloop").new_event_loop if name == "uvloop" else None
            self._runner = asyncio.Runner(loop_factory=factory or asyncio.new_event_loop)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._runner or contextlib.nullcontext():
            for loader in self._loaders:
                self.close(loader)
            if self._runner:
                assert not asyncio.all_tasks(self._runner.get_loop())

    def loader(self, *args, **options):
        loader = al.DataLoader(*args, background=self.name == "background", **options)
        self._loaders.append(loader)
        return loader

    def run(self, awaitable):
        if self._runner:
            return self._runner.get_loop().run_until_complete(awaitable)
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            return loop.run_until_complete(awaitable)

    def iter(self, batches):
        return _Stepper(self, aiter(batches)) if self._runner else iter(batches)

    def take(self, batches, count=None):
        """One loop's batches as lists, leaving it after `count`."""
        return [plain(batch) for batch in itertools.islice(self.iter(batches), count)]

    def until_error(self, batches, kind):
        """The batches that came before an error of `kind`, and the error."""
        seen = []
        with pytest.raises(kind) as caught:
            for batch in self.iter(batches):
                seen.append(plain(batch))
        return seen, caught.value

    def close(self, loader):
        if self._runner:
            self.run(loader.aclose())
        else:
            loader.close()


class _Stepper:
    def __init__(self, front, iterator):
        self._front = front
        self._iterator = iterator

    def __iter__(self):
        return self

    def __next__(self):
        if (batch := self._front.run(anext(self._iterator, _END))) is _END:
            raise StopIteration
        return batch


class Gate:
    """A `read` that blocks at one index until it is opened."""

    def __init__(self, index):
        self.index = index
        self.reached = threading.Event()
        self.opened = threading.Event()

    def __call__(self, index):
        if index == self.index:
            self.reached.set()
            assert self.opened.wait(PATIENCE)
        return index

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.opened.set()


class Log(list):
    """A `read` that notes every index."""

    def __call__(self, index):
        self.append(index)
        return index

    def hook(self):
        """The same as a function, which a loader cannot mistake for a list of transforms."""
        return lambda index: self(index)


def failing(at, error, times=None):
    """A `read` that raises a new `error("bad sample")` at one index, always or a few times."""
    attempts = itertools.count()

    def read(index):
        if index == at and (times is None or next(attempts) < times):
            raise error("bad sample")
        return index

    return read


def draw(_=None):
    return int(al.rng().integers(2**62))


def with_draw(sample):
    return np.array([sample, draw()])


def plain(batch):
    """A batch in built-in types, to compare with ==."""
    if isinstance(batch, tuple | list):
        return type(batch)(map(plain, batch))
    return batch.tolist() if hasattr(batch, "tolist") else batch


def flat(batches):
    return [sample for batch in batches for sample in batch]


def chunks(samples, size):
    samples = list(samples)
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def saved(loader):
    """The loader's state after a trip through a file."""
    return json.loads(json.dumps(loader.state_dict()))


def notes(error):
    return "\n".join(getattr(error, "__notes__", ()))


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("asyncloader")}


def other_tasks():
    return asyncio.all_tasks() - {asyncio.current_task()}


def eventually(condition):
    """Wait for something that has no event to wait on, such as the end of unknown threads."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


async def soon(condition):
    """`eventually` with the loop running."""
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.001)
