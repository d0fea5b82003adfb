"""Files and objects for the pages on images, sound, video and text."""

import numpy as np

import asyncloader as al
from tests.manual.givens.common import LABELS, new, page


@page("reference/gpu-decoding")
def photos():
    from PIL import Image

    for name in ("cats", "dogs"):
        Image.new("RGB", (320, 240)).save(new(f"photos/train/{name}/0.jpg"))
        Image.new("RGB", (320, 240)).save(new(f"photos/val/{name}/0.jpg"))
    return {}


@page("guides/images")
def photos_and_shards():
    from tests.datasets.formats.tar_files import write

    photos()
    new("photos/labels.csv").write_text("file,label\ntrain/cats/0.jpg,0\ntrain/dogs/0.jpg,1\n")
    jpeg = new("photos/train/cats/0.jpg").read_bytes()
    write(new("shards/0.tar"), {"a.jpg": jpeg, "a.cls": b"0"}.items())
    return {}


@page("reference/images")
def scenes():
    picture = np.zeros((3, 48, 64), "uint8")
    objects = {"boxes": [[4, 4, 30, 40]], "masks": np.ones((1, 48, 64), "uint8"), "labels": [7]}
    return {"scenes": [{"image": picture} | objects] * 4}


@page("reference/tar")
def tar():
    from tests.datasets.formats.tar_files import pairs, write

    for shard in range(147):
        write(new(f"train-{shard:04}.tar"), pairs([f"n01/{shard + 1:04}"]))
    return {}


@page("guides/audio-and-video")
def audio_and_video():
    import pyarrow as pa
    import pyarrow.parquet as pq

    from tests.codecs.sounds import encoded
    from tests.codecs.video.clips import encode
    from tests.datasets.formats.tar_files import write

    for name in ("diving", "rowing"):
        new(f"videos/{name}/0.mp4").write_bytes(encode())
    write(new("clips-0.tar"), {"a.mp4": encode(), "a.cls": b"0"}.items())
    row = {"audio": {"bytes": encoded("flac", 9000), "path": "0.flac"}, "text": "a tone"}
    pq.write_table(pa.Table.from_pylist([row] * 2), "speech.parquet")
    return {}


@page("guides/language-models")
def instructions():
    new("instructions.jsonl").write_text('{"prompt": "The cat", "answer": " likes rain."}\n' * 40)
    return {}


@page("reference/language-model-data")
def language_model_data():
    np.arange(4000, dtype="uint16").tofile(new("shards/0.bin"))
    return {name: al.datasets.ArrayDataset(LABELS) for name in ("web", "code")}
