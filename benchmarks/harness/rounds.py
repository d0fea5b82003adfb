"""Runs a case: one probe of each contestant, then timed rounds in which they take turns."""

import contextlib
import multiprocessing
import os
import signal
import time

import psutil

from . import memory, worker
from .case import OURS, Result
from .consumer import Tally

ROUND_SECONDS = 0.25
PATIENCE_SECONDS = 120
SAMPLING_SECONDS = 0.01

_context = multiprocessing.get_context("forkserver")


class ContestantFailed(Exception):
    """A contestant raised, died, hung or gave the wrong output."""


def preload(modules):
    """Import `modules` once, in the process from which every contestant is forked."""
    _context.set_forkserver_preload([worker.__name__, *modules])


def run_case(make_cases, settings, case, contestants, rounds):
    """Return a `Result` for each contestant's name. One that fails does not stop the others."""
    results = {c.name: Result(case.size_for(c)) for c in contestants}
    expected = {size: _expected(case, size) for size in {r.samples for r in results.values()}}
    remotes = {}

    def take_turn(contestant, probing):
        name, result = contestant.name, results[contestant.name]
        if name not in remotes:
            remotes[name] = Remote(make_cases, settings, case.name, name, expected[result.samples])
            remotes[name].reply()
        remote = remotes[name]
        if case.chill:
            case.chill(result.samples)
        if probing:
            remote.probe(result)
        else:
            rate, busy = remote.call("time", 0 if case.chill else ROUND_SECONDS)
            result.rates.append(rate)
            result.busy_shares.append(busy)
        # The pages that a live process has mapped cannot be dropped from the page cache.
        if case.chill or len(result.rates) == rounds:
            close(name)

    def close(name):
        remotes[name].call("close")
        remotes.pop(name).end(grace=1)

    def is_outrun(name):
        leader = max(result.rate for result in results.values() if result.rates)
        return name != OURS and max(results[name].rates) < case.drop_below * leader

    try:
        for number in range(rounds + 1):
            for contestant in contestants[:: -1 if number % 2 else 1]:
                result = results[contestant.name]
                if result.error or len(result.rates) < number - 1:
                    continue
                try:
                    if not (result.rates and is_outrun(contestant.name)):
                        take_turn(contestant, probing=number == 0)
                    elif contestant.name in remotes:
                        close(contestant.name)
                except ContestantFailed as failure:
                    result.error = str(failure)
                    remotes.pop(contestant.name).end()
    finally:
        for remote in remotes.values():
            remote.end()
    return results


def _expected(case, size):
    tally = Tally(thorough=True, tolerance=case.tolerance)
    for batch in case.reference(case.load(size)):
        tally.add(batch)
    return tally


class Remote:
    """The harness's end of a `worker.serve` process."""

    def __init__(self, *arguments):
        self.pipe, far_end = _context.Pipe()
        self.process = _context.Process(target=worker.serve, args=(far_end, *arguments))
        self.process.start()
        far_end.close()

    def call(self, method, *arguments):
        self.pipe.send((method, arguments))
        return self.reply()

    def reply(self, patience=PATIENCE_SECONDS):
        if not self.pipe.poll(patience):
            raise ContestantFailed(f"no answer in {PATIENCE_SECONDS} seconds")
        try:
            value, error = self.pipe.recv()
        except EOFError:
            raise ContestantFailed("its process died") from None
        if error:
            raise ContestantFailed(error)
        return value

    def probe(self, result):
        before = peak = memory.tree_bytes(self.process.pid)
        deadline = time.monotonic() + PATIENCE_SECONDS
        self.pipe.send(("probe", ()))
        answered = False
        while not answered and time.monotonic() < deadline:
            answered = self.pipe.poll(SAMPLING_SECONDS)
            with contextlib.suppress(OSError, psutil.NoSuchProcess):  # reply() reports a death
                peak = max(peak, memory.tree_bytes(self.process.pid))
        result.first_batch_seconds, result.worst_stall_seconds = self.reply(patience=0)
        result.peak_bytes = peak - before

    def end(self, grace=0):
        self.process.join(grace)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()  # it may not have made its group yet
        self.process.join()
        self.pipe.close()
