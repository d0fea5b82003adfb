"""Settings that a released version pickled into a checkpoint still load, and do the same."""

import pickle
from pathlib import Path

import pytest
from PIL import Image

import asyncloader as al
from tests.compatibility.settings import SETTINGS

SAVED = Path(__file__).with_name("pickles_v1")


@pytest.mark.parametrize("name", SETTINGS)
def test_a_saved_pickle_does_what_a_new_object_does(name):
    make, use = SETTINGS[name]
    loaded = pickle.loads((SAVED / f"{name}.pickle").read_bytes())
    assert type(loaded) is type(make())
    assert use(loaded) == use(make())


def test_a_saved_image_folder_still_reads_its_files_upright(tmp_path, monkeypatch):
    """Its one path was made relative before it was saved."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").mkdir()
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (6, 4)).save("a/1.jpg", exif=exif)
    loaded = pickle.loads((SAVED / "ImageFolder.pickle").read_bytes())
    with al.DataLoader(loaded, 1) as loader:
        ((images, labels),) = loader
    assert (images.shape, labels.tolist(), loaded.classes) == ((1, 3, 6, 4), [0], ("a",))
