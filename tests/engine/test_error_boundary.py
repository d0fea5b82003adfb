"""Whatever user code raises, and wherever Ctrl-C strikes, an error arrives and work can go on."""

import asyncio
import errno
import functools
import inspect
import sys

import numpy as np
import pytest

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import PATIENCE, flat, plain, saved


class Forwarding(Exception):
    """As the errors of some HTTP clients, it looks up unknown names in its body."""

    def __getattr__(self, name):
        return {}[name]


class Frozen(Exception):
    def __setattr__(self, name, value):
        raise AttributeError(name)


class Unprintable(Exception):
    def __str__(self):
        raise ValueError("no text")


class OddNotes(Exception):
    __notes__ = property(lambda self: 1 / 0)


class Falsy(Exception):
    def __len__(self):
        return 0


class Fatal(BaseException):
    pass


ODD = [Forwarding, Frozen, Unprintable, OddNotes, Falsy]
ERRORS = [*ODD, Fatal, GeneratorExit, StopIteration, StopAsyncIteration, asyncio.CancelledError]


def raising_once(kind, awaited=False):
    errors = [kind()]

    def function(value):
        if errors and np.ravel(value)[0] == 2:
            raise errors.pop()
        return value

    async def function_async(value):
        return function(value)

    return function_async if awaited else function


def outcome(items):
    """What came before an error, and the types of that error and its cause.

    Pytest itself cannot show some of these errors, so none may reach it.
    """
    seen = []
    try:
        for item in items:
            seen.append(plain(item))
    except BaseException as error:
        return seen, (type(error), type(error.__cause__))
    return seen, ()


@pytest.mark.parametrize("place", ["transform", "async transform", "stream", "async stream"])
@pytest.mark.parametrize("kind", ERRORS)
def test_a_loader_delivers_the_error_and_runs_again(front, kind, place):
    function = raising_once(kind, place == "async transform")
    if "stream" in place:
        stream = (kinds.AsyncStream if "async" in place else kinds.Stream)(4, function)
        loader = front.loader(stream, timeout=PATIENCE)
    else:
        loader = front.loader(range(4), transform=function, timeout=PATIENCE)
    seen, types = outcome(front.iter(loader))
    assert seen == [[0], [1]] and kind in types
    assert flat(front.take(loader)) == [0, 1, 2, 3]


@pytest.mark.parametrize("place", ["map", "async map", "stream", "async stream"])
@pytest.mark.parametrize("kind", ERRORS)
def test_a_pipeline_delivers_the_error_and_runs_again(kind, place):
    function = raising_once(kind, place == "async map")
    if "stream" in place:
        pipeline = al.Pipeline(
            (kinds.AsyncStream if "async" in place else kinds.Stream)(4, function)
        )
    else:
        pipeline = al.Pipeline(range(4)).map(function)
    with pipeline.batch(1) as batches:
        seen, types = outcome(batches)
        assert seen == [[0], [1]] and kind in types
        assert flat(map(plain, batches)) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", ODD)
def test_an_odd_error_is_skipped(sync, kind):
    loader = sync.loader(range(4), transform=raising_once(kind), on_error=al.Skip())
    assert outcome(loader) == ([[0], [1], [3]], ())
    with al.Pipeline(range(4)).map(raising_once(kind), on_error=al.Skip()) as pipeline:
        assert outcome(pipeline) == ([0, 1, 3], ())


def test_odd_errors_come_back_from_a_worker_process(sync):
    loader = sync.loader(kinds.Indexed(1), executor="process", num_workers=1)
    for kind in ERRORS:
        loader.dataset.read = functools.partial(throw, kind)
        assert kind in outcome(loader)[1]


def throw(kind, _):
    raise kind


@pytest.mark.parametrize("isolate_errors", [False, True])
@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("kind", ERRORS)
async def test_a_batcher_answers_with_the_error_and_goes_on(kind, awaited, isolate_errors):
    def model(batch):
        if batch[0] == 2:
            raise kind
        return batch

    async def model_async(batch):
        return model(batch)

    async def call(number):
        try:
            return await batcher(number, timeout=PATIENCE)
        except Exception as error:
            return kind in (
                type(error),
                type(cause := error.__cause__),
                cause and type(cause.__cause__),
            )

    batcher = al.Batcher(model_async if awaited else model, isolate_errors=isolate_errors)
    async with batcher:
        assert await asyncio.gather(call(2), call(2)) == [True, True]
        assert await call(3) == 3


async def test_a_request_that_holds_itself_is_refused_alone():
    request = {}
    request["previous"] = request["next"] = request
    async with al.Batcher(lambda batch: batch) as batcher:
        refused, answer = await asyncio.gather(batcher(request), batcher(3), return_exceptions=True)
    assert isinstance(refused, al.errors.DataError) and "holds itself" in str(refused)
    assert answer == 3


def wrapped(cause):
    error = ValueError("cannot decode")
    error.__context__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EMFILE, "Too many open files"),
        OSError(errno.ENOSPC, "full"),
        OSError("Unable to open file: Too many open files"),
        RuntimeError("can't start new thread"),
        wrapped(OSError(errno.ENFILE, "")),
        wrapped(MemoryError()),
        ExceptionGroup("reads", [ModuleNotFoundError("No module named 'av'")]),
    ],
    ids=repr,
)
def test_a_fault_of_the_machine_is_not_skipped(sync, error):
    loader = sync.loader(range(4), transform=raising_once(lambda: error), on_error=al.Skip())
    assert sync.until_error(loader, type(error)) == ([[0], [1]], error)
    assert not loader.stats().skipped
    with al.Pipeline(range(4)).map(raising_once(lambda: error), on_error=al.Skip()) as pipeline:
        assert sync.until_error(pipeline, type(error)) == ([0, 1], error)


def test_a_fallback_that_fails_after_a_failed_import_is_skipped(sync):
    bad = raising_once(lambda: wrapped(ImportError()))
    assert sync.take(sync.loader(range(4), transform=bad, on_error=al.Skip())) == [[0], [1], [3]]


def test_a_huge_prefetch_costs_only_what_is_loaded(front):
    for dataset in (range(100), np.arange(100), kinds.Stream(100)):
        assert flat(front.take(front.loader(dataset, 10, prefetch=10**9))) == list(range(100))


def test_a_batch_larger_than_the_memory_is_refused(sync):
    with pytest.raises(al.errors.OptionError, match="batch_size is 1,000,000,000,000, but"):
        al.DataLoader(range(10**13), 10**12)
    with pytest.raises(al.errors.OptionError, match="hold at most"):
        sync.run(sync.loader(range(10**13)).peek(10**12))
    assert sync.take(sync.loader(range(3), 10**12)) == [[0, 1, 2]]


class CtrlC:
    """Raises `KeyboardInterrupt` at the first call not yet tried. Python runs handlers at calls."""

    def __init__(self):
        self.tried = set()
        self.seen = []

    def __call__(self, frame, event, _):
        code = frame.f_code
        if event not in ("call", "c_return") or "asyncloader/_" not in code.co_filename:
            return
        place = (code, frame.f_lasti, len(self.seen) == 2)
        # A generator that is being closed would swallow the error.
        if place not in self.tried and not code.co_flags & inspect.CO_GENERATOR:
            self.tried.add(place)
            raise KeyboardInterrupt


async def same_async(item):
    return item


INTERRUPTED = {
    "bundles": lambda: al.DataLoader(np.arange(6), 2),
    "threads": lambda: al.DataLoader(kinds.Indexed(6), 2),
    "async stream": lambda: al.DataLoader(kinds.AsyncResumableStream(6), 2),
    "pipeline": lambda: al.Pipeline(al.DataLoader(np.arange(6), 2)).map(lambda batch: batch),
    "batches": lambda: al.Pipeline(range(6)).map(same_async).batch(2),
}


@pytest.mark.parametrize("name", INTERRUPTED)
def test_ctrl_c_at_any_call_loses_no_batch_and_leaves_the_engine_usable(name, no_collector):
    ctrl_c = CtrlC()
    while len(ctrl_c.seen) < 3:
        with INTERRUPTED[name]() as source:
            seen = ctrl_c.seen = []
            iterator = iter(source)
            try:
                sys.setprofile(ctrl_c)
                while len(seen) < 3:
                    seen += [next(iterator)]
            except KeyboardInterrupt:
                source.load_state_dict(saved(source))
                assert flat(map(plain, [*seen, *source])) == list(range(6))
            finally:
                sys.setprofile(None)
    assert len(ctrl_c.tried) > 100
