import pickle

import numpy as np
import pytest

import asyncloader as al
from asyncloader.datasets import ImageFolder
from asyncloader.errors import DataError, OptionError
from tests.codecs.support import encoded, photo, write


def test_a_bucket_gives_the_batches_of_the_same_local_folder(bucket, tmp_path):
    names = ["a/9.jpg", "a/10.jpg", "a/z.jpg", "a/m/1.jpg", "a-b/1.jpg", "\xe9 [1]/#1.JPG"]
    names += ["a/._9.jpg", "__MACOSX/a/9.jpg", "a/notes.txt"]
    files = {name: encoded(photo().reduce(4 + n), "JPEG") for n, name in enumerate(names)}
    for name, data in files.items():
        bucket.put(f"train/{name}", data)
    bucket.put("train2/b/1.jpg", b"beside the root")
    local = ImageFolder(write(tmp_path, files), (20, 20), "random")
    remote = ImageFolder(f"{bucket.url}/train", (20, 20), "random", storage_options=bucket.options)
    assert remote.classes == local.classes == ("a", "a-b", "\xe9 [1]")
    assert remote.targets.tolist() == [0, 0, 0, 0, 1, 2]
    with (
        al.DataLoader(local, 6, seed=0) as first,
        al.DataLoader(pickle.loads(pickle.dumps(remote)), 6, seed=0) as second,
    ):
        assert np.array_equal(next(iter(first))[0], next(iter(second))[0])


def test_a_bad_object_is_named(bucket):
    bucket.put("a/1.jpg", b"junk")
    with (
        al.DataLoader(ImageFolder(bucket.url, storage_options=bucket.options), 1) as loader,
        pytest.raises(DataError, match=r"image 0 \('s3://.*/a/1\.jpg'\)"),
    ):
        list(loader)


def test_a_web_server_has_no_folders(server):
    with pytest.raises(OptionError, match="cannot be listed"):
        ImageFolder(f"{server.url}/train")
