"""A stream's functions on the loader's workers, and the rest of the loader over a stream."""

import itertools
import os
import threading

import pytest

import asyncloader as al
from asyncloader.datasets import JSONLStream
from tests.datasets.streams.support import ids, rank_loaders, rows, saved, write_shards


@pytest.fixture
def stream(tmp_path):
    write_shards(tmp_path, [40, 70, 25])
    return JSONLStream(tmp_path).map(ids)


def drawn(row):
    if row == 1003:
        raise KeyError("no such token")
    return row, al.rng().random(), os.getpid()


@pytest.mark.parametrize("executor", ["thread", "process", "fork"])
def test_every_executor_gives_the_same_rows_draws_and_errors(executor, stream):
    stream, options = stream.map(drawn), {"shuffle": True, "on_error": al.Skip()}
    expected = rows(rank_loaders(stream, 5, 1, num_workers=0, **options)[0])
    with al.DataLoader(stream, None, num_workers=2, executor=executor, **options) as loader:
        got = list(loader)
    assert [row[:2] for row in got] == [row[:2] for row in expected]
    assert len({row[1] for row in got}) == 134
    assert (os.getpid() in {row[2] for row in got}) == (executor == "thread")
    assert [skip.error for skip in loader.stats().skipped] == ["KeyError: 'no such token'"]
    assert loader.stats().plan.startswith("map (2 ")
    assert (loader.options.executor, loader.options.num_workers) == (executor, 2)
    with al.DataLoader(stream, 4, executor=executor) as loader, pytest.raises(KeyError) as caught:
        list(loader)
    assert "stream's map, at line 4 of" in "".join(caught.value.__notes__)


def test_a_transform_in_processes_skips_beside_the_stream(stream):
    def transform(row):
        return 1 // (row[0] != 2003) * row[0]

    skip = al.Skip(replace=True)
    options = {"executor": "fork", "num_workers": 1, "on_error": skip, "transform": transform}
    with al.DataLoader(stream.map(drawn), 16, **options) as loader:
        got = rows(batch.tolist() for batch in loader)
    assert (len(got), len(set(got))) == (134, 133)
    assert [skip.error[:4] for skip in loader.stats().skipped] == ["KeyE", "Zero"]


def test_a_transforms_bad_row_has_its_own_position_after_a_partition_has_ended(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 0}\n')
    (tmp_path / "b.jsonl").write_text("".join(f'{{"id": {n}}}\n' for n in (1, 3, 5)))
    stream, options = JSONLStream(tmp_path), {"transform": lambda row: 1 // (row["id"] - 5)}
    with pytest.raises(ZeroDivisionError) as caught:
        list(al.DataLoader(stream, 4, **options))
    assert "at sample 5 of the stream" in "".join(caught.value.__notes__)
    for size in (1, 4):
        list(loader := al.DataLoader(stream, size, on_error=al.Skip(), **options))
        assert [skip.index for skip in loader.stats().skipped] == [5]


def test_functions_run_side_by_side_even_in_one_partition(tmp_path):
    write_shards(tmp_path, [50])
    barrier, met = threading.Barrier(3, timeout=20), set()

    def meet(row):
        if threading.get_ident() not in met:
            met.add(threading.get_ident())
            barrier.wait()
        return row

    assert len(list(al.DataLoader(JSONLStream(tmp_path).map(meet), None, num_workers=3))) == 50


def test_a_dead_worker_is_an_error(stream):
    loader = al.DataLoader(stream.map(lambda _: os._exit(3)), executor="fork")
    with loader, pytest.raises(al.errors.WorkerError, match="Worker process"):
        list(loader)


def test_closing_ends_a_search_for_rows(tmp_path):
    write_shards(tmp_path, [1000] * 64)
    searching = threading.Event()
    stream = JSONLStream(tmp_path, length=100).filter(lambda _: searching.set())
    with al.DataLoader(stream, timeout=0.01) as loader:  # it warns if it must abandon a thread
        batches = iter(loader)
        with pytest.raises(al.errors.BatchTimeoutError):
            next(batches)
        assert searching.wait(20)


def test_an_async_function_is_refused(stream):
    async def tokenize(row):
        return row

    with pytest.raises(al.errors.OptionTypeError, match="transform="):
        stream.map(tokenize)


async def test_peek_moves_nothing(stream):
    async with rank_loaders(stream, 4, 1)[0] as loader:
        assert await loader.peek(6) == [0, 1000, 2000, 1, 1001, 2001]
        assert rows([batch async for batch in loader]) == list(stream)


def test_reset_and_seek_go_back_to_an_epochs_start(tmp_path):
    write_shards(tmp_path, [40, 70])
    (loader,) = rank_loaders(JSONLStream(tmp_path, length=30).map(ids), 4, 1, shuffle=True)
    first, batches = list(loader), iter(loader)
    second = [next(batches), next(batches)]
    loader.reset()
    assert list(loader)[:2] == second
    loader.seek(0, 0)
    assert list(loader) == first


def test_batches_out_of_order_resume(stream):
    options = {"in_order": False, "transform": abs, "num_workers": 3}
    loader, resumed = (rank_loaders(stream, 4, 1, **options)[0] for _ in range(2))
    had = rows(itertools.islice(loader, 7))
    resumed.load_state_dict(saved(loader))
    assert sorted(had + rows(resumed)) == sorted(stream)


def test_a_pipeline_over_the_loader_resumes(stream):
    pipeline, resumed = (al.Pipeline(rank_loaders(stream, 4, 1)[0]).map(tuple) for _ in range(2))
    had = rows(itertools.islice(pipeline, 7))
    resumed.load_state_dict(saved(pipeline))
    assert had + rows(resumed) == list(stream)


def test_check_dataset_accepts_it(stream):
    al.testing.check_dataset(stream.map(lambda row: (row, al.rng().random())), samples=8)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_state_survives_torchs_distributed_checkpoint(stream, tmp_path_factory):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    folder = tmp_path_factory.mktemp("checkpoint")
    loader, resumed = (rank_loaders(stream, 4, 1)[0] for _ in range(2))
    had = rows(itertools.islice(loader, 7))
    checkpoint.save({"loader": loader}, checkpoint_id=folder)
    checkpoint.load({"loader": resumed}, checkpoint_id=folder)
    assert had + rows(resumed) == list(stream)
