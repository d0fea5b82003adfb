import collections
import dataclasses
import functools
import threading

import ml_dtypes
import numpy as np
import pytest

import asyncloader as al
from asyncloader.collate import pack_field, pack_fields
from tests.loader.support import PATIENCE

SAMPLES = [{"in": {"x": np.arange(6).reshape(2, 3) + 10 * i}, "y": i} for i in range(7)]
X = np.stack([sample["in"]["x"].ravel() for sample in SAMPLES], axis=1)


def matrices(width, dtype="float32", order="F"):
    return {"in/x": np.full((6, width), -1, dtype, order), "y": np.full((1, width), -1, dtype)}


@pytest.mark.parametrize("order", ["F", "C"])
@pytest.mark.parametrize("dtype", ["float32", "int16", ml_dtypes.bfloat16, "complex64"])
def test_samples_fill_the_first_columns_and_the_result_is_a_copy_of_those(dtype, order):
    out = matrices(9, dtype, order)
    packed = pack_fields(SAMPLES, out)
    assert (out["in/x"][:, :7] == X).all() and (out["in/x"][:, 7:] == -1).all()
    assert (packed["in/x"] == X).all() and packed["y"].tolist() == [list(range(7))]
    assert packed["in/x"].flags.f_contiguous and packed["in/x"].dtype == dtype
    assert not np.shares_memory(packed["in/x"], out["in/x"])


def test_a_field_is_flattened_row_by_row_however_it_is_stored():
    out = np.zeros((6, 1))
    assert pack_field({"x": np.asfortranarray(np.arange(6).reshape(2, 3))}, "x", out, 0) == 6
    assert out[:, 0].tolist() == list(range(6))


def test_paths_lead_through_every_kind_of_branch():
    point = collections.namedtuple("point", "u v")
    box = dataclasses.make_dataclass("box", ["corner"])
    sample = ({"a/b": 1, 7: 2}, box(point(3, (4,))))
    out = {path: np.zeros((1, 1)) for path in ("0/a/b", "0/7", "1/corner/u", "1/corner/v")}
    pack_fields([sample], out)
    assert [matrix.item() for matrix in out.values()] == [1, 2, 3, 4]


def test_tensors_serve_as_fields_and_as_matrices():
    torch = pytest.importorskip("torch")
    out = torch.zeros(2, 3, dtype=torch.bfloat16)
    pack_field({"x": torch.arange(3.0, requires_grad=True)}, "x", out.T, 1)
    assert out.tolist() == [[0, 0, 0], [0, 1, 2]]


def test_integers_of_64_bits_stay_exact():
    out = np.zeros((2, 1), np.uint64)
    pack_field({"x": [2**64 - 1, 1]}, "x", out, 0)
    assert out[:, 0].tolist() == [2**64 - 1, 1]


@pytest.mark.parametrize(
    ("fields", "kind", "text"),
    [
        ({"z": 1}, ValueError, 'is missing. The sample has field "in/x", field "z"'),
        ({"y": [1, 2]}, ValueError, "has 2 values, but its matrix has 1 rows"),
        ({"y": "7"}, ValueError, "of type str, not numbers"),
        ({"y": None}, ValueError, "NoneType"),
        ({"y": {"z": 1}}, ValueError, "of type dict"),
        ({"y": np.array(["7"])}, ValueError, "not numbers"),
        ({"y": np.ma.array([1], mask=[True])}, ValueError, "masked"),
        ({"y": 1j}, ValueError, "complex"),
        ({"y": 128}, OverflowError, "128"),
        ({"y": np.uint64(2**63)}, OverflowError, "does not fit"),
        ({"y": 2**70}, OverflowError, "neither int64 nor uint64"),
        ({"y": float("nan")}, OverflowError, "nan"),
    ],
)
def test_a_bad_field_is_named_with_its_sample_and_nothing_is_written(fields, kind, text):
    out, bad = matrices(3, "int8"), {"in": SAMPLES[0]["in"], **fields}
    with pytest.raises(kind, match=text) as caught:
        pack_fields([*SAMPLES[:2], bad], out)
    assert 'field "y"' in str(caught.value) and "sample 2" in str(caught.value)
    with pytest.raises(kind, match="column 1"):
        pack_field(bad, "y", out["y"], 1)
    assert all((matrix == -1).all() for matrix in out.values())


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: pack_fields(SAMPLES, matrices(6)), "6 columns, but there are 7"),
        (lambda: pack_fields(SAMPLES[0], matrices(6)), "list of samples"),
        (lambda: pack_fields(SAMPLES, [np.zeros((1, 7))]), "must be a dict"),
        (lambda: pack_fields(SAMPLES, {0: np.zeros((1, 7))}), "path is text"),
        (lambda: pack_fields(SAMPLES, {"y": np.zeros(7)}), r"shape \(7,\)"),
        (lambda: pack_fields(SAMPLES, {"y": [[0] * 7]}), "NumPy array"),
        (lambda: pack_fields(SAMPLES, {"y": np.zeros((1, 7), "U1")}), "must hold numbers"),
        (lambda: pack_fields(SAMPLES, {"y": np.broadcast_to(0, (1, 7))}), "read-only"),
        (lambda: pack_field(SAMPLES[0], "y", np.zeros((1, 2)), 2), "at most 1"),
        (lambda: pack_field(SAMPLES[0], "y", np.zeros((1, 2)), -1), "at least 0"),
    ],
)
def test_bad_arguments_are_refused(call, text):
    with pytest.raises(al.LoaderError, match=text):
        call()


def test_as_a_collate_fn_it_gives_a_short_last_batch_its_own_width():
    collate = functools.partial(pack_fields, matrices=matrices(3))
    with al.DataLoader(SAMPLES, 3, collate_fn=collate) as loader:
        batches = list(loader)
    assert [batch["in/x"].shape for batch in batches] == [(6, 3), (6, 3), (6, 1)]
    assert (np.hstack([batch["in/x"] for batch in batches]) == X).all()


def test_workers_that_share_the_matrices_do_not_mix_their_batches():
    out, together = matrices(2), threading.Barrier(4, timeout=PATIENCE)

    def collate(samples):
        packed = pack_fields(samples, out)
        together.wait()  # all four have written before any result is copied
        return packed

    with al.DataLoader(SAMPLES, 2, collate_fn=collate, num_workers=4) as loader:
        assert (np.hstack([batch["in/x"] for batch in loader]) == X).all()


def test_a_transposed_batch_has_the_bytes_of_the_column_major_matrix():
    with al.DataLoader(
        SAMPLES,
        7,
        collate_fn=functools.partial(pack_fields, matrices=matrices(7)),
        batch_transform=lambda batch: {path: matrix.T for path, matrix in batch.items()},
    ) as loader:
        (batch,) = loader
    assert batch["in/x"].T.flags.f_contiguous and (batch["in/x"].T == X).all()
