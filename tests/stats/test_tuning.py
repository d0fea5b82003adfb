"""A real loader tunes what was left unset, keeps to the rest, and yields the same batches."""

import asyncio
import contextlib
import threading
import time

import numpy as np
import pytest

from asyncloader._engine.job import Job
from asyncloader._stats import tuner, tuning_limits
from tests.loader.support import PATIENCE, plain, with_draw


class Waits:
    """Notes how many of its calls overlap."""

    def __init__(self, size, pause=0.005, thread_safe=True):
        self.size, self.pause, self.thread_safe = size, pause, thread_safe
        self.calls = self.peak = 0
        self.lock = threading.Lock()

    def __len__(self):
        return self.size

    @contextlib.contextmanager
    def counted(self):
        with self.lock:
            self.calls += 1
            self.peak = max(self.peak, self.calls)
        try:
            yield
        finally:
            with self.lock:
                self.calls -= 1

    def __getitem__(self, index):
        with self.counted():
            time.sleep(self.pause)
        return with_draw(index)


class Awaits(Waits):
    async def __getitem__(self, index):
        with self.counted():
            await asyncio.sleep(self.pause)
        return with_draw(index)


@pytest.fixture
def eager(monkeypatch):
    """Every change counts as a gain, after a window as short as can be."""
    for name in ("_WINDOW", "_GAIN", "_CREDIT_GAIN"):
        monkeypatch.setattr(tuner, name, 1e-9)


@pytest.mark.parametrize(
    ("dataset", "size", "option"),
    [(lambda: Waits(400), 1, "num_workers"), (lambda: Awaits(2000, 0.02), 16, "concurrency")],
)
def test_unset_widths_grow_and_the_batches_stay_the_same(front, dataset, size, option):
    tuned = front.loader(dataset(), size, shuffle=True)
    start, first = getattr(tuned.options, option), tuned.stats()
    instant = dataset()
    instant.pause = 0
    fixed = front.loader(instant, size, shuffle=True, prefetch=2, **{option: 1})
    deadline = time.monotonic() + 3 * PATIENCE
    while tuned.dataset.peak <= start or tuned.stats().plan == first.plan:
        assert time.monotonic() < deadline
        assert front.take(tuned) == front.take(fixed)
    assert tuned.stats().prefetch > first.prefetch == tuned.options.prefetch


@pytest.mark.parametrize(
    ("dataset", "options", "most"),
    [
        (lambda: Waits(100, 0.001, thread_safe=False), {}, 1),
        (lambda: Waits(100, 0.001), {"num_workers": 3}, 3),
        (lambda: Awaits(100, 0.001), {"concurrency": 3}, 3),
        (lambda: Waits(100, 0.001), {"prefetch": 3}, 3),
    ],
)
def test_what_the_user_set_or_did_not_declare_safe_is_kept(sync, eager, dataset, options, most):
    loader = sync.loader(dataset(), **options)
    for _ in range(2):
        sync.take(loader)
    assert loader.dataset.peak <= most


def test_a_transform_that_is_not_thread_safe_keeps_its_one_thread(sync, eager):
    unsafe = Waits(0, 0)
    loader = sync.loader(Waits(300), transform=lambda sample: unsafe[int(sample[0])])
    assert [batch[0][0] for batch in sync.take(loader)] == list(range(300))
    assert loader.dataset.peak > loader.options.num_workers
    assert unsafe.peak == 1


def test_widths_may_change_at_every_job(front, monkeypatch):
    rng = np.random.default_rng(0)

    def anything(self, _):
        widths = {first: int(rng.integers(1, 9)) for first in self.setting.widths}
        self.setting = tuner.Setting(widths, int(rng.integers(1, 12)))
        return True

    options = {"shuffle": True, "transform": lambda sample: sample + 1}
    expected = front.take(front.loader(Waits(600, 0), 2, **options))
    monkeypatch.setattr(tuner.Tuner, "observe", anything)
    for kind in (Waits, Awaits):
        assert list(map(plain, front.take(front.loader(kind(600, 0), 2, **options)))) == expected


def test_awaited_calls_leave_most_descriptors_free(sync, eager, monkeypatch):
    monkeypatch.setattr(tuning_limits.resource, "getrlimit", lambda _: (400, 400))
    loader = sync.loader(Awaits(3000, 0.02), 16)
    sync.take(loader)
    assert loader.dataset.peak <= 100


@pytest.mark.parametrize(
    ("batch", "least"),
    [({"x": np.empty(1000, "u1"), "y": [b"0" * 500, "1" * 500]}, 2000), ([object()], None)],
)
def test_a_batch_is_weighed_or_known_to_be_beyond_weighing(batch, least):
    job = Job(0, None)
    job.value = batch
    weight = tuning_limits._weigh(job)
    assert weight is None if least is None else least <= weight < 1.1 * least
