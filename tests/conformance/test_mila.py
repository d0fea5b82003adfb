"""The values that Mila's own tests expect of its loaders."""

import numpy as np
import pytest

import asyncloader as al
from asyncloader.datasets import MNIST, ArrayDataset, TokenDataset
from asyncloader.memory import HostMemory, ManagedMemory, PinnedMemory, Pooled, Tracked
from tests.datasets.support import idx_bytes
from tests.placement.cuda.rigs import RIGS, simulated


def pairs(batch_size=32, **options):
    dataset = ArrayDataset(np.ones((320, 4), np.float32), np.ones(320, np.float32))
    return al.DataLoader(dataset, batch_size, **options)


@pytest.fixture
def tokens(tmp_path):
    def loader(ids, batch_size, seq_len):
        np.asarray(ids, np.int32).tofile(path := tmp_path / "tokens.bin")
        dataset = TokenDataset(path, seq_len, "int32", stride=seq_len + 1)
        return al.DataLoader(dataset, batch_size, drop_last=True)

    return loader


@pytest.fixture
def gpu(monkeypatch):
    with simulated(monkeypatch, "lazy") as simulator:
        yield RIGS["cupy"](simulator, monkeypatch)


def test_the_position_counts_batches_and_stays_put_past_the_end():
    with pairs() as loader:
        assert (len(loader), loader.position) == (10, (0, 0))
        batches = iter(loader)
        assert [loader.position for _ in batches] == [*((0, n) for n in range(1, 10)), (1, 0)]
        assert (next(batches, None), loader.position) == (None, (1, 0))


def test_reset_returns_to_the_first_batch():
    with pairs() as loader:
        batches = iter(loader)
        for _ in range(3):
            next(batches)
        assert loader.position == (0, 3)
        loader.reset()
        assert (loader.position, len(list(loader))) == ((0, 0), 10)


@pytest.mark.parametrize("batch_size", [0, -1])
def test_a_batch_size_below_one_is_invalid(batch_size):
    with pytest.raises(ValueError, match="batch_size"):
        pairs(batch_size)


@pytest.mark.parametrize(
    ("dtype", "mixed"),
    [(None, False), ("FP32", False), (("FP32", "float32"), False), (("FP32", "INT32"), True)],
)
def test_two_dtypes_are_mixed_precision(dtype, mixed):
    with pairs(dtype=dtype) as loader:
        inputs, targets = next(iter(loader))
    assert loader.options.mixed_precision is mixed is (inputs.dtype != targets.dtype)
    assert ("mixed precision" in repr(loader)) is mixed


@pytest.mark.parametrize(
    ("options", "pinned"),
    [
        (dict, False),
        (lambda: {"memory": HostMemory()}, False),
        (lambda: {"memory": ManagedMemory()}, False),
        (lambda: {"memory": Tracked(Pooled(PinnedMemory()))}, True),
        (lambda: {"device": "cuda"}, True),
        (lambda: {"device": "cuda", "memory": HostMemory()}, False),
    ],
)
def test_only_pinned_memory_is_pinned(gpu, options, pinned):
    with pairs(**options()) as loader:
        assert loader.options.pinned is pinned is ("pinned memory" in repr(loader))


def test_plain_host_memory_can_feed_a_gpu(gpu):
    with pairs(device="cuda", memory=HostMemory()) as loader:
        assert gpu.read(next(iter(loader))[0]).sum() == 128


@pytest.mark.parametrize("name", ["pinned", "mixed_precision"])
def test_the_answers_are_read_only(name):
    with pytest.raises(AttributeError):
        setattr(pairs().options, name, True)


def test_the_summary_line_counts_batches_and_samples():
    assert repr(pairs()) == "DataLoader(ArrayDataset, 10 batches of 32 samples per batch)"


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        *{"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}.items(),
        *{"FP8_E4M3": "float8_e4m3fn", "FP8_E5M2": "float8_e5m2"}.items(),
        ("FP4_E2M1", "float4_e2m1fn"),
        *((f"{u}INT{bits}", f"{u}INT{bits}".lower()) for u in ("", "U") for bits in (8, 16, 32)),
    ],
)
def test_each_dtype_goes_by_milas_name(name, ours):
    with pairs(dtype=(name, None)) as loader:
        inputs, _ = next(iter(loader))
    assert (inputs.dtype.name, inputs.astype(np.float32).sum()) == (ours, 128)


def test_the_dtype_without_a_counterpart_is_refused_by_name():
    with pytest.raises(ValueError, match="FP4_E3M0"):
        pairs(dtype="FP4_E3M0")


@pytest.mark.parametrize("seq_len", [0, -10])
def test_a_sequence_length_below_one_is_invalid(tokens, seq_len):
    with pytest.raises(ValueError, match="seq_len"):
        tokens(range(100), 4, seq_len)


def test_a_missing_ragged_or_short_token_file_is_an_error(tmp_path, tokens):
    with pytest.raises(FileNotFoundError):
        TokenDataset(tmp_path / "three.bin", 128, "int32")
    (tmp_path / "three.bin").write_bytes(b"abc")
    with pytest.raises(al.LoaderError, match="3 bytes"):
        TokenDataset(tmp_path / "three.bin", 128, "int32")
    with pytest.raises(al.LoaderError, match="100 tokens"):
        tokens(range(100), 4, 128)


@pytest.mark.parametrize("shape", [(4, 128), (8, 256)])
def test_token_batches_have_their_shape(tokens, shape):
    with tokens(range(10_000), *shape) as loader:
        assert loader.dataset.num_tokens == 10_000
        assert {(side.shape, side.dtype.name) for b in loader for side in b} == {(shape, "int32")}


def test_a_target_is_its_input_one_token_on(tokens):
    with tokens(np.resize(range(100, 110), 5000), 2, 8) as loader:
        inputs, targets = map(np.concatenate, zip(*loader, strict=True))
    np.testing.assert_array_equal(targets[:, :-1], inputs[:, 1:])
    assert inputs[:2, 0].tolist() == [100, 109]


@pytest.mark.parametrize(
    ("count", "batch_size", "seq_len", "batches"),
    [
        (10_000, 4, 128, 19),
        (10_000, 2, 64, 76),
        (5000, 2, 8, 277),
        (10_000, 8, 256, 4),
        (100_000, 4, 128, 193),
        (1000, 2, 16, 29),
        (50_000, 1, 2048, 24),
    ],
)
def test_an_epoch_has_milas_windows_once_each(tokens, count, batch_size, seq_len, batches):
    with tokens(range(count), batch_size, seq_len) as loader:
        starts = [start for inputs, _ in loader for start in inputs[:, 0].tolist()]
    assert len(loader) == batches
    assert starts == [k * (seq_len + 1) for k in range(batches * batch_size)]


def test_tracked_memory_counts_an_allocation_and_its_return():
    memory = Tracked(HostMemory())
    buffer = memory.allocate(1024, alignment=64)
    held = memory.stats
    assert (held.total_bytes, held.current_bytes, held.peak_bytes) == (1024, 1024, 1024)
    assert held.allocations == 1
    memory.deallocate(buffer)
    after = memory.stats
    assert (after.current_bytes, after.peak_bytes, after.deallocations) == (0, 1024, 1)
    assert after.total_bytes - after.current_bytes == 1024


def test_milas_mnist_batches_are_two_transforms_away(tmp_path):
    images, labels = np.full((5, 28, 28), 51, np.uint8), np.arange(5, dtype=np.uint8)
    (tmp_path / "train-images.idx3-ubyte").write_bytes(idx_bytes(images))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(idx_bytes(labels))
    steps = [al.transforms.OneHot(10), al.transforms.Normalize(0, 1)]
    with al.DataLoader(MNIST(tmp_path), 4, drop_last=True, batch_transform=steps) as loader:
        [(inputs, targets)] = loader
    np.testing.assert_allclose(inputs.reshape(4, -1), np.full((4, 784), 0.2), rtol=1e-6)
    np.testing.assert_array_equal(targets, np.eye(4, 10, dtype=np.float32), strict=True)
