"""What holds under the Hugging Face Trainer on any number of ranks."""

import functools

import pytest
import torch
import transformers

import asyncloader as al
from asyncloader.torch import TrainerMixin
from tests.frameworks.support import (
    BATCH,
    EVERY_SAMPLE,
    SIZE,
    Crash,
    Numbers,
    ResumableStream,
    Stream,
    drop_in,
    forget_accelerators,
    indices,
    native,
    noted,
    of_all_ranks,
    ranks,
    torchs_engine_forbidden,
)

STEPS = 9  # of two batches each, which is more than two epochs


class Model(torch.nn.Module):
    """Lists its training batches, and crashes on batch `crash_at`."""

    def __init__(self, crash_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.batches, self.crash_at = [], crash_at

    def forward(self, index, draw):
        if self.training:
            if len(self.batches) == self.crash_at:
                raise Crash
            self.batches.append(noted({"index": index, "draw": draw}))
        return {"loss": (self.weight - index - draw).abs().mean(), "logits": index}


class Ours(TrainerMixin, transformers.Trainer):
    pass


class WithGetters(Ours):
    def get_train_dataloader(self):
        return native(shuffle=True)

    def get_test_dataloader(self, test_dataset):
        return al.DataLoader(test_dataset, 3)


def trainer(folder, data=Numbers, kind=Ours, crash_at=None, **settings):
    forget_accelerators()
    defaults = {
        "use_cpu": True,
        "ddp_backend": "gloo" if ranks() > 1 else None,
        "ddp_find_unused_parameters": False,
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": BATCH,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.1,
        "max_steps": STEPS,
        "save_steps": 1,
        "label_names": ["index"],
    }
    arguments = transformers.TrainingArguments(str(folder), **defaults | settings)
    made = kind(Model(crash_at), arguments, train_dataset=data())
    made.remove_callback(transformers.PrinterCallback)
    return made


def trained(folder, resume=None, **settings):
    made = trainer(folder, **settings)
    made.train(resume and str(resume))
    return made.model.batches, made.model.weight.item()


def the_batches_and_weights_are_the_stock_trainers(settings, folder):
    stock = trained(folder, kind=transformers.Trainer, **settings)
    with torchs_engine_forbidden():
        assert trained(folder / "ours", **settings) == stock


def a_resumed_run_is_the_unbroken_one(settings, folder):
    batches, weight = trained(folder / "unbroken", **settings)
    assert set(of_all_ranks(indices(batches))) == set(EVERY_SAMPLE)
    crashing = trainer(folder, crash_at=len(batches) - 1, **settings)
    counts = Counts(crashing.model)
    crashing.add_callback(counts)
    with pytest.raises(Crash):
        crashing.train()
    for step in 1, 4, 5:  # step 4 ends an epoch
        with torchs_engine_forbidden():
            resumed = trained(folder / "resumed", folder / f"checkpoint-{step}", **settings)
        assert resumed == (batches[counts.batches[step] :], weight), step


class Counts(transformers.TrainerCallback):
    def __init__(self, model):
        self.model, self.batches = model, {}

    def on_save(self, args, state, control, **_):
        self.batches[state.global_step] = len(self.model.batches)


def a_checkpoint_without_our_state_resumes_too(settings, folder):
    batches, weight = trained(folder, **settings)
    of_all_ranks([])
    for path in folder.glob("*/asyncloader_*"):
        path.unlink(missing_ok=True)
    with torchs_engine_forbidden():
        resumed = trained(folder / "again", folder / "checkpoint-1", **settings)
        assert resumed == (batches[2:], weight)
        for step in 2, 3, 5:  # saved by the resumed run
            rest, again = trained(folder / "third", folder / f"again/checkpoint-{step}", **settings)
            assert (rest, again) == (batches[-len(rest) :], weight)


def evaluation_counts_each_sample_once(data, kind, folder):
    with torchs_engine_forbidden():
        result = trainer(folder, kind=kind).predict(data())
    assert sorted(result.predictions.tolist()) == EVERY_SAMPLE


def the_evaluation_loss_weighs_every_sample_alike(folder):
    size = SIZE + 1  # two ranks share its last step without padding
    result = trainer(folder).evaluate(al.DataLoader(Numbers(size), 5))
    assert result["eval_loss"] == pytest.approx((size - 1) / 2)


WORKERS = {"data": lambda: Numbers(draws=True), "dataloader_num_workers": 2}
NATIVE = {"data": lambda: native(shuffle=True)}
CASES = {
    the_batches_and_weights_are_the_stock_trainers: {
        "indexed": [{}],
        "workers' draws": [WORKERS],
        "stream": [{"data": Stream}],
    },
    a_resumed_run_is_the_unbroken_one: {
        "dataset": [{}],
        "workers' draws": [WORKERS],
        "drop-in": [{"data": lambda: drop_in(shuffle=True)}],
        "native": [NATIVE],
        "native from a getter": [{"kind": WithGetters}],
        "native stream": [{"data": lambda: al.DataLoader(ResumableStream(), BATCH)}],
    },
    a_checkpoint_without_our_state_resumes_too: {"dataset": [{}], "native": [NATIVE]},
    evaluation_counts_each_sample_once: {
        "dataset": [Numbers, Ours],
        "native": [native, Ours],
        "native from a getter": [Numbers, WithGetters],
    },
    the_evaluation_loss_weighs_every_sample_alike: {"native": []},
}
CHECKS = {
    f"{check.__name__}[{name}]": functools.partial(check, *case)
    for check, cases in CASES.items()
    for name, case in cases.items()
}
