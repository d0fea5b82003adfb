"""Formats, views and loader options together. Every row holds its own number, twice."""

import io
import json
import os
import re
import threading
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from blockbuster import blockbuster_ctx
from PIL import Image

import asyncloader as al
from tests.datasets.formats import tar_files

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*is a full shuffle"
)  # contiguous HDF5 has no blocks

ROWS = 120
FILES = np.split(np.arange(ROWS), [30, 75])


def hdf5(folder, **storage):
    for part, ids in enumerate(FILES):
        with h5py.File(folder / f"part{part}.h5", "w") as file:
            file.create_dataset("id", data=ids, **storage)
            file.create_dataset("twice", data=ids * 2, **storage)
    return al.datasets.HDF5Dataset(folder / "*.h5", {"id": "id", "twice": "twice"})


def parquet(folder):
    for part, ids in enumerate(FILES):
        table = pa.table({"id": ids, "twice": ids * 2})
        path = folder / f"part{part}.parquet"
        pq.write_table(table, path, row_group_size=10, write_page_checksum=True)
    return al.datasets.ParquetDataset(folder / "*.parquet")


def csv(folder):
    for part, ids in enumerate(FILES):
        rows = "".join(f"{i},{2 * i}\n" for i in ids)
        (folder / f"part{part}.csv").write_text("id,twice\n" + rows)
    return al.datasets.CSVDataset(folder / "*.csv")


def jsonl(folder):
    for part, ids in enumerate(FILES):
        rows = "".join(json.dumps({"id": i, "twice": 2 * i}) + "\n" for i in ids.tolist())
        (folder / f"part{part}.jsonl").write_text(rows)
    return al.datasets.JSONLDataset(folder / "*.jsonl")


def tar(folder, codec="gzip"):
    for part, ids in enumerate(FILES):
        fields = (("id", 1), ("twice", 2))
        members = [(f"{i}.{name}", b"%d" % (i * k)) for i in ids for name, k in fields]
        tar_files.write(folder / f"part{part}.tar", members, codec)
    return al.datasets.TarDataset(folder / "*.tar")


FORMATS = {
    "hdf5": hdf5,
    "hdf5-gzip": lambda folder: hdf5(folder, chunks=(10,), compression="gzip"),
    "hdf5-lzf": lambda folder: hdf5(folder, chunks=(10,), compression="lzf"),
    "parquet": parquet,
    "csv": csv,
    "jsonl": jsonl,
    "tar": lambda folder: tar(folder, "plain"),
    "tar-gzip": tar,
}

VIEWS = {
    "whole": lambda data: data,
    "backwards": lambda data: data[100:3:-3],
    "repeats": lambda data: al.datasets.Subset(data, [119, 5, 5, 77, -2, 30, 29, 5, 60] * 4),
    "concat": lambda data: data[90:] + data[:0] + data[:41] + data[35:50],
    "split": lambda data: data.split([0.6, 0.4], seed=1)[1],
    "filter": lambda data: data.filter(lambda sample: int(sample["id"]) % 3),
    "map": lambda data: (data[50:].map(dict) + data[:20]).split([0.7, 0.3])[0],
    "with a list": lambda data: al.datasets.Concat([[data[7], data[8]], data[::2]]),
}


@pytest.fixture(params=FORMATS)
def data(request, tmp_path):
    return FORMATS[request.param](tmp_path)


def ids(batch):
    found = [int(value) for value in batch["id"]]
    assert [int(value) for value in batch["twice"]] == [2 * i for i in found]
    return found


def epoch(dataset, batch_size=7, state=None, **options):
    with al.DataLoader(dataset, batch_size, **options) as loader:
        if state:
            loader.load_state_dict(state)
        return [i for batch in loader for i in ids(batch)]


def interrupted(dataset, **options):
    """The rows of two batches, and the state after them."""
    with al.DataLoader(dataset, 4, **options) as loader:
        batches = iter(loader)
        seen = ids(next(batches)) + ids(next(batches))
        return seen, json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("view", VIEWS)
def test_a_block_shuffle_of_a_view_gives_each_row_once_under_every_option(data, view):
    data = VIEWS[view](data)
    rows = sorted(int(data[i]["id"]) for i in range(len(data)))
    for order in {"shuffle": "blocks"}, {"sampler": al.samplers.BlockShuffle(data, window=2)}:
        whole = epoch(data, **order)
        assert sorted(whole) == rows
        assert epoch(data, 16, transform=dict, **order) == whole

        seen, state = interrupted(data, **order)
        assert seen + epoch(data, 9, state, **order) == whole
        seen, state = interrupted(data, in_order=False, **order)
        assert sorted(seen + epoch(data, 4, state, in_order=False, **order)) == rows

        ranks = [al.Shard(rank, 3, "exact") for rank in range(3)]
        parts = [epoch(data, 4, shard=shard, **order) for shard in ranks]
        assert sorted(i for part in parts for i in part) == rows
        _, state = interrupted(data, shard=ranks[0], **order)
        seen = [i for part in parts for i in part[:8]]
        rest = [i for shard in ranks for i in epoch(data, 7, state, shard=shard, **order)]
        assert sorted(seen + rest) == rows


async def test_peek_and_short_epochs_leave_the_order_alone(data):
    async with al.DataLoader(data, 8, shuffle="blocks") as plain:
        first, second = [[ids(batch) async for batch in plain] for _ in range(2)]
    async with al.DataLoader(data, 8, shuffle="blocks") as loader:
        assert ids(await loader.peek()) == first[0]
        assert [ids(batch) async for _, batch in loader.epoch(3)] == first[:3]
        assert ids(await loader.peek(16)) == second[0] + second[1]
        assert [ids(batch) async for batch in loader] == second


def test_torch_batches_hold_the_same_rows(data):
    assert epoch(data, shuffle="blocks", backend="torch") == epoch(data, shuffle="blocks")


def open_files(folder):
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return [link for link in links if link.startswith(str(folder.resolve()))]


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs /proc")
@pytest.mark.parametrize("view", ["whole", "concat", "map", "with a list"])
def test_closing_in_mid_epoch_leaves_no_thread_or_file(data, view, tmp_path):
    threads = set(threading.enumerate())
    interrupted(VIEWS[view](data), shuffle="blocks")
    assert set(threading.enumerate()) <= threads
    assert not open_files(tmp_path)


@pytest.mark.parametrize("view", ["whole", "concat", "map"])
async def test_nothing_blocks_the_loop(data, view):
    loader = al.DataLoader(VIEWS[view](data), 16, shuffle="blocks")
    with blockbuster_ctx():
        async with loader:
            await loader.peek()
            found = [i async for batch in loader for i in ids(batch)]
    assert len(found) == len(loader.dataset)


def spoil(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0xFF
    path.write_bytes(content)


def bad_hdf5(folder):
    FORMATS["hdf5-gzip"](folder)
    with h5py.File(folder / "part1.h5") as file:
        chunk = file["twice"].id.get_chunk_info(1)
    spoil(folder / "part1.h5", chunk.byte_offset + chunk.size - 2)
    return al.datasets.open(folder / "*.h5")


def bad_parquet(folder):
    parquet(folder)
    column = pq.read_metadata(folder / "part1.parquet").row_group(1).column(1)
    spoil(
        folder / "part1.parquet", column.dictionary_page_offset + column.total_compressed_size - 2
    )
    return al.datasets.open(folder / "*.parquet")


def cut_tar(folder):
    data = tar(folder)
    os.truncate(folder / "part1.tar", 100)
    return data


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize(("make", "bad"), [(bad_hdf5, 40), (bad_parquet, 40), (cut_tar, 30)])
@pytest.mark.parametrize("size", [7, 120])
def test_damage_names_the_file_and_the_sample_after_the_earlier_batches(
    make, bad, transform, size, tmp_path
):
    seen = []
    loader = al.DataLoader(make(tmp_path), size, transform=transform)
    with loader, pytest.raises(al.LoaderError) as caught:
        for batch in loader:
            seen += ids(batch)
    assert seen == list(range(bad // size * size))
    assert "part1" in str(caught.value)
    assert re.search(rf"sample {bad}\b", "\n".join(caught.value.__notes__)), caught.value.__notes__


def png(number):
    """Green holds the number, and red grows from left to right."""
    pixels = np.zeros((12, 16, 3), "uint8")
    pixels[..., 0], pixels[..., 1] = np.arange(16) * 15, number
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


@pytest.mark.parametrize("codec", ["plain", "gzip"])
def test_images_in_shards_are_decoded_and_flipped_alike_at_any_batch_size(codec, tmp_path):
    members = [(f"{i}.png", png(i)) for i in range(20)] + [("20.png", png(20)[:-30])]
    data = al.datasets.TarDataset(tar_files.write(tmp_path / "a.tar", members, codec))
    steps = [al.transforms.DecodeImage((8, 8), field="png"), al.transforms.RandomFlip(field="png")]
    runs = []
    for size in 3, 20:
        options = {"shuffle": "blocks", "transform": steps, "backend": "torch"}
        with al.DataLoader(data[:20], size, **options) as loader:
            batches = list(loader)
        runs.append(torch.cat([batch["png"] for batch in batches]))
        keys = [int(key) for batch in batches for key in batch["__key__"]]
        assert runs[-1][:, 1, 0, 0].tolist() == keys
    assert torch.equal(*runs)
    assert 0 < (runs[0][:, 0, 0, 0] > runs[0][:, 0, 0, -1]).sum() < 20
    with (
        al.DataLoader(data, 8, transform=steps) as loader,
        pytest.raises(al.LoaderError, match=r"sample 20\b.*a\.tar"),
    ):
        list(loader)


@pytest.mark.parametrize("transform", [None, al.transforms.RandomFlip()])
def test_random_crops_survive_a_resume_on_other_ranks_and_batches(transform, tmp_path):
    for i in range(24):
        (tmp_path / "ab"[i // 12]).mkdir(exist_ok=True)
        (tmp_path / "ab"[i // 12] / f"{i:02}.png").write_bytes(png(i))
    data = al.datasets.ImageFolder(tmp_path, (8, 8), "random", True)
    normalize = al.transforms.Normalize((0.5, 0, 0.5), (0.25, 1 / 255, 0.25))
    options = {"shuffle": True, "transform": transform, "batch_transform": normalize}
    with al.DataLoader(data, 24, **options) as loader:
        [(images, labels)] = loader
    assert labels.tolist() == (images[:, 1, 0, 0].round() // 12).tolist()
    with al.DataLoader(data, 2, shard=al.Shard(1, 3), **options) as loader:
        next(iter(loader))
        state = loader.state_dict()
    for rank in 0, 1:
        with al.DataLoader(data, 3, shard=al.Shard(rank, 2), **options) as loader:
            loader.load_state_dict(state)
            rest = np.stack([batch[0] for batch in loader])
        np.testing.assert_array_equal(rest, images[6:].reshape(3, 2, 3, 3, 8, 8)[:, rank])
