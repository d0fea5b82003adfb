"""Processes give the batches of threads."""

import collections
import dataclasses
import enum

import ml_dtypes
import numpy as np
import pytest

import asyncloader as al
from asyncloader._util import trees
from tests.loader import kinds
from tests.loader.support import draw, flat, saved, with_draw
from tests.workers.process.support import WORKERS, both, processes

pytestmark = pytest.mark.usefixtures("warm")


def described(batch):
    """Types, dtypes, shapes and values."""
    leaves, structure = trees.flatten(batch)
    return structure, [
        (type(leaf), leaf.dtype, leaf.shape, leaf.tolist()) if hasattr(leaf, "shape") else leaf
        for leaf in leaves
    ]


def assert_as_threads(dataset, *arguments, **options):
    with (
        processes(dataset, *arguments, **options) as ours,
        al.DataLoader(dataset, *arguments, **options) as threads,
    ):
        for _ in range(2):
            expected = list(map(described, threads))
            assert expected
            assert list(map(described, ours)) == expected
        assert ours.state_dict() == threads.state_dict()


def drawing(index):
    return index * 1000 + draw() % 1000


async def doubled(value):
    return value * 2 + draw() % 2


EVERYWHERE = {
    "plain": {},
    "drop_last": {"drop_last": True, "seed": 7},
    "unbatched": {"batch_size": None},
    "shard": {"shard": al.Shard(1, 3)},
    "exact": {"shard": al.Shard(2, 3, uneven="exact")},
    "transforms": {"transform": [doubled, with_draw]},
    "collate_fn": {"collate_fn": lambda samples: {"x": np.array(samples), "draw": draw()}},
    "batch_transforms": {"batch_transform": [doubled, lambda batch: (batch, batch + draw() % 9)]},
    "dtype": {"dtype": "int32", "prefetch": 1},
    "memory": {"memory": al.memory.HostMemory()},
}
BY_INDEX = {
    "shuffle": {"shuffle": True},
    "sampler": {"sampler": [5, 5, 0, 22, 3]},
    "weighted": {"sampler": al.samplers.Weighted(np.arange(23.0), 30)},
    "batch_sampler": {"batch_size": 1, "batch_sampler": [[3], [1, 4, 1], [5, 9]]},
}


@pytest.mark.parametrize("kind", kinds.ALL)
@pytest.mark.parametrize("case", EVERYWHERE)
def test_every_kind_under_every_option(kind, case):
    if case == "unbatched" and kind in (kinds.Items, kinds.AsyncItems):
        kind = type("Both", (kind,), {"__getitem__": lambda self, index: self.read(index)})
    assert_as_threads(kind(23, drawing), **{"batch_size": 4} | EVERYWHERE[case])


@pytest.mark.parametrize("kind", kinds.ALL)
def test_every_kind_on_forked_workers(monkeypatch, kind):
    monkeypatch.setitem(WORKERS, "executor", "fork")
    assert_as_threads(kind(23, drawing), 4, **EVERYWHERE["transforms"])


@pytest.mark.parametrize("kind", kinds.INDEXED)
@pytest.mark.parametrize("case", BY_INDEX)
def test_every_indexed_kind_in_every_order(kind, case):
    assert_as_threads(kind(23, drawing), **{"batch_size": 4} | BY_INDEX[case])


@pytest.mark.parametrize("kind", [kinds.Indexed, kinds.AsyncIndexed, *kinds.RESUMABLE_STREAMS])
@both
def test_a_state_from_processes_resumes_on_threads_through_each_front(front, kind):
    whole = front.take(front.loader(kind(23), 4, transform=with_draw))
    first = front.loader(kind(23), 4, transform=with_draw, **WORKERS)
    begun = front.take(first, 2)
    second = front.loader(kind(23), 4, transform=with_draw)
    second.load_state_dict(saved(first))
    assert begun + front.take(second) == whole


@both
def test_out_of_order_changes_only_the_order(sync):
    options = {"shuffle": True, "transform": with_draw}
    got = sync.take(sync.loader(range(50), 4, in_order=False, **options, **WORKERS))
    assert sorted(got) == sorted(sync.take(sync.loader(range(50), 4, **options)))


@both
async def test_peek_moves_nothing_also_in_a_loop():
    async with processes(range(12), 3, transform=with_draw) as loader:
        peeked = [(await loader.peek()).tolist()]
        async for batch in loader:
            assert batch.tolist() == peeked[-1]
            peeked.append((await loader.peek()).tolist())
    assert [row[0] for row in flat(peeked[:4])] == list(range(12))


@both
def test_a_sample_keeps_its_types_though_no_worker_can_import_them():
    @dataclasses.dataclass
    class Record:
        pair: object
        rest: object

    class Colour(enum.Enum):
        RED = 1

    Pair = collections.namedtuple("Pair", "small large")
    method = Record.__init__

    def sample(i):
        pair = Pair(np.full(3, i, ml_dtypes.bfloat16), np.full((100, 90), i, np.float32).T)
        rest = collections.OrderedDict(
            text=f"é{i}",
            raw=b"\0",
            none=None,
            flag=i > 2,
            colour=Colour.RED,
            empty=np.empty((0, 2)),
        )
        return Record(pair, rest | {"day": np.array([i], "M8[D]"), "word": np.array(["ab"])})

    assert_as_threads(range(7), 3, transform=sample)
    assert_as_threads(range(7), None, transform=sample)
    with processes(map(sample, range(7)), 7) as loader:
        (batch,) = loader
    assert (type(batch), type(batch.pair), Record.__init__) == (Record, Pair, method)


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
@both
def test_a_final_normalize_and_a_backend_apply_as_on_threads(backend):
    pytest.importorskip(backend)
    pixels = np.random.default_rng(0).integers(0, 256, (20, 3, 40, 40), np.uint8)
    dataset = al.datasets.ArrayDataset(pixels, np.arange(20))
    normalize = al.transforms.Normalize([0.1, 0.2, 0.3], [1, 2, 3])
    assert_as_threads(dataset, 8, batch_transform=normalize, dtype="float16", backend=backend)


@both
def test_padded_batches_of_any_size():
    def ragged(i):
        return np.full(1 + int(2 ** (al.rng().random() * 16)), i, np.int32)

    assert_as_threads(range(40), 2, transform=ragged, collate_fn=al.collate.Pad(-1))


class Chunks:
    def __len__(self):
        return 5

    def read_chunk(self, number):
        return list(range(10 * number, 11 * number + 1))


def stored(name, folder):
    values = np.arange(600, dtype=np.int64).reshape(60, 10)
    path = folder / f"data.{name}"
    if name == "npy":
        np.save(path, values)
    elif name == "h5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.create_dataset("x", data=values, chunks=(7, 10), compression="gzip")
        return al.datasets.HDF5Dataset(path, "x")
    elif name == "parquet":
        table = pytest.importorskip("pyarrow").table({"x": values[:, 0], "y": ["a", "b"] * 30})
        pytest.importorskip("pyarrow.parquet").write_table(table, path, row_group_size=7)
    elif name == "jsonl":
        path.write_text("".join(f'{{"x": {i}}}\n' for i in range(60)))
    elif name == "csv":
        path.write_text("x\n" + "".join(f"{i}\n" for i in range(60)))
    elif name == "tokens":
        values.astype(np.uint16).tofile(path)
        return al.datasets.TokenDataset(path, 8, "uint16")
    return al.datasets.open(path)


@pytest.mark.parametrize("name", ["npy", "h5", "parquet", "jsonl", "csv", "tokens"])
@both
def test_built_in_files_also_after_they_were_read_here(tmp_path, name):
    dataset = stored(name, tmp_path)
    dataset[0]
    assert_as_threads(dataset, 8, shuffle=name in ("npy", "tokens") or "blocks")


@both
def test_combined_datasets():
    first, second = al.datasets.ArrayDataset(np.arange(20)), al.datasets.ArrayDataset(-np.arange(9))
    assert_as_threads(al.datasets.Mix([first, second], [1, 2]), 4, shuffle=True)
    assert_as_threads((first[3:] + second).map(lambda row: with_draw(row[0])), 4, shuffle=True)
    assert_as_threads(al.datasets.ChunkDataset(Chunks()), 4, shuffle=True, transform=with_draw)


@pytest.mark.parametrize("kind", kinds.INDEXED)
@pytest.mark.parametrize("replace", [False, True])
@both
def test_the_same_samples_are_skipped(sync, kind, replace):
    def read(index):
        if index in (1, 8, 9, 10, 11, 22):
            b"\xff".decode()
        return index

    options = {"on_error": al.Skip(replace=replace), "transform": with_draw}
    assert_skips_as_threads(sync, kind(23, read), options)
    assert_skips_as_threads(sync, kind(23, read), {"on_error": al.Skip(replace=replace)})


@pytest.mark.parametrize("replace", [False, True])
@both
def test_the_same_samples_of_a_stream_are_skipped(sync, replace):
    options = {
        "on_error": al.Skip(replace=replace),
        "transform": [lambda i: 60 // (i % 5), drawing],
    }
    assert_skips_as_threads(sync, kinds.Stream(23), options)


def assert_skips_as_threads(sync, dataset, options):
    ours, threads = (sync.loader(dataset, 4, **options, **more) for more in (WORKERS, {}))
    assert sync.take(ours) == sync.take(threads)
    assert ours.stats().skipped == threads.stats().skipped != ()
    assert ours.state_dict() == threads.state_dict()
