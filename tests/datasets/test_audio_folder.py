import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncloader as al
from asyncloader.errors import DataError
from tests.codecs.sounds import encoded

KINDS = ["aiff", "flac", "m4a", "mp3", "ogg", "opus", "wav", "webm"]
WINDOW = (16000, 0.25, "random")


@pytest.fixture
def root(tmp_path):
    for number, kind in enumerate(KINDS):
        path = tmp_path / "sounds" / ("dog", "rain")[number // 4] / f"{number}.{kind.upper()}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(kind, 72_000 + number))
    (tmp_path / "sounds/dog/notes.txt").write_text("barks")
    return tmp_path / "sounds"


def epoch(dataset, batch_size=3, **options):
    with al.DataLoader(dataset, batch_size, shuffle=True, seed=5, **options) as loader:
        return np.concatenate([b["audio"] if isinstance(b, dict) else b[0] for b in loader])


def test_a_sample_is_the_decoded_file_and_its_folders_label(root):
    folder = pickle.loads(pickle.dumps(al.datasets.AudioFolder(root, mono=False)))
    assert folder.classes == ("dog", "rain")
    assert folder.targets.tolist() == [0] * 4 + [1] * 4
    for number, kind in enumerate(KINDS):
        expected = al.transforms.DecodeAudio(mono=False)((encoded(kind, 72_000 + number),))[0]
        np.testing.assert_array_equal(folder[number][0], expected, strict=True)


def test_a_file_that_libsndfile_gives_up_on_is_read_again_by_ffmpeg(tmp_path):
    data = encoded("wav")
    (tmp_path / "streamed.wav").write_bytes(data[:40] + bytes(4) + data[44:])
    assert al.datasets.AudioFolder(tmp_path)[0][0].shape == (1, 144_123)


def test_random_windows_are_the_same_on_every_executor(root):
    folder = al.datasets.AudioFolder(root, *WINDOW)
    expected = epoch(folder, num_workers=0)
    assert (expected.shape, expected.dtype) == ((8, 1, 4000), np.float32)
    np.testing.assert_array_equal(epoch(folder, 2, num_workers=3), expected)
    for executor in ("process", "fork"):
        np.testing.assert_array_equal(epoch(folder, num_workers=2, executor=executor), expected)


def test_each_epoch_draws_other_windows(root):
    with al.DataLoader(al.datasets.AudioFolder(root, *WINDOW), 8, seed=0) as loader:
        ((first, _),), ((second, _),) = loader, loader
    assert (first != second).any(axis=(1, 2)).all()


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_cut_file_is_named_and_can_be_skipped_across_a_resume(root):
    (root / "dog/cut.wav").write_bytes(encoded("wav")[:100_000])
    folder = al.datasets.AudioFolder(root, *WINDOW)
    with pytest.raises(DataError, match=r"cut\.wav'\): it is cut short"):
        epoch(folder)
    expected = epoch(folder, on_error=al.Skip(1))
    assert len(expected) == 8
    with al.DataLoader(folder, 3, shuffle=True, seed=5, on_error=al.Skip(1)) as loader:
        first, state = next(iter(loader))[0], loader.state_dict()
    with al.DataLoader(folder, 3, shuffle=True, seed=5, on_error=al.Skip(1)) as loader:
        loader.load_state_dict(state)
        np.testing.assert_array_equal(np.concatenate([first, *(b[0] for b in loader)]), expected)


def test_pad_joins_whole_files(root):
    folder, pad = al.datasets.AudioFolder(root, 8000), al.collate.Pad(axis=-1, lengths=True)
    with al.DataLoader(folder, 8, collate_fn=pad) as loader:
        (((samples, lengths), _),) = loader
    assert lengths.tolist() == [folder[n][0].shape[1] for n in range(8)]
    assert samples.shape == (8, 1, lengths.max())


def test_tar_shards_and_hugging_faces_columns_give_the_same_windows(root, tmp_path):
    files = sorted(root.glob("*/?.*"))
    with tarfile.open(tmp_path / "0.tar", "w") as shard:
        for file in files:
            shard.add(file, f"{file.stem}.audio")
    cells = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    pq.write_table(pa.table({"audio": cells}), tmp_path / "0.parquet")
    decode = al.transforms.DecodeAudio(16000, 0.25, "center", field="audio")
    expected = epoch(al.datasets.AudioFolder(root, 16000, 0.25, "center"))
    for name in ("0.tar", "0.parquet"):
        batches = epoch(al.datasets.open(tmp_path / name), transform=decode)
        np.testing.assert_array_equal(batches, expected)


def test_fields_in_a_list_share_one_random_window():
    decode = al.transforms.DecodeAudio(*WINDOW, field=["clean", "noisy"])
    sample = decode({"clean": encoded("wav"), "noisy": encoded("aiff")})
    np.testing.assert_allclose(sample["clean"], sample["noisy"], atol=1e-4)
