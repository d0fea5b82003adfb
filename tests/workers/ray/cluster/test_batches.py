"""Actors give what threads give."""

import asyncio
import traceback
from dataclasses import dataclass

import numpy as np
import pytest

import asyncloader as al
from tests.loader.support import Front, notes, plain, saved
from tests.workers.ray.cluster.support import Rows, image


def twins(front, dataset, *args, actors=1, **options):
    return [
        front.loader(dataset, *args, executor=executor, **options)
        for executor in (al.RayExecutor(actors), "thread")
    ]


def salted(value):
    return *value, al.rng().integers(2**62, size=np.shape(value[0]))


def test_batches_and_draws_are_those_of_threads_also_after_a_resume():
    options = {"shuffle": True, "seed": 3, "shard": al.Shard(1, 2)}
    options |= {"transform": salted, "batch_transform": salted}
    with Front("async") as front:
        ours, threads = twins(front, Rows(101), 4, actors=2, **options)
        first, second, third = (front.take(threads) for _ in range(3))
        assert first != second
        assert plain(front.run(ours.peek())) == first[0]
        assert front.take(ours) == first
        assert front.take(ours, 5) == second[:5]
        state = saved(ours)
        assert front.take(ours) == third
        for loader in (ours, threads):
            loader.load_state_dict(state)
            assert front.take(loader) == second[5:]
        assert "2 Ray actors" in ours.stats().plan


@pytest.mark.parametrize("replace", [False, True])
def test_skip_leaves_out_and_replaces_the_same_samples(sync, replace):
    def read(index):
        if index % 7 == 0 or 8 <= index < 12:  # one batch is all bad
            raise ValueError(f"bad {index}")

    skip = al.Skip(replace=replace)
    ours, threads = twins(sync, Rows(30, read), 4, on_error=skip, transform=salted)
    assert sync.take(ours) == sync.take(threads)
    assert ours.stats().skipped == threads.stats().skipped
    assert {skipped.index for skipped in ours.stats().skipped} == {0, 7, 8, 9, 10, 11, 14, 21, 28}


def test_an_error_arrives_as_itself_after_the_earlier_batches(sync):
    class Torn(Exception):
        """Local, like a class of a notebook."""

    def tear(index):
        if index == 13:
            raise Torn("torn") from KeyError("why")

    ours, threads = twins(sync, Rows(30, tear), 4)
    (seen, error), (expected, twin) = (sync.until_error(it, Torn) for it in (ours, threads))
    assert seen == expected and len(seen) == 3
    assert notes(error) == notes(twin) == "asyncloader: raised in the fetch stage, at sample 13"
    assert isinstance(error.__cause__, KeyError)
    assert "in tear" in "".join(traceback.format_exception(error))
    assert saved(ours) == saved(threads)


def test_a_stream_is_read_here_and_transformed_there(sync):
    class Stream:
        def __iter__(self):
            return ((index,) for index in range(22))

    async def transform(sample):
        await asyncio.sleep(0)
        return salted(sample)

    ours, threads = twins(sync, Stream(), 4, transform=transform)
    batches = sync.take(ours)
    assert batches == sync.take(threads) and len(batches) == 6


def test_held_batches_stay_right_and_writable_and_do_not_fill_the_object_store(sync):
    @dataclass
    class Sample:
        image: np.ndarray
        label: int

    loader = sync.loader(
        range(640), 4, transform=lambda i: Sample(image(i), i), executor=al.RayExecutor(1)
    )
    held = []
    for batch in loader:  # 160 MiB, and the store has 100
        assert type(batch) is Sample
        batch.image += 1
        batch.label += 1
        held.append(batch)
    assert sum(1 for _ in loader) == 160
    loader.close()
    assert np.concatenate([batch.label for batch in held]).tolist() == list(range(1, 641))
    assert all((batch.image == batch.label[:, None, None]).all() for batch in held)


def test_the_actors_see_the_dataset_as_it_is_when_a_loop_begins(sync):
    class Scaled:
        def __init__(self):
            self.table = np.arange(50_000)

        def __len__(self):
            return 3

        def __getitem__(self, index):
            self.table[-1] = 0  # its own copy is writable
            return self.table[index]

    dataset = Scaled()
    loader = sync.loader(dataset, 3, dtype="int16", executor=al.RayExecutor(1))
    assert sync.take(loader) == [[0, 1, 2]]
    dataset.table *= 10
    (batch,) = loader
    assert batch.tolist() == [0, 10, 20] and batch.dtype == np.int16


def test_a_trainer_that_itself_runs_on_ray_gets_seeded_global_draws():
    import ray

    @ray.remote
    def train():
        options = {"transform": lambda _: np.random.random(), "executor": al.RayExecutor(1)}
        loader, epochs = al.DataLoader(range(8), 4, **options), []
        for epoch in (0, 1, 0):
            loader.set_epoch(epoch)
            epochs.append([plain(batch) for batch in loader])
        return epochs

    first, second, again = ray.get(train.remote())
    assert first == again != second
