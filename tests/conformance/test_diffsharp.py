"""The values that DiffSharp's own tests expect of its datasets and loader."""

import itertools

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

import asyncloader as al
from asyncloader.datasets import CIFAR10, CIFAR100, MNIST, ArrayDataset, TextDataset
from tests.datasets.support import idx_bytes, read_all
from tests.placement.cuda.rigs import RIGS, simulated

# As long as the text of their test, with the same alphabet size and the same second window.
TEXT = (
    "A merry baker sang of figs, limes and cold white tea "
    "as the village kept to its beds and the river ran on to the Town."
)
ROWS = ArrayDataset(np.arange(1, 19).reshape(6, 3), np.array([1, 0, 1, 1, 2, 3]))


def zeros(count):
    return ArrayDataset(np.zeros((count, 64), np.float32), np.zeros((count, 16), np.float32))


def first_shapes(dataset):
    with al.DataLoader(dataset, 16) as loader:
        return tuple(side.shape for side in next(iter(loader)))


@pytest.mark.parametrize(("drop_last", "batches"), [(False, 63), (True, 62)])
def test_the_length_counts_batches(drop_last, batches):
    with al.DataLoader(zeros(1000), 16, drop_last=drop_last) as loader:
        assert len(loader) == len(list(loader.epoch())) == batches


def test_an_epoch_can_be_cut_short_but_not_stretched():
    with al.DataLoader(zeros(100), 10) as loader:
        assert [index for index, _ in loader.epoch(3)] == [0, 1, 2]
        for count in (0, 11):
            with pytest.raises(ValueError, match="num_batches"):
                loader.epoch(count)


async def test_one_batch_comes_on_demand():
    async with al.DataLoader(zeros(100), 16) as loader:
        assert [len((await loader.peek(size))[0]) for size in (None, 5, 20)] == [16, 5, 20]


def test_a_dataset_of_arrays_has_their_rows():
    assert (len(zeros(128)), first_shapes(zeros(128))) == (128, ((16, 64), (16, 16)))
    with pytest.raises(al.LoaderError):
        ArrayDataset(np.zeros(3), np.zeros(4))


def test_a_slice_is_a_subset():
    assert read_all(ROWS[1:3]) == [([4, 5, 6], 0), ([7, 8, 9], 1)]


def test_filter_keeps_the_matches_and_may_find_none():
    ones = ROWS.filter(lambda sample: sample[1] == 1)
    assert [row for row, _ in read_all(ones)] == [[1, 2, 3], [7, 8, 9], [10, 11, 12]]
    assert len(ROWS.filter(lambda sample: False)) == 0


DTYPES = ["bfloat16", "float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64"]


@pytest.mark.parametrize("backend", list(itertools.product(["numpy", "torch"], repeat=2)))
def test_each_side_gets_its_own_dtype_and_backend(backend):
    kinds = {"numpy": np.ndarray, "torch": torch.Tensor}
    for dtype in itertools.product([*DTYPES, "bool"], repeat=2):
        with al.DataLoader(ROWS, 6, dtype=dtype, backend=backend) as loader:
            [batch] = loader
        assert tuple(str(side.dtype).removeprefix("torch.") for side in batch) == dtype
        assert [type(side) for side in batch] == [kinds[name] for name in backend]


@pytest.mark.parametrize(("device", "far"), [(("cuda", "cpu"), 0), (("cpu", "cuda"), 1)])
def test_each_side_gets_its_own_device(monkeypatch, device, far):
    with simulated(monkeypatch, "lazy") as simulator:
        gpu = RIGS["cupy"](simulator, monkeypatch)
        with al.DataLoader(ROWS, 6, device=device) as loader:
            [batch] = loader
            assert [type(side) is np.ndarray for side in batch] == [d == "cpu" for d in device]
            np.testing.assert_array_equal(gpu.read(batch[far]), ROWS.get_batch(range(6))[far])


def test_a_text_has_a_sorted_alphabet_and_survives_encoding():
    text = TextDataset(TEXT, 6)
    assert (len(TEXT), len(text.alphabet), len(text)) == (118, 26, 112)
    assert text.decode(text.encode(TEXT)) == TEXT
    assert [text.decode(side) for side in text[1]] == [" merry", "merry "]


def test_unshifted_one_hot_windows_are_a_few_lines_away():
    text = TextDataset(TEXT, 6)
    windows = sliding_window_view(text.encode(TEXT), 6)
    one_hot = al.transforms.OneHot(len(text.alphabet), field=0)
    dataset = ArrayDataset(windows, windows).map(one_hot)
    inputs, target = dataset[1]
    assert (len(dataset), inputs.shape) == (113, (6, 26))
    assert (text.decode(inputs.argmax(-1)), target.tolist()) == (" merry", [0, 16, 9, 20, 20, 25])


@pytest.mark.parametrize(("stem", "count"), [("train", 60_000), ("t10k", 10_000)])
def test_mnist_has_its_sizes(tmp_path, stem, count):
    (tmp_path / "mnist").mkdir()
    for name, shape in (("images-idx3", (count, 28, 28)), ("labels-idx1", count)):
        (tmp_path / f"mnist/{stem}-{name}-ubyte").write_bytes(idx_bytes(np.zeros(shape, "u1")))
    dataset = MNIST(tmp_path, train=stem == "train")
    assert (len(dataset), first_shapes(dataset)) == (count, ((16, 1, 28, 28), (16,)))


@pytest.mark.parametrize(
    ("kind", "folder", "sizes"),
    [
        (
            CIFAR10,
            "cifar10/cifar-10-batches-bin",
            dict.fromkeys(["test_batch", *(f"data_batch_{n}" for n in range(1, 6))], 30_730_000),
        ),
        (CIFAR100, "cifar100/cifar-100-binary", {"train": 153_700_000, "test": 30_740_000}),
    ],
)
def test_cifar_files_of_the_published_sizes_have_their_counts(tmp_path, kind, folder, sizes):
    (tmp_path / folder).mkdir(parents=True)
    for name, size in sizes.items():
        with (tmp_path / folder / f"{name}.bin").open("wb") as file:
            file.truncate(size)
    test = kind(tmp_path, train=False)
    assert (len(kind(tmp_path)), len(test)) == (50_000, 10_000)
    assert first_shapes(test) == ((16, 3, 32, 32), (16,))


def test_cifar_names_its_classes():
    names = CIFAR100.classes
    assert (len(CIFAR10.classes), len(names), names) == (10, 100, tuple(sorted(set(names))))
    assert names[:3] + names[-3:] == ("apple", "aquarium_fish", "baby", "wolf", "woman", "worm")
