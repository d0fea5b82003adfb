"""The `http` workload: its targets and its report."""

from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version

import psutil

from ..harness.case import OURS, SetupError
from ..harness.report import _table
from . import DEADLINE, LITSERVE, UNBATCHED
from .measure import BUSY, CLIENTS, LOW, NEAR, OVER, measure


def run(with_litserve, quick):
    """Return the report as Markdown and as a record for JSON."""
    peers = [LITSERVE] if with_litserve else []
    try:
        versions = [f"{p} {version(p)}" for p in ("onnxruntime", "fastapi", "uvicorn", *peers)]
    except PackageNotFoundError as error:
        raise SetupError(f"{error.name} not installed: run `make bench`") from None
    levels = measure([OURS, UNBATCHED, *peers], 0.25 if quick else 1)
    description = (
        "Embeddings of ragged texts over HTTP. An answer is on time within "
        f"{DEADLINE * 1e3:.0f} ms of its scheduled sending; {', '.join(versions)}."
    )
    verdicts = [[text, shown, "met" if met else "MISSED"] for text, shown, met in judge(levels)]
    header = ["target", "measured", "result"]
    parts = ["### http", description, _results(levels), _table(header, verdicts)]
    capacity, overloaded = (levels[n].results[OURS].on_time_per_second for n in ("capacity", OVER))
    if overloaded > 1.2 * capacity:
        parts.append("DISTURBED: the capacity was measured too low, so every rate is. Run again.")
    parts += disturbances(levels, psutil.cpu_count())
    return "\n\n".join(parts) + "\n", {
        "name": "http",
        "description": description,
        "results": {name: asdict(level) for name, level in levels.items()},
        "targets": [dict(zip(header, verdict, strict=True)) for verdict in verdicts],
    }


def disturbances(levels, cores):
    """Near capacity, a small loss of CPU time multiplies the latency of the turn that it hits."""
    return [
        f"DISTURBED: other work took {result.other_cores:.1f} cores at {load}, {name}. Run again."
        for load, level in levels.items()
        for name, result in level.results.items()
        if result.other_cores > 0.1 * cores
    ]


def judge(levels):
    """Yield each target's text, what was measured, and whether it was met."""
    ours = {name: level.results[OURS] for name, level in levels.items()}
    mine, theirs = ours[LOW].p50_ms, levels[LOW].results[UNBATCHED].p50_ms
    text = f"{LOW}: p50 no higher than {UNBATCHED}"
    yield text, f"{_ms(mine)} against {_ms(theirs)} ms", _no_higher(mine, theirs)

    mine, theirs = ours[BUSY].p50_ms, levels[BUSY].results[UNBATCHED].p50_ms
    text = f"{BUSY}: p50 at most 10% above {UNBATCHED}"
    yield text, f"{_ms(mine)} against {_ms(theirs)} ms", _no_higher(mine, theirs and 1.1 * theirs)

    for name, other in levels[NEAR].results.items():
        if name != OURS:
            mine, theirs = ours[NEAR].on_time_per_second, other.on_time_per_second
            ahead = mine >= theirs and _no_higher(ours[NEAR].p50_ms, other.p50_ms)
            ahead = ahead and _no_higher(ours[NEAR].p99_ms, other.p99_ms)
            text = f"{NEAR}: ahead of {name} in p50, p99 and on time/s"
            yield text, f"{mine:,.0f} against {theirs:,.0f} on time/s", ahead

    peak = max(ours[name].on_time_per_second for name in ("capacity", BUSY, NEAR))
    kept = ours[OVER].on_time_per_second / peak if peak else 0
    yield f"{OVER}: 90% of its peak on time/s", f"{kept:.0%}", kept >= 0.9
    early, late = ours[OVER].memory_bytes
    yield f"{OVER}: memory grows by under 2%", f"{late / early - 1:+.1%}", late < 1.02 * early


def _results(levels):
    rows = [
        [
            f"{load}, {name}",
            f"{CLIENTS} clients" if level.rate is None else f"{level.rate:,.0f}",
            _ms(result.p50_ms),
            _ms(result.p99_ms),
            f"{result.on_time_per_second:,.0f}",
            f"{result.on_time:.0%}",
            f"{result.refused:.0%}",
            " to ".join(f"{size / 1e6:.0f}" for size in result.memory_bytes),
        ]
        for load, level in levels.items()
        for name, result in level.results.items()
    ]
    header = ["load, server", "sent/s", "p50 ms", "p99 ms", "on time/s", "on time", "refused", "MB"]
    return _table(header, rows)


def _ms(value):
    return "none" if value is None else f"{value:,.1f}"


def _no_higher(mine, theirs):
    return mine is not None and (theirs is None or mine <= theirs)
