"""What holds under Lightning on any number of ranks."""

import functools

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSampler

import asyncloader as al
from asyncloader.torch import DataLoader
from tests.frameworks.support import (
    BATCH,
    EVERY_SAMPLE,
    SIZE,
    Crash,
    Numbers,
    drop_in,
    forget_accelerators,
    indices,
    native,
    noted,
    of_all_ranks,
    ranks,
    torchs_engine_forbidden,
    with_workers,
)

EPOCHS = 3


class Model(lightning.LightningModule):
    """Lists its batches, and crashes before step `crash_at`."""

    def __init__(self, make, crash_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.make, self.crash_at, self.batches = make, crash_at, []

    def train_dataloader(self):
        return self.make()

    val_dataloader = predict_dataloader = train_dataloader

    def training_step(self, batch):
        if self.global_step == self.crash_at:
            raise Crash
        self.batches.append(noted(batch))
        return (self.weight - batch["index"] - batch["draw"]).square().mean()

    def validation_step(self, batch):
        self.batches.append(noted(batch))

    def predict_step(self, batch):
        return noted(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer(**settings):
    forget_accelerators()
    lightning.seed_everything(0, verbose=False)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    settings.setdefault("enable_checkpointing", "callbacks" in settings)
    return lightning.Trainer(accelerator="cpu", devices=ranks(), **quiet, **settings)


def fit(model, folder=None, resume=None):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    saving = {"callbacks": [saver]} if folder else {}
    fitter = trainer(max_epochs=EPOCHS, limit_val_batches=0, **saving)
    fitter.fit(model, ckpt_path=resume, weights_only=True)
    return model.batches, model.weight.item()


def the_drop_in_trains_as_torchs_loader_does(workers, folder):
    def model(kind):
        return Model(lambda: kind(Numbers(draws=True), BATCH, shuffle=True, num_workers=workers))

    stock = fit(model(torch.utils.data.DataLoader))
    with torchs_engine_forbidden():
        assert fit(model(DataLoader)) == stock


def a_resumed_run_is_the_unbroken_one(make, draws, folder):
    batches, weight = fit(Model(make))
    steps = len(batches) // EPOCHS
    assert set(of_all_ranks(indices(batches[:steps]))) == set(EVERY_SAMPLE)
    assert indices(batches[:steps]) != indices(batches[steps : 2 * steps])
    with pytest.raises(Crash):
        fit(Model(make, crash_at=len(batches) - 1), folder)
    for step in 2, steps, steps + 1:
        with torchs_engine_forbidden():
            rest, resumed = fit(Model(make), resume=folder / f"step={step}.ckpt")
        assert indices(rest) == indices(batches[step:]), step
        if not (draws and ranks() > 1):  # a checkpoint has the workers of rank 0 alone
            assert (rest, resumed) == (batches[step:], weight), step


def the_rest_of_the_epoch_needs_no_generator(folder):
    make = functools.partial(drop_in, shuffle=True)
    batches, _ = fit(Model(make), folder)
    steps = len(batches) // EPOCHS
    rest, _ = fit(Model(make), resume=folder / f"step={steps + 1}.ckpt")
    assert len(rest) == 2 * steps - 1
    assert rest[: steps - 1] == batches[steps + 1 : 2 * steps]


def prediction_gives_each_sample_once(make, folder):
    with torchs_engine_forbidden():
        batches = trainer().predict(Model(make))
    assert sorted(of_all_ranks(indices(batches))) == EVERY_SAMPLE


def validation_counts_each_sample_once(make, size, folder):
    model = Model(make)
    with torchs_engine_forbidden():
        trainer().validate(model, verbose=False)
    assert sorted(of_all_ranks(indices(model.batches))) == list(range(size))


def shuffled():
    """Lightning does not save the global generator, which would decide the later epochs."""
    return {"shuffle": True, "generator": torch.Generator().manual_seed(1)}


def exact():
    return native(shard=al.Shard.from_env("exact"))


def exact_drop_in():
    """Lightning's own sampler pads, for torch's loader as for ours."""
    shard = al.Shard.from_env()
    sampler = UnrepeatedDistributedSampler(Numbers(), shard.world_size, shard.rank, shuffle=False)
    return drop_in(sampler=sampler)


CASES = {
    the_drop_in_trains_as_torchs_loader_does: {"no workers": [0], "workers": [2]},
    a_resumed_run_is_the_unbroken_one: {
        "native": [lambda: native(shuffle=True, shard=al.Shard.from_env()), False],
        "drop-in": [lambda: drop_in(**shuffled()), False],
        "workers' draws": [lambda: with_workers(**shuffled()), True],
    },
    the_rest_of_the_epoch_needs_no_generator: {"drop-in": []},
    prediction_gives_each_sample_once: {
        "native": [exact],
        "drop-in": [drop_in],
        "workers": [with_workers],
    },
    validation_counts_each_sample_once: {
        "native": [exact, SIZE],
        "drop-in": [lambda: DataLoader(Numbers(SIZE + 1), BATCH), SIZE + 1],
        "drop-in without padding": [exact_drop_in, SIZE],
    },
}
CHECKS = {
    f"{check.__name__}[{name}]": functools.partial(check, *case)
    for check, cases in CASES.items()
    for name, case in cases.items()
}
