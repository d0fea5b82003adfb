"""The soak passes on the real loader, and each of its checks fails on a planted fault."""

import mmap
import os
import re
import threading
import warnings

import pytest

import asyncloader as al
from asyncloader._batcher import answers
from asyncloader._loader.epoch import Epoch
from tests.soak import data, scenario
from tests.soak.run import main

BRIEFLY = ["--seed", "1", "--minutes", "0"]
ONE_ROUND = [*BRIEFLY, "--executors", "threads", "--round", "0"]


def failure(capsys, arguments):
    assert main(arguments) == 1
    return capsys.readouterr().out


def plant_in_delivery(monkeypatch, fault):
    """`fault(batch)` replaces each batch that the loader under test delivers."""
    deliver = Epoch.deliver

    def faulty(epoch, *arguments):
        batch = deliver(epoch, *arguments)
        return fault(batch) if epoch._core.options.timeout else batch

    monkeypatch.setattr(Epoch, "deliver", faulty)


def test_the_real_loader_passes_and_a_round_can_be_replayed(capsys):
    moves = []
    for _ in range(2):
        assert main(ONE_ROUND) == 0
        moves.append(re.findall(r"\d+ (?:leave|rewind|save|peek)", capsys.readouterr().out))
    assert moves[0] == moves[1] != []


@pytest.mark.parametrize("field", ["payload", "draw"])
def test_a_wrong_value_is_found(capsys, monkeypatch, field):
    plant_in_delivery(monkeypatch, lambda batch: batch | {field: batch[field] + 1})
    output = failure(capsys, ONE_ROUND)
    assert "FAILED: wrong" in output
    assert "--seed 1 --executors threads --round 0" in output


def test_an_overwritten_batch_is_found(capsys, monkeypatch):
    earlier = []

    def overwrite(batch):
        if earlier:
            earlier.pop()["payload"][:] = 0
        earlier.append(batch)
        return batch

    plant_in_delivery(monkeypatch, overwrite)
    assert "FAILED: wrong: a batch changed while it was held" in failure(capsys, ONE_ROUND)


@pytest.mark.parametrize(("steps", "verdict"), [(1, "lost"), (-1, "repeated")])
def test_a_resume_that_is_one_batch_off_is_found(capsys, monkeypatch, steps, verdict):
    load = al.DataLoader.load_state_dict

    def faulty(loader, state):
        shard = loader.options.shard or al.Shard(0, 1)
        position = state["position"] + steps * loader.batch_size * shard.world_size
        fits = state["position"] and 0 < position < state["length"]
        load(loader, state | {"position": position} if fits else state)

    monkeypatch.setattr(al.DataLoader, "load_state_dict", faulty)
    assert f"FAILED: {verdict}" in failure(capsys, ONE_ROUND)


def test_a_fault_that_the_calm_run_shares_is_found(capsys, monkeypatch):
    monkeypatch.setattr(data.Indexed, "__len__", lambda self: self.length - 30, raising=False)
    assert "FAILED: lost: a calm epoch" in failure(capsys, ONE_ROUND)


def test_a_hang_is_found(capsys, monkeypatch):
    monkeypatch.setattr(scenario, "PATIENCE", 0.01)
    monkeypatch.setattr(data.Maker, "_pause", lambda self, _: 0.1 if self.folder else 0)
    assert "FAILED: hung" in failure(capsys, ONE_ROUND)


def test_an_error_that_nobody_ordered_is_found(capsys, monkeypatch):
    monkeypatch.setattr(data.Maker, "_claim", lambda self, order: self.folder and order == "glitch")
    assert "FAILED: an error without a cause" in failure(capsys, ONE_ROUND)


def test_a_warning_is_found(capsys, monkeypatch):
    plant_in_delivery(monkeypatch, lambda batch: warnings.warn("odd", stacklevel=1) or batch)
    assert "FAILED: in the background: UserWarning('odd')" in failure(capsys, ONE_ROUND)


def test_the_batcher_passes_and_a_reply_that_is_not_copied_is_found(capsys, monkeypatch):
    arguments = [*BRIEFLY, "--executors", "batcher", "--round", "0"]
    assert main(arguments) == 0
    monkeypatch.setattr(answers, "_copied", lambda entry: entry)
    assert "FAILED: wrong" in failure(capsys, arguments)


def test_leaks_are_found(capsys, monkeypatch):
    monkeypatch.setattr("tests.soak.rounds._MOVES", 0)
    descriptors, threads, arrays, over = [], [], [], threading.Event()

    def leak():
        descriptors.extend(os.pipe())
        arrays.append(mmap.mmap(-1, 4 << 20, mmap.MAP_PRIVATE))  # the heap may have free pages
        arrays[-1].write(bytes(4 << 20))
        threads.append(threading.Thread(target=over.wait))
        threads[-1].start()

    try:
        assert main([*BRIEFLY, "--executors", "loop"], on_round=leak) == 1
    finally:
        over.set()
        for thread in threads:
            thread.join()
        for descriptor in descriptors:
            os.close(descriptor)
    assert re.search("FAILED: leak: threads.*descriptors.*memory", capsys.readouterr().out)
