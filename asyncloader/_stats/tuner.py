"""Adjusting widths and credits while runs go on. They change timing, and never a batch.

A segment's width is its number of workers. The credits are how many jobs may be in flight.

While the consumer waits, the fullest segment is made twice as wide, or half as wide if its threads
only compete for the GIL. If none is full, a slow job is holding up the rest, and the credits are
doubled. Each change is a trial: unless the rate rises it is undone, and then rests for longer
each time. More coroutines are also kept if their calls are hardly slower than before: that shows
room at the other end even where slow calls, or the end of an epoch, blur the rate.
Coroutines have far to go, so on a quiet loop they grow fourfold until that gains too little.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from asyncloader._engine.chain import StageChain
from asyncloader._engine.counters import Counters
from asyncloader._engine.job import Job
from asyncloader._engine.plan import Segment

MAX_BYTES = 256 << 20  # of the batches in flight, beyond which no credit is added
MAX_CREDITS = 128

_FULL = 0.7  # the occupancy from which a segment counts as the limit
_FULL_ASYNC = 0.5  # an idle coroutine costs nothing, so they are added sooner
_LOOP_BUSY = 0.85  # the share of a core from which an event loop can do no more
_WINDOW = 0.06  # seconds over which a rate is taken, at least
_LUMPY_WINDOW = 2.0
_WINDOW_JOBS = 8
_STARVED = 0.04  # share of its time that the consumer must wait for anything to be tried
_GAIN, _CREDIT_GAIN, _CAPACITY_GAIN = 1.1, 1.05, 1.3
_FIRST_REST, _LONGEST_REST = 8, 512  # windows
_LEAP = 4
_CREDITS = -1  # as a knob; the others are segments, by their first step


@dataclass(frozen=True)
class Setting:
    widths: Mapping[int, int]  # of the tunable segments, by their first step
    credits: int
    spare: int = 0  # credits beyond those that keep the widths busy


class Limits(NamedTuple):
    widths: Mapping[int, int]  # the greatest, of each segment that may be tuned
    cores: int
    # Credits that keep these segments busy. None if the user chose the credits.
    needed: Callable[[Sequence[Segment]], int] | None
    weigh: Callable[[Job[Any]], int | None]  # a finished job's bytes, if they can be told
    lumpy: bool = False  # a few jobs do the work of many, so a short window's rate is chance


class _CounterSnapshot(NamedTuple):
    seconds: float
    starved: float
    items: int
    wall: float
    cpu: float
    occupied: tuple[float, ...]
    calls: tuple[int, ...]


class _Throughput(NamedTuple):
    rate: float
    fill: float  # of the fullest segment
    capacity: Mapping[int, float]  # calls a second of each async segment, were it always full


class _Trial(NamedTuple):
    move: tuple[int, bool]  # the knob, and whether it went up
    before: Setting
    pace: _Throughput
    leapt: bool  # the width more than doubled

    def helped(self, now: _Throughput) -> bool:
        knob, then = self.move[0], self.pace
        if knob == _CREDITS:
            # Credits only help by keeping workers busier, and the rate alone also moves with noise.
            return now.rate >= _CREDIT_GAIN * then.rate and now.fill >= _CREDIT_GAIN * then.fill
        roomy = now.capacity.get(knob, 0) >= _CAPACITY_GAIN * then.capacity.get(knob, math.inf)
        return roomy or now.rate >= (_CAPACITY_GAIN if self.leapt else _GAIN) * then.rate


class Tuner:
    """Outlives the runs of one plan. Only the consumer calls it."""

    def __init__(
        self, segments: Sequence[Segment], credits: int, limits: Limits, counters: Counters
    ) -> None:
        self._segments = segments
        self._limits = limits
        self._counters = counters
        self._default_credits = credits
        self._window = _LUMPY_WINDOW if limits.lumpy else _WINDOW
        widths = {s.first: s.width for s in segments if s.first in limits.widths}
        self.setting = Setting(widths, credits)
        self._utilizations = [counters.utilization(segment) for segment in segments]
        self._opened: _CounterSnapshot | None = None
        self._due = 2  # jobs until the next look; the first ones pay for starting up
        self._trial: _Trial | None = None
        self._windows = 0
        self._rests: dict[tuple[int, bool], tuple[int, int]] = {}  # until which window; how long
        self._heaviest: int | None = 1
        self._leaping = {s.first for s in segments if s.runs_on == "async"}

    def segments(self, setting: Setting | None = None) -> list[Segment]:
        """The plan as it is tuned."""
        widths = (setting or self.setting).widths
        return [replace(s, width=widths.get(s.first, s.width)) for s in self._segments]

    def tune(self, job: Job[Any], chain: StageChain) -> None:
        """The prefetcher's callback for each job."""
        if self.observe(job):
            self.apply(chain)

    def apply(self, chain: StageChain) -> None:
        chain.resize(self.setting.credits, self.setting.widths)

    def observe(self, job: Job[Any]) -> bool:
        """Note a job that is about to be delivered. True if `setting` has changed."""
        self._due -= 1
        if self._due > 0:
            return False
        counters, opened, before = self._counters, self._opened, self.setting
        # Jobs end in bursts as large as the credits, so a window spans several.
        self._due = max(_WINDOW_JOBS, 2 * before.credits)
        seconds = counters.consumer_busy + counters.consumer_waited
        if opened and seconds < opened.seconds + self._window:
            return False
        self._opened = now = self._read()
        if opened is None:
            return False
        self._windows += 1
        self._decide(opened, now, job)
        if self.setting is before:
            return False
        self._opened, self._due = None, max(before.credits, self.setting.credits)
        return True

    def _read(self) -> _CounterSnapshot:
        counters = self._counters
        seconds = counters.consumer_busy + counters.consumer_waited
        occupied = tuple(sum(utilization.occupied) for utilization in self._utilizations)
        calls = tuple(utilization.calls for utilization in self._utilizations)
        clock = counters.clock()
        return _CounterSnapshot(seconds, counters.starved, counters.items, *clock, occupied, calls)

    def _decide(self, opened: _CounterSnapshot, now: _CounterSnapshot, job: Job[Any]) -> None:
        seconds = now.seconds - opened.seconds
        fills = [(b - a) / seconds for a, b in zip(opened.occupied, now.occupied, strict=True)]
        capacity = {
            segment.first: (b - a) / (fill * seconds)
            for segment, a, b, fill in zip(
                self._segments, opened.calls, now.calls, fills, strict=True
            )
            if b > a and fill
        }
        pace = _Throughput((now.items - opened.items) / seconds, max(fills), capacity)
        if trial := self._trial:
            self._trial = None
            if not trial.helped(pace):
                self._undo(trial)
                return
        if now.starved - opened.starved < _STARVED * seconds:
            return
        cores = (now.cpu - opened.cpu) / max(now.wall - opened.wall, _WINDOW)
        for move in self._moves(fills, cores):
            if self._rests.get(move, (0, 0))[0] > self._windows:
                continue
            knob, old = move[0], self.setting
            may_leap = knob in self._leaping and 2 * cores < _LOOP_BUSY
            leap = self._after(move, job, _LEAP) if may_leap else None
            if new := leap or self._after(move, job, 2):
                leapt = new.widths.get(knob, 0) > 2 * old.widths.get(knob, 0)
                self._trial, self.setting = _Trial(move, old, pace, leapt), new
                return

    def _undo(self, trial: _Trial) -> None:
        self.setting = trial.before
        self._leaping.discard(trial.move[0])
        if not trial.leapt:
            _, rest = self._rests.get(trial.move, (0, _FIRST_REST))
            self._rests[trial.move] = self._windows + rest, min(_LONGEST_REST, 4 * rest)

    def _moves(self, fills: list[float], cores: float) -> list[tuple[int, bool]]:
        """What might help, given each segment's occupancy and the cores in use. Likeliest first."""
        fullest = self._segments[fills.index(max(fills))]
        # Of a few cores, a part of one is always lost in handing over the GIL.
        total = self._limits.cores
        idle_core = cores < min(0.85 * total, max(total - 0.75, 0.5))
        credits = [(_CREDITS, True)] * (idle_core and max(fills) < 0.95)
        wider, narrower = (fullest.first, True), (fullest.first, False)
        tunable = fullest.first in self.setting.widths
        if tunable and fullest.runs_on == "async":
            return [wider] * (cores < _LOOP_BUSY and max(fills) >= _FULL_ASYNC) + credits
        if max(fills) < _FULL:
            return credits
        if not tunable:
            return []
        return [wider] * idle_core + [narrower] * (0.6 < cores < 1.4) + credits

    def _after(self, move: tuple[int, bool], job: Job[Any], growth: int) -> Setting | None:
        """The setting after a move, or None if a limit forbids it."""
        (knob, up), old, limits = move, self.setting, self._limits
        if knob == _CREDITS:
            new = replace(old, spare=old.spare + old.credits)
        else:
            width = old.widths[knob]
            width = min(growth * width, limits.widths[knob]) if up else width // 2
            if width in (0, old.widths[knob]):
                return None
            # A slow job is overtaken by as many more as there are more workers.
            spare = old.spare * width // old.widths[knob]
            new = replace(old, widths={**old.widths, knob: width}, spare=spare)
        if limits.needed is None:
            return None if knob == _CREDITS else new
        needed = limits.needed(self.segments(new))
        credits = min(needed + new.spare, self._most_credits(job))
        if credits <= old.credits if knob == _CREDITS else credits < needed:
            return None
        return replace(new, credits=credits, spare=max(0, credits - needed))

    def _most_credits(self, job: Job[Any]) -> int:
        weight = self._limits.weigh(job)
        if weight is None or self._heaviest is None:
            self._heaviest = None
            return 2 * self._default_credits
        self._heaviest = max(self._heaviest, weight)
        return max(self._default_credits, min(MAX_CREDITS, MAX_BYTES // self._heaviest))
