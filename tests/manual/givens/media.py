"""Files and objects for the pages on images, sound, video and text."""

import numpy as np

import asyncloader as al
from tests.manual.givens.common import LABELS, new, page


@page("reference/augmentation")
def augmentation():
    picture = np.zeros((3, 48, 64), "uint8")
    objects = {"boxes": [[4, 4, 30, 40]], "masks": np.ones((1, 48, 64), "uint8"), "labels": [7]}
    return images() | {"scenes": [{"image": picture} | objects] * 4}


@page("reference/gpu-decoding")
def gpu_decoding():
    return images()


@page("reference/images")
def images():
    from PIL import Image

    for name in ("cats", "dogs"):
        Image.new("RGB", (320, 240)).save(new(f"photos/train/{name}/0.jpg"))
        Image.new("RGB", (320, 240)).save(new(f"photos/val/{name}/0.jpg"))
    new("photos/labels.csv").write_text("file,label\ntrain/cats/0.jpg,0\ntrain/dogs/0.jpg,1\n")
    return {}


@page("reference/tar")
def tar():
    from tests.datasets.formats.tar_files import pairs, write

    for shard in range(147):
        write(new(f"train-{shard:04}.tar"), pairs([f"n01/{shard + 1:04}"]))
    return {}


@page("reference/video")
def video():
    from tests.codecs.video.clips import encode
    from tests.datasets.formats.tar_files import write

    for name in ("diving", "rowing"):
        new(f"videos/train/{name}/0.mp4").write_bytes(encode())
    write(new("clips-0.tar"), {"a.mp4": encode(), "a.cls": b"0"}.items())
    return {}


@page("reference/audio")
def audio():
    import pyarrow as pa
    import pyarrow.parquet as pq

    from tests.codecs.sounds import encoded

    row = {"audio": {"bytes": encoded("flac", 9000), "path": "0.flac"}, "text": "a tone"}
    pq.write_table(pa.Table.from_pylist([row] * 2), "speech.parquet")
    return {}


@page("guides/language-models")
def language_models():
    import json

    import transformers

    from tests.examples.trainers import corpus

    lines = (json.dumps({"prompt": "the cat", "answer": text}) for text in corpus.texts(0, 20))
    new("instructions.jsonl").write_text("\n".join(lines))
    tokenizer = corpus.tokenizer()
    sizes = {"vocab_size": len(tokenizer), "n_embd": 8, "n_layer": 1, "n_head": 1}
    return {
        "tokenizer": tokenizer,
        "model": transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)),
    }


@page("reference/mixtures")
def mixtures():
    for name in ("web", "code"):
        for shard in range(8):
            new(f"{name}/{shard}.jsonl").write_text('{"text": "some words"}\n' * 50)
    sources = {name: al.datasets.ArrayDataset(LABELS) for name in ("web", "books", "code")}
    return sources | {"tokenize": lambda row: list(row["text"].encode())}


@page("reference/packing")
def packing():
    new("corpus/0.jsonl").write_text('{"text": "A document."}\n')
    return {"tokenize": lambda line: list(line["text"].encode())}


@page("reference/streams")
def streams():
    import gzip

    for shard in range(4):
        lines = (f'{{"text": "document {row} of shard {shard}"}}\n' for row in range(500))
        new(f"corpus/{shard}.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))
    return {}
