"""examples/train_lightning.py under the real Trainer."""

import json

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import asyncloader as al
from examples import train_lightning as example
from tests.examples.trainers.jobs import finished
from tests.examples.trainers.watched_lightning import QUIET, Crash, Notes, samples
from tests.loader import kinds
from tests.loader.support import flat

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.filterwarnings("ignore:Checkpoint directory .* exists and is not empty"),
    pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`"),  # other intervals
    pytest.mark.filterwarnings("ignore:.*LeafSpec.* is deprecated"),  # Lightning's use of torch
]

EPOCHS = 3
STEPS = -(-example.TRAIN_SIZE // example.BATCH_SIZE)  # in an epoch


def train(folder, crash_at=None, callbacks=(), **settings):
    notes = Notes(crash_at)
    callbacks = [notes, *callbacks]
    trainer = example.train(folder, callbacks=callbacks, max_epochs=EPOCHS, **QUIET, **settings)
    return notes.steps, trainer.lightning_module.state_dict()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))


def test_each_epoch_has_every_sample_in_a_new_order(unbroken):
    steps, _ = unbroken
    epochs = [tuple(flat(steps[at : at + STEPS])) for at in range(0, len(steps), STEPS)]
    assert len(set(epochs)) == EPOCHS
    assert all(sorted(epoch) == list(range(example.TRAIN_SIZE)) for epoch in epochs)


@pytest.mark.parametrize("saved", [7, STEPS - 1, STEPS, STEPS + 1, STEPS + 9])
def test_a_resumed_run_is_the_unbroken_one(tmp_path, unbroken, saved):
    with pytest.raises(Crash):
        train(tmp_path, crash_at=saved + 3, save_every=saved)
    steps, weights = train(tmp_path)
    assert steps == unbroken[0][saved:]
    torch.testing.assert_close(weights, unbroken[1], atol=0, rtol=0)


def test_a_checkpoint_from_an_epochs_end_starts_the_next_epoch(tmp_path, unbroken):
    at_the_end = ModelCheckpoint(tmp_path, "latest", enable_version_counter=False)
    with pytest.raises(Crash):
        train(tmp_path, crash_at=STEPS + 3, callbacks=[at_the_end], save_every=1000)
    assert train(tmp_path)[0] == unbroken[0][STEPS:]


class Reshuffled(kinds.ResumableStream):
    """Eight of the samples, in an order that depends on the epoch."""

    def __init__(self, samples):
        self.epoch = 0
        super().__init__(8, lambda index: samples[(index + self.epoch) % 8])

    def __len__(self):
        return self.length

    def set_epoch(self, epoch):
        self.epoch = epoch


def streamed(data):
    return al.DataLoader(Reshuffled(data.samples), 2, backend="torch")


def sampled(data):
    sampler = torch.utils.data.DistributedSampler(range(8), 1, 0)
    return al.DataLoader(data.samples, 2, sampler=sampler, backend="torch")


@pytest.mark.parametrize("loader", [streamed, sampled])
@pytest.mark.parametrize(
    ("steps", "saved", "at_the_end"),
    [(4, 6, False), (4, 4, False), (4, 4, True), (3, 3, False)],
    ids=["within", "on the last batch", "from an epoch's end", "at limit_train_batches"],
)
def test_streams_and_samplers_resume_too(tmp_path, monkeypatch, loader, steps, saved, at_the_end):
    monkeypatch.setattr(example.Digits, "train_dataloader", loader)
    whole, _ = train(tmp_path / "unbroken", limit_train_batches=steps)
    assert whole[:steps] != whole[steps : 2 * steps]

    saving = {"save_every": saved}
    if at_the_end:
        saver = ModelCheckpoint(tmp_path, "latest", enable_version_counter=False)
        saving = {"save_every": 1000, "callbacks": [saver]}
    with pytest.raises(Crash):
        train(tmp_path, crash_at=saved + 1, limit_train_batches=steps, **saving)
    assert train(tmp_path, limit_train_batches=steps)[0] == whole[saved:]


def test_two_devices_share_the_samples_and_agree_on_the_accuracy(tmp_path):
    finished(["-m", "tests.examples.trainers.watched_lightning", tmp_path])
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert sorted(flat(ranks[0]["steps"] + ranks[1]["steps"])) == list(range(example.TRAIN_SIZE))

    model = example.Classifier.load_from_checkpoint(tmp_path / "latest.ckpt", weights_only=True)
    tests = samples()[example.TRAIN_SIZE :]
    images, labels = map(torch.tensor, tests.get_batch(range(len(tests))))
    accuracy = (model.network(images).argmax(1) == labels).float().mean().item()
    assert [rank["accuracy"] for rank in ranks] == pytest.approx([accuracy] * 2)
