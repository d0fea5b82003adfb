"""What a worker rebuilds from a pickle, tried without a worker."""

import pickle
import sys

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

import asyncloader as al
from asyncloader._workers import mapped_files, pickling
from tests.placement.objects import boxes, described, images, measured

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def received(packed):
    return pickling.unpack_apart(packed._replace(buffers=[b.copy() for b in packed.buffers]))


def size_of(packed):
    return len(packed.data) + sum(map(len, packed.buffers))


WAYS = {
    "dataset": lambda value: received(pickling.pack_apart(value, local=True)),
    "task": lambda value: pickling.unpack(pickling.pack(value)),
    "batch": lambda value: pickle.loads(pickling.reply(value)),
}


@pytest.fixture(params=WAYS)
def sent(request):
    return WAYS[request.param]


@pytest.mark.parametrize("make", [boxes, measured])
@pytest.mark.parametrize("shape", [(), (0, 4), (2, 4)])
def test_a_subclass_keeps_its_attributes(sent, make, shape):
    value = make(np.ones(shape))
    assert described(sent(value)) == described(value)
    value.canvas = value
    assert (copy := sent(value)).canvas is copy


def test_classes_that_pickle_themselves_still_do(sent):
    assert sent(np.ma.masked_equal([1, 2], 2)).tolist() == [1, None]
    parameter = sent(torch.nn.Parameter(torch.ones(2)))
    assert type(parameter) is torch.nn.Parameter and parameter.requires_grad
    assert sent(torch.ones(2, requires_grad=True)).requires_grad
    assert sent(torch.eye(2).to_sparse()).is_sparse


def test_the_order_of_axes_in_memory_is_kept(sent):
    tensor, array = images(2, 3, 4, 5), np.arange(6).reshape(2, 3).T
    assert sent(tensor).stride() == tensor.stride() and torch.equal(sent(tensor), tensor)
    assert sent(array).strides == array.strides


@pytest.mark.parametrize("dtype", ["u1", ">i4", "M8[s]", "bfloat16", "U3", "i2,f8", "O"])
def test_any_view_keeps_its_values(sent, dtype):
    base = np.arange(24).astype(dtype).reshape(4, 6)
    views = [base[::-1, ::-2], base[1, 2, ...], base[:0], base[:, 1], base.T, base]
    views += [np.broadcast_to(base[2], (3, 6)), sliding_window_view(base, 2, 1)]
    for copy, view in zip(sent(views), views, strict=True):
        np.testing.assert_array_equal(copy, view, strict=True)


OVERLAPPING = {
    "windows": lambda base: sliding_window_view(base, 512),
    "slices": lambda base: [base[start : start + 20_000] for start in range(0, 30_000, 300)],
    "unfolded": lambda base: torch.from_numpy(base).unfold(0, 512, 1),
    "broadcast": lambda base: np.broadcast_to(base, (500, len(base))),
}


@pytest.mark.parametrize("view", OVERLAPPING)
def test_memory_that_views_share_is_sent_once(view):
    base = np.arange(50_000, dtype="f4")
    rows = OVERLAPPING[view](base)
    packed = pickling.pack_apart(rows, local=True)
    assert size_of(packed) < 1.1 * base.nbytes
    assert received(packed)[-7].tolist() == rows[-7].tolist()
    assert pickling.same(packed, pickling.pack_apart(OVERLAPPING[view](base.copy()), local=True))


def test_a_small_part_of_an_array_is_sent_without_the_rest():
    base = np.zeros((1000, 1000))
    assert size_of(pickling.pack_apart([base[3], base[:, 3]], local=True)) < 20_000


def test_a_write_shows_in_the_views_that_it_shows_in_here():
    base = np.zeros(8)
    views = sliding_window_view(base, 2), base, base[2:], torch.from_numpy(base)[3:]
    windows, base, tail, tensor = WAYS["dataset"](views)
    base[3] = 7
    assert windows[2, 1] == tail[1] == tensor[0] == 7 and not windows.flags.writeable


@pytest.fixture(params=["here", "on another machine", "without /proc"])
def pack(request, monkeypatch):
    if request.param == "without /proc":
        monkeypatch.setattr(mapped_files.MappedFiles, "_mappings", None)
    return lambda value: pickling.pack_apart(value, local=request.param != "on another machine")


@pytest.fixture
def path(tmp_path):
    np.arange(50_000, dtype="f4").tofile(tmp_path / "rows")
    return tmp_path / "rows"


def test_windows_of_a_map_are_sent_by_name(pack, path):
    mapped = np.memmap(path, "f4", "r", offset=4 * 5000)
    packed = pack((mapped, sliding_window_view(mapped, 512)))
    copy, windows = received(packed)
    assert size_of(packed) < 2000 and windows[9].tolist() == list(range(5009, 5521))
    assert (type(copy), copy.filename, copy.offset) == (np.memmap, path, mapped.offset)


def test_a_file_that_is_replaced_too_late_is_refused_and_left_alone(pack, path):
    packed = pack(np.memmap(path, "f4", "r+"))
    path.rename(path.with_name("old"))
    path.write_bytes(b"1234")
    with pytest.raises(al.LoaderError, match=r"maps .*rows.*shorter or another one"):
        received(packed)
    assert path.read_bytes() == b"1234"


def test_a_shared_tensor_that_must_be_copied_gives_a_warning():
    with pytest.warns(RuntimeWarning, match="shared memory reaches these workers as a copy"):
        packed = pickling.pack_apart(torch.ones(1).share_memory_(), local=False)
    assert received(packed).tolist() == [1]


@on_linux
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_tensor_on_a_read_only_map_goes_by_name_and_may_be_changed(path):
    tensor = torch.from_numpy(np.memmap(path, "f4", "r"))
    packed = pickling.pack_apart(tensor, local=True)
    assert size_of(packed) < 2000
    assert received(packed)[:2].add_(1).tolist() == [1, 2] and tensor[0] == 0


@on_linux
def test_a_map_outlasts_a_file_of_its_size_that_takes_its_name_later(path):
    mapped = np.memmap(path, "f4", "r")
    packed = pickling.pack_apart(mapped, local=True)
    path.unlink()
    np.zeros(50_000, "f4").tofile(path)
    assert received(packed)[-1] == 49_999


@on_linux
def test_a_private_map_of_torchs_is_copied_without_a_warning(path):
    tensor = torch.from_file(str(path), shared=False, size=3)
    tensor[1] = 7
    assert WAYS["dataset"](tensor).tolist() == [0, 7, 2]


@on_linux
@pytest.mark.parametrize("local", [True, False])
def test_a_map_whose_file_was_renamed_keeps_its_rows(path, local):
    mapped = np.memmap(path, "f4", "r+")
    path.rename(path.with_name("old"))
    np.zeros(50_000, "f4").tofile(path)
    assert received(pickling.pack_apart(mapped, local=local))[-1] == 49_999
