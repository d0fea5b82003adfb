"""examples/pretrain.py under the real torchrun."""

import itertools
import re

import pytest
import torch

import asyncloader as al
from examples import pretrain
from tests.examples.trainers import corpus
from tests.examples.trainers.jobs import finished, torchrun

SEQ_LEN, STOPPED, STEPS = 32, 7, 20


def unbroken_losses(shards, tokenizer):
    """The same training in one process, with the model's own mean loss."""
    model = pretrain.network(tokenizer)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    rows = pretrain.packed_rows(shards, tokenizer, SEQ_LEN)
    with al.DataLoader(rows, pretrain.STEP_ROWS, shuffle="blocks", backend="torch") as loader:
        for batch in itertools.islice(loader, STEPS):
            optimiser.zero_grad()
            (loss := model(**batch).loss).backward()
            optimiser.step()
            yield loss.item()


@pytest.mark.timeout(600)
def test_stopping_on_two_ranks_and_going_on_with_three_trains_as_one_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    corpus.write_shards(shards := tmp_path / "corpus")
    (tokenizer := corpus.tokenizer()).save_pretrained(tmp_path / "tokenizer")
    command = ["examples/pretrain.py", shards, tmp_path / "llama.pt", "--seq-len", SEQ_LEN]
    command += ["--tokenizer", tmp_path / "tokenizer"]
    output = finished(torchrun(2, *command, "--steps", STOPPED))
    output += finished(torchrun(3, *command, "--steps", STEPS))
    assert f"resumed after step {STOPPED}\n" in output
    losses = list(map(float, re.findall(r"^step \d+: loss (\S+)$", output, re.MULTILINE)))
    assert losses == pytest.approx(list(unbroken_losses(shards, tokenizer)), abs=2e-4)
    assert losses[-1] < 0.7 * losses[0]
