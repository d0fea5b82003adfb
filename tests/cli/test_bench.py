import dataclasses
import threading

import numpy as np
import pytest

import asyncloader as al
from asyncloader._stats.report import Stats
from asyncloader.cli import _bench, _opening
from tests.cli import files


@pytest.fixture
def path(tmp_path):
    return files.npy(tmp_path / "a.npy", np.zeros((10, 4)))


def test_it_goes_on_for_the_time_given_and_reports_every_statistic(cli, path):
    report = cli("bench", path, "--seconds", 0.1, "--json").json
    assert 0 < report["first_batch_seconds"] <= report["seconds"]
    assert report["seconds"] >= 0.099
    assert report["samples_per_second"] == report["samples"] / report["seconds"]
    assert list(report["stats"]) == [field.name for field in dataclasses.fields(Stats)]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", (256, False, None)),
        ("--shuffle --batch-size 3", (3, True, None)),
        ("--shuffle blocks --num-workers 0", (256, "blocks", 0)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is a full shuffle")
def test_flags_reach_the_loader(cli, path, monkeypatch, flags, expected):
    given = []

    def loader(dataset, size, **options):
        given.append((size, options["shuffle"], options["num_workers"]))
        return al.DataLoader(dataset, size, **options)

    monkeypatch.setattr(_bench, "DataLoader", loader)
    code, out, _ = cli("bench", path, "--seconds", 0.01, *flags.split())
    assert (code, given) == (0, [expected])
    assert "\nsamples a second" in out
    assert "\nplan: " in out


def test_the_idle_consumer_is_never_the_bottleneck(cli, path, monkeypatch):
    stats = al.DataLoader.stats

    def blame_the_consumer(loader):
        real = stats(loader)
        slow = dataclasses.replace(real.stages["collate"], busy=1e6)
        stages = {**real.stages, "collate": slow}
        return dataclasses.replace(real, stages=stages, bottleneck="consumer")

    monkeypatch.setattr(al.DataLoader, "stats", blame_the_consumer)
    assert cli("bench", path, "--seconds", 0.01, "--json").json["stats"]["bottleneck"] == "collate"


@pytest.mark.filterwarnings("default")
def test_samples_of_several_shapes_are_measured_as_lists(cli, tmp_path):
    files.images(tmp_path, {"a/0.png": (4, 5), "a/1.png": (9, 5)})
    result = cli("bench", tmp_path, "--seconds", 0.01, "--json")
    assert (result.code, result.json["collated"], result.err.count("\n")) == (0, False, 1)
    assert result.err.startswith("asyncloader: warning: Measuring lists")


class Stuck:
    """Blocks at sample `at`, until the loader is closed."""

    def __init__(self, at, monkeypatch):
        self.at, self.gate, close = at, threading.Event(), al.DataLoader.aclose
        monkeypatch.setattr(_opening, "dataset", lambda arguments: self)
        monkeypatch.setattr(al.DataLoader, "aclose", lambda it: self.gate.set() or close(it))

    def __len__(self):
        return 5

    def __getitem__(self, index):
        if index == self.at:
            self.gate.wait()
        return index


def test_a_stuck_read_does_not_outlast_the_time(cli, monkeypatch):
    Stuck(1, monkeypatch)
    assert cli("bench", "x", "--seconds", 0.05, "--batch-size", 1, "--json").json["samples"] == 1


def test_a_first_batch_that_never_comes_is_an_error(cli, monkeypatch):
    Stuck(0, monkeypatch)
    monkeypatch.setattr(_bench, "_FIRST_BATCH_SECONDS", 0.05)
    code, out, err = cli("bench", "x", "--seconds", 0.01)
    assert (code, out) == (2, "")
    assert "No batch came in 0.05 s" in err
