"""`loader.trace` writes what really happened, in a form that trace viewers accept."""

import asyncio
import collections
import itertools
import json
import threading

import numpy as np
import pytest

import asyncloader as al
from asyncloader._stats import timeline
from tests.loader import kinds
from tests.loader.support import PATIENCE, failing


def rows_of(path):
    """The spans by the name of their row. No two in a row may overlap."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    rows = collections.defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            assert event["ts"] >= 0
            assert event["dur"] >= 0
            rows[names[event["tid"]]].append(event)
    for row in rows.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 0.01 for a, b in itertools.pairwise(row))
    return rows


def named(rows, name):
    return [span for row in rows.values() for span in row if span["name"] == name]


@pytest.mark.parametrize("kind", kinds.ALL)
def test_every_batch_is_on_the_timeline(front, kind, tmp_path):
    loader = front.loader(kind(10), 4, prefetch=2)
    with loader.trace(tmp_path / "trace.json"):
        front.take(loader)
    rows = rows_of(tmp_path / "trace.json")
    for name in ("fetch", "collate", "transfer", "wait", "step"):
        seen = {(span["args"]["job"], span["args"]["samples"]) for span in named(rows, name)}
        assert seen == {(0, 4), (1, 4), (2, 2)}, name


def test_a_read_during_a_step_overlaps_it(sync, tmp_path):
    stepping, read = threading.Event(), threading.Event()

    def second_read_meets_first_step(index):
        if index == 1:
            assert stepping.wait(PATIENCE)
            read.set()
        return index

    loader = sync.loader(kinds.Indexed(2, second_read_meets_first_step))
    with loader.trace(tmp_path / "trace.json"):
        for _ in loader:
            stepping.set()
            assert read.wait(PATIENCE)
    rows = rows_of(tmp_path / "trace.json")
    step = named(rows, "step")[0]
    (fetch,) = [span for span in named(rows, "fetch") if span["args"]["job"] == 1]
    assert max(step["ts"], fetch["ts"]) < min(s["ts"] + s["dur"] for s in (step, fetch))


def test_batches_awaited_at_once_get_a_row_each(sync, tmp_path):
    barrier = asyncio.Barrier(3)

    async def meet(sample):
        await barrier.wait()
        return sample

    loader = sync.loader(range(3), transform=meet, prefetch=3)
    with loader.trace(tmp_path / "trace.json"):
        sync.take(loader)
    assert sum("coroutines" in name for name in rows_of(tmp_path / "trace.json")) == 3


def test_bundled_batches_are_all_there(sync, tmp_path):
    loader = sync.loader(al.datasets.ArrayDataset(np.arange(4000)), 8)
    with loader.trace(tmp_path / "trace.json"):
        sync.take(loader)
    rows = rows_of(tmp_path / "trace.json")
    for name in ("fetch", "collate", "step"):
        assert sum(span["args"]["samples"] for span in named(rows, name)) == 4000


def test_worker_processes_get_their_own_rows(sync, tmp_path):
    loader = sync.loader(range(8), executor="process", num_workers=2)
    with loader.trace(tmp_path / "trace.json"):
        sync.take(loader)
    rows = rows_of(tmp_path / "trace.json")
    theirs = {name: row for name, row in rows.items() if name.startswith("worker ")}
    fetches = {span["args"]["job"]: span for span in named(theirs, "fetch")}
    assert sorted(fetches) == list(range(8))
    assert all(fetches[step["args"]["job"]]["ts"] < step["ts"] for step in named(rows, "step"))


def test_the_file_is_written_when_the_loop_fails_and_recording_ends(sync, tmp_path):
    loader = sync.loader(kinds.Indexed(9, failing(2, ValueError, times=1)))
    with pytest.raises(ValueError, match="bad sample"), loader.trace(tmp_path / "first.json"):
        sync.take(loader)
    assert len(named(rows_of(tmp_path / "first.json"), "step")) == 2
    sync.take(loader)
    with loader.trace(tmp_path / "second.json"):
        pass
    assert not rows_of(tmp_path / "second.json")


def test_a_long_run_keeps_its_latest_spans(sync, tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_SPANS", 20)
    loader = sync.loader(kinds.Indexed(100))
    with loader.trace(tmp_path / "trace.json"):
        sync.take(loader)
    rows = rows_of(tmp_path / "trace.json")
    assert sum(map(len, rows.values())) <= 20
    assert named(rows, "step")[-1]["args"]["job"] == 99


def test_a_bad_path_or_a_second_trace_fails_before_the_loop(tmp_path):
    loader = al.DataLoader(range(3))
    with pytest.raises(FileNotFoundError, match="nowhere"):
        loader.trace(tmp_path / "nowhere" / "trace.json").__enter__()
    with loader.trace(tmp_path / "a.json"), pytest.raises(al.LoaderError, match="already"):
        loader.trace(tmp_path / "b.json").__enter__()
    assert not (tmp_path / "b.json").exists()
