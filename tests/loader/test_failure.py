"""Errors in user code, and reads that never end."""

import asyncio
import dataclasses
import traceback

import pytest

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import PATIENCE, Gate, chunks, failing, notes, plain


@pytest.mark.parametrize("kind", kinds.ALL)
def test_an_error_arrives_as_itself_after_the_earlier_batches(front, kind):
    loader = front.loader(kind(40, failing(25, KeyError, times=1)), 4)
    seen, error = front.until_error(loader, KeyError)
    assert seen == chunks(range(24), 4)
    assert type(error) is KeyError
    assert "fetch" in notes(error)
    assert "bad sample" in "".join(traceback.format_tb(error.__traceback__))
    assert loader.position == (0, 6)
    assert front.take(loader) == chunks(range(40), 4)


@pytest.mark.parametrize("kind", [*kinds.PER_SAMPLE, *kinds.STREAMS])
@pytest.mark.parametrize("place", ["read", "transform"])
@pytest.mark.parametrize(
    ("raised", "arrives"),
    [
        (IndexError, IndexError),
        (StopIteration, RuntimeError),
        (StopAsyncIteration, RuntimeError),
        (TimeoutError, TimeoutError),
        (SystemExit, SystemExit),
    ],
)
def test_an_error_never_looks_like_the_end_of_the_data(sync, kind, place, raised, arrives):
    bad = failing(5, raised)
    loader = (
        sync.loader(kind(9, bad), 2) if place == "read" else sync.loader(kind(9), 2, transform=bad)
    )
    seen, error = sync.until_error(loader, arrives)
    assert seen == [[0, 1], [2, 3]]
    assert "sample 5" in notes(error)


@pytest.mark.parametrize("role", ["collate_fn", "batch_transform"])
@pytest.mark.parametrize("num_workers", [0, None])
@pytest.mark.parametrize("raised", [StopIteration, StopAsyncIteration])
def test_a_stop_from_a_batch_function_is_a_runtime_error(front, role, num_workers, raised):
    def function(batch):
        return [failing(5, raised)(index) for index in plain(batch)]

    loader = front.loader(range(9), 2, num_workers=num_workers, **{role: function})
    seen, error = front.until_error(loader, RuntimeError)
    assert seen == [[0, 1], [2, 3]]
    assert isinstance(error.__cause__, raised)
    assert "collate" in notes(error)


@pytest.mark.parametrize("kind", [*kinds.PER_SAMPLE, *kinds.STREAMS, *kinds.RESUMABLE_STREAMS])
def test_a_cancellation_in_user_code_is_not_the_consumers(front, kind):
    loader = front.loader(kind(9, failing(5, asyncio.CancelledError)), 2)
    seen, error = front.until_error(loader, RuntimeError)
    assert seen == [[0, 1], [2, 3]]
    assert "sample 5" in notes(error)


@pytest.mark.parametrize("kind", kinds.PER_SAMPLE)
def test_the_note_names_the_index_and_not_the_position(sync, kind):
    loader = sync.loader(kind(100, failing(77, OSError)), 8, shuffle=True)
    assert "sample 77" in notes(sync.until_error(loader, OSError)[1])


def test_the_note_names_the_samples_file(front, tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text("1" if name != "b" else "one")
    dataset = al.datasets.FileDataset(sorted(tmp_path.iterdir()))
    _, error = front.until_error(front.loader(dataset, 3, transform=int), ValueError)
    assert "sample 1" in notes(error)
    assert "b.txt" in notes(error)


@pytest.mark.parametrize("kind", kinds.PER_SAMPLE)
def test_of_several_errors_the_earliest_arrives(front, kind):
    def read(index):
        if index >= 10:
            raise ValueError(index)
        return index

    seen, error = front.until_error(front.loader(kind(40, read), 4, num_workers=4), ValueError)
    assert (seen, error.args) == (chunks(range(8), 4), (10,))


def test_out_of_order_an_error_still_follows_the_earlier_batches(front):
    with Gate(0) as gate:

        def read(index):
            if index == 5:
                gate.opened.set()
                raise ValueError
            return gate(index)

        loader = front.loader(kinds.Indexed(12, read), 2, num_workers=3, in_order=False)
        seen, _ = front.until_error(loader, ValueError)
    assert [0, 1] in seen
    assert [2, 3] in seen


def test_an_error_in_a_batch_that_was_never_asked_for_is_not_raised(front):
    loader = front.loader(kinds.Indexed(9, failing(3, ValueError)), 2)
    assert front.take(loader, 1) == front.take(loader, 1) == [[0, 1]]


def test_an_iterator_that_failed_does_not_pretend_to_be_complete(front):
    batches = front.iter(front.loader(kinds.Indexed(9, failing(0, ValueError)), 2))
    with pytest.raises(ValueError, match="bad sample"):
        next(batches)
    with pytest.raises(al.LoaderError, match="error"):
        next(batches)


def test_an_immutable_error_arrives_too(sync):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        reason: str

    with pytest.raises(Frozen, match="bad sample"):
        list(sync.loader(kinds.Indexed(4, failing(1, Frozen)), 2))


def test_an_error_raised_again_keeps_one_note(sync):
    error = OSError("the disk is gone")

    def read(index):
        raise error

    loader = sync.loader(kinds.Indexed(50, read), 2)
    for _ in range(3):
        assert sync.until_error(loader, OSError) == ([], error)
    assert len(error.__notes__) == 1


@pytest.mark.parametrize("background", [False, True])
async def test_an_error_in_the_loop_body_leaves_async_with_as_itself(background):
    with pytest.raises(ValueError, match="in the body"):
        async with al.DataLoader(kinds.AsyncIndexed(50), background=background) as loader:
            async for _ in loader:
                raise ValueError("in the body")


def test_an_error_in_a_sampler_follows_the_earlier_batches(front):
    class Broken:
        def __iter__(self):
            yield from range(5)
            raise OSError("bad sampler")

    seen, error = front.until_error(front.loader(range(9), 2, sampler=Broken()), OSError)
    assert seen == [[0, 1], [2, 3]]
    assert "sampler" in notes(error)


@pytest.mark.parametrize("method", ["__iter__", "__aiter__"])
def test_a_stream_that_cannot_start_fails_the_first_batch(front, method):
    def refuse(self):
        raise ConnectionError("no such feed")

    seen, error = front.until_error(front.loader(type("Feed", (), {method: refuse})()), OSError)
    assert (seen, str(error)) == ([], "no such feed")


@pytest.mark.parametrize("kind", [*kinds.STREAMS, *kinds.RESUMABLE_STREAMS])
def test_an_error_on_a_batch_boundary_of_a_stream_spares_the_batch_before(front, kind):
    seen, error = front.until_error(front.loader(kind(9, failing(4, OSError)), 2), OSError)
    assert seen == [[0, 1], [2, 3]]
    assert "sample 4" in notes(error)


@pytest.mark.parametrize("dataset", [list(range(9)), al.datasets.ArrayDataset(range(9))], ids=type)
@pytest.mark.parametrize("index", [9, 2**70, 1.5])
def test_a_bad_index_from_a_sampler_is_named(sync, dataset, index):
    with pytest.raises((al.LoaderError, IndexError, TypeError)) as caught:
        list(sync.loader(dataset, 2, sampler=[0, 1, 2, index]))
    assert str(index) in str(caught.value) + notes(caught.value)


def test_an_empty_batch_from_a_batch_sampler_is_an_error(sync):
    seen, error = sync.until_error(sync.loader(range(9), batch_sampler=[[1], []]), al.LoaderError)
    assert seen == [[1]]
    assert "empty" in str(error)


def test_a_timeout_names_the_stuck_sample_and_consumes_nothing(front):
    with Gate(3) as gate:
        loader = front.loader(kinds.Indexed(8), 4, transform=gate, timeout=0.02)
        batches = front.iter(loader)
        with pytest.raises(TimeoutError):
            next(batches)
        assert gate.reached.wait(PATIENCE)
        with pytest.raises(TimeoutError, match=r"fetch.*sample 3") as caught:
            next(batches)
    assert isinstance(caught.value, al.LoaderError)
    assert loader.position == (0, 0)
    assert patiently(batches) == chunks(range(8), 4)


def patiently(batches):
    seen = []
    while True:
        try:
            for batch in batches:
                seen.append(batch.tolist())
            return seen
        except TimeoutError:
            pass


def test_a_timeout_names_a_stuck_coroutine(front):
    async def read(index):
        await (asyncio.Event().wait() if index == 2 else asyncio.sleep(0))

    batches = front.iter(front.loader(kinds.Awaiting(8, read), 4, timeout=0.02))
    for _ in range(100):  # the first timeouts may come before the read has begun
        with pytest.raises(TimeoutError) as caught:
            next(batches)
        if "at sample 2" in str(caught.value):
            break
    caught.match("fetch stage, at sample 2")


def test_a_timeout_of_zero_is_no_limit(front):
    async def read(index):
        await asyncio.sleep(0.005)
        return index

    assert front.take(front.loader(kinds.Awaiting(2, read), 2, timeout=0)) == [[0, 1]]


def test_ctrl_c_closes_the_iterator_and_keeps_the_place(sync):
    loader = sync.loader(kinds.Indexed(9, failing(4, KeyboardInterrupt, times=1)), 2, num_workers=0)
    batches = iter(loader)
    next(batches), next(batches)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    with pytest.raises(al.LoaderError, match="interrupted"):
        next(batches)
    loader.load_state_dict(loader.state_dict())
    assert sync.take(loader) == chunks(range(4, 9), 2)
