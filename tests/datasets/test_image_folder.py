import os
import pickle

import numpy as np
import pytest
from PIL import Image

import asyncloader as al
from asyncloader.datasets import ImageFolder
from tests.codecs.support import RED, encoded, error, flat, photo, write


def names(data, root):
    return [os.path.relpath(path, root) for path in data.paths]


def test_what_computers_leave_behind_is_no_class_and_no_image(tmp_path):
    images = ["cat/A.JPG", "cat/b.Jpeg", "cat/c[1].png", "cat/old/deep/d.jpg", "dog/e.TIFF"]
    junk = [".DS_Store", "cat/._A.JPG", "__MACOSX/cat/._A.JPG", "cat/Thumbs.db", "cat/notes.txt"]
    junk += [".ipynb_checkpoints/a.png", "dog/.ipynb_checkpoints/e.png", "dog/@eaDir/e/t.jpg"]
    (write(tmp_path, images + junk) / "empty").mkdir()
    data = ImageFolder(tmp_path)
    assert (data.classes, names(data, tmp_path)) == (("cat", "dog"), images)
    assert [data[i][1] for i in range(5)] == [0, 0, 0, 0, 1]
    assert data.paths[-2:] == [str(tmp_path / name) for name in images[-2:]]


def test_the_leading_bytes_choose_the_format(tmp_path):
    files = {f"a/{kind}.jpg": encoded(flat(), kind) for kind in ("PNG", "BMP", "WEBP", "GIF")}
    files |= {"a/bare": encoded(flat(), "JPEG"), "a/x.jpg?w=9": encoded(flat(), "JPEG")}
    data = ImageFolder(write(tmp_path, files | {"a/README": b"BMW and other cars."}), layout="HWC")
    assert sorted(names(data, tmp_path)) == sorted(files)
    assert all(error(data[i][0], RED) < 2 for i in range(6))


def test_each_extension_that_torchvision_lists_is_read_and_so_is_avif(tmp_path):
    (tmp_path / "cat").mkdir()
    for extension in ("jpg", "jpeg", "png", "ppm", "bmp", "pgm", "tif", "tiff", "webp", "avif"):
        flat(90, "L").save(tmp_path / f"cat/a.{extension}")
    data = ImageFolder(tmp_path)
    assert [error(data[i][0], 90) < 2 for i in range(len(data))] == [True] * 10


def test_open_tells_netpbm_from_a_table_that_begins_like_it(tmp_path):
    write(tmp_path, {"images/a/bare": b"P2\n1\n1\n9\n9\n", "table.csv": b"P2\n1\n1\n9\n9\n"})
    assert al.datasets.open(tmp_path / "images")[0][0].tolist() == [[[255]]] * 3
    assert len(al.datasets.open(tmp_path / "table.csv")) == 4


def test_exif_false_keeps_the_stored_orientation_also_after_pickling(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    write(tmp_path, {"a/1.jpg": encoded(flat(size=(6, 4)), "JPEG", exif=exif)})
    assert ImageFolder(tmp_path)[0][0].shape == (3, 6, 4)
    assert pickle.loads(pickle.dumps(ImageFolder(tmp_path, exif=False)))[0][0].shape == (3, 4, 6)


def test_links_are_followed_and_loops_are_not(tmp_path):
    root = write(tmp_path, ["train/cat/a.png", "elsewhere/b.png", "val/cat/c.png"]) / "train"
    links = {"dog": "../elsewhere", "cat/self": ".", "cat/up": "..", "cat/out": "../.."}
    links |= {"again": ".", "cat/z.png": "a.png", "cat/knot": "knot"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    assert names(ImageFolder(root), root) == ["cat/a.png", "cat/z.png", "dog/b.png"]


def test_labels_do_not_depend_on_how_accents_are_stored(tmp_path):
    for number, name in enumerate(["\xe9t\xe9", "e\u0301te\u0301"]):
        root = write(tmp_path / str(number), [f"{name}/猫.png", "fig/a.png", "Zoo/a.png"])
        data = ImageFolder(root)
        assert data.classes == ("Zoo", "fig", "\xe9t\xe9")
        assert data[2][1] == 2


def test_an_empty_result_says_what_was_skipped(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no images.*\.jpg.*2 with extension '\.heic'"):
        ImageFolder(write(tmp_path, ["a/1.HEIC", "a/2.heic"]))


def test_images_that_are_left_out_are_reported(tmp_path):
    (write(tmp_path, ["a/1.png", "a/2.heic", "loose.png"]) / "b").symlink_to("unmounted")
    with pytest.warns(UserWarning, match=r"link 'b'.*1 outside.*loose\.png.*1 in .* \.heic"):
        assert len(ImageFolder(tmp_path)) == 1


def test_a_folder_without_classes_is_one_class(tmp_path):
    data = ImageFolder(write(tmp_path / "holiday", ["1.png", "2.png"]))
    assert (data.classes, len(data)) == (("holiday",), 2)


@pytest.mark.parametrize(("layout", "shape"), [("CHW", (3, 20, 30)), ("HWC", (20, 30, 3))])
def test_all_readers_agree_also_after_pickling(tmp_path, layout, shape):
    files = {"a/1.jpg": encoded(photo(), "JPEG"), "b/2.png": encoded(photo().convert("L"), "PNG")}
    data = ImageFolder(write(tmp_path, files), (20, 30), "center", layout=layout)
    with al.DataLoader(pickle.loads(pickle.dumps(data)), 2) as loader:
        ((images, labels),) = loader
    assert (images.shape, images.dtype, labels.dtype) == ((2, *shape), np.uint8, np.int64)
    assert labels.tolist() == [0, 1]
    assert np.array_equal(images, [data[0][0], data[1][0]])
    assert np.array_equal(images[::-1], data.get_batch([1, 0])[0])


def test_without_a_size_unequal_images_are_named_by_the_collate(tmp_path):
    write(tmp_path, {f"a/{n}.png": encoded(flat(size=(n, 8)), "PNG") for n in (5, 6)})
    with (
        al.DataLoader(ImageFolder(tmp_path), 2) as loader,
        pytest.raises(al.LoaderError, match=r"\(3, 8, 5\).*5\.png.*\(3, 8, 6\).*6\.png"),
    ):
        list(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 224}, r"\(height, width\)"),
        ({"size": (0, 4)}, "at least 1"),
        ({"crop": "center"}, "needs size"),
        ({"size": (4, 4), "crop": "middle"}, '"center" or "random"'),
        ({"layout": "NCHW"}, "layout must"),
        ({"extensions": []}, "extensions must"),
        ({"root": "no such folder"}, "no folder"),
        ({"root": __file__}, "is a file"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(al.LoaderError, match=message):
        ImageFolder(**{"root": tmp_path} | options)


def test_targets_are_the_labels_and_cannot_be_changed(tmp_path):
    data = ImageFolder(write(tmp_path, ["a/1.png", "b/1.png", "b/2.png"]))
    assert data.targets.tolist() == [label for _, label in data] == [0, 1, 1]
    assert not data.targets.flags.writeable


def test_a_warning_points_at_the_users_line(tmp_path):
    with pytest.warns(UserWarning, match="left out") as caught:
        ImageFolder(write(tmp_path, ["a/1.png", "loose.png"]))
    assert caught[0].filename == __file__
