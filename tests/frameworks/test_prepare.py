"""`prepare` and `TrainerMixin` in one process: refusals, warnings and the life of a loop."""

import gc
import json
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import transformers

import asyncloader as al
from asyncloader._loader.last_step import last_step
from asyncloader.errors import OptionError, OptionTypeError, StateError, UsageError
from asyncloader.torch import DataLoader, TrainerMixin, _state_files, prepare
from tests import ROOT
from tests.frameworks.support import (
    EVERY_SAMPLE,
    Numbers,
    ResumableStream,
    Stream,
    drop_in,
    indices,
    native,
    new_accelerator,
    noted,
)
from tests.frameworks.trainer_checks import trained
from tests.loader.support import flat
from tests.order.orders import loader_of
from tests.order.test_resume_list import job, run

either = pytest.mark.parametrize("make", [native, drop_in])


def test_importing_ours_imports_no_framework():
    frameworks = "{'accelerate', 'transformers', 'lightning'}"
    program = f"import sys, asyncloader.torch; assert not {frameworks} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_an_unprepared_loader_warns_once():
    list(native())
    loader = new_accelerator().prepare(native())
    with pytest.warns(UserWarning, match=r"prepare\(accelerator, loader\)") as caught:
        list(loader), list(loader)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("options", "config", "name"),
    [
        ({}, {"dispatch_batches": True}, "dispatch_batches"),
        ({"shuffle": True}, {"data_seed": 3}, "data_seed is 3"),
        (
            {"sampler": torch.utils.data.RandomSampler(EVERY_SAMPLE)},
            {"use_seedable_sampler": True},
            "use_seedable_sampler",
        ),
        ({"shard": al.Shard(1, 2)}, {}, "rank 1 of 2"),
    ],
)
def test_what_a_native_loader_cannot_follow_is_refused(options, config, name):
    with pytest.raises(OptionError, match=name):
        prepare(new_accelerator(**config), native(**options))


def test_wrong_arguments_are_refused():
    accelerator = new_accelerator()
    with pytest.raises(OptionTypeError, match="an Accelerator and then a loader"):
        prepare(native(), accelerator)
    with pytest.raises(OptionTypeError, match="not a Linear"):
        prepare(accelerator, torch.nn.Linear(1, 1))


@either
def test_preparing_again_changes_nothing(make):
    accelerator = new_accelerator()
    loader = prepare(accelerator, make())
    assert prepare(accelerator, loader) is loader
    assert accelerator.prepare(loader) is loader
    assert accelerator._dataloaders == [loader]


def test_arrays_arrive_as_tensors():
    loader = prepare(new_accelerator(), al.DataLoader(al.datasets.ArrayDataset([1.0, 2.0]), 2))
    assert [type(values) for (values,) in loader] == [torch.Tensor]


@pytest.mark.parametrize("data", [Numbers, Stream])
@pytest.mark.parametrize("size", [1, 6, 20, 23, 26, 34, 39])
def test_the_padding_of_many_ranks_lies_at_the_end(data, size):
    ranks, steps = 5, []
    for rank in range(ranks):
        loader = al.DataLoader(data(size), 4)
        loader._prepare(shard=al.Shard(rank, ranks))
        steps.append([batch["index"].tolist() for batch in loader])
    gathered = [index for step in zip(*steps, strict=True) for batch in step for index in batch]
    assert sorted(gathered[:size]) == list(range(size))
    step = last_step(loader._core)
    assert (sum(step.shares) if step else 0) == size % (4 * ranks)
    assert step is None or step.padding_is_last


async def test_a_native_loader_keeps_async_for_and_epoch():
    accelerator = new_accelerator()
    loader, state = prepare(accelerator, native()), accelerator.gradient_state
    assert [state.end_of_dataloader async for _ in loader] == [False] * 6 + [True]
    ends = [(index, state.end_of_dataloader, state.remainder) for index, _ in loader.epoch(2)]
    assert ends == [(0, False, -1), (1, True, -1)]
    assert not state.in_dataloader


def test_a_skipped_last_batch_warns_of_the_missed_sync():
    accelerator = new_accelerator(accumulate=4)
    loader = al.DataLoader([1, 1, 0], 1, transform=lambda x: 1 / x, on_error=al.Skip())
    with pytest.warns(Warning) as caught:
        for _ in prepare(accelerator, loader):
            with accelerator.accumulate():
                assert not accelerator.sync_gradients
    assert sum("last batch was skipped" in str(each.message) for each in caught) == 1


def test_a_loop_that_is_left_is_no_longer_the_active_one():
    accelerator = new_accelerator()
    for _ in prepare(accelerator, native()):
        assert accelerator.gradient_state.in_dataloader
        break
    assert not accelerator.gradient_state.in_dataloader


def test_an_open_loop_over_another_loader_does_not_hide_the_last_batch():
    accelerator, ends, side = new_accelerator(), [], None
    for _ in prepare(accelerator, native()):
        ends.append(accelerator.gradient_state.end_of_dataloader)
        if side is None:
            next(side := iter(prepare(accelerator, native())))
    assert ends == [False] * 6 + [True]


@either
def test_skip_first_batches_after_a_resume_is_refused(make, tmp_path):
    accelerator = new_accelerator()
    loader = prepare(accelerator, make())
    next(iter(loader))
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    with pytest.raises(UsageError, match="skip_first_batches"):
        accelerator.skip_first_batches(loader, 1)
    assert indices(map(noted, loader)) == EVERY_SAMPLE[4:]


def test_a_checkpoint_without_the_loader_warns(tmp_path):
    accelerator = new_accelerator()
    accelerator.save_state(tmp_path)
    prepare(accelerator, drop_in())
    with pytest.warns(UserWarning, match="no state of loader_0"):
        accelerator.load_state(tmp_path)


def test_the_drop_in_refuses_another_batch_size_within_an_epoch():
    accelerator = new_accelerator()
    loader, other = prepare(accelerator, drop_in()), prepare(accelerator, DataLoader(Numbers(), 5))
    next(iter(loader))
    with pytest.raises(StateError, match="batch size"):
        other.load_state_dict(loader.state_dict())


def test_a_drop_in_that_waits_to_resume_is_refused():
    loader = drop_in()
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(UsageError, match="after prepare"):
        prepare(new_accelerator(), loader)


def test_a_saved_state_of_the_prepared_drop_in_still_loads():
    loader = prepare(new_accelerator(), drop_in())
    loader.load_state_dict(json.loads(Path(__file__).with_name("prepared_v1.json").read_text()))
    assert loader.iteration == 1
    assert indices(map(noted, loader)) == EVERY_SAMPLE[8:]


@either
def test_nothing_of_ours_keeps_a_loader_alive(make):
    accelerator = new_accelerator()
    loader = prepare(accelerator, make())
    list(loader)
    inner = weakref.ref(loader.base_dataloader)
    del loader
    accelerator.free_memory()
    gc.collect()
    assert inner() is None


def test_a_saved_state_in_a_trainers_checkpoint_still_loads(tmp_path):
    def stream():
        return al.DataLoader(ResumableStream(), 4)

    batches, _ = trained(tmp_path, data=stream)
    saved = json.loads(Path(__file__).with_name("trainer_v1.json").read_text())
    torch.save(saved, tmp_path / "checkpoint-1/asyncloader_train_rank_0.pt")
    assert trained(tmp_path, tmp_path / "checkpoint-1", data=stream)[0] == batches[2:]


def test_data_that_needs_our_loader_is_refused_without_it(tmp_path):
    class Ours(TrainerMixin, transformers.Trainer):
        pass

    def first_batch(data, **options):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=1, remove_unused_columns=False, dataloader_pin_memory=False
        )
        trainer = Ours(torch.nn.Linear(1, 1), arguments, train_dataset=data, **options)
        return next(iter(trainer.get_train_dataloader()))

    (tmp_path / "a.jsonl").write_text('{"input_ids": [1, 2]}\n')
    stream = al.datasets.JSONLStream(tmp_path / "a.jsonl")
    rows = al.datasets.Pack([[1, 2], [3]], 3)
    for data in (stream, al.datasets.Pack(stream, 3), rows, al.datasets.Mix([rows], [1])):
        with pytest.raises(OptionTypeError, match=r"Give the Trainer al\.DataLoader"):
            first_batch(data)
    assert first_batch(al.DataLoader(rows))["position_ids"].tolist() == [[0, 1, 0]]
    assert first_batch(rows, data_collator=lambda rows: {"rows": len(rows)}) == {"rows": 1}
    plain = rows.map(lambda row: {"input_ids": row["input_ids"]})
    assert first_batch(plain)["input_ids"].tolist() == [[1, 2, 3]]


def test_the_mixin_must_come_first():
    with pytest.raises(OptionTypeError, match="before the Trainer"):

        class Wrong(transformers.Trainer, TrainerMixin):
            pass


def test_a_release_without_the_hooks_is_refused(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "get_resumed_dataloader")
    with pytest.raises(OptionTypeError, match="get_resumed_dataloader"):

        class Old(TrainerMixin, transformers.Trainer):
            pass


def test_a_subclass_keeps_its_own_device_attribute_to_itself():
    class Own(DataLoader):
        device = "meta"

    assert [batch.tolist() for batch in prepare(new_accelerator(), Own([1, 2], 2))] == [[1, 2]]


def on_three_ranks(steps):
    """A block shuffle's samples of so many steps, and each rank's state after them."""
    return run(job("blocks", 3, 2, "pad"), steps)


def test_load_state_joins_the_files_of_other_ranks(tmp_path):
    before, states = on_three_ranks(2)
    accelerator = new_accelerator()
    loader = prepare(accelerator, loader_of("blocks", 6))
    accelerator.save_state(tmp_path)
    for rank, state in enumerate(states):
        _state_files.write(tmp_path, "loader_0", rank, state)
    accelerator.load_state(tmp_path)
    assert sorted(flat(before) + torch.cat(list(loader)).tolist()) == list(range(48))
    (tmp_path / "asyncloader_loader_0_rank_2.pt").unlink()
    with pytest.raises(StateError, match="states of all ranks"):
        accelerator.load_state(tmp_path)


def test_the_trainer_joins_the_files_of_other_ranks(tmp_path):
    def blocks():
        return loader_of("blocks", 6, transform=lambda index: Numbers(48)[int(index)])

    before, states = on_three_ranks(2)  # one step of the trainer
    trained(tmp_path, data=blocks, max_steps=1)
    for rank, state in enumerate(states):
        saved = {"version": 1, "steps": ["native", 3, 2, 8], "loader": state}
        _state_files.write(tmp_path / "checkpoint-1", "train", rank, saved)
    batches, _ = trained(tmp_path, tmp_path / "checkpoint-1", data=blocks, max_steps=4)
    assert sorted(flat(before) + indices(batches)) == list(range(48))
    with pytest.warns(UserWarning, match="of 3 ranks and another step size"):
        trained(tmp_path, tmp_path / "checkpoint-1", data=blocks, gradient_accumulation_steps=1)
