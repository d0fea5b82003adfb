"""A `jax.sharding.Sharding` as the device, on four CPU devices."""

import asyncio
import gc
import threading

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P

import asyncloader as al
from asyncloader.errors import CastError, OptionError
from asyncloader.memory import HostMemory, Limited, Pooled, Tracked
from asyncloader.torch import DataLoader as TorchLoader
from tests.loader.kinds import Indexed
from tests.placement.support import collate, consume, load, through
from tests.placement.test_ownership import OverwritesOnReturn

# Each device's part is aligned, so JAX aliases it.
IMAGES = np.arange(32 * 4 * 256, dtype="float32").reshape(32, 4, 256)
LABELS = np.arange(32)
PAIRS = al.datasets.ArrayDataset(IMAGES, LABELS)


def on_mesh(*spec):
    return NamedSharding(Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("data", "model")), P(*spec))


@pytest.fixture
def rows():
    return on_mesh(("data", "model"))


def assert_placed(array, sharding, values):
    assert isinstance(array, jax.Array) and array.sharding == sharding
    assert len(array.addressable_shards) == len(sharding.device_set)
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, np.asarray(values)[shard.index])


@pytest.mark.parametrize("spec", [(), ("data",), (("data", "model"),), ("data", "model", None)])
def test_kept_batches_have_the_sharding_and_their_values(path, spec):
    options = {"device": on_mesh(*spec), "memory": OverwritesOnReturn()}
    with through(path, (IMAGES, LABELS), 8, **options) as loader:
        batches = list(loader)
    gc.collect(0)
    assert len(batches) == 4
    for (x, y), labels in zip(batches, LABELS.reshape(4, 8), strict=True):
        assert_placed(x, on_mesh(*spec), IMAGES[labels])
        assert_placed(y, on_mesh(*spec[:1]), labels)


@pytest.mark.parametrize("spec", [(), ("data",)])
def test_a_batch_can_be_donated(spec):
    double = jax.jit(lambda x: 2 * x + 1, donate_argnums=0)
    results = [double(x) for x, _ in load(PAIRS, 8, device=on_mesh(*spec))]
    load(-IMAGES, 8)
    np.testing.assert_array_equal(np.concatenate(results), 2 * IMAGES + 1)


@pytest.mark.parametrize("front", ["plain", "async"])
@pytest.mark.parametrize("workers", [None, 0])
def test_batches_are_placed_off_the_consumers_thread(rows, front, workers, monkeypatch):
    threads, put = [], jax.device_put
    monkeypatch.setattr(
        jax, "device_put", lambda *a: threads.append(threading.get_ident()) or put(*a)
    )
    with al.DataLoader(LABELS, 4, device=rows, num_workers=workers) as loader:
        consume(loader, front, len)
    assert len(threads) == 8 and threading.get_ident() not in threads


def test_slabs_come_back(rows):
    system = Tracked(HostMemory())
    with al.DataLoader(IMAGES, 4, device=rows, memory=Pooled(system), prefetch=2) as loader:
        for _ in range(5):
            consume(loader, "plain", lambda x: float(x.sum()))
    assert system.stats.allocations <= 10
    memory = Limited(HostMemory(), 2 * IMAGES[:4].nbytes)
    with al.DataLoader(IMAGES, 4, device=rows, memory=memory, timeout=20) as loader:
        assert [np.asarray(x)[0, 0, 0] for x in loader] == IMAGES[::4, 0, 0].tolist()


def test_each_field_may_have_a_place_of_its_own(rows):
    last = SingleDeviceSharding(jax.devices("cpu")[-1])
    samples = [{"a": i, "b": [i], "c": i, "d": i, "name": str(i)} for i in range(4)]
    batch = collate(samples, device={"a": rows, "b": last, "c": "cpu"}, backend={"d": "torch"})
    assert_placed(batch["a"], rows, range(4))
    assert_placed(batch["b"], last, [[0], [1], [2], [3]])
    assert (type(batch["c"]), type(batch["d"])) == (np.ndarray, torch.Tensor)


def test_scalars_are_replicated_and_other_values_stay(rows):
    made = {"x": torch.arange(4), "sum": np.float32(6), "n": 4, "text": np.array(["a"]), "no": None}
    batch = collate(range(4), collate_fn=lambda _: made, device=rows)
    assert_placed(batch.pop("x"), rows, range(4))
    assert_placed(batch.pop("sum"), on_mesh(), 6)
    assert batch == {"n": 4, "text": ["a"], "no": None}


def test_conversions_come_first(rows):
    normalize = al.transforms.Normalize(1, 2)
    x, _ = load(PAIRS, 4, device=rows, batch_transform=normalize, dtype="bfloat16")[0]
    assert x.dtype == "bfloat16"
    assert_placed(x, rows, ((IMAGES[:4] - 1) / 2).astype(x.dtype))


def test_64_bits_are_held_or_refused(rows):
    large = np.arange(4) + 2**40
    with pytest.raises(CastError, match="jax_enable_x64"):
        load(large, 4, device=rows)
    jax.config.update("jax_enable_x64", True)
    try:
        assert_placed(load(large, 4, device=rows)[0], rows, large)
    finally:
        jax.config.update("jax_enable_x64", False)


def test_worker_processes_leave_the_placing_to_the_loader(rows):
    batches = load(Indexed(8), 4, device=rows, executor="process", num_workers=1)
    assert_placed(batches[1], rows, [4, 5, 6, 7])


def test_the_options_show_the_sharding(rows):
    loader = al.DataLoader(PAIRS, 4, device=rows)
    assert loader.options.device is rows and str(rows) in repr(loader)


def test_a_pipeline_places_batches_and_items(rows):
    with al.Pipeline(range(6)).batch(4, drop_last=True).to(rows) as batches:
        (batch,) = batches
    assert_placed(batch, rows, range(4))
    with al.Pipeline([IMAGES[0]]).to(rows) as items:
        assert_placed(next(iter(items)), rows, IMAGES[0])


@pytest.mark.parametrize("requests", [1, 4, 7])
async def test_a_batcher_fills_its_batches_up(rows, requests):
    def model(batch):
        assert batch.sharding == rows
        return batch * 2

    async with al.Batcher(model, max_batch_size=8, device=rows, isolate_errors=False) as batcher:
        answers = await asyncio.gather(*map(batcher, IMAGES[:requests]))
    np.testing.assert_array_equal(answers, 2 * IMAGES[:requests])
    with pytest.raises(OptionError, match="max_batch_size is 6"):
        al.Batcher(model, max_batch_size=6, device=rows)


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (6, {"drop_last": True}, "4 equal parts, but batch_size is 6"),
        (8, {}, "last batch has 6. Pass drop_last=True"),
        (8, {"collate_fn": al.collate.Pad()}, "last batch has 6"),
        (8, {"sampler": range(9)}, "last batch has 1"),
        (8, {"shard": al.Shard(0, 2)}, "last batch has 7"),
        (8, {"drop_last": True, "on_error": al.Skip()}, "replace=True"),
        (8, {"drop_last": True, "backend": "torch"}, "A sharding gives JAX arrays"),
    ],
)
def test_the_constructor_refuses_what_cannot_work(rows, size, options, message):
    with pytest.raises(OptionError, match=message):
        al.DataLoader(range(30), size, device=rows, **options)


def test_a_short_batch_may_divide_or_be_dropped_or_padded(rows):
    def sizes(length, **options):
        return [len(batch) for batch in load(range(length), 8, device=rows, **options)]

    assert sizes(12) == [8, 4]
    assert sizes(10, drop_last=True) == [8]
    assert sizes(10, collate_fn=lambda samples: np.resize(samples, 8)) == [8, 8]
    assert sizes(10, batch_transform=lambda batch: np.resize(batch, 8)) == [8, 8]


def test_a_streams_short_batch_is_an_error_after_the_others(rows):
    with al.DataLoader(iter(range(6)), 4, device=rows) as loader:
        assert_placed(next(batches := iter(loader)), rows, range(4))
        with pytest.raises(OptionError, match=r"has 2 rows.*drop_last=True"):
            next(batches)


def test_a_field_that_does_not_fit_is_named():
    samples = [{"ids": [1, 2, 3], "label": 0}] * 2
    with pytest.raises(OptionError, match=r'"ids" has shape \(2, 3\).*multiple_of'):
        collate(samples, device=on_mesh("data", "model"))
    with pytest.raises(OptionError, match=r'"label" has shape \(2,\).*more axes'):
        collate(samples, device={"label": on_mesh("data", "model")})
    with pytest.raises(OptionError, match="names a sharding, but the batch has no numeric array"):
        collate(["a", "b"], device=on_mesh("data"))


def test_a_loader_of_tensors_refuses_a_sharding_for_any_field(rows):
    for device in (rows, (rows, None)):
        with pytest.raises(OptionError, match="A sharding gives JAX arrays"):
            TorchLoader(PAIRS, 4, device=device)


def test_a_part_of_a_sharding_is_refused(rows):
    for part in (rows.mesh, rows.spec):
        with pytest.raises(TypeError, match=r"NamedSharding\(mesh, spec\)"):
            al.DataLoader(PAIRS, 4, device=part)


def test_a_sharding_must_lie_wholly_in_this_process():
    class OfTwoProcesses(jax.sharding.Sharding):
        is_fully_addressable = False

    with pytest.raises(OptionError, match=r"several processes.*make_array_from_process_local_data"):
        al.DataLoader(PAIRS, 4, device=OfTwoProcesses())
    abstract = NamedSharding(on_mesh().mesh.abstract_mesh, P("data"))
    for sharding in (abstract, on_mesh(P.UNCONSTRAINED)):
        with pytest.raises(OptionError, match="does not say where"):
            al.DataLoader(PAIRS, 4, device=sharding)
