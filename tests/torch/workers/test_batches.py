import os
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from asyncloader._placement.batch_plan import BatchPlan
from asyncloader.torch import DataLoader
from tests.placement.cuda.rigs import TorchRig, simulated
from tests.torch.workers.support import Calling, assert_like_torch, plain


class Tagged(torch.Tensor):
    pass


def through_a_worker(make):
    (batch,) = DataLoader(Calling(lambda _: make(), 1), None, collate_fn=lambda x: x, num_workers=1)
    return batch


def tensors():
    large = torch.arange(60000.0).reshape(2, 3, 100, 100)
    frozen = np.arange(20000.0)
    frozen.flags.writeable = False
    return {
        "dtypes": [torch.ones(3, dtype=t) for t in (torch.bfloat16, torch.bool, torch.cfloat)],
        "odd": [torch.tensor(3), torch.empty(0, 4), torch.ones(1).expand(5, 2), large[1, 2, 3]],
        "views": [large, large.mT, large[1], large[0, 0, :9, 0]],
        "channels_last": large.to(memory_format=torch.channels_last),
        "arrays": [frozen.copy(), np.asfortranarray(large.numpy()), np.array(["a", None])],
        "frozen": frozen,
        "subclass": large[0, 0].as_subclass(Tagged),
    }


def test_tensors_and_arrays_keep_their_types_strides_and_shared_storage():
    batch, expected = through_a_worker(tensors), tensors()
    expected["frozen"] = expected["frozen"].copy()
    assert plain(batch) == plain(expected)
    assert batch["views"][0].data_ptr() == batch["views"][1].data_ptr()
    assert batch["odd"][3].untyped_storage().nbytes() == 400
    assert batch["dtypes"][0].data_ptr() % 64 == 0


def test_special_tensors_arrive_whole():
    def make():
        dense = torch.eye(200)
        tagged = dense.as_subclass(Tagged)
        tagged.tag = "mine"
        pieces = [torch.ones(2), torch.ones(3)]
        return {
            "sparse": [dense.to_sparse(), dense.to_sparse_csr()],
            "nested": [torch.nested.nested_tensor(pieces, layout=k) for k in (None, torch.jagged)],
            "grad": [torch.nn.Parameter(dense), dense.clone().requires_grad_()],
            "quantized": torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
            "conjugate": torch.tensor([1 + 2j]).conj(),
            "tagged": tagged,
        }

    with warnings.catch_warnings(action="ignore"):  # torch calls several of these prototypes
        batch = through_a_worker(make)
        assert [t.layout for t in batch["sparse"]] == [torch.sparse_coo, torch.sparse_csr]
        assert all(t.to_dense().equal(torch.eye(200)) for t in batch["sparse"])
        assert [plain(t.unbind()) for t in batch["nested"]] == [
            plain((torch.ones(2), torch.ones(3)))
        ] * 2
        assert batch["quantized"].dequantize().equal(torch.eye(200))
    assert [type(t) for t in batch["grad"]] == [torch.nn.Parameter, torch.Tensor]
    assert all(t.requires_grad for t in batch["grad"])
    assert batch["conjugate"].tolist() == [1 - 2j]
    assert (type(batch["tagged"]), batch["tagged"].tag) == (Tagged, "mine")


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_default_collate_gives_what_it_gives_in_torchs_workers():
    samples = [
        (torch.ones(2), torch.ones(2, dtype=torch.float64)),
        (torch.ones(2, dtype=torch.int64), torch.ones(2)),
        (torch.ones(2), torch.ones(3)),
        (torch.ones(2, requires_grad=True),) * 2,
        (torch.rand(1, 3, 60, 60).to(memory_format=torch.channels_last),) * 2,
        (torch.rand(9000).as_subclass(Tagged),) * 2,
        (torch.empty(0, 2),) * 2,
        (np.arange(9000).reshape(3, -1),) * 2,
        (np.array(1.5), np.array(2.5)),
        (np.ones(2, "f4"), np.ones(2, "f8")),
        (np.arange(4), np.arange(4)[::-1]),
        (np.ones(2, ">f4"),) * 2,
        (np.array(["a"]),) * 2,
    ]
    assert_like_torch([sample for pair in samples for sample in pair], (1000,), batch_size=2)


def test_a_collate_fn_may_keep_its_batches():
    kept = []

    def collate(samples):
        kept.append(default_collate(samples))
        return [kept[-1], kept[0]]

    dataset = Calling(lambda key: torch.full((9000,), key + 1.0), 12)
    for key, (new, first) in enumerate(DataLoader(dataset, collate_fn=collate, num_workers=1)):
        assert (new == key + 1).all() and (first == 1).all()


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_kept_batches_stay_whole_and_take_no_descriptors():
    before = len(os.listdir("/proc/self/fd"))
    dataset = Calling(lambda key: (torch.full((8192,), float(key)), key), 1500)
    batches = list(DataLoader(dataset, num_workers=2))
    assert len(os.listdir("/proc/self/fd")) < before + 20
    assert all(large[0, -1] == small == key for key, (large, small) in enumerate(batches))


def test_a_gpu_copies_from_the_slab_that_the_worker_stacked_into(monkeypatch):
    direct, in_place = [], BatchPlan._in_place

    def watched(*arguments):
        direct.append(len(found := in_place(*arguments)))
        return found

    monkeypatch.setattr(BatchPlan, "_in_place", watched)
    dataset = Calling(lambda key: (torch.full((300_000,), float(key)), key))
    with simulated(monkeypatch) as simulator:
        rig = TorchRig(simulator, monkeypatch)
        for number, (large, keys) in enumerate(
            DataLoader(dataset, 2, num_workers=2, device="cuda")
        ):
            assert rig.is_on_device(large)
            expected = [2 * number, 2 * number + 1]
            assert rig.read(large)[:, -1].tolist() == rig.read(keys).tolist() == expected
    assert direct == [1] * 4
