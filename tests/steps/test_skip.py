import asyncio
import logging
import threading

import numpy as np
import pytest
import torch

import asyncloader as al
from asyncloader._order.state_packing import unpack
from tests.loader import kinds
from tests.loader.support import chunks, flat, notes, plain, saved, with_draw


def bad_at(*indices, error=ValueError):
    def read(index):
        if index in indices:
            raise error(f"bad {index}")
        return index

    return read


def listed(loader):
    return [skipped.index for skipped in loader.stats().skipped]


@pytest.mark.parametrize("kind", kinds.INDEXED)
def test_a_bad_sample_is_left_out_and_listed(front, kind, caplog):
    loader = front.loader(kind(12, bad_at(1, 6, 7)), 4, on_error=al.Skip())
    with caplog.at_level(logging.WARNING, "asyncloader"):
        assert front.take(loader) == [[0, 2, 3], [4, 5], [8, 9, 10, 11]]
    assert caplog.messages == [f"Skipped sample {i}: ValueError: bad {i}" for i in (1, 6, 7)]
    first = loader.stats().skipped[0]
    assert (first.epoch, first.index, first.error) == (0, 1, "ValueError: bad 1")
    assert loader.stats().items == 9


@pytest.mark.parametrize("kind", kinds.ALL)
@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("workers", [None, 0, 3])
def test_a_sample_that_a_transform_refuses_is_left_out(sync, kind, awaited, workers):
    check = bad_at(2, 9)

    async def check_async(sample):
        return check(sample)

    transform = [check_async if awaited else check, lambda sample: sample * 10]
    loader = sync.loader(kind(10), 4, transform=transform, on_error=al.Skip(), num_workers=workers)
    assert sync.take(loader) == [[0, 10, 30], [40, 50, 60, 70], [80]]
    assert listed(loader) == [2, 9]


@pytest.mark.parametrize("kind", [kinds.Indexed, kinds.Batched])
@pytest.mark.parametrize("bad", [(0, 1), (2, 3), (4, 5), tuple(range(6))])
def test_a_batch_with_no_good_sample_vanishes(front, kind, bad):
    loader = front.loader(kind(6, bad_at(*bad)), 2, on_error=al.Skip())
    expected = [batch for batch in chunks(range(6), 2) if batch[0] not in bad]
    assert [front.take(loader), front.take(loader)] == [expected, expected]
    assert loader.position == (2, 0)
    assert loader.stats().batches == 2 * len(expected)


def test_single_samples_are_skipped(front):
    loader = front.loader(kinds.Indexed(4, bad_at(1)), None, on_error=al.Skip())
    assert front.take(loader) == [0, 2, 3]


@pytest.mark.parametrize("kind", kinds.INDEXED)
@pytest.mark.parametrize("replace", [False, True])
def test_one_more_than_the_limit_raises_after_the_earlier_batches(front, kind, replace):
    skip = al.Skip(max_errors=2, replace=replace)
    loader = front.loader(kind(1000, bad_at(0, 5, 9, 10)), 4, on_error=skip, prefetch=8)
    for _ in range(2):  # the count starts again with the epoch
        seen, error = front.until_error(loader, ValueError)
        assert len(seen) == 2
        assert str(error) == "bad 9"
        assert "at sample 9" in notes(error)
        assert "max_errors=2" in notes(error)


def test_stop_iteration_past_the_limit_is_not_the_end_of_the_data(front):
    dataset = kinds.Indexed(8, bad_at(1, 5, error=StopIteration))
    loader = front.loader(dataset, 4, on_error=al.Skip(1))
    assert front.until_error(loader, RuntimeError)[0] == [[0, 2, 3]]


@pytest.mark.parametrize("error", [MemoryError, SystemExit])
def test_what_is_not_a_samples_fault_is_raised(sync, error):
    loader = sync.loader(kinds.Indexed(8, bad_at(5, error=error)), 4, on_error=al.Skip())
    assert sync.until_error(loader, error)[0] == [[0, 1, 2, 3]]


def test_an_error_of_a_whole_batch_is_raised(sync):
    def refuse(batch):
        raise KeyError

    loader = sync.loader(range(8), 4, batch_transform=refuse, on_error=al.Skip())
    assert "collate stage" in notes(sync.until_error(loader, KeyError)[1])


@pytest.mark.parametrize("kind", kinds.INDEXED)
def test_replacements_keep_the_shape_and_do_not_depend_on_workers(sync, kind):
    bad = range(0, 40, 3)

    def run(**options):
        skip = al.Skip(replace=True)
        loader = sync.loader(kind(40, bad_at(*bad)), 8, on_error=skip, **options)
        return flat(sync.take(loader)), flat(sync.take(loader))

    first, second = run()
    assert [first[i] for i in range(40) if i not in bad] == [i for i in range(40) if i not in bad]
    assert len(first) == 40
    assert not set(first) & set(bad)
    assert first != second
    assert run(num_workers=3, prefetch=5) == run(num_workers=0) == (first, second)
    assert run(seed=1)[0] != first


def test_a_stream_repeats_a_sample_of_the_batch(sync):
    skip = al.Skip(replace=True)
    first, second = sync.take(sync.loader(kinds.Stream(8), 4, transform=bad_at(5), on_error=skip))
    assert first == [0, 1, 2, 3]
    assert (second[0], *second[2:]) == (4, 6, 7)
    assert second[1] in (4, 6, 7)


@pytest.mark.parametrize("kind", [kinds.Indexed, kinds.Batched, kinds.AsyncItems])
def test_good_samples_keep_their_random_draws(sync, kind):
    clean = flat(sync.take(sync.loader(kind(12), 4, transform=with_draw)))
    loader = sync.loader(kind(12, bad_at(0, 6)), 4, transform=with_draw, on_error=al.Skip())
    assert flat(sync.take(loader)) == [row for row in clean if row[0] not in (0, 6)]


@pytest.mark.parametrize("replace", [False, True])
def test_a_resumed_epoch_has_the_same_batches_and_the_same_limit(sync, replace):
    def make(limit):
        dataset, skip = kinds.Indexed(400, bad_at(1, 4, 5, 6, 7, 17)), al.Skip(limit, replace)
        return sync.loader(dataset, 4, on_error=skip, transform=with_draw)

    whole, stopped = sync.take(make(100)), make(100)
    sync.take(stopped, 3)
    state = saved(stopped)
    assert unpack(state)["skipped"] == 5
    resumed, strict = make(100), make(5)
    resumed.load_state_dict(state)
    assert sync.take(resumed) == whole[3:]
    assert "skipped" not in unpack(saved(resumed))
    strict.load_state_dict(state)
    assert str(sync.until_error(strict, ValueError)[1]) == "bad 17"


def test_ranks_stay_level_and_agree_with_one_process(sync):
    def run(size, shard):
        dataset, skip = kinds.Indexed(24, bad_at(2, 3, 11)), al.Skip(replace=True)
        return sync.take(sync.loader(dataset, size, shard=shard, on_error=skip))

    ranks = [run(2, al.Shard(rank, 3)) for rank in range(3)]
    assert [flat(step) for step in zip(*ranks, strict=True)] == run(6, None)


def test_skipping_that_could_leave_ranks_uneven_is_refused(sync):
    with pytest.raises(ValueError, match="replace=True"):
        al.DataLoader(range(8), 2, shard=al.Shard(0, 2), on_error=al.Skip())
    sampler = torch.utils.data.DistributedSampler(range(8), 2, 0)
    with pytest.raises(ValueError, match="replace=True"):
        al.DataLoader(range(8), 2, sampler=sampler, on_error=al.Skip())
    dataset, exact = kinds.Indexed(8, bad_at(1)), al.Shard(0, 2, "exact")
    assert sync.take(sync.loader(dataset, 2, shard=exact, on_error=al.Skip())) == [[0], [4, 5]]


def test_a_reused_buffer_survives_the_search_for_the_bad_sample(sync):
    class Reusing(kinds.Batched):
        buffer = np.zeros((4, 2), np.int64)

        def get_batch(self, indices):
            self.buffer[: len(indices)] = super().get_batch(indices)[:, None]
            return self.buffer[: len(indices)]

    for transform in (None, kinds.same):
        loader = sync.loader(Reusing(8, bad_at(2)), 4, transform=transform, on_error=al.Skip())
        assert [row[0] for row in flat(sync.take(loader))] == [0, 1, 3, 4, 5, 6, 7]


def test_a_replacement_waits_its_turn_with_code_that_is_not_thread_safe(sync):
    inside = threading.Lock()

    def alone(sample):
        assert inside.acquire(blocking=False)
        threading.Event().wait(0.0002)
        inside.release()
        return sample

    async def check(sample):
        await asyncio.sleep(0)
        return bad_at(*range(0, 200, 4))(sample)

    skip = al.Skip(1000, replace=True)
    loader = sync.loader(range(200), 4, transform=[alone, check], on_error=skip)
    assert len(flat(sync.take(loader))) == 200
    assert {skipped.error[:10] for skipped in loader.stats().skipped} == {"ValueError"}


def test_a_bad_file_is_named(sync, tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.bin").write_text(name)
    loader = sync.loader(al.datasets.FileDataset(tmp_path / "*.bin"), 3, on_error=al.Skip())
    (tmp_path / "b.bin").unlink()
    assert sync.take(loader) == [[b"a", b"c"]]
    assert [skipped.file for skipped in loader.stats().skipped] == [str(tmp_path / "b.bin")]


def test_the_log_holds_no_escape_sequence(sync, caplog):
    def read(index):
        raise ValueError("\x1b[2J\nforged")

    assert sync.take(sync.loader(kinds.Indexed(1, read), on_error=al.Skip())) == []
    assert caplog.messages == [r"Skipped sample 0: ValueError: \x1b[2J\nforged"]


async def test_peek_passes_over_bad_samples_and_counts_nothing():
    dataset = kinds.AsyncIndexed(8, bad_at(0, 1, 2))
    async with al.DataLoader(dataset, 2, on_error=al.Skip()) as loader:
        assert plain(await loader.peek()) == [3]
        assert (loader.position, listed(loader)) == ((0, 0), [])
    async with al.DataLoader(dataset, 2, on_error=al.Skip(2)) as loader:
        with pytest.raises(ValueError, match="bad 2"):
            await loader.peek()


async def test_closing_cancels_the_read_of_a_replacement():
    waiting, cancelled, calls = asyncio.Event(), asyncio.Event(), []

    async def read(index):
        calls.append(index)
        if len(calls) == 1:
            raise ValueError
        waiting.set()
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    skip = al.Skip(replace=True)
    async with al.DataLoader(kinds.Awaiting(9, read), on_error=skip, prefetch=1) as loader:
        wait = asyncio.ensure_future(anext(aiter(loader)))
        await waiting.wait()
        wait.cancel()
    await asyncio.wait_for(cancelled.wait(), 10)


@pytest.mark.parametrize("arguments", [{"max_errors": -1}, {"max_errors": 1.5}, {"replace": "no"}])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(al.LoaderError, match=next(iter(arguments))):
        al.Skip(**arguments)
