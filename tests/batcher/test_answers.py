"""What the model is given, and how its result is dealt out."""

import dataclasses

import numpy as np
import pytest

import asyncloader as al
from asyncloader.errors import DataError
from tests.batcher.support import together
from tests.loader.support import plain
from tests.placement.cuda.rigs import RIGS, simulated

ROWS = np.arange(12, dtype=np.float32).reshape(4, 3)


@dataclasses.dataclass
class Refusal(Exception):
    reason: str


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 3), (40_000,)])
@pytest.mark.parametrize("dtype", ["?", "u1", "f2", ">i4", "c8"])
async def test_arrays_are_stacked_as_the_loader_stacks_them(shape, dtype):
    samples = [np.full(shape, n, dtype) for n in range(3)]
    seen = []
    await together(lambda batch: seen.append(batch) or batch, samples)
    with al.DataLoader(samples, 3) as loader:
        np.testing.assert_array_equal(*seen, *loader, strict=True)


async def test_tuples_and_mappings_are_fields():
    def model(batch):
        return {"sum": batch["x"].sum(axis=1), "both": (batch["id"], batch["x"]), "unused": None}

    answers = await together(model, [{"id": str(n), "x": row} for n, row in enumerate(ROWS)])
    assert {name: plain(value) for name, value in answers[1].items()} == {
        "sum": 12,
        "both": ("1", [3, 4, 5]),
        "unused": None,
    }


@pytest.mark.parametrize(
    "form", ["array", "rows", "dicts", "field", "torch", "jax", "pandas", "lists"]
)
async def test_each_caller_keeps_its_answer_when_the_buffer_is_reused(form):
    library = pytest.importorskip(form) if form in ("torch", "jax", "pandas") else None
    buffer, lists = np.empty((2, 3), np.float32), [[], []]

    def model(batch):
        buffer[:] = batch
        lists[0][:], lists[1][:] = batch.tolist()
        return {
            "array": lambda: buffer,
            "rows": lambda: list(buffer),
            "dicts": lambda: [{0: row} for row in buffer],
            "field": lambda: (buffer,),
            "torch": lambda: library.from_numpy(buffer).requires_grad_(),
            "jax": lambda: library.numpy.array(buffer),
            "pandas": lambda: library.DataFrame(buffer, index=[1, 0], copy=False),
            "lists": lambda: lists,
        }[form]()

    answers = await together(model, ROWS, max_batch_size=2)
    rows = [answer[0] for answer in answers] if form in ("dicts", "field") else answers
    assert [np.asarray(row).tolist() for row in rows] == ROWS.tolist()


@pytest.mark.parametrize("error", [ValueError("no"), Refusal("no")], ids=["plain", "dataclass"])
@pytest.mark.parametrize("in_field", [False, True])
async def test_an_entry_that_is_an_exception_is_raised_to_its_caller(error, in_field):
    entries = [7, error]
    async with al.Batcher(
        lambda batch: {"y": [entries[batch[0]]]} if in_field else [entries[batch[0]]]
    ) as batcher:
        assert await batcher(0) == ({"y": 7} if in_field else 7)
        with pytest.raises(type(error), match="no"):
            await batcher(1)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "returned None"),
        (np.zeros(5), "its result has 5 entries"),
        (np.float32(1), "is a single float32"),
        ("a", "is a single str"),
        ({"y": []}, 'field "y" of its result has 0 entries'),
    ],
)
async def test_a_result_without_one_entry_a_request_is_refused(result, message):
    for error in await together(lambda batch: result, range(2)):
        assert isinstance(error, DataError) and message in str(error)


async def test_a_coroutine_from_a_plain_function_is_explained():
    async def model(batch):
        return batch

    (error,) = await together(lambda batch: model(batch), [1])
    assert "Define it with `async def`" in str(error)


async def test_collate_fn_may_be_plain_or_async():
    async def collate(texts):
        return np.array([len(text) for text in texts])

    assert await together(list, ["a", 3], collate_fn=list) == ["a", 3]
    assert await together(list, ["a", "bc"], collate_fn=collate) == [1, 2]


@pytest.mark.parametrize("backend", ["torch", "jax"])
async def test_dtype_and_backend_reach_the_model_and_its_answers(backend):
    library = pytest.importorskip(backend)
    answers = await together(lambda batch: batch + 1, ROWS, backend=backend, dtype="float16")
    assert isinstance(answers[0], library.Tensor if backend == "torch" else library.Array)
    np.testing.assert_array_equal(np.array(plain(answers)), ROWS + 1)
    assert np.asarray(answers[0]).dtype == np.float16


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("backend", list(RIGS))
async def test_the_model_gets_its_batch_on_the_device(monkeypatch, backend, asynchronous):
    with simulated(monkeypatch) as simulator:
        gpu = RIGS[backend](simulator, monkeypatch)

        def model(batch):
            assert gpu.is_on_device(batch)
            if 13 in (rows := gpu.read(batch)):
                raise ValueError
            return rows

        async def awaited(batch):
            return model(batch)

        options = {"device": "cuda", "backend": backend, "max_batch_size": 4, "concurrency": 2}
        samples = [np.full(3, n, np.float32) for n in range(30)]
        answers = await together(awaited if asynchronous else model, samples, **options)
        assert type(answers.pop(13)) is ValueError
        assert plain(answers) == [[n] * 3 for n in range(30) if n != 13]
