"""What holds under Accelerate on any number of ranks. Each check is given a shared folder."""

import functools

import pytest
import torch

import asyncloader as al
from asyncloader.torch import DataLoader, prepare
from tests.frameworks.support import (
    BATCH,
    EVERY_SAMPLE,
    SIZE,
    Numbers,
    ResumableStream,
    Stream,
    drop_in,
    indices,
    native,
    new_accelerator,
    noted,
    of_all_ranks,
    torchs_engine_forbidden,
    with_workers,
)

EPOCHS = 3
UNEQUAL = [[0, 1, 2], [3], [4, 5], list(range(6, 20)), list(range(20, SIZE))]

EVALUATED = {
    "native": (native, {}),
    "native, split": (native, {"split_batches": True}),
    "native, sampler": (lambda: native(sampler=EVERY_SAMPLE), {}),
    "native, stream": (lambda: al.DataLoader(Stream(), BATCH), {}),
    "native, stream with batches of one": (lambda: al.DataLoader(Stream(), 1), {}),
    "native, own shard": (lambda: native(shard=al.Shard.from_env()), {}),
    "drop-in": (drop_in, {}),
    "drop-in, split": (drop_in, {"split_batches": True}),
    "drop-in, dispatched": (drop_in, {"dispatch_batches": True}),
    "drop-in, stream": (lambda: DataLoader(Stream(), BATCH), {}),
}
RESUMED = {
    "native": (lambda: native(shuffle=True), {}),
    "native, stream": (lambda: al.DataLoader(ResumableStream(), BATCH), {}),
    "drop-in": (lambda: drop_in(shuffle=True), {}),
    "drop-in, workers' draws": (lambda: with_workers(shuffle=True), {}),
    "drop-in, seedable": (lambda: drop_in(shuffle=True), {"use_seedable_sampler": True}),
    "drop-in, stateful": (lambda: drop_in(shuffle=True), {"use_stateful_dataloader": True}),
    "drop-in, dispatched": (lambda: DataLoader(Stream(32), BATCH), {}),
    "drop-in, stream": (lambda: DataLoader(Stream(), BATCH), {"dispatch_batches": False}),
}
OPTIONS = [
    {},
    {"split_batches": True},
    {"dispatch_batches": True},
    {"even_batches": False},
    {"use_seedable_sampler": True, "data_seed": 5},
]


def each_sample_counts_once_and_the_last_batch_syncs(make, config, folder):
    accelerator = new_accelerator(accumulate=100, **config)
    loader = prepare(accelerator, make())
    for _ in range(2):
        gathered, synced = [], []
        with torchs_engine_forbidden():
            for batch in loader:
                with accelerator.accumulate():
                    synced.append(accelerator.sync_gradients)
                gathered += accelerator.gather_for_metrics(batch["index"]).tolist()
        assert sorted(gathered) == EVERY_SAMPLE
        assert synced == [False] * (len(synced) - 1) + [True]
        assert not accelerator.gradient_state.in_dataloader
    assert sum(of_all_ranks([loader.stats().batches])) >= 2 * len(synced)


def train(make, config, folder, saves=(), resume=None):
    """The batches of each epoch. A checkpoint is saved after each (epoch, step) in `saves`."""
    accelerator = new_accelerator(**config)
    loader, epochs = prepare(accelerator, make()), []
    if resume:
        accelerator.load_state(folder / str(resume))
    for epoch in range(loader.iteration, EPOCHS):
        epochs.append([])
        for batch in loader:
            epochs[-1].append(noted(batch))
            torch.rand(1)  # as dropout would
            if (place := (epoch, len(epochs[-1]))) in saves:
                accelerator.save_state(folder / str(place))
    accelerator.wait_for_everyone()
    return epochs


def a_resumed_run_is_the_unbroken_one(make, config, folder):
    unbroken = train(make, config, folder)
    saves = [(0, 1), (1, 2), (1, len(unbroken[1]))]
    assert train(make, config, folder, saves) == unbroken
    for epoch, step in saves:
        expected = [unbroken[epoch][step:], *unbroken[epoch + 1 :]]
        resumed = train(make, config, folder, resume=(epoch, step))
        assert resumed == [batches for batches in expected if batches], (epoch, step)


def the_drop_in_gives_what_accelerate_gives(config, folder):
    def run(kind, prepare):
        accelerator = new_accelerator(**config)
        loader = prepare(accelerator, kind(Numbers(draws=True), BATCH, shuffle=True))
        return len(loader), [[noted(batch) for batch in loader] for _ in range(2)]

    stock = run(torch.utils.data.DataLoader, lambda accelerator, own: accelerator.prepare(own))
    with torchs_engine_forbidden():
        assert run(DataLoader, prepare) == stock


def uneven_batches_have_no_padding(folder):
    loader = prepare(new_accelerator(even_batches=False), native(shuffle=True))
    assert sorted(of_all_ranks(indices(map(noted, loader)))) == EVERY_SAMPLE


def split_batches_shares_each_batch(folder):
    loader = prepare(new_accelerator(split_batches=True), native())
    assert of_all_ranks(next(iter(loader))["index"].tolist()) == list(range(BATCH))
    assert loader.total_batch_size == BATCH


def a_repeated_batch_of_a_batch_sampler_is_dropped(folder):
    accelerator, gathered = new_accelerator(), []
    for batch in prepare(accelerator, al.DataLoader(Numbers(), batch_sampler=UNEQUAL)):
        gathered += accelerator.gather_for_metrics(batch["index"].tolist())
    assert gathered == EVERY_SAMPLE


def a_state_loaded_before_prepare_is_kept(folder):
    accelerator, first = new_accelerator(), native(shuffle=True)
    seen = [noted(next(iter(prepare(accelerator, first))))]
    second = native(shuffle=True)
    second.load_state_dict(first.state_dict())
    seen += map(noted, prepare(accelerator, second))
    assert len(seen) == len(second)
    assert set(of_all_ranks(indices(seen))) == set(EVERY_SAMPLE)


def what_two_ranks_cannot_do_is_refused(folder):
    unseeded = torch.utils.data.WeightedRandomSampler([1.0] * SIZE, SIZE)
    for options, config, name in [
        ({"shard": al.Shard(0, 1)}, {}, "rank 0 of 1"),
        ({"shard": al.Shard.from_env("exact")}, {}, "even_batches=True"),
        ({"shard": al.Shard.from_env()}, {"even_batches": False}, "even_batches=False"),
        ({"shard": al.Shard.from_env()}, {"split_batches": True}, "split_batches"),
        ({"sampler": unseeded}, {}, "no generator"),
    ]:
        with pytest.raises(al.errors.OptionError, match=name):
            prepare(new_accelerator(**config), native(**options))
    with pytest.raises(al.errors.OptionError, match="split_batches=True needs"):
        prepare(new_accelerator(split_batches=True), al.DataLoader(Numbers(), 3))

    accelerator = new_accelerator()
    for _ in prepare(accelerator, native(in_order=False)):
        if accelerator.gradient_state.end_of_dataloader:
            with pytest.warns(UserWarning, match="counts a few samples twice"):
                accelerator.gather_for_metrics([0])
            break
    else:
        raise AssertionError("No batch was the last.")


def _cases(check, cases):
    return {f"{check.__name__}[{name}]": functools.partial(check, *case) for name, case in cases}


CHECKS = {
    **_cases(each_sample_counts_once_and_the_last_batch_syncs, EVALUATED.items()),
    **_cases(a_resumed_run_is_the_unbroken_one, RESUMED.items()),
    **_cases(the_drop_in_gives_what_accelerate_gives, [(",".join(c), [c]) for c in OPTIONS]),
    **{
        check.__name__: check
        for check in [
            uneven_batches_have_no_padding,
            split_batches_shares_each_batch,
            a_repeated_batch_of_a_batch_sampler_is_dropped,
            a_state_loaded_before_prepare_is_kept,
        ]
    },
}
