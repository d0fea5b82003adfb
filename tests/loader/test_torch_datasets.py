"""Datasets and samplers written for torch's loader give what they give there."""

import pytest

import asyncloader as al
from tests.loader.support import chunks, flat, plain

torch = pytest.importorskip("torch")
data = torch.utils.data


def tensors():
    return data.TensorDataset(torch.arange(20.0).reshape(10, 2), torch.arange(10))


class Counting(data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(7))


@pytest.mark.parametrize(
    "dataset",
    [tensors(), data.Subset(tensors(), [7, 1, 4, 4]), tensors() + tensors()],
    ids=lambda dataset: type(dataset).__name__,
)
def test_batches_equal_torchs(front, dataset):
    ours = list(front.iter(front.loader(dataset, 3)))
    theirs = [tuple(batch) for batch in data.DataLoader(dataset, 3)]
    assert plain(ours) == plain(theirs)
    assert [field.dtype for field in ours[0]] == [torch.float32, torch.int64]


def test_an_iterable_dataset_is_a_stream_despite_its_inherited_getitem(front):
    class Sized(Counting):
        def __len__(self):
            return 7

    assert front.take(front.loader(Sized(), 3)) == chunks(range(7), 3)
    with pytest.raises(ValueError, match="shuffle"):
        al.DataLoader(Sized(), shuffle=True)


def test_a_torch_batch_sampler_sets_the_batches(sync):
    batches = data.BatchSampler(data.SequentialSampler(range(10)), 4, drop_last=True)
    loader = sync.loader(range(10), batch_sampler=batches)
    assert len(loader) == 2
    assert sync.take(loader) == list(batches)


def test_a_distributed_sampler_is_reshuffled_without_being_asked(sync):
    sampler = data.DistributedSampler(range(20), num_replicas=2, rank=1)
    loader = sync.loader(range(20), 4, sampler=sampler)
    epochs = [flat(sync.take(loader)) for _ in range(2)]
    for epoch, order in enumerate(epochs):
        sampler.set_epoch(epoch)
        assert order == list(sampler)


def test_a_distributed_sampler_is_not_sharded_again():
    sampler = data.DistributedSampler(range(20), num_replicas=2, rank=1)
    with pytest.raises(ValueError, match="shard"):
        al.DataLoader(range(20), sampler=sampler, shard=al.Shard(1, 2))


def test_a_tensor_of_indices_is_a_sampler(sync):
    assert sync.take(sync.loader(range(10), 2, sampler=torch.tensor([4, 0, 9]))) == [[4, 0], [9]]
