"""Small batches are read several at a time. Nothing but the speed may show it."""

import asyncio
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import asyncloader as al


def is_bundled(loader):
    return "on delivery" in loader.stats().plan


def listed(batches):
    return [[field.tolist() for field in batch] for batch in batches]


def pairs(size):
    return al.datasets.ArrayDataset((np.arange(size) % 251).astype(np.uint8), np.arange(size))


@given(
    size=st.integers(0, 1500),
    batch_size=st.integers(1, 5),
    shard=st.sampled_from([None, al.Shard(2, 3), al.Shard(2, 3, "exact"), al.Shard(0, 2, "drop")]),
    drop_last=st.booleans(),
    stop=st.integers(0, 200),
)
def test_batches_and_states_equal_those_read_one_by_one(size, batch_size, shard, drop_last, stop):
    options = {"shuffle": True, "shard": shard, "drop_last": drop_last}
    options["batch_transform"] = al.transforms.Normalize(0.5, 2)
    with (
        al.DataLoader(pairs(size), batch_size, **options) as bundled,
        al.DataLoader(pairs(size), batch_size, prefetch=1, **options) as single,
    ):
        assert is_bundled(bundled) and not is_bundled(single)
        assert listed(itertools.islice(bundled, stop)) == listed(itertools.islice(single, stop))
        assert bundled.state_dict() == single.state_dict()
        for loader in (bundled, single):
            loader.load_state_dict(loader.state_dict())
        assert listed(bundled) == listed(single)
        assert bundled.position == single.position


@pytest.mark.parametrize("count", [1, 63, 64, 65, 500])
def test_an_epoch_of_chosen_length_ends_inside_a_bundle(count):
    with al.DataLoader(pairs(1000), 2) as loader:
        assert [index for index, _ in loader.epoch(count)] == list(range(count))
        assert loader.position == (1, 0)
        assert loader.stats().stages["fetch"].batches == count


def test_a_converted_batch_is_not_overwritten_while_any_view_of_it_lives():
    torch = pytest.importorskip("torch")
    views = [lambda a: a, lambda a: a[1:][::-1][::-1], torch.from_numpy, memoryview]
    with al.DataLoader(pairs(400), 2, dtype=("float32", None)) as loader:
        assert is_bundled(loader)
        kept = [views[n % 4](batch[0]) if n % 7 == 0 else None for n, batch in enumerate(loader)]
    wanted = [(2 * n + 1) % 251 if n % 7 == 0 else None for n in range(200)]
    assert [None if view is None else float(view[-1]) for view in kept] == wanted


async def test_a_failed_conversion_comes_at_its_own_batch():
    seen = []
    async with al.DataLoader(np.arange(1000), 10, dtype="uint8") as loader:
        with pytest.raises(OverflowError) as caught:
            async for batch in loader:
                seen += batch.tolist()
        assert is_bundled(loader) and loader.position == (0, 25)
    assert seen == list(range(250))
    assert "collate stage, in the batch of sample 250," in caught.value.__notes__[0]


@pytest.mark.parametrize("plain", [True, False])
async def test_a_failed_read_comes_after_the_good_batches_of_its_bundle(tmp_path, plain):
    paths = [tmp_path / "a.npy", tmp_path / "b.npy"]
    for number, path in enumerate(paths):
        np.save(path, np.arange(700) + 700 * number)
    seen = []
    async with al.DataLoader(al.datasets.NpyDataset(paths), 10) as loader:
        paths[1].unlink()
        with pytest.raises(FileNotFoundError, match=r"b\.npy"):
            if plain:
                seen.extend(loader)
            async for batch in loader:
                seen.append(batch)
        assert is_bundled(loader) and loader.position == (0, 70)
    assert np.concatenate(seen).tolist() == list(range(700))


async def test_a_task_that_is_ready_runs_between_any_two_batches():
    turns = 0

    async def count():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    counter = asyncio.create_task(count())
    async with al.DataLoader(pairs(600), 2) as loader:
        seen = [turns async for _ in loader]
    counter.cancel()
    assert len(set(seen)) == 300


async def test_several_consumers_share_the_batches_of_a_bundle():
    async def consume(batches):
        return [int(index) async for _, indices in batches for index in indices]

    async with al.DataLoader(pairs(3000), 2) as loader:
        batches = aiter(loader)
        shares = await asyncio.gather(*[consume(batches) for _ in range(3)])
    assert sorted(itertools.chain(*shares)) == list(range(3000))
    assert all(shares)


@pytest.mark.parametrize("num_workers", [None, 0, 3])
@pytest.mark.parametrize("prefetch", [1, 7, 24, 100, 5000])
def test_prefetch_and_num_workers_size_the_bundles(prefetch, num_workers):
    options = {"prefetch": prefetch, "num_workers": num_workers}
    with al.DataLoader(pairs(20_000), 2, **options) as loader:
        batches = iter(loader)
        for delivered in range(1, 300):
            assert next(batches)[1].tolist() == [2 * delivered - 2, 2 * delivered - 1]
            assert loader.stats().stages["sampler"].batches <= delivered + prefetch
        stats = loader.stats()
    size = min(64, prefetch // ((num_workers or 1) + 3))
    assert (f"bundles of {size})" in stats.plan) == is_bundled(loader) == (size > 1)
    assert ("(3 threads)" in stats.plan) == (num_workers == 3)
    assert stats.prefetch == loader.options.prefetch == prefetch


def test_closing_within_the_last_bundle_keeps_the_true_place():
    with al.DataLoader(pairs(128), 2) as loader:
        batches = iter(loader)
        assert len(list(itertools.islice(batches, 4))) == 4
        loader.close()
        with pytest.raises(al.LoaderError, match="closed"):
            next(batches)
        assert is_bundled(loader) and loader.position == (0, 4)


def test_a_users_own_reader_is_never_asked_for_more_than_a_batch():
    class Own:
        thread_safe = True
        schema = np.empty((), np.int64)

        def __len__(self):
            return 100

        def read_into(self, indices, out):
            out[:] = len(indices)

    with al.DataLoader(al.datasets.Subset(Own(), range(90)), 10) as loader:
        assert set(np.concatenate(list(loader))) == {10}
