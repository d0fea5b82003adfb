"""The values that libtorch's tests expect of `torch::data`."""

import itertools
import threading

import numpy as np
import pytest

import asyncloader as al
from asyncloader.datasets import ArrayDataset, ChunkDataset, Subset
from asyncloader.samplers import Random, Sequential
from tests.datasets.test_chunks import Reader
from tests.loader.support import PATIENCE, Gate, Log, eventually, flat, our_threads, plain, saved

D = Subset(list(range(1, 101)), range(100))


def epoch(*args, **options):
    with al.DataLoader(*args, **options) as loader:
        return [plain(batch) for batch in loader]


def requests(sampler, sizes):
    """`next(size)` for each size. An empty list is the end."""
    indices = iter(sampler)
    return [list(itertools.islice(indices, size)) for size in sizes]


def sizes(batches):
    return [len(batch) for batch in batches]


def test_a_dataset_gives_and_maps_its_items():
    assert epoch(D, batch_sampler=[range(5)]) == [[1, 2, 3, 4, 5]]
    assert epoch(D.map(str), batch_sampler=[range(5)]) == [["1", "2", "3", "4", "5"]]


def test_collate_reduces_a_batch_to_one_value():
    assert epoch(D, batch_sampler=[range(1, 6)], collate_fn=sum) == [20]


def test_maps_chain_for_each_sample_and_for_each_batch():
    adds = [lambda x: x + 1, lambda x: x + 2, lambda x: x + 3]
    values = Subset([0, 1], [0, 1])
    assert values.map(adds[0]).map(adds[1]).map(adds[2])[1] == 7
    assert epoch(values, 2, transform=adds) == epoch(values, 2, batch_transform=adds) == [[6, 7]]


def test_tensor_dataset_and_stack():
    assert ArrayDataset(np.eye(5))[2][0].tolist() == [0, 0, 1, 0, 0]
    eye = np.eye(4)
    data, target = epoch([(row, 1 + row) for row in eye], 2)[0]
    assert (data, target) == (eye[:2].tolist(), (1 + eye[:2]).tolist())


def test_without_stack_a_batch_is_a_list_of_examples():
    assert epoch([(1, 2), (3, 4)], 2, collate_fn=list) == [[(1, 2), (3, 4)]]


def test_normalize_takes_one_value_or_one_for_each_channel():
    ones = np.ones((1, 3, 2, 2), np.float32)
    means, stds, expected = [0.5, 1.5, -1.5], [0.1, 0.2, 0.2], [5, -2.5, 12.5]
    assert al.transforms.Normalize(means, stds)(ones)[0, :, 1, 1] == pytest.approx(expected)
    for mean, std, value in zip(means, stds, expected, strict=True):
        assert al.transforms.Normalize(mean, std)(ones).ravel() == pytest.approx([value] * 12)


@pytest.mark.parametrize(
    ("size", "drop_last", "expected"),
    [
        (25, False, [25] * 4),
        (33, False, [33, 33, 33, 1]),
        (33, True, [33] * 3),
        (101, False, [100]),
        (101, True, []),
    ],
)
def test_the_short_last_batch_is_kept_unless_dropped(size, drop_last, expected):
    assert sizes(epoch(D, size, drop_last=drop_last)) == expected


def test_every_epoch_is_whole():
    with al.DataLoader(D, 50, shuffle=True) as loader:
        assert [sizes(loader) for _ in range(3)] == [[50, 50]] * 3


def test_options_show_the_defaults_and_room_for_every_worker():
    options = al.DataLoader(D).options
    assert (options.batch_size, options.timeout) == (1, None)
    assert options.in_order and not options.drop_last
    assert al.DataLoader(D, num_workers=10).options.prefetch > 10


def test_prefetch_bounds_the_jobs_in_flight():
    log = Log()
    with al.DataLoader(D.map(log), num_workers=2, prefetch=4) as loader:
        batches = iter(loader)
        next(batches)
        eventually(lambda: len(log) >= 4)
    assert len(log) <= 5


def test_samplers_serve_requests_of_any_size():
    assert requests(Sequential(10), [3, 5, 2, 2]) == [[0, 1, 2], [3, 4, 5, 6, 7], [8, 9], []]
    assert requests(Sequential(5), [3, 100]) == [[0, 1, 2], [3, 4]]
    assert sizes(requests(Random(5), [3, 100])) == [3, 2]


@pytest.mark.parametrize("kind", [Sequential, Random])
def test_reset_takes_a_new_size(kind):
    sampler = kind(5)
    assert len(list(sampler)) == 5
    for size in (7, 3):
        sampler.reset(size)
        assert sorted(sampler) == list(range(size))


@pytest.mark.parametrize(("kind", "asked"), [(Sequential, [3, 4]), (Random, [3])])
def test_a_sampler_saves_and_loads_its_index(kind, asked):
    sampler, restored = kind(10), kind(10)
    taken = flat(requests(sampler, asked))
    restored.load_state_dict(saved(sampler))
    assert restored.position == sum(asked)
    assert taken + list(restored) == list(kind(10))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_distributed_order_saves_its_index_and_epoch(shuffle):
    def make():
        return al.DataLoader(range(10), shuffle=shuffle, shard=al.Shard(0, 1))

    with make() as loader, make() as restored:
        loader.set_epoch(3)
        taken = flat(requests(loader, [3, 4]))
        restored.load_state_dict(saved(loader))
        assert restored.position == (3, 7)
        assert sorted(flat([*taken, *restored])) == list(range(10))


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("uneven", "each", "union"), [("pad", 4, [0, 0, 1, 1, *range(2, 10)]), ("drop", 3, range(9))]
)
def test_three_replicas_with_and_without_duplicates(size, shuffle, uneven, each, union):
    shards = [al.Shard(rank, 3, uneven) for rank in range(3)]
    parts = [flat(epoch(range(10), size, shuffle=shuffle, shard=shard)) for shard in shards]
    assert sizes(parts) == [each] * 3
    # The union holds for places in the epoch's order, which are the indices when unshuffled.
    order = flat(epoch(range(10), shuffle=shuffle))
    assert sorted(map(order.index, flat(parts))) == list(union)


class Requests:
    """A stateful sampler that asks for batches of these sizes until an epoch's samples run out."""

    def __init__(self, epoch_size, wanted):
        self.epoch_size, self.wanted, self.step = epoch_size, wanted, 0

    def __iter__(self):
        while (first := sum(self.wanted[: self.step])) < self.epoch_size:
            self.step += 1
            yield range(first, min(first + self.wanted[self.step - 1], self.epoch_size))
        self.step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class Counter:
    """libtorch's StreamDataset: a request is only a count. Its length is the epoch size."""

    def __init__(self, epoch_size):
        self.epoch_size, self.numbers = epoch_size, itertools.count()

    def __len__(self):
        return self.epoch_size

    def get_batch(self, indices):
        return np.fromiter(self.numbers, np.int64, len(indices))


class Epochs:
    """The same for an endless iterator."""

    def __init__(self, endless, size):
        self.endless, self.size = endless, size

    def __iter__(self):
        return itertools.islice(self.endless, self.size)


def test_a_stream_of_100_serves_requests_until_the_epoch_size():
    batches = epoch(Counter(100), batch_sampler=Requests(100, [10, 2, 85, 123, 1]))
    assert sizes(batches) == [10, 2, 85, 3] and flat(batches) == list(range(100))


def test_a_stateful_sampler_of_requests_resumes_through_the_loader():
    def make():
        return al.DataLoader(D, batch_sampler=Requests(100, [10, 2, 85, 123, 1]), num_workers=2)

    with make() as loader, make() as restored:
        requests(loader, [2])
        restored.load_state_dict(saved(loader))
        assert list(map(plain, restored)) == [list(range(13, 98)), [98, 99, 100]]
        assert sizes(restored) == [10, 2, 85, 3]


@pytest.mark.parametrize("make", [lambda: Counter(39), lambda: Epochs(itertools.count(), 39)])
def test_an_endless_counter_goes_on_where_its_epoch_ended(make):
    with al.DataLoader(make(), 13, transform=lambda x: x + 1) as loader:
        for first in (1, 40):
            batches = list(loader)
            assert sizes(batches) == [13] * 3 and flat(batches) == list(range(first, first + 39))


def test_an_endless_iterator_is_taken_in_epochs_of_three_batches():
    with al.DataLoader(itertools.count(), 13, transform=lambda x: x + 1) as loader:
        for first in (1, 40):
            assert flat(batch for _, batch in loader.epoch(3)) == list(range(first, first + 39))


def test_a_streams_epoch_size_can_change():
    stream = Epochs(itertools.count(), 5)
    with al.DataLoader(stream, 4) as loader:
        for stream.size in (5, 7, 3):
            assert len(flat(loader)) == stream.size


@pytest.mark.parametrize("workers", [0, 4])
def test_a_stateful_source_gives_ten_batches_every_epoch(workers):
    class Source:
        given = 0

        def __iter__(self):
            while self.given < 10:
                self.given += 1
                yield self.given
            self.given = 0

        def state_dict(self):
            return {"given": self.given}

        def load_state_dict(self, state):
            self.given = state["given"]

    with al.DataLoader(Source(), None, num_workers=workers) as loader:
        assert [list(map(int, loader)) for _ in range(10)] == [list(range(1, 11))] * 10


FINISHING = [3, 7, 0, 5, 4, 8, 2, 1, 9, 6]


@pytest.mark.parametrize(("in_order", "expected"), [(True, range(10)), (False, FINISHING)])
def test_ten_workers_that_finish_out_of_order(in_order, expected):
    turns = [threading.Event() for _ in range(11)]
    turns[0].set()

    def read(index):
        turn = FINISHING.index(index)
        assert turns[turn].wait(PATIENCE)
        if in_order:
            turns[turn + 1].set()
        return index

    seen = []
    with al.DataLoader(range(10), transform=read, num_workers=10, in_order=in_order) as loader:
        for batch in loader:
            seen.append(batch.item())
            turns[len(seen)].set()
    assert seen == list(expected)


def test_a_timeout_comes_while_the_item_is_still_loading():
    gate = Gate(1)
    loader = al.DataLoader(D.map(gate), num_workers=1, timeout=0.01)
    with loader, gate, pytest.raises(TimeoutError, match=r"0\.01"):
        next(iter(loader))


def test_a_workers_error_keeps_its_type_and_message():
    def bad(_):
        raise ValueError("badness")

    with pytest.raises(ValueError) as caught:
        epoch(D.map(bad), num_workers=2)
    assert (type(caught.value), str(caught.value)) == (ValueError, "badness")


def test_a_second_loop_works_and_the_first_becomes_the_error():
    with al.DataLoader(D, num_workers=2) as loader:
        first = iter(loader)
        next(first)
        assert len(list(loader)) == 100
        with pytest.raises(RuntimeError, match="newer loop"):
            next(first)


def test_close_joins_the_workers_and_can_be_repeated():
    before = our_threads()
    loader = al.DataLoader(D, num_workers=2)
    batches = iter(loader)
    next(batches)
    assert our_threads() - before
    loader.close()
    assert not our_threads() - before
    loader.close()


CHUNKS = [10, 5, 20]


@pytest.mark.parametrize("size", [5, 7])
@pytest.mark.parametrize("preloaders", [1, 2, 3, 4])
@pytest.mark.parametrize("workers", [0, 2])
def test_chunks_give_full_batches_in_order_for_two_epochs(size, preloaders, workers):
    log = Log()
    dataset = ChunkDataset(Reader(CHUNKS, log), preloaders=preloaders)
    with al.DataLoader(dataset, size, num_workers=workers) as loader:
        for _ in range(2):
            assert not log
            batches = list(loader)
            assert set(sizes(batches)) == {size} and sum(flat(batches)) == 595
            assert flat(batches) == list(range(35)) and sorted(log) == [0, 1, 2]
            log.clear()


@pytest.mark.parametrize(
    ("preloaders", "size", "cache", "window"),
    [(0, 1, 1, 1), (1, 0, 1, 1), (1, 1, 0, 1), (1, 10, 20, 0)],
)
def test_a_chunk_option_of_zero_is_refused(preloaders, size, cache, window):
    options = {"preloaders": preloaders, "cache_chunks": cache, "window": window}
    with pytest.raises(al.LoaderError, match="at least 1"):
        al.DataLoader(ChunkDataset(Reader(CHUNKS), **options), size)


def test_the_batch_size_is_free_of_the_dataset_and_its_cache():
    dataset = ChunkDataset(Reader(CHUNKS), cache_chunks=1)
    assert [sizes(epoch(dataset, size))[0] for size in (5, 6, 30)] == [5, 6, 30]


@pytest.mark.parametrize(
    ("chunks", "size", "expected"), [([10, 10], 17, [17, 3]), ([10, 10], 30, [20]), ([0], 5, [])]
)
def test_batches_larger_than_a_chunk_and_an_empty_chunk(chunks, size, expected):
    assert sizes(epoch(ChunkDataset(Reader(chunks)), size)) == expected


def test_resume_skips_two_chunks_and_the_next_epoch_is_whole():
    log = Log()
    with al.DataLoader(ChunkDataset(Reader(CHUNKS)), 5) as loader:
        requests(loader, [3])
        state = saved(loader)
    with al.DataLoader(ChunkDataset(Reader(CHUNKS, log)), 10) as loader:
        loader.load_state_dict(state)
        assert list(map(plain, loader)) == [list(range(15, 25)), list(range(25, 35))]
        assert log == [2]
        batches = list(loader)
        assert sizes(batches) == [10, 10, 10, 5] and flat(batches) == list(range(35))


@pytest.mark.parametrize("taken", [0, 1])
def test_a_loop_that_is_left_with_a_full_cache_exits_cleanly(taken):
    before = our_threads()
    with al.DataLoader(ChunkDataset(Reader([10] * 100), cache_chunks=1), 10) as loader:
        batches = iter(loader)
        assert len(list(itertools.islice(batches, taken))) == taken
    assert not our_threads() - before


@pytest.mark.parametrize("window", [1, 2])
def test_a_sorting_preprocess_sorts_each_group_of_chunks(window):
    dataset = ChunkDataset(Reader([10] * 4), window=window, preprocess=sorted)
    groups = epoch(dataset, 10 * window, shuffle=True)
    assert all(group == sorted(group) for group in groups)
    assert sorted(flat(groups)) == list(range(40))
