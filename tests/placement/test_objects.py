"""A user's arrays and tensors keep their class, their attributes, their layout and their dtype."""

import numpy as np
import pytest
import torch

import asyncloader as al
from tests.batcher.support import together
from tests.placement.objects import boxes, described, images, measured
from tests.placement.support import PATHS, Batches, collate, identity, load, same

ROWS = np.arange(16, dtype="f4").reshape(4, 1, 4)
OPTIONS = [{}, {"dtype": "float16"}, {"batch_transform": al.transforms.Normalize(0, 1)}]
each_subclass = pytest.mark.parametrize("make", [boxes, measured])


@each_subclass
@pytest.mark.parametrize("options", OPTIONS[:2])
def test_listed_samples_keep_their_class_and_their_own_attributes(make, options):
    samples = [make(row, (n, n)) for n, row in enumerate(ROWS)]
    batch = collate(samples, collate_fn=list, **options)
    assert list(map(described, batch)) == list(map(described, samples))
    assert same(batch[1], ROWS[1], options.get("dtype", "f4"))


def test_a_tensor_subclass_is_kept_by_its_own_backend_only():
    (kept,) = collate([boxes(ROWS)], collate_fn=list, backend="torch")
    assert described(kept) == described(boxes(ROWS))
    assert type(collate([boxes(ROWS)], collate_fn=list, backend="numpy")[0]) is np.ndarray


@each_subclass
@pytest.mark.parametrize("options", [*OPTIONS, {"transform": identity}])
@pytest.mark.parametrize("path", ["samples", "padded", "get_batch", "ArrayDataset", "whole"])
def test_a_batch_has_the_class_of_its_samples(make, options, path):
    class Whole(Batches):
        def get_batch(self, indices):
            return (make(ROWS[indices]),)

    samples = [(make(row),) for row in ROWS]
    dataset, size, own = {
        "samples": (samples, 4, {}),
        "padded": (samples, 4, {"collate_fn": al.collate.Pad()}),
        "get_batch": (Whole(ROWS), 4, {}),
        "ArrayDataset": (al.datasets.ArrayDataset(make(ROWS)), 4, {}),
        "whole": (iter([(make(ROWS),)]), None, {}),
    }[path]
    ((batch,),) = load(dataset, size, **own, **options)
    assert described(batch) == described(make(ROWS))


@each_subclass
def test_the_rows_of_an_array_dataset_keep_their_class(make):
    sample = al.datasets.ArrayDataset(x=make(ROWS), y=make(np.arange(4)), z=list("abcd"))[2]
    assert described(sample["x"]) == described(make(ROWS[2]))
    assert described(sample["y"]) == described(make(2))
    assert sample["z"] == "c"


@each_subclass
def test_samples_whose_attributes_differ_are_stacked_with_a_warning(make):
    with pytest.warns(RuntimeWarning, match=r'attributes of field "b" .*Pass a collate_fn'):
        batch = collate([{"b": make(row, n)} for n, row in enumerate(ROWS)])
    assert type(batch["b"]) in (np.ndarray, torch.Tensor) and same(batch["b"], ROWS, "f4")


@each_subclass
def test_a_pipeline_keeps_the_class(make):
    rows = al.Pipeline([make(row) for row in ROWS]).to(dtype="float16").map(identity)
    with rows.batch(4).to(dtype="float64") as pipeline:
        assert list(map(described, pipeline)) == [described(make(ROWS))]


@each_subclass
async def test_a_batcher_keeps_the_class_both_ways(make):
    seen, requests = [], [make(row) for row in ROWS]
    answers = await together(lambda batch: seen.append(described(batch)) or batch, requests)
    assert seen == [described(make(ROWS))]
    assert list(map(described, answers)) == list(map(described, requests))


def test_a_mask_is_kept_and_never_dropped():
    masked = np.ma.masked_equal([1.0, 2.0], 2.0)
    assert load([masked], None)[0].tolist() == [1.0, None]
    with pytest.raises(al.LoaderError, match="unmasked"):
        load([masked], None, dtype="float16")
    with pytest.raises(al.LoaderError, match="expose the masked values"):
        load([masked], None, transform=al.transforms.Normalize(0, 1))


NORMALIZE = al.transforms.Normalize([1, 2, 3], [2, 4, 8])


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 2, 4, 5)])
@pytest.mark.parametrize("after", [[], [NORMALIZE], [NORMALIZE, identity]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_channels_last_is_kept(shape, after, dtype):
    made = images(*shape)
    batch = collate([0], batch_transform=[lambda _: made, *after], dtype=dtype)
    expected = NORMALIZE(made.contiguous()) if after else made
    assert batch.stride() == made.stride() and torch.equal(batch, expected.to(dtype))
    assert batch.data_ptr() != made.data_ptr()


def test_channels_last_is_kept_from_a_stream_through_a_pipeline():
    made = boxes(images(2, 3, 4, 5))
    with al.Pipeline(al.DataLoader(iter([made]), None)).to(dtype="float64") as pipeline:
        (batch,) = pipeline
    assert batch.stride() == made.stride() and described(batch) == described(made)


@pytest.mark.parametrize("backend", ["torch"])
@pytest.mark.parametrize("after", [[], [NORMALIZE]])
def test_class_and_channels_last_reach_a_gpu(gpu, after):
    made = boxes(images(2, 3, 4, 5))
    with al.DataLoader([0], batch_transform=[lambda _: made, *after], device="cuda") as loader:
        (batch,) = loader
        assert gpu.is_on_device(batch) and batch.stride() == made.stride()
        assert described(batch)[:2] == described(made)[:2]
        expected = NORMALIZE(made) if after else made
        assert gpu.read(batch.movedim(1, -1)).tolist() == expected.movedim(1, -1).tolist()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", ["?", "u2", "u8", "f2", "c8", "bfloat16"])
def test_a_stored_dtype_is_kept(path, dtype):
    dataset, options = PATHS[path](np.arange(4).astype(dtype), ROWS.astype(dtype))
    ((numbers, rows),) = load(dataset, 4, **options)
    assert same(numbers, range(4), dtype) and same(rows, ROWS, dtype)


def test_integers_of_64_bits_are_never_rounded():
    rows = [[1, 2**64 - 1], [3, 4]]
    assert collate(rows).tolist() == rows
    assert collate([np.array(rows[0], "u8"), np.array(rows[1])]).tolist() == rows
    assert al.datasets.ArrayDataset(rows).get_batch([0, 1])[0].tolist() == rows
    with pytest.raises(OverflowError, match="no NumPy dtype"):
        collate([np.array(rows[0], "u8"), np.array([-1, 0])])
