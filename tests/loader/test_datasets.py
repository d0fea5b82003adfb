"""Every kind of dataset, through every front."""

import asyncio
import collections

import numpy as np
import pytest

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import Log, chunks, flat, plain


@pytest.mark.parametrize("kind", kinds.ALL)
def test_every_epoch_gives_every_sample_in_order(front, kind):
    loader = front.loader(kind(10), 4)
    assert front.take(loader) == front.take(loader) == chunks(range(10), 4)


@pytest.mark.parametrize("kind", kinds.ALL)
@pytest.mark.parametrize(("length", "kept"), [(0, 0), (3, 0), (8, 8), (11, 8)])
def test_drop_last_leaves_out_only_a_short_batch(sync, kind, length, kept):
    assert sync.take(sync.loader(kind(length), 4, drop_last=True)) == chunks(range(kept), 4)


@pytest.mark.parametrize("kind", kinds.ALL)
def test_an_empty_dataset_gives_no_batches(front, kind):
    assert front.take(front.loader(kind(0), 4)) == []


@pytest.mark.parametrize("kind", [*kinds.PER_SAMPLE, *kinds.STREAMS])
def test_without_a_batch_size_samples_come_one_by_one(front, kind):
    assert front.take(front.loader(kind(5, str), None)) == ["0", "1", "2", "3", "4"]


@pytest.mark.parametrize("kind", kinds.ALL)
def test_transforms_apply_in_the_order_listed(front, kind):
    async def double(value):
        await asyncio.sleep(0)
        return value * 2

    loader = front.loader(
        kind(7),
        3,
        transform=[lambda x: x + 1, double, lambda x: x + 3],
        batch_transform=[double, lambda batch: batch - 1],
    )
    assert front.take(loader) == chunks([((i + 1) * 2 + 3) * 2 - 1 for i in range(7)], 3)


@pytest.mark.parametrize("kind", [*kinds.PER_SAMPLE, kinds.Items, kinds.AsyncItems, *kinds.STREAMS])
def test_collate_fn_gets_the_list_of_samples(front, kind):
    loader = front.loader(kind(5), 2, collate_fn=lambda samples: repr(samples))
    assert front.take(loader) == ["[0, 1]", "[2, 3]", "[4]"]


@pytest.mark.parametrize("dataset", [[5, 6, 7], (5, 6, 7), range(5, 8), np.arange(5, 8)], ids=type)
def test_sequences_and_arrays_are_datasets(front, dataset):
    assert front.take(front.loader(dataset, 2)) == [[5, 6], [7]]


def test_built_in_arrays_stay_aligned_when_shuffled(front):
    dataset = al.datasets.ArrayDataset(x=np.arange(60.0).reshape(20, 3), y=np.arange(20))
    batches = list(front.iter(front.loader(dataset, 8, shuffle=True)))
    assert sorted(flat(batch["y"].tolist() for batch in batches)) == list(range(20))
    assert all(np.array_equal(batch["x"][:, 0], 3 * batch["y"]) for batch in batches)


def test_getitem_gets_python_integers(sync):
    assert set(flat(sync.take(sync.loader(kinds.Indexed(5, type), 2, shuffle=True)))) == {int}


def test_get_batch_gets_an_int64_array_and_its_result_is_the_batch(sync):
    class Describing:
        def __len__(self):
            return 3

        def get_batch(self, indices):
            return f"{type(indices).__name__} {indices.dtype} {indices.tolist()}"

    assert sync.take(sync.loader(Describing(), 2)) == ["ndarray int64 [0, 1]", "ndarray int64 [2]"]


def test_read_into_fills_arrays_shaped_by_the_schema(front):
    Pair = collections.namedtuple("Pair", "image label")

    class Pairs:
        schema = Pair(np.empty((2, 3), np.float32), np.empty((), np.int16))

        def __len__(self):
            return 5

        def get_batch(self, indices):
            raise AssertionError("read_into must be preferred")

        def read_into(self, indices, out):
            out.image[:] = indices[:, None, None]
            out.label[:] = -indices

    *_, batch = front.iter(front.loader(Pairs(), 3))
    assert (batch.image.dtype, batch.label.dtype) == (np.float32, np.int16)
    assert batch.image.tolist() == [[[3.0] * 3] * 2, [[4.0] * 3] * 2]
    assert batch.label.tolist() == [-3, -4]


@pytest.mark.parametrize("kind", kinds.INDEXED)
def test_len_counts_batches(kind):
    assert len(al.DataLoader(kind(10), 4)) == 3
    assert len(al.DataLoader(kind(10), 4, drop_last=True)) == 2


@pytest.mark.parametrize("kind", kinds.STREAMS)
def test_len_of_a_stream_needs_its_length(kind):
    class Sized(kind):
        def __len__(self):
            return self.length

    assert len(al.DataLoader(Sized(10), 4)) == 3
    with pytest.raises(TypeError, match="length"):
        len(al.DataLoader(kind(10), 4))


def test_list_works_on_a_stream_of_unknown_length(sync):
    assert plain(list(sync.loader(kinds.Stream(3), 2))) == [[0, 1], [2]]


def test_a_stream_is_read_to_its_end_whatever_length_it_claims(sync):
    class Modest(kinds.Stream):
        def __len__(self):
            return 3

    assert sync.take(sync.loader(Modest(7), 2)) == chunks(range(7), 2)


@pytest.mark.parametrize("kind", kinds.STREAMS)
def test_a_stream_has_one_reader_however_many_workers(front, kind):
    reads = Log()
    loader = front.loader(kind(30, reads), 4, num_workers=3, transform=lambda x: x)
    assert flat(front.take(loader)) == reads == list(range(30))


def test_a_generator_serves_one_epoch(front):
    assert front.take(front.loader((i for i in range(5)), 2)) == chunks(range(5), 2)


def test_a_list_that_grows_between_epochs_is_read_whole(sync):
    samples = [0, 1, 2]
    loader = sync.loader(samples, 2)
    assert sync.take(loader) == [[0, 1], [2]]
    samples += [3, 4]
    assert len(loader) == 3
    assert sync.take(loader) == [[0, 1], [2, 3], [4]]


def test_getitems_that_loses_a_sample_is_an_error(sync):
    class Lossy(kinds.Items):
        def __getitems__(self, indices):
            return indices[1:]

    seen, error = sync.until_error(sync.loader(Lossy(8), 4), al.LoaderError)
    assert seen == []
    assert "__getitems__" in str(error)


async def test_an_async_dataset_shares_the_callers_loop():
    async def read(_):
        return asyncio.get_running_loop()

    async with al.DataLoader(kinds.Awaiting(2, read), 2) as loader:
        assert [batch async for batch in loader] == [[asyncio.get_running_loop()] * 2]


async def test_a_plain_for_works_where_a_loop_is_running():
    for kind in kinds.ALL:
        with al.DataLoader(kind(5), 2) as loader:
            assert [batch.tolist() for batch in loader] == chunks(range(5), 2)


@pytest.mark.parametrize("kind", kinds.ALL)
def test_one_loader_serves_successive_loops_and_both_fronts(kind):
    async def epoch(count=None):
        return [batch.tolist() async for _, batch in loader.epoch(count)]

    with al.DataLoader(kind(5), 2) as loader:
        assert asyncio.run(epoch(1)) == [[0, 1]]
        assert asyncio.run(epoch()) == sync_epoch(loader) == asyncio.run(epoch())


def sync_epoch(loader):
    return [batch.tolist() for batch in loader]
