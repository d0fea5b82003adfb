"""Each command, on each format that `open` knows."""

import numpy as np
import pytest

import asyncloader as al
from tests.cli import files
from tests.datasets.formats import megatron_files, tar_files
from tests.datasets.support import idx_bytes, open_under

ROWS = np.arange(12, dtype=np.uint8).reshape(3, 4)
IMAGES = {f"images/{name}.png": (4, 5) for name in ("cat/0", "cat/1", "dog/0")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    for name in ("0.npy", "1.npy"):
        files.npy(root / name, ROWS)
    np.savez_compressed(root / "a.npz", x=ROWS)
    (root / "a.idx").write_bytes(idx_bytes(ROWS))
    files.hdf5(root / "a.h5", {"x": ROWS, "y": ROWS[:, 0], "z": ROWS[0]}, compression="gzip")
    files.hdf5(root / "calibration.h5", {f"value/{n}/0": ROWS[n] for n in range(3)})
    tar_files.write(root / "a.tar", tar_files.pairs(range(3)))
    tar_files.write(root / "a.tgz", tar_files.pairs(range(3)), "gzip")
    files.parquet(root / "a.parquet", {"a": [1, 2, 3], "b": [1.0, None, 2.0]})
    (root / "a.csv").write_text("a,b\n1,x\n2,y\n3,z\n")
    (root / "a.jsonl").write_text('{"a": {"b": 1}}\n' * 3)
    np.arange(13, dtype="<u2").tofile(root / "tokens.bin")
    megatron_files.write(root / "corpus", ROWS.tolist())
    files.feather(root / "a.feather", {"a": [1, 2, 3]})
    files.images(root, IMAGES)
    (root / "mnist").mkdir()
    (root / "mnist/t10k-images-idx3-ubyte").write_bytes(idx_bytes(np.zeros((3, 28, 28), "u1")))
    (root / "mnist/t10k-labels-idx1-ubyte").write_bytes(idx_bytes(ROWS[0, :3]))
    (root / "cifar/cifar-100-binary").mkdir(parents=True)
    for name in ("train", "test"):
        (root / f"cifar/cifar-100-binary/{name}.bin").write_bytes(bytes(3 * 3074))
    return root


TEXTS = "__key__:str cls:bytes jpg:bytes"
# The arguments; the class, the length, the fields and the bytes of a sample.
CASES = {
    "0.npy": ("NpyDataset", 3, ":uint8[4]", 4),
    "0.npy 1.npy": ("NpyDataset", 6, ":uint8[4]", 4),
    "*.npy": ("NpyDataset", 6, ":uint8[4]", 4),
    "a.npz": ("NpyDataset", 3, "x:uint8[4]", 4),
    "a.idx": ("IDXDataset", 3, ":uint8[4]", 4),
    "a.h5 --keys x": ("HDF5Dataset", 3, ":uint8[4]", 4),
    "a.h5 --keys x,y": ("HDF5Dataset", 3, "x:uint8[4] y:uint8[]", 5),
    "calibration.h5": ("CalibrationDataset", 3, "0:uint8[4]", 4),
    "a.tar": ("TarDataset", 3, TEXTS, 11),
    "a.tgz": ("TarDataset", 3, TEXTS, 11),
    "a.parquet --columns a": ("ParquetDataset", 3, "a:int64[]", 8),
    "a.parquet --option fill_null=0": ("ParquetDataset", 3, "a:int64[] b:float64[]", 16),
    "a.csv --option encoding=cp1252": ("CSVDataset", 3, "a:int64[] b:str", 9),
    "a.jsonl": ("JSONLDataset", 3, "a/b:int", 8),
    "tokens.bin --seq-len 4 --stored-dtype uint16": (
        "TokenDataset",
        3,
        "0:uint16[4] 1:uint16[4]",
        16,
    ),
    "corpus": ("MegatronDataset", 3, ":uint16[4]", 8),
    "a.feather": ("ArrowDataset", 3, "a:int64[]", 8),
    "a.parquet --columns a --option filters=[('a','>',1)]": ("ParquetDataset", 2, "a:int64[]", 8),
    "images": ("ImageFolder", 3, "0:uint8[3, 4, 5] 1:int64[]", 68),
    "images --size 2x6": ("ImageFolder", 3, "0:uint8[3, 2, 6] 1:int64[]", 44),
    "mnist": ("MNIST", 3, "0:uint8[1, 28, 28] 1:int64[]", 792),
    "cifar": ("CIFAR100", 3, "0:uint8[3, 32, 32] 1:int64[]", 3080),
}


@pytest.fixture(params=CASES)
def case(request, folder, monkeypatch):
    monkeypatch.chdir(folder)
    return request.param.split(), *CASES[request.param]


def test_inspect_describes_it_and_gives_python_that_opens_it(cli, case):
    arguments, name, length, fields, _ = case
    report = cli("inspect", *arguments, "--json").json
    assert (report["dataset"], report["length"]) == (name, length)
    shown = [
        f"{f['name']}:{'|'.join(f['dtypes'])}{'' if f['min_shape'] is None else f['min_shape']}"
        for f in report["fields"]
    ]
    assert " ".join(sorted(shown)) == fields
    code, out, err = cli("inspect", *arguments)
    assert (code, err, out.splitlines()[0]) == (0, "", f"{name}: {length} samples")
    scope = {"al": al}
    exec(out.splitlines()[-1], scope)
    assert (type(scope["dataset"]).__name__, len(scope["dataset"])) == (name, length)


def test_check_passes_it_and_closes_its_files(cli, case, folder):
    arguments, name, length, *_ = case
    before = open_under(folder)
    assert cli("check", *arguments) == (0, f"{name}: {length} samples, none bad\n", "")
    assert open_under(folder) <= before


def test_bench_weighs_it(cli, case):
    arguments, name, _, _, nbytes = case
    result = cli("bench", *arguments, "--seconds", 0.01, "--batch-size", 2, "--json")
    assert (result.code, result.err) == (0, "")
    report = result.json
    assert (report["dataset"], report["samples"]) == (name, report["stats"]["items"])
    assert report["bytes_per_second"] / report["samples_per_second"] == pytest.approx(nbytes)


def test_a_url_is_read_and_its_secrets_are_not_shown(cli, server, folder):
    server.files["a.npy"] = (folder / "0.npy").read_bytes()
    settings = {"client_options": {"default_headers": {"Authorization": "secret"}}}
    arguments = [f"{server.url}/a.npy?key=secret", "--option", f"storage_options={settings}"]
    out = cli("inspect", *arguments).out
    assert f"open('{server.url}/a.npy', storage_options=...)" in out
    assert "secret" not in out
    assert cli("check", *arguments) == (0, "NpyDataset: 3 samples, none bad\n", "")
    assert cli("bench", *arguments, "--seconds", 0.01, "--json").json["samples"] >= 3
