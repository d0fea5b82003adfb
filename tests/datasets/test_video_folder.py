"""Video in a loader: folders, shards and tables."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncloader as al
from asyncloader.errors import DataError, OptionError, OptionTypeError
from tests.codecs.video.clips import decode_all, encode, numbers
from tests.datasets.formats.tar_files import write

RANDOM = {"frames": 4, "stride": 2, "size": (16, 16), "crop": "random", "clip": "random"}
CONTAINERS = {"MP4": "mp4", "mov": "mov", "mkv": "matroska", "avi": "avi", "ts": "mpegts"}


@pytest.fixture
def root(tmp_path):
    for name in ("dive", "row"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text("no video")
        (tmp_path / name / "a.webm").write_bytes(encode("webm", "vp9"))
        for extension, container in CONTAINERS.items():
            (tmp_path / name / f"a.{extension}").write_bytes(encode(container))
    return tmp_path


def epoch(dataset, batch_size=3, **options):
    with al.DataLoader(dataset, batch_size, shuffle=True, seed=1, **options) as loader:
        return np.concatenate([clips for clips, _ in loader])


def test_it_finds_every_container_and_labels_it_by_its_folder(root):
    folder = al.datasets.VideoFolder(root, 3, 4)
    assert (folder.classes, folder.targets.tolist()) == (("dive", "row"), [0] * 6 + [1] * 6)
    assert [numbers(clip) for clip, _ in folder] == [[15, 19, 23]] * 12
    assert (folder[0][0].shape, folder[0][0].dtype) == ((3, 3, 48, 64), np.uint8)


def test_random_starts_cover_the_video(root):
    folder = al.datasets.VideoFolder(root, 13, 3, clip="random", extensions="mp4")
    assert {numbers(clip)[0] for clip in epoch(al.datasets.Concat([folder] * 20))} == {0, 1, 2, 3}


@pytest.mark.parametrize("executor", ["thread", "process", "fork"])
def test_draws_are_the_same_on_every_executor_and_after_a_resume(root, executor):
    folder = pickle.loads(pickle.dumps(al.datasets.VideoFolder(root, **RANDOM)))
    expected = epoch(folder, 5, num_workers=0)
    assert len({clip.tobytes() for clip in expected}) == 12
    options = {"shuffle": True, "seed": 1, "num_workers": 2, "executor": executor}
    with al.DataLoader(folder, 3, **options) as loader:
        first, state = next(iter(loader))[0], loader.state_dict()
    with al.DataLoader(folder, 3, **options) as loader:
        loader.load_state_dict(state)
        assert np.array_equal(np.concatenate([first, *(clips for clips, _ in loader)]), expected)


def test_a_bad_file_is_named_and_can_be_skipped(root):
    folder = al.datasets.VideoFolder(root, **RANDOM)
    whole = {clip.tobytes() for clip in epoch(folder)}
    (root / "row" / "a.mkv").write_bytes(encode("matroska")[:3000])
    with pytest.raises(DataError, match=r"Cannot decode video \d+ .*row/a\.mkv.*cut short"):
        epoch(folder)
    rest = {clip.tobytes() for clip in epoch(folder, on_error=al.Skip())}
    assert len(rest) == 11 and rest < whole


def test_shards_and_hugging_face_columns_give_the_same_clips(root):
    write(root / "0.tar", [("a.video", encode()), ("b.video", encode())])
    cells = [{"bytes": encode(), "path": "gone.mp4"}, {"bytes": None, "path": "row/a.MP4"}]
    pq.write_table(pa.table({"video": cells}), root / "0.parquet")
    transform = al.transforms.DecodeVideo(4, clip="uniform", field="video", root=root)
    for dataset in al.datasets.open(root / "0.tar"), al.datasets.open(root / "0.parquet"):
        with al.DataLoader(dataset, 2, transform=transform) as loader:
            (batch,) = loader
        assert np.array_equal(batch["video"], [decode_all(encode())[::13]] * 2)


def test_fields_share_their_start_and_crop():
    left, right = al.transforms.DecodeVideo(**RANDOM, field=[0, 1])((encode(), encode("mov")))
    assert np.array_equal(left, right)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 0}, "frames must be at least 1"),
        ({"stride": 1.5}, "stride must be an integer"),
        ({"clip": "first"}, "clip must be"),
        ({"clip": "uniform", "stride": 2}, "leave out stride"),
        ({"crop": "center"}, "needs size"),
        ({"size": 224}, "size must be"),
    ],
)
def test_wrong_options_are_refused_at_once(options, message):
    with pytest.raises((OptionError, OptionTypeError), match=message):
        al.transforms.DecodeVideo(**{"frames": 4} | options)
