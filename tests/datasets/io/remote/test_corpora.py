"""Megatron's pairs and saved Arrow folders, in the stores that can be listed."""

import json

import pytest

import asyncloader as al
from asyncloader.datasets import ArrowDataset, MegatronDataset
from asyncloader.datasets._formats.tables import search
from tests.datasets.formats import megatron_files
from tests.datasets.formats.test_arrow import encoded, pa
from tests.datasets.io.remote.test_hub import REPOSITORY, hub  # noqa: F401
from tests.datasets.support import read_all


@pytest.fixture(params=["bucket", "hub"])
def store(request):
    files = {"README.md": b"# Card", "tokens/README.md": b"notes"}
    for number in (2, 10):
        pair = megatron_files.contents([[number]])
        files[f"tokens/s{number}_text.idx"], files[f"tokens/s{number}_text.bin"] = pair
    files["saved/dataset_dict.json"] = b'{"splits": ["train", "test"]}'
    for split, value in [("train", 1), ("test", 2)]:
        state = {"_data_files": [{"filename": "data.arrow"}]}
        files[f"saved/{split}/state.json"] = json.dumps(state).encode()
        files[f"saved/{split}/data.arrow"] = encoded(pa.table({"x": [value]}))
        files[f"saved/{split}/other.arrow"] = encoded(pa.table({"x": [-1]}))
    place = request.getfixturevalue(request.param)
    if request.param == "hub":
        place.push(files)
        return REPOSITORY, {"storage_options": place.options}
    for key, data in files.items():
        place.put(key, data)
    return place.url, {"storage_options": place.options}


def test_corpora_are_found_by_folder_glob_and_prefix(store):
    root, storage = store
    for make in (MegatronDataset, al.datasets.open):
        for path in ("tokens", "tokens/", "tokens/*.bin", "tokens/s*_text", "tokens/s{2,10}_text"):
            assert read_all(make(f"{root}/{path}", **storage)) == [[2], [10]], path
    for make in (ArrowDataset, al.datasets.open):
        assert read_all(make(f"{root}/saved", split="test", **storage)) == [{"x": 2}]
        assert read_all(make(f"{root}/saved/train", **storage)) == [{"x": 1}]


def test_a_saved_folder_comes_from_one_commit(hub, monkeypatch):  # noqa: F811
    def push(value):
        state = b'{"_data_files": [{"filename": "a.arrow"}]}'
        hub.push({"d/state.json": state, "d/a.arrow": encoded(pa.table({"x": [value]}))})

    def find_after_a_push(*arguments, find=search.find, **storage):
        push(2)
        return find(*arguments, **storage)

    push(1)
    monkeypatch.setattr(search, "find", find_after_a_push)
    assert read_all(ArrowDataset(f"{REPOSITORY}/d", storage_options=hub.options)) == [{"x": 1}]
