"""The soak: rounds on each executor in turn, until the time is up."""

import argparse
import asyncio
import contextlib
import itertools
import logging
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from random import Random, SystemRandom

import uvloop

from tests.soak import leaks
from tests.soak.batcher import BatcherRound
from tests.soak.checker import Failure
from tests.soak.pipeline_round import PipelineRound
from tests.soak.rounds import Round
from tests.soak.scenario import EXECUTORS, REMOTE, Scenario
from tests.workers.ray.local import local_ray

# Rounds of other classes than the loader, which `--executors` also names. Each is made from a
# `Random`, and has `play`, `tally`, `uvloop` and a `str`.
_OTHERS = {"batcher": BatcherRound, "pipeline": PipelineRound}
_RESIDENTS = 2  # loaders for each executor that last for the whole run
_REPORT_EVERY = 60  # seconds


def main(arguments=None, *, on_round=lambda: None):
    """The exit code."""
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=SystemRandom().randrange(10**6))
    names = [*EXECUTORS, *_OTHERS]
    parser.add_argument("--executors", nargs="+", choices=names, default=names)
    parser.add_argument("--round", type=int, help="repeat only this round, and look for no leaks")
    options = parser.parse_args(arguments)
    print(f"Seed {options.seed}: {', '.join(options.executors)}", flush=True)
    soak = Soak(options.seed, on_round)
    try:
        soak.run(options.executors, 60 * options.minutes, options.round)
    except Exception as error:
        if not isinstance(error, Failure) or error.__cause__:
            traceback.print_exception(error)
        soak.report()
        print(f"FAILED: {error if isinstance(error, Failure) else repr(error)}")
        print(soak.context or f'Replay: make soak ARGS="--seed {options.seed}"')
        return 1
    soak.report()
    flat = "" if options.round is not None else ", and nothing grew"
    print(f"Passed: no wrong, lost or repeated sample{flat}.")
    return 0


class Soak:
    def __init__(self, seed, on_round):
        self.context = ""  # of the round in progress
        self._seed = seed
        self._on_round = on_round
        self._tallies = {}
        self._trends = {}
        self._residents = {}
        self._resident_pids = set()
        self._complaints = []
        self._slow_closes = 0

    def run(self, executors, seconds, only):
        before = set(threading.enumerate())
        with contextlib.ExitStack() as stack:
            if "ray" in executors:
                stack.enter_context(local_ray(cpus=2 * (_RESIDENTS + 2)))
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(self._listening())
            self._closing = stack.enter_context(contextlib.ExitStack())
            self._cycle(executors, seconds, only)
            self._closing.close()
            self._check_complaints()
        for thread in set(threading.enumerate()) - before:
            if thread.name.startswith("asyncloader"):
                thread.join(10)
                if thread.is_alive():
                    raise Failure(f"leak: thread {thread.name} outlived its loader")

    def report(self):
        for executor, tally in self._tallies.items():
            print(f"{executor}: " + ", ".join(f"{n:,} {what}" for what, n in sorted(tally.items())))
        if self._slow_closes:
            print(f"Closing cut a call short {self._slow_closes} times.")
        for name, medians in self._trends.items():
            print(f"{name}, by thirds of the run: " + ", ".join(f"{m:.0f}" for m in medians))

    def _cycle(self, executors, seconds, only):
        began, watch, reported = time.monotonic(), leaks.LeakCheck(), 0
        numbers = {executor: itertools.count() for executor in executors}
        for cycle in itertools.count(1):
            for executor in executors:
                for _ in range(2 if executor in (*REMOTE, *_OTHERS) else 2 * _RESIDENTS):
                    self._play(executor, next(numbers[executor]) if only is None else only)
            if only is None:
                watch.read(self._resident_pids)
            elapsed = time.monotonic() - began
            if elapsed >= seconds and (only is not None or cycle >= leaks.MINIMUM):
                break
            if elapsed // _REPORT_EVERY > reported:
                reported = elapsed // _REPORT_EVERY
                total = sum(self._tallies.values(), Counter())
                print(f"{elapsed:.0f} s: {total['rounds']:,} rounds", flush=True)
        if only is None:
            self._trends = watch.trends()
            watch.check()

    def _play(self, executor, number):
        self._on_round()
        random = Random(f"{self._seed} {executor} {number} moves")
        if executor in _OTHERS:
            game, resident = _OTHERS[executor](random), False
        else:
            game, resident = self._loader_round(executor, number, random)
        try:
            factory = uvloop.new_event_loop if game.uvloop else None
            with asyncio.Runner(loop_factory=factory) as runner:
                runner.get_loop().set_exception_handler(lambda _, about: self._complain(about))
                runner.run(game.play())
            self._check_complaints()
        except Exception:
            self.context = (
                f"uvloop={game.uvloop}, {game}\n"
                f'Replay: make soak ARGS="--seed {self._seed} --executors {executor} '
                f'--round {number} --minutes 1"'
            )
            raise
        self._tallies.setdefault(executor, Counter()).update(game.tally, rounds=1)
        if resident:
            self._resident_pids |= game.pids

    def _loader_round(self, executor, number, random):
        """Even rounds have a loader of their own, and odd ones use a resident."""
        name = f"{executor}-resident-{number // 2 % _RESIDENTS}" if number % 2 else ""
        scenario = Scenario.draw(executor, Random(f"{self._seed} {executor} {name or number}"))
        folder = self._folder / (name or executor)
        folder.mkdir(exist_ok=True)
        if name and name not in self._residents:
            self._residents[name] = self._closing.enter_context(scenario.loader(folder))
        return Round(scenario, random, folder, self._residents.get(name)), bool(name)

    @contextlib.contextmanager
    def _listening(self):
        """Hear of warnings, and of errors that nobody could catch."""
        hooks, log = (sys.unraisablehook, threading.excepthook), logging.getLogger("asyncloader")
        sys.unraisablehook = threading.excepthook = self._complain
        disabled, log.disabled = log.disabled, True  # it reports each skipped sample
        try:
            with warnings.catch_warnings(action="always"):
                warnings.showwarning = lambda message, *_: self._complain(message)
                yield
        finally:
            (sys.unraisablehook, threading.excepthook), log.disabled = hooks, disabled

    def _complain(self, about):
        # On a busy machine a call can outlast the grace of `close`. A real hang shows elsewhere.
        if isinstance(about, RuntimeWarning) and "still running after" in str(about):
            self._slow_closes += 1
        else:
            self._complaints.append(repr(about))

    def _check_complaints(self):
        if self._complaints:
            raise Failure(f"in the background: {self._complaints[0]}")
