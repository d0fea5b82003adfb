"""A bad, cancelled or expired request harms no other."""

import asyncio
import dataclasses
import math
import threading
import time

import numpy as np
import pytest

import asyncloader as al
from tests.batcher.support import Model, busy, counts, double, outcomes, submit, together
from tests.loader.support import notes, soon


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int = 0


class Unprintable(Exception):
    def __str__(self):
        raise ValueError


def refusing(bad, kind=ValueError):
    def model(batch):
        if bad in batch:
            raise kind(bad)
        return batch * 2

    return model


async def test_callers_cancelled_in_the_queue_and_in_the_model_leave_the_rest_alone():
    async with al.Batcher(model := Model()) as batcher:
        model.gate.clear()
        calls = [asyncio.create_task(batcher(n)) for n in range(3)]
        await soon(lambda: model.batches)
        calls += [await submit(batcher, n) for n in (3, 4)]
        calls[1].cancel()
        calls[3].cancel()
        model.gate.set()
        assert (await outcomes(calls))[::2] == [0, 4, 8]
    assert model.batches == [[0, 1, 2], [4]]
    assert counts(batcher) == {"answered": 3, "cancelled": 2}


def test_a_call_cancelled_just_after_it_failed_is_counted_once(run):
    async def main():
        async with al.Batcher(refusing(1), isolate_errors=False) as batcher:

            async def first():
                try:
                    await batcher(0)
                finally:
                    second.cancel()

            calls = [asyncio.create_task(first()), second := asyncio.create_task(batcher(1))]
            assert list(map(type, await outcomes(calls))) == [ValueError, asyncio.CancelledError]
        assert counts(batcher) == {"failed": 2}

    run(main())


async def test_a_timeout_says_where_the_request_waited():
    async with al.Batcher(model := Model()) as batcher:
        with pytest.raises(TimeoutError, match="in the queue"):
            await batcher(1, timeout=0)
        model.gate.clear()
        with pytest.raises(TimeoutError, match="for the model"):
            await batcher(2, timeout=0.2)
        with pytest.raises(TimeoutError, match="in the queue"):
            await batcher(3, timeout=0.001)
        model.gate.set()
        assert await batcher(4, timeout=math.inf) == 8
    assert model.batches == [[2], [4]]


def test_a_timeout_never_comes_early(run):
    async def main():
        async with al.Batcher(model := Model()) as batcher, busy(batcher, model):
            for timeout in (0.0004, 0.0014, 0.0024) * 5:
                began = time.perf_counter()
                with pytest.raises(TimeoutError):
                    await batcher(1, timeout=timeout)
                assert time.perf_counter() - began >= timeout

    run(main())


@pytest.mark.parametrize(
    "options", [{"cost": len, "max_cost": 9}, {"key": len}, {"key": lambda text: text or []}]
)
async def test_a_failing_callback_fails_its_own_caller(options):
    first, second, third = await together(list, ["a", None, "b"], **options)
    assert (first, type(second), third) == ("a", TypeError, "b")


@pytest.mark.parametrize("name", ["priority", "timeout"])
@pytest.mark.parametrize("value", [math.nan, "1", True])
async def test_a_bad_argument_of_a_call_is_named(name, value):
    async with al.Batcher(double) as batcher:
        with pytest.raises(al.LoaderError, match=name):
            await batcher(1, **{name: value})
    assert counts(batcher) == {"failed": 1}


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(
    "kind", [ValueError, Frozen, StopIteration, SystemExit, asyncio.CancelledError]
)
async def test_a_failing_batch_is_split_until_the_bad_request_stands_alone(kind, asynchronous):
    model = Model(refusing(5, kind))

    async def awaited(batch):
        return model(batch)

    answers = await together(awaited if asynchronous else model, range(8))
    error = answers.pop(5)
    assert answers == [0, 2, 4, 6, 8, 12, 14]
    assert isinstance(error, Exception) and kind in (type(error), type(error.__cause__))
    assert list(map(len, model.batches)) == [8, 4, 4, 2, 1, 1, 2]


@pytest.mark.parametrize("kind", [ValueError, Frozen, Unprintable])
async def test_without_isolation_the_model_runs_once_and_all_share_its_error(kind):
    errors = await together(model := Model(refusing(1, kind)), range(3), isolate_errors=False)
    assert list(map(type, errors)) == [kind] * 3
    assert "in the model, on a batch of 3 requests" in notes(errors[0])
    assert model.batches == [[0, 1, 2]]


async def test_a_request_that_cannot_be_collated_is_isolated_even_so():
    answers = await together(double, [1, 300, 2], dtype="int8", isolate_errors=False)
    assert isinstance(answers.pop(1), OverflowError)
    assert answers == [2, 4]


async def test_a_models_own_timeout_finds_the_request_that_hangs():
    async def model(batch):
        async with asyncio.timeout(0.01):
            return await asyncio.Future() if 1 in batch else batch

    first, second, third = await together(model, range(3))
    assert (first, type(second), third) == (0, TimeoutError, 2)


@pytest.mark.filterwarnings("ignore:Requests of different")
@pytest.mark.parametrize("collate_fn", [None, al.collate.Pad()], ids=["stacked", "padded"])
async def test_an_answer_is_the_same_in_any_company(collate_fn):
    samples = [1, 2**53 + 1, 2**63, 2**70, -1, 0.5, True, None, "a", b"a", np.float32(1)]
    samples += [[1, 2], [1.5, 2], [], ["a"], [1, [2]], [1, None], (1, 2), (1.0, 2), (1,)]
    samples += [np.ones(2, kind) for kind in ("u1", "f4", ">f4", "f8", "O")] + [np.ones((2, 1))]
    samples += [{"a": 1, "b": 2}, {"b": 1, "a": 2}, {"a": 1.5, "b": 2}, {"a": None, "b": 2}]

    async def answers(size):
        options = {"max_batch_size": size, "collate_fn": collate_fn}
        found = await together(lambda batch: batch, samples * 2, **options)
        return list(map(repr, found))

    if collate_fn:
        samples = [s for s in samples if repr(s) != "[]"]  # it is padded, as asked
    assert await answers(64) == await answers(1)


async def test_numpy_strings_of_any_length_share_a_batch():
    assert await together(model := Model(list), np.array(["a", "bcd"])) == ["a", "bcd"]
    assert len(model.batches) == 1


async def test_a_thread_that_cannot_start_fails_the_waiters_and_not_the_batcher(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    async with al.Batcher(double, max_batch_size=1) as batcher:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            errors = await outcomes(map(batcher, range(2)))
        assert ["can't start new thread" in str(error) for error in errors] == [True, True]
        assert await batcher(2) == 4
    assert counts(batcher) == {"failed": 2, "answered": 1}
