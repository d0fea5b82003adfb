"""The other workloads with `num_workers`, `concurrency` and `prefetch` unset, and set by hand."""

from dataclasses import replace

import asyncloader as al

from ..harness.case import OURS, faster
from . import arrays, disk, hdf5, jpeg, latency, overlap, per_sample, python, tables, tar, tokens

UNSET = {"num_workers": None, "concurrency": None, "prefetch": None}
THREADS = [{"num_workers": n} for n in (0, 1, 2, 4, 16)] + [{"num_workers": 2, "prefetch": 16}]
COROUTINES = [{"concurrency": n, "prefetch": 128} for n in (64, 256, 1024, 4096)]
PROCESSES = [{"num_workers": n} for n in (1, 2, 4)] + [{"num_workers": 2, "prefetch": 16}]
CONTENDING = 0.6  # of the leader: a setting that is slower cannot be the best, despite the noise
_LOADER = al.DataLoader


def with_options(contestant, name, options):
    """The contestant with other options. It has a process to itself, so the patch can stay."""

    def open_with(data):
        al.DataLoader = lambda *arguments, **given: _LOADER(*arguments, **given | UNSET | options)
        return contestant.open(data)

    return replace(contestant, name=name, open=open_with)


def against(case, choices):
    ours = next(contestant for contestant in case.contestants if contestant.name == OURS)
    by_hand = [
        with_options(ours, ", ".join([OURS, *(f"{k}={v}" for k, v in options.items())]), options)
        for options in choices
    ]
    return replace(
        case,
        name=f"defaults: {case.name}",
        description="The same work with the three options unset, and set by hand.",
        contestants=[with_options(ours, OURS, {}), *by_hand],
        targets=[faster("at least 0.9 of the best setting", 0.9, [c.name for c in by_hand])],
        rounds=5,
        drop_below=CONTENDING,
    )


def cases(settings):
    on_threads = [arrays, per_sample, disk, tokens, hdf5, tar, jpeg, tables, overlap]
    groups = [
        *((module.cases, THREADS) for module in on_threads),
        (hdf5.gzip_cases, THREADS),
        (latency.cases, COROUTINES),
        (python.cases, PROCESSES),
        (python.overlap_cases, PROCESSES),
    ]
    return [against(case, choices) for make, choices in groups for case in make(settings)]
