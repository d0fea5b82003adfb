"""Audio, video and Zarr through `datasets.open` and the commands."""

import shutil

import numpy as np
import pytest
import zarr

import asyncloader as al
from asyncloader.errors import MissingFileError, OptionError
from tests.codecs.sounds import encoded
from tests.codecs.video import clips

ROWS = np.arange(60, dtype="int32").reshape(20, 3)


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def opened(path, **options):
    dataset = al.datasets.open(path, **options)
    return type(dataset).__name__, len(dataset)


@pytest.fixture
def sounds(tmp_path):
    files = {"a/0.WAV": encoded("wav", 900), "b/1.webm": encoded("webm", 1900), "a/0.txt": b"hi"}
    return write(tmp_path / "sounds", files)


@pytest.fixture
def videos(tmp_path):
    files = {"a/0.mp4": clips.encode(), "b/1.webm": clips.encode("webm", "vp9", range(5))}
    return write(tmp_path / "videos", files)


@pytest.fixture(params=[2, 3])
def store(tmp_path, request):
    group = zarr.create_group(tmp_path / "store", zarr_format=request.param)
    group.create_array("x", data=ROWS, chunks=(5, 3))
    group.create_array("inner/y", data=ROWS[:, 0], chunks=(5,))
    return tmp_path / "store"


def test_a_folder_of_audio_or_video_opens_as_its_class(sounds, videos):
    assert opened(sounds) == ("AudioFolder", 2)
    assert opened(videos, frames=2) == ("VideoFolder", 2)
    with pytest.raises(OptionError, match="is an audio file"):
        al.datasets.open(sounds / "a/0.WAV")


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("metadata.csv", b"file,text\na/0.WAV,hi\n", "CSVDataset"),
        ("metadata.json", b'[{"file": "a/0.WAV"}]', "JSONLDataset"),
    ],
)
def test_a_table_beside_recordings_opens_unless_they_are_asked_for(sounds, name, data, expected):
    write(sounds, {name: data})
    assert opened(sounds) == (expected, 1)
    assert opened(sounds, sample_rate=8000) == ("AudioFolder", 2)


def test_audio_beside_video_needs_an_option(tmp_path):
    write(tmp_path, {"a/0.wav": encoded("wav", 900), "a/0.mp4": clips.encode()})
    with pytest.raises(OptionError, match=r"several kinds of data: 1 audio file .* 1 video file"):
        al.datasets.open(tmp_path)
    assert opened(tmp_path, frames=2) == ("VideoFolder", 1)
    assert opened(tmp_path, mono=True) == ("AudioFolder", 1)


def test_splits_are_not_taken_for_classes(tmp_path):
    write(tmp_path, dict.fromkeys(["train/a/0.wav", "test/a/0.wav"], encoded("wav", 900)))
    with pytest.raises(OptionError, match=r"several splits.*give the folder to AudioFolder"):
        al.datasets.open(tmp_path)


def test_a_zarr_store_opens_as_a_group_an_array_or_a_zip_file(store):
    archive = shutil.make_archive(store.parent / "packed", "zip", store)
    for path, options in ((store, {"keys": "x"}), (store / "x", {}), (archive, {"keys": "x"})):
        assert opened(path, **options) == ("ZarrDataset", 20)
        np.testing.assert_array_equal(al.datasets.open(path, **options)[7], ROWS[7])


def test_a_folder_of_stores_points_to_one(store):
    with pytest.raises(MissingFileError, match="holds Zarr stores"):
        al.datasets.open(store.parent)


def test_a_table_inside_a_store_opens_unless_keys_are_given(store):
    write(store, {"points.csv": b"a,b\n1,2\n"})
    assert opened(store) == ("CSVDataset", 1)
    assert opened(store, keys="x") == ("ZarrDataset", 20)


def test_the_commands_read_audio(cli, sounds):
    field = cli("inspect", sounds, "--json").json["fields"][0]
    assert (field["min_shape"], field["max_shape"]) == ([1, 900], [1, 1900])
    window = ("--sample-rate", 8000, "--option", "seconds=0.5")
    assert cli("bench", sounds, *window, "--seconds", 0.01, "--json").json["collated"]
    write(sounds, {"b/cut.wav": encoded("wav", 900)[:999]})
    code, out, _ = cli("check", sounds)
    assert code == 1
    assert "cut.wav'): it is cut short" in out
    assert "AudioFolder: 3 samples, 1 bad" in out


def test_the_commands_read_video(cli, videos):
    assert "As flags: --frames." in cli("inspect", videos).err
    clip = ("--frames", 2, "--size", "8x16")
    assert cli("inspect", videos, *clip, "--json").json["fields"][0]["max_shape"] == [2, 3, 8, 16]
    assert cli("bench", videos, *clip, "--seconds", 0.01, "--json").json["collated"]
    write(videos, {"b/cut.mp4": clips.encode()[:999]})
    assert [bad["index"] for bad in cli("check", videos, *clip, "--json").json["bad"]] == [2]


def test_the_commands_read_zarr(cli, store):
    report = cli("inspect", store, "--keys", "x,inner/y", "--json").json
    assert (report["dataset"], report["blocks"]["count"]) == ("ZarrDataset", 4)
    assert cli("bench", store, "--shuffle", "blocks", "--seconds", 0.01).code == 0
    next(path for path in (store / "x/1.0", store / "x/c/1/0") if path.exists()).write_bytes(b"x")
    (bad,) = cli("check", store, "--json").json["bad"]
    assert (bad["index"], bad["count"]) == (5, 5)
