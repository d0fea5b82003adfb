"""The batches that packed rows collate to."""

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import asyncloader as al
from asyncloader.datasets import Concat, Enumerate, Mix, Pack, Subset
from tests.datasets.pack.support import ROW_KEYS, STRATEGIES, documents_of, listed, rows_of

ROWS = Pack(documents_of([3, 0, 11, 2, 5, 1, 4, 2, 9, 8]), 6)


def load(dataset, size=3, **options):
    with al.DataLoader(dataset, size, **options) as loader:
        return list(loader)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 0},
        {"transform": lambda row: {**row, "weight": 1.0}},
        {"transform": lambda row: {key: torch.as_tensor(value) for key, value in row.items()}},
        {"batch_transform": dict, "dtype": "int64"},
        {"on_error": al.Skip()},
        {"collate_fn": al.collate.Pad()},
        {"backend": "torch", "dtype": "int64"},
        {"executor": "process", "num_workers": 1, "backend": "torch", "dtype": "int64"},
    ],
)
def test_rows_collate_by_default(options):
    batches = load(ROWS, **options)
    assert rows_of(batches) == listed(ROWS)
    assert all(np.asarray(batches[0][key]).dtype == np.int64 for key in ROW_KEYS)
    if "backend" in options:
        assert isinstance(batches[0]["cu_seq_lens_q"], torch.Tensor)


@pytest.mark.parametrize(
    "view",
    [
        Concat([ROWS, ROWS.map(dict)]),
        Subset(ROWS, [7, 0, 0, 3]),
        Mix([ROWS, Pack([[50, 51]] * 9, 6, strategy="best_fit")], [2, 1]),
    ],
)
def test_views_collate_alike(view):
    assert rows_of(load(view)) == listed(view) == rows_of(load(view, transform=dict))


def test_rows_inside_a_sample_collate_alike():
    indices, batches = zip(*load(Enumerate(ROWS), dtype="int64"), strict=True)
    assert np.concatenate(indices).tolist() == list(range(8)) and rows_of(batches) == listed(ROWS)


def test_get_batch_gives_the_same_batch():
    assert rows_of([ROWS.get_batch([2, -1])]) == listed([ROWS[2], ROWS[7]])


def test_other_samples_get_no_length_keys():
    samples = [{"input_ids": np.arange(2), "position_ids": np.arange(2), "use_cache": True}] * 2
    assert list(load(samples)[0]) == list(samples[0])


def test_a_dtype_reaches_the_offsets_only_by_name():
    batch = load(ROWS, dtype={"cu_seq_lens_q": "int64", "labels": "int16"})[0]
    found = [batch[key].dtype for key in ("cu_seq_lens_q", "cu_seq_lens_k", "labels")]
    assert found == [np.int64, np.int32, np.int16]


def test_a_sharding_splits_the_rows_and_not_the_offsets():
    sharding = NamedSharding(Mesh(np.array(jax.devices("cpu")), "data"), PartitionSpec("data"))
    batches = load(ROWS, 4, device=sharding)
    assert rows_of(batches) == listed(ROWS)
    assert batches[0]["input_ids"].sharding == sharding
    assert batches[0]["cu_seq_lens_q"].sharding.is_fully_replicated


def test_a_simulated_gpu_gets_the_arrays_and_plain_values_stay(gpu):
    batch, plain = load(ROWS, device="cuda", dtype="int64")[0], load(ROWS)[0]
    assert batch["use_cache"] is False and type(batch["max_length_q"]) is int
    for key in (*ROW_KEYS, "cu_seq_lens_k"):
        np.testing.assert_array_equal(batch[key].get(), plain[key], strict=True)


def test_skip_leaves_out_the_rows_of_a_bad_document():
    documents = documents_of([4, 6, 2, 4])
    rows = Pack(documents, 4)
    good = listed([rows[0], rows[3]])
    documents[1] = "damaged"
    assert rows_of(load(rows, 4, on_error=al.Skip())) == good


@STRATEGIES
def test_the_packed_loss_is_that_of_the_documents_alone(strategy):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        vocab_size=64, num_attention_heads=2, initializer_range=0.5, **sizes
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    documents = [
        {"input_ids": ids, "labels": torch.where(torch.arange(len(ids)) < 2, -100, ids)}
        for ids in map(torch.tensor, documents_of([5, 7, 4, 4, 4, 6, 3]))
    ]
    (batch,) = load(Pack(documents, 12, strategy=strategy), 8, backend="torch")
    alone = [model(**{key: value[None] for key, value in d.items()}).loss for d in documents]
    expected = np.average(alone, weights=[len(d["labels"]) - 2 for d in documents])
    assert model(**batch).loss.item() == pytest.approx(expected, abs=1e-4)
    for needed in ("use_cache", "position_ids"):
        joined = model(**{key: value for key, value in batch.items() if key != needed})
        assert joined.loss.item() != pytest.approx(expected, abs=1e-2)
