"""`check_dataset` passes sound datasets, and names the fault planted in each of the others."""

import asyncio
import itertools
import os
import random
import sqlite3
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import asyncloader as al
from asyncloader.testing import _rules, check_dataset
from tests.loader import kinds
from tests.loader.support import our_threads

EVERY_KIND = [*kinds.ALL, *kinds.RESUMABLE_STREAMS]
EVERY_STREAM = [*kinds.STREAMS, *kinds.RESUMABLE_STREAMS]


def breaks(rule, finding):
    return pytest.raises(AssertionError, match=f'breaks the rule "{rule}": {finding}')


@pytest.fixture
def file(tmp_path):
    """Byte i is i."""
    (path := tmp_path / "rows").write_bytes(bytes(range(16)))
    with path.open("rb", buffering=0) as opened:
        yield opened


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize("length", [1, 5, 6, 10**12])
def test_sound_datasets_pass_and_no_thread_is_left(kind, length):
    def read(index):
        return index + int(al.rng().integers(1000))

    before = our_threads()
    check_dataset(kind(length, read), samples=6)
    check_dataset(lambda: kind(length, read), samples=6)
    assert our_threads() <= before


class Chunks:
    def __len__(self):
        return 3

    def read_chunk(self, number):
        return [number * 2, number * 2 + 1]


class Table:
    schema = {"x": np.empty((), "int64"), "y": np.empty((), "int64")}  # noqa: RUF012

    def __len__(self):
        return 8


def test_an_array_that_is_left_unfilled_is_named():
    class Forgets(Table):
        def read_into(self, indices, out):
            out["x"][:] = indices

    with breaks("whole batches", 'read_into depends on what out held before: field "y"'):
        check_dataset(Forgets)


def test_a_batch_that_lacks_rows_is_named():
    class FindsNothing(Table):
        def get_batch(self, indices):
            return {"x": indices[:0]}

    with breaks("whole batches", ".*given 2 indices but returned 0 rows"):
        check_dataset(FindsNothing)


@pytest.mark.parametrize(
    "method",
    [
        {"get_batch": lambda self, indices: np.sort(indices)},
        {"__getitems__": lambda self, indices: sorted(indices)},
        {"read_into": lambda self, indices, out: [np.copyto(out[k], sorted(indices)) for k in out]},
    ],
)
def test_rows_in_another_order_are_warned_of(method):
    with pytest.warns(RuntimeWarning, match="same batch when its indices are swapped") as caught:
        check_dataset(type("Sorts", (Table,), method))
    assert caught[0].filename == __file__


def test_built_in_datasets_pass(tmp_path):
    np.save(tmp_path / "rows.npy", rows := np.arange(12.0).reshape(6, 2))
    datasets = al.datasets
    for dataset in (
        rows,
        ["a", "b"],
        datasets.NpyDataset(tmp_path / "rows.npy"),
        datasets.ArrayDataset(x=rows, y=torch.arange(6)),
        datasets.ChunkDataset(Chunks()),
    ):
        check_dataset(dataset)


async def test_it_works_where_a_loop_is_running_and_keeps_to_one_loop():
    loops = set()
    for kind in (kinds.AsyncIndexed, kinds.AsyncResumableStream):
        check_dataset(kind(4, lambda index: loops.add(asyncio.get_running_loop())))
    assert len(loops - {asyncio.get_running_loop()}) == 2


class Plain:
    def __init__(self, value):
        self.value = value


@dataclass
class Record:
    value: object


VALUES = {
    "array with NaN": lambda n: np.array([np.nan, *[0] * 5000, n, *[0] * 5000]),
    "objects": lambda n: np.array([[n], "a"], object),
    "bfloat16": lambda n: torch.full((2,), n, dtype=torch.bfloat16),
    "tensor in an object": lambda n: Plain(torch.tensor([n])),
    "image": lambda n: Image.new("L", (2, 2), n),
    "nested": lambda n: {"a": (float("nan"), Record([b"x", str(n)]))},
    "keys": lambda n: {n: 0},
    "dtype": lambda n: np.zeros(1, ["i4", "f4"][n > 0]),
    "beside a lock": lambda n: (threading.Lock(), n),
}


@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_samples_are_compared_by_value(make):
    check_dataset(kinds.Indexed(2, make))
    calls = itertools.count()
    with breaks("determinism", "sample 0 "):
        check_dataset(kinds.Indexed(1, lambda index: make(next(calls))))


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_bad_sample_is_named_and_its_error_is_the_cause(kind):
    with breaks("reading", "reading sample 3 .*raised ZeroDivisionError") as caught:
        check_dataset(kind(5, lambda index: 1 // (index - 3)))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert str(caught.value).startswith(kind.__name__)


@pytest.mark.parametrize("kind", [kinds.Indexed, kinds.Stream])
def test_a_connection_that_is_tied_to_the_callers_thread_is_caught(kind):
    connection = sqlite3.connect(":memory:")
    with breaks("reading", "reading sample 0 .*where it is used"):
        check_dataset(kind(3, lambda index: connection.execute("select 1").fetchone()))
    connection.close()


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_an_empty_dataset_does_not_pass(kind):
    with breaks("reading", "it has no samples"):
        check_dataset(kind(0))


def refilling(owner):
    def read(index):
        buffer = vars(owner).setdefault("buffer", np.zeros(8, int))[: np.size(index)]
        buffer[:] = index
        return {"x": buffer}

    return read


@pytest.mark.parametrize("kind", [*kinds.PER_SAMPLE, kinds.Items, kinds.AsyncItems])
@pytest.mark.parametrize("owner", [SimpleNamespace, threading.local])
def test_a_reused_buffer_is_caught(kind, owner):
    finding = r'.*sample 0.*: field "x" was array\(\[0\]\), then array\(\[4\]\).*a new array'
    with breaks("own samples", finding):
        check_dataset(kind(5, refilling(owner())))


@pytest.mark.parametrize("kind", EVERY_STREAM)
def test_a_stream_may_reuse_its_buffer_and_is_told_when_that_is_safe(kind):
    with pytest.warns(RuntimeWarning, match="changed item 0.*safe only with batch_size=None"):
        check_dataset(kind(5, refilling(SimpleNamespace())))


def test_a_batch_may_be_reused_by_each_thread_or_between_two_awaits():
    on_threads, on_loop = refilling(threading.local()), refilling(SimpleNamespace())

    class Threaded(kinds.Batched):
        thread_safe = True

        def get_batch(self, indices):
            return on_threads(indices)

    class Awaiting(kinds.AsyncBatched):
        async def get_batch(self, indices):
            await asyncio.sleep(0)
            return on_loop(indices)

    check_dataset(Threaded(8))
    check_dataset(Awaiting(8))


def test_a_reused_batch_is_sound_only_for_one_call_at_a_time():
    class Reuses(kinds.Batched):
        buffer = np.zeros(8, int)

        def get_batch(self, indices):
            self.buffer[: len(indices)] = indices
            return self.buffer[: len(indices)]

    check_dataset(Reuses(8), concurrent=False)
    with pytest.warns(RuntimeWarning, match="safe for one call at a time"):
        check_dataset(Reuses(8))
    Reuses.thread_safe = True
    with breaks("concurrent use", r"sample \d from get_batch differs"):
        check_dataset(Reuses(8))


DRAWS = {
    "random": lambda: random.getrandbits(60),
    "numpy": lambda: np.random.randint(1 << 60),
    "torch": lambda: torch.randint(1 << 60, ()).item(),
    "its own": lambda own=np.random.default_rng(0): own.integers(1 << 60),  # noqa: B008
}


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_draws_from_another_generator_are_caught(kind, draw):
    with breaks("determinism", r".*sample 2 .*differs.*Draw from al\.rng\(\)"):
        check_dataset(kind(4, lambda index: draw() if index == 2 else index))


@pytest.mark.parametrize("kind", [kinds.Indexed, kinds.Stream])
def test_a_function_shows_what_the_constructor_draws(kind):
    def make():
        salt = random.random()
        return kind(4, lambda index: index + salt)

    check_dataset(make())
    with breaks("determinism", ".*seed what the constructor draws"):
        check_dataset(make)


@pytest.mark.parametrize(
    ("kind", "finding"),
    [(kinds.Indexed, r"its length was 3, then 4"), (kinds.Stream, r".*went on after its last")],
)
def test_a_changing_length_is_caught(kind, finding):
    lengths = itertools.count(3)
    with breaks("determinism", finding):
        check_dataset(lambda: kind(next(lengths)))


@pytest.mark.parametrize("kind", [kinds.Indexed, kinds.Items, kinds.Batched, kinds.Filling])
def test_a_shared_file_position_is_caught_and_its_cures_pass(kind, file):
    lock = threading.Lock()

    def read(index):
        return (file.seek(index), file.read(1))[1][0]

    def locked(index):
        with lock:
            return read(index)

    with breaks("concurrent use", r".*sample \d+ from .*os\.pread"):
        check_dataset(kind(16, read))
    check_dataset(kind(16, read), concurrent=False)
    check_dataset(kind(16, locked))
    check_dataset(kind(16, lambda index: os.pread(file.fileno(), 1, index)[0]))


def test_a_race_that_never_leaves_the_interpreter_is_caught():
    class Remembers(kinds.Indexed):
        def __getitem__(self, index):
            self.current = index
            return self.current

    with breaks("concurrent use", r"sample \d+ from __getitem__ differs with 4 calls at once"):
        check_dataset(Remembers(64))


def test_a_file_position_shared_across_an_await_is_caught_and_its_cure_passes(file):
    lock = asyncio.Lock()

    async def read(index):
        file.seek(index)
        await asyncio.sleep(0)
        return file.read(1)

    async def locked(index):
        async with lock:
            return await read(index)

    with breaks("concurrent use", r"sample 0 from __getitem__ .*asyncio\.Lock"):
        check_dataset(kinds.Awaiting(16, read))
    check_dataset(kinds.Awaiting(16, locked))


def test_a_read_that_never_returns_is_named(monkeypatch):
    class Silent:
        async def __aiter__(self):
            yield await asyncio.Event().wait()

    monkeypatch.setattr(_rules, "TIMEOUT", 0.01)
    over = threading.Event()
    for dataset in (
        kinds.Indexed(1, lambda index: over.wait()),
        kinds.Stream(1, lambda index: over.wait()),
        kinds.Awaiting(1, lambda index: asyncio.Event().wait()),
        Silent(),
    ):
        with breaks("reading", "reading .*sample.* has not returned after 0.01 s"):
            check_dataset(dataset)
    over.set()


@pytest.mark.parametrize("kind", kinds.RESUMABLE_STREAMS)
@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize(("error", "given"), [(-1, 0), (1, 2)])
def test_a_state_that_is_off_by_one_is_caught(kind, fresh, error, given):
    class OffByOne(kind):
        def state_dict(self):
            return {"at": self.at + error}

    finding = f".*after sample 0, it gave sample {given} where sample 1 was due.*count a sample"
    with breaks("resume", finding):
        check_dataset((lambda: OffByOne(9)) if fresh else OffByOne(9))


class Forgets(kinds.ResumableStream):
    def load_state_dict(self, state):
        pass


class LeavesOutItsGenerator(kinds.ResumableStream):
    def __iter__(self):
        generator = np.random.default_rng(0)
        return (generator.random() + index for index in super().__iter__())


class EndsEarly(kinds.ResumableStream):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.length -= 1


class OnlySaves(kinds.Stream):
    def state_dict(self):
        return {}


@pytest.mark.parametrize(
    ("kind", "finding"),
    [
        (Forgets, ".*it gave sample 0 where sample 1 was due"),
        (LeavesOutItsGenerator, ".*sample 1 differs"),
        (EndsEarly, ".*it ended where sample 8 was due"),
        (OnlySaves, "it has only one of state_dict and load_state_dict"),
    ],
)
def test_other_faults_of_resume_are_caught(kind, finding):
    with breaks("resume", finding):
        check_dataset(lambda: kind(9))


@pytest.mark.parametrize("length", [6, 100])
def test_a_stream_that_goes_on_from_its_last_pass_needs_a_function(length):
    class GoesOn(kinds.ResumableStream):
        def _indices(self):
            return range(self.at, self.length)

    with breaks("determinism", ".*a function that makes the stream"):
        check_dataset(GoesOn(length), samples=6)
    check_dataset(lambda: GoesOn(length), samples=6)


def test_a_generator_function_is_a_maker():
    def numbers():
        yield from range(3)

    check_dataset(numbers)
    with pytest.raises(ValueError, match="Pass a function that makes it"):
        check_dataset(numbers())


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (3, {}, "int is not a dataset"),
        ("data.npy", {}, "is a path or a text"),
        ([1], {"samples": 1}, "samples must be at least 2"),
        ([1], {"concurrent": "no"}, "concurrent must be"),
        (al.datasets.Mix([[1], [2]], [1, 1]), {}, r"Check each of mix\.datasets"),
    ],
)
def test_bad_arguments_are_named(dataset, options, message):
    with pytest.raises(al.LoaderError, match=message):
        check_dataset(dataset, **options)
