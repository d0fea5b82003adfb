"""A dataset written for torch's workers runs unchanged."""

import os
import sys

import psutil
import pytest

import asyncloader as al
from tests.loader.support import flat, plain
from tests.placement.objects import boxes, described, images, measured
from tests.workers.process.support import processes

torch = pytest.importorskip("torch")
data = torch.utils.data
PRELOADS = True


class Augmented(data.Dataset):
    def __init__(self, transform):
        self.images = torch.arange(20 * 3 * 32 * 32.0).reshape(20, 3, 32, 32)
        self.transform = transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index]), index


class Counting(data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(7))


@pytest.mark.parametrize(
    ("dataset", "options", "executor"),
    [
        (Augmented(abs), {"num_workers": 1}, "process"),
        (Augmented(abs), {}, "thread"),
        (Augmented(abs), {"num_workers": 0}, "thread"),
        (Augmented(abs), {"num_workers": 2, "executor": "thread"}, "thread"),
        (range(9), {"num_workers": 2}, "thread"),
        (Counting(), {"num_workers": 2}, "thread"),
        (Counting(), {"num_workers": 2, "transform": abs}, "process"),
    ],
)
def test_num_workers_means_processes_on_a_torch_dataset(dataset, options, executor):
    assert al.DataLoader(dataset, **options).options.executor == executor


@pytest.mark.parametrize(
    "dataset",
    [
        Augmented(lambda image: image.flip(-1)),
        Augmented(lambda image: image.permute(1, 2, 0).bfloat16()),
        Augmented(
            torch.nn.Sequential(torch.nn.Conv2d(3, 1, 1), torch.nn.Sigmoid()).requires_grad_(False)
        ),
        data.Subset(Augmented(abs), [7, 1, 4, 4]) + Augmented(abs),
        data.TensorDataset(torch.eye(200).T[::2], torch.arange(100)),
    ],
    ids=["lambda", "bfloat16", "module", "combined", "strided"],
)
@pytest.mark.parametrize("collate", [None, data.default_collate], ids=["ours", "torchs"])
def test_batches_equal_torchs(warm, dataset, collate):
    with al.DataLoader(dataset, 8, num_workers=2, collate_fn=collate) as loader:
        for ours, theirs in zip(loader, data.DataLoader(dataset, 8), strict=True):
            torch.testing.assert_close(list(ours), theirs)


def test_torchs_generator_follows_the_batch_and_not_the_worker(sync, warm):
    dataset = Augmented(lambda _: torch.rand((), dtype=torch.float64))
    state = torch.get_rng_state()
    # With one batch in flight, the first worker gets them all.
    one, two = (sync.loader(dataset, 2, num_workers=2, prefetch=count) for count in (1, 4))
    epochs = [sync.take(one), sync.take(one)]
    assert [sync.take(two), sync.take(two)] == epochs
    assert len(set(flat(draws for draws, _ in flat(epochs)))) == 40
    assert torch.equal(torch.get_rng_state(), state)


def test_a_worker_has_torch_on_one_thread_and_none_of_our_settings(warm):
    def look(_):
        torch = sys.modules["torch"]
        leader = psutil.Process(os.getppid())
        info = torch.utils.data.get_worker_info()
        return leader.num_threads(), torch.get_num_threads(), info, torch.get_default_dtype()

    torch.set_default_dtype(torch.float64)
    try:
        with al.DataLoader(Augmented(look), None, sampler=[0], num_workers=2) as loader:
            assert plain(list(loader)) == [((1, 1, None, torch.float32), 0)]
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("options", [{}, {"dtype": "float64"}])
def test_subclasses_and_channels_last_cross_both_ways(warm, options):
    sample = boxes(images(4, 3, 32, 32)), measured([1.0, 2.0]), images(4, 3, 32, 32)
    for dataset in ([sample], iter([sample])):
        with processes(dataset, None, **options) as loader:
            ((tensor, array, pixels),) = loader
        assert [described(tensor), described(array)] == list(map(described, sample[:2]))
        assert tensor.stride() == pixels.stride() == sample[2].stride()
        assert torch.equal(pixels, sample[2])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_shared_tensor_is_shared_both_ways_within_a_loop(warm):
    level, seen = torch.zeros(4).share_memory_()[2:], torch.zeros(6).share_memory_()

    def read(index):
        seen[index] = index
        return level[0].item()

    with processes(range(6), transform=read, prefetch=1) as loader:
        batches = iter(loader)
        assert next(batches) == 0
        level += 5
        assert [batch.item() for batch in batches][1:] == [5] * 4  # one was prefetched
    assert seen.tolist() == list(range(6))
