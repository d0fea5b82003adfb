"""The process in which one contestant lives, so that none shares a heap or a GIL with another."""

import asyncio
import contextlib
import gc
import os
import selectors
import time
import traceback
import types

from .consumer import Tally

REHEARSAL_SAMPLES = 16


def serve(pipe, make_cases, settings, case_name, contestant_name, expected):
    """Load the data, then answer `(method, arguments)` requests until told to close."""
    os.setpgid(0, 0)  # lets the harness end a contestant together with its own workers
    os.dup2(2, 1)  # standard output is for the report
    try:
        case = next(c for c in make_cases(settings) if c.name == case_name)
        contestant = next(c for c in case.contestants if c.name == contestant_name)
        gc.freeze()  # or a full collection of the imported libraries shows as a stall
        selector = selectors.DefaultSelector()
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner:
            entry = Entry(case, contestant, expected, runner, selector)
            entry.rehearse()
            pipe.send((None, None))
            method = None
            while method != "close":
                method, arguments = pipe.recv()
                pipe.send((getattr(entry, method)(*arguments), None))
    except Exception as error:
        traceback.print_exc()
        pipe.send((None, f"{type(error).__name__}: {error}"))


class Entry:
    """A contestant's loader, kept from one round to the next as a training run keeps it."""

    def __init__(self, case, contestant, expected, runner, selector):
        self.case = case
        self.contestant = contestant
        self.expected = expected
        self.runner = runner
        self.selector = selector
        self.data = case.load(case.size_for(contestant))
        self.step = {"step_seconds": case.step_seconds, "step_computes": case.step_computes}
        self.loader = None

    def rehearse(self):
        """Run a tiny loader, so that imports on first use are not charged to the real one."""
        self.runner.run(self._probe(self.case.load(REHEARSAL_SAMPLES), Tally(thorough=True)))
        self.close()

    def probe(self):
        """Run an untimed first epoch. Return the time to its first batch and the worst stall."""
        tally = Tally(thorough=True, **self.step)
        with _watching(self.selector) as watch:
            first_batch_seconds = self.runner.run(self._probe(self.data, tally))
        tally.check(self.expected, self.contestant.shuffled)
        return first_batch_seconds, watch.longest

    def time(self, at_least_seconds):
        """Run whole epochs. Return samples a second, and the share of time spent in steps."""
        if self.loader is None:
            self.loader = self.contestant.open(self.data)
        samples = seconds = busy = since_first_batch = 0
        while not samples or seconds < at_least_seconds:
            tally = Tally(**self.step)
            if self.contestant.asynchronous:
                started, ended = self.runner.run(self._async_epoch(tally))
            else:
                started, ended = self._epoch(tally)
            tally.check(self.expected, self.contestant.shuffled)
            samples += tally.count
            seconds += ended - started
            busy += tally.busy_seconds
            since_first_batch += ended - tally.first_batch_at
        return samples / seconds, busy / since_first_batch

    def close(self):
        if self.contestant.asynchronous and hasattr(self.loader, "aclose"):
            self.runner.run(self.loader.aclose())
        elif hasattr(self.loader, "close"):
            self.loader.close()
        self.loader = None
        gc.collect()  # some peers end their workers only when collected

    def _epoch(self, tally):
        started = time.perf_counter()
        for batch in self.loader:
            tally.add(batch)
        return started, time.perf_counter()

    async def _async_epoch(self, tally):
        started = time.perf_counter()
        async for batch in self.loader:
            tally.add(batch)
        return started, time.perf_counter()

    async def _probe(self, data, tally):
        started = time.perf_counter()
        self.loader = self.contestant.open(data)
        if self.contestant.asynchronous:
            await self._async_epoch(tally)
        else:
            for batch in self.loader:
                tally.add(batch)
                await asyncio.sleep(0)
        return tally.first_batch_at - started


@contextlib.contextmanager
def _watching(selector):
    """Find the longest that the loop runs between one look at its sockets and the next."""
    watch = types.SimpleNamespace(longest=0.0)
    select, resumed = selector.select, time.perf_counter()

    def timed_select(timeout=None):
        nonlocal resumed
        watch.longest = max(watch.longest, time.perf_counter() - resumed)
        events = select(timeout)
        resumed = time.perf_counter()
        return events

    selector.select = timed_select
    try:
        yield watch
    finally:
        del selector.select
