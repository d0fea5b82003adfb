"""Code that returns a whole batch or item may write the next one into the same memory."""

import asyncio
import dataclasses
import threading

import numpy as np
import pytest
import torch

import asyncloader as al
from asyncloader.datasets import Concat, Enumerate, Mix, Subset
from tests.loader.support import PATIENCE, flat


class Batches(al.datasets.Dataset):
    def __init__(self, length=8):
        self.length, self.buffer = length, np.zeros((length, 1), np.int64)

    def __len__(self):
        return self.length

    def fill(self, indices):
        self.buffer[: len(indices), 0] = indices
        return self.buffer[: len(indices)]

    def get_batch(self, indices):
        return self.fill(indices)


class AsyncBatches(Batches):
    async def get_batch(self, indices):
        await asyncio.sleep(0)
        return self.fill(indices)


class Tensors(Batches):
    def get_batch(self, indices):
        return torch.from_numpy(self.fill(indices))


class Lists(al.datasets.Dataset):
    __init__, __len__, fill = Batches.__init__, Batches.__len__, Batches.fill

    def __getitems__(self, indices):
        return list(self.fill(indices))


async def same_async(sample):
    await asyncio.sleep(0)
    return sample


VIEWS = {
    "itself": lambda data: data,
    "map": lambda data: data.map(lambda sample: sample),
    "async map": lambda data: data.map(same_async),
    "halves": lambda data: Concat([data[:3], data[3:]]),
    "beside a list": lambda data: Concat([data[:6], [np.array([6]), np.array([7])]]),
    "beside async": lambda data: Concat([data[:3], data[3:7], AsyncBatches()[7:]]),
    "numbered": lambda data: Enumerate(Subset(data, range(8))).map(lambda pair: pair[1]),
    "mix": lambda data: Mix([data[:4], data[4:]], [1, 1]),
}


@pytest.mark.parametrize("options", [{}, {"transform": same_async}, {"on_error": al.Skip()}])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", [Batches, AsyncBatches, Tensors, Lists])
def test_every_sample_comes_once_through_every_view(sync, kind, view, options):
    loader = sync.loader(VIEWS[view](kind()), 4, shuffle=True, prefetch=4, **options)
    assert sorted(flat(flat(sync.take(loader)))) == list(range(8))


def test_every_sample_comes_once_from_worker_processes(sync):
    data = Concat([VIEWS["map"](Batches()), VIEWS["halves"](Lists())])
    loader = sync.loader(data, 4, executor="process", num_workers=1)
    assert flat(flat(sync.take(loader))) == [*range(8), *range(8)]


@pytest.mark.parametrize("awaited", [False, True])
def test_a_chunk_reader_may_reuse_its_buffer(sync, awaited):
    class Reader(Batches):
        def read_chunk(self, number):
            return self.fill([2 * number, 2 * number + 1])

    class AsyncReader(Batches):
        async def read_chunk(self, number):
            return self.fill([2 * number, 2 * number + 1])

    data = al.datasets.ChunkDataset((AsyncReader if awaited else Reader)(4), window=2)
    assert flat(flat(sync.take(sync.loader(data, 3)))) == list(range(8))


def test_a_sample_from_get_batch_outlasts_the_next():
    data = Batches()
    assert [sample.tolist() for sample in [data[1], data[2]]] == [[1], [2]]


def test_another_loader_may_read_before_the_samples_are_collated(sync):
    data, transforming, tried = Lists(), threading.Event(), threading.Event()

    def hold(sample):
        transforming.set()
        assert tried.wait(PATIENCE)
        return sample

    first = sync.loader(data[:4], 4, transform=hold)
    second = sync.loader(data[4:], 4)
    got = []
    thread = threading.Thread(target=lambda: got.extend(sync.take(first)))
    thread.start()
    assert transforming.wait(PATIENCE)
    assert flat(flat(sync.take(second))) == [4, 5, 6, 7]
    tried.set()
    thread.join()
    assert flat(flat(got)) == [0, 1, 2, 3]


@dataclasses.dataclass
class Frame:
    pixels: np.ndarray
    note: str = ""


WRAPS = {
    "array": (lambda b: b, lambda item: item),
    "view": (lambda b: b[:1], lambda item: item),
    "tensor": (torch.from_numpy, lambda item: item),
    "tuple": (lambda b: (b, "x"), lambda item: item[0]),
    "nested": (lambda b: {"a": [{"b": b}]}, lambda item: item["a"][0]["b"]),
    "dataclass": (Frame, lambda item: item.pixels),
}


def refilling(wrap, *, same_container=False):
    buffer = np.zeros(1, np.int64)
    container = wrap(buffer)

    def fill(number):
        buffer[0] = number
        return container if same_container else wrap(buffer)

    return fill


async def awaited(items):
    for item in items:
        yield item


@pytest.mark.parametrize("same_container", [False, True])
@pytest.mark.parametrize("place", ["stream", "async stream", "map", "async map"])
@pytest.mark.parametrize("shape", WRAPS)
def test_a_pipelines_items_keep_their_values(shape, place, same_container):
    wrap, unwrap = WRAPS[shape]
    fill = refilling(wrap, same_container=same_container)

    async def fill_async(number):
        return fill(number)

    pipeline = {
        "stream": al.Pipeline(map(fill, range(5))),
        "async stream": al.Pipeline(awaited(map(fill, range(5)))),
        "map": al.Pipeline(range(5)).map(fill),
        "async map": al.Pipeline(range(5)).map(fill_async),
    }[place]
    with pipeline:
        assert [unwrap(item).item() for item in list(pipeline)] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("step", [lambda p: p.to(dtype="float32"), lambda p: p.batch(3)])
def test_a_reused_buffer_reaches_later_steps_whole(step):
    with step(al.Pipeline(map(refilling(lambda b: b), range(5)))) as pipeline:
        assert np.concatenate([np.ravel(item) for item in list(pipeline)]).tolist() == [*range(5)]


def test_a_reused_list_or_bytearray_keeps_its_values():
    def stream():
        numbers, data = [], bytearray(1)
        for number in range(3):
            numbers[:], data[0] = [number], number
            yield numbers
            yield data

    with al.Pipeline(stream()) as pipeline:
        assert [item[0] for item in list(pipeline)] == [0, 0, 1, 1, 2, 2]


def test_a_pipeline_copies_nothing_that_cannot_be_overwritten():
    addresses, frames = [], [Frame(np.arange(4)) for _ in range(3)]

    def fresh(frame):
        made = np.arange(4)
        addresses.append(made.ctypes.data)
        return {"frame": frame, "crop": frame.pixels[1:], "made": made[:2]}

    with al.Pipeline(frames).map(fresh) as pipeline:
        items = list(pipeline)
    assert [item["made"].ctypes.data for item in items] == addresses
    for item, frame in zip(items, frames, strict=True):
        assert item["frame"] is frame and item["crop"].base is frame.pixels


def test_an_item_that_a_function_fills_in_stays_the_same_object():
    fill, frames = refilling(lambda b: b), [Frame(np.array([n])) for n in range(3)]

    def fill_in(frame):
        frame.pixels = fill(frame.pixels[0] + 10)
        return frame

    with al.Pipeline(frames).map(fill_in) as pipeline:
        assert list(map(id, pipeline)) == list(map(id, frames))
    assert [frame.pixels.item() for frame in frames] == [10, 11, 12]


@pytest.mark.parametrize("walk", [iter, enumerate, lambda rows: zip("abc", rows, strict=True)])
def test_a_step_may_fill_in_the_rows_of_an_array(walk):
    rows = np.zeros((3, 2))
    with al.Pipeline(walk(rows)).map(
        lambda item: item[1].fill(1) if type(item) is tuple else item.fill(1)
    ) as pipeline:
        list(pipeline)
    assert rows.all()


def test_a_new_tensor_is_not_copied_but_a_view_of_a_kept_one_is():
    kept = torch.zeros(2)
    with al.Pipeline([1]).map(
        lambda n: (torch.ones(n).share_memory_(), kept[:1], kept.detach())
    ) as pipeline:
        ((new, *views),) = pipeline
    assert new.is_shared() and kept.data_ptr() not in [view.data_ptr() for view in views]


def test_an_item_that_holds_itself_passes_through():
    item = {"x": np.arange(2)}
    item["previous"] = item["next"] = item
    with al.Pipeline([item]).map(lambda same: same) as pipeline:
        assert next(iter(pipeline)) is item
