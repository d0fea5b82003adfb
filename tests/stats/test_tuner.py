"""The tuner against a model of a stage, on a clock of the model's own."""

import itertools

import pytest

from asyncloader._engine.counters import Counters
from asyncloader._engine.job import Job, Step
from asyncloader._engine.plan import plan
from asyncloader._stats import tuner as tuning
from asyncloader._stats.tuner import Limits, Tuner


class ModelCounters(Counters):
    cpu = 0.0

    def clock(self):
        return self.consumer_busy + self.consumer_waited, self.cpu


def settings(
    model, *, runs_on="threads", width=2, step=0.0, jobs=20_000, weight=1, fixed=False, **limits
):
    """Each job's setting. `model(width, credits)` gives seconds a job, occupancy and cores used."""
    segments, counters = plan([Step("fetch", id, runs_on, width)], 1), ModelCounters()
    needed = None if fixed else lambda segments: segments[0].width + 1
    limits = Limits({0: 64}, 8, needed, lambda _: weight)._replace(**limits)
    tuner = Tuner(segments, width + 1, limits, counters)
    history = []
    for number in range(jobs):
        history.append((tuner.setting.widths[0], tuner.setting.credits))
        seconds, occupancy, cores = model(*history[-1])
        counters.items += 1
        counters.consumer_busy += step
        counters.consumer_waited += max(0.0, seconds - step)
        counters.starved = counters.consumer_waited
        counters.cpu += cores * seconds
        counters.utilization(segments[0]).occupied[0] += occupancy * seconds
        counters.utilization(segments[0]).calls += runs_on == "async"
        tuner.observe(Job(number, None))
    return history


def usual(history):
    """The setting of nearly all of the later jobs."""
    later = history[len(history) // 2 :]
    setting = max(set(later), key=later.count)
    assert later.count(setting) > 0.95 * len(later)
    return setting


def waits(width, _):
    return 0.1 / width, 1.0, 0.01


@pytest.mark.parametrize("runs_on", ["threads", "async"])
def test_reads_that_wait_are_widened_to_the_limit(runs_on):
    assert usual(settings(waits, runs_on=runs_on)) == (64, 65)


@pytest.mark.parametrize("runs_on", ["threads", "async"])
def test_widening_stops_where_the_server_is_full(runs_on):
    assert usual(settings(lambda width, _: waits(min(width, 8), _), runs_on=runs_on)) == (8, 9)


def test_coroutines_grow_fourfold_until_that_gains_too_little():
    history = settings(lambda width, _: waits(min(width, 10), _), runs_on="async", jobs=1000)
    widths = [width for width, _ in itertools.groupby(width for width, _ in history)]
    assert widths[:7] == [2, 8, 32, 8, 16, 32, 16]


def test_coroutines_only_double_on_a_loop_that_is_half_busy():
    history = settings(lambda width, _: (0.1 / width, 1.0, 0.5), runs_on="async", jobs=1000)
    assert sorted({width for width, _ in history}) == [2, 4, 8, 16, 32, 64]


def test_coroutines_still_double_where_memory_forbids_more():
    assert usual(settings(waits, runs_on="async", weight=tuning.MAX_BYTES // 20)) == (16, 17)


def overtaken(width, credits):
    """Calls take 0.1 s, and it takes six credits a worker to get past the slow ones."""
    busy = min(width, credits / 6)
    return 0.1 / busy, busy / width, 0.01


@pytest.mark.parametrize("runs_on", ["threads", "async"])
def test_credits_keep_up_with_the_workers_behind_slow_calls(runs_on):
    history = settings(overtaken, runs_on=runs_on, jobs=1000)
    assert history[-1][0] >= 16
    for (width, credits), (wider, more) in itertools.pairwise(history):
        if wider > width:
            assert more >= min(2 * credits - 1, tuning.MAX_CREDITS)


def test_widening_stops_when_the_consumer_is_fed():
    assert max(settings(waits, step=0.01)) == (16, 17)


def test_threads_that_fight_for_the_gil_are_thinned_out():
    assert usual(settings(lambda width, _: (0.01 * width**0.3, 1.0, 1.0), width=8))[0] == 1


def test_busy_cores_get_no_more_threads():
    assert set(settings(lambda *_: (0.01, 1.0, 8.0), width=8)) == {(8, 9)}


def test_two_cores_are_busy_when_one_and_a_half_are():
    assert set(settings(lambda *_: (0.01, 0.9, 1.5), cores=2)) == {(2, 3)}


@pytest.mark.parametrize("lumpy", [True, False])
def test_blocks_that_are_decoded_in_bursts_need_long_windows(lumpy):
    seconds = itertools.cycle([0.05] * 4 + [0.002] * 67)
    history = settings(lambda *_: (next(seconds), 1.0, 2.0), lumpy=lumpy)
    assert (max(history)[0] <= 4) == lumpy  # 4 is a trial, which is undone


def slow_tail(_, credits):
    return 1 / credits, credits / 200, 0.01


def test_idle_workers_get_more_credits():
    assert usual(settings(slow_tail)) == (2, tuning.MAX_CREDITS)


def test_a_machine_whose_speed_drifts_earns_no_credits():
    speeds = itertools.cycle([0.01] * 37 + [0.005] * 53)
    assert usual(settings(lambda *_: (next(speeds), 0.3, 0.01))) == (2, 3)


@pytest.mark.parametrize("model", [waits, slow_tail])
@pytest.mark.parametrize(
    ("weight", "most"), [(tuning.MAX_BYTES // 20, 20), (2 * tuning.MAX_BYTES, 3), (None, 6)]
)
def test_credits_stay_within_the_memory_bound(model, weight, most):
    history = settings(model, weight=weight)
    assert most // 2 < max(credits for _, credits in history) <= most
    assert all(width < credits for width, credits in history)


@pytest.mark.parametrize("model", [waits, slow_tail])
def test_the_users_prefetch_is_kept(model):
    assert {credits for _, credits in settings(model, fixed=True)} == {3}


@pytest.mark.parametrize(("runs_on", "width"), [("threads", 8), ("async", 32)])
def test_only_coroutines_are_kept_for_calls_that_got_no_slower(runs_on, width):
    def six_at_a_time(width, _):
        return 0.1 / min(width, 6), min(1, 6 / width), 0.01

    assert usual(settings(six_at_a_time, runs_on=runs_on))[0] == width
