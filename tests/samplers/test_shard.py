"""`al.Shard` and the launchers that it reads."""

import numpy as np
import pytest

import asyncloader as al

LAUNCHERS = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for names in LAUNCHERS:
        for name in names:
            monkeypatch.delenv(name, raising=False)


def test_a_shard_is_a_value_that_pads_by_default():
    shard = al.Shard(np.int64(1), np.int32(4))
    assert {shard} == {al.Shard(1, 4, "pad")}
    assert type(shard.rank) is type(shard.world_size) is int
    with pytest.raises(AttributeError):
        shard.rank = 0


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((2, 2), "rank"),
        ((-1, 2), "rank"),
        (("0", 2), "rank"),
        ((0, 0), "world_size"),
        ((0, 2.0), "world_size"),
        ((0, 2, "repeat"), "uneven"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, name):
    with pytest.raises(al.LoaderError, match=name):
        al.Shard(*arguments)


def test_from_env_works_in_a_single_process():
    assert al.Shard.from_env() == al.Shard(0, 1)


@pytest.mark.parametrize(("rank", "size"), LAUNCHERS)
def test_from_env_reads_each_launcher(monkeypatch, rank, size):
    monkeypatch.setenv(rank, "2")
    monkeypatch.setenv(size, "3")
    assert al.Shard.from_env("exact") == al.Shard(2, 3, "exact")


def test_torchrun_inside_srun_wins(monkeypatch):
    for name, value in {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("RANK", "11")
    monkeypatch.setenv("WORLD_SIZE", "16")
    assert al.Shard.from_env() == al.Shard(11, 16)


def test_a_batch_script_with_one_process_is_not_a_launch(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert al.Shard.from_env() == al.Shard(0, 1)


@pytest.mark.parametrize(
    ("variables", "culprit"),
    [
        ({"WORLD_SIZE": "2"}, "RANK is not set"),
        ({"WORLD_SIZE": "2", "LOCAL_RANK": "1", "NODE_RANK": "0"}, "in train_dataloader"),
        ({"WORLD_SIZE": "2", "RANK": ""}, "RANK is ''"),
        ({"WORLD_SIZE": "two", "RANK": "0"}, "WORLD_SIZE is 'two'"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "RANK"),
        ({"WORLD_SIZE": "0", "RANK": "0"}, "WORLD_SIZE"),
    ],
)
def test_a_broken_environment_names_the_variable(monkeypatch, variables, culprit):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=culprit):
        al.Shard.from_env()


def test_a_process_group_wins_over_the_environment(monkeypatch):
    distributed = pytest.importorskip("torch.distributed")
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    distributed.init_process_group("fake", store=fake.FakeStore(), rank=3, world_size=5)
    try:
        assert al.Shard.from_env() == al.Shard(3, 5)
    finally:
        distributed.destroy_process_group()
