"""What a page takes for granted: the reader's own objects, and files in the working folder.

The function named for a page writes its files and returns its objects.
"""

import asyncio
from pathlib import Path

import numpy as np

import asyncloader as al

COMPLETE = ("README", "quick-start")  # a reader pastes these as they are
IMAGES = np.random.default_rng(0).integers(0, 256, (600, 3, 8, 8), np.uint8)
LABELS = np.arange(600) % 10
PAGES = {}


def for_page(name):
    if name in COMPLETE:
        return {}
    common = {"al": al, "np": np, "dataset": al.datasets.ArrayDataset(IMAGES, LABELS)}
    return common | PAGES.get(name.replace("-", "_"), dict)()


def page(function):
    PAGES[function.__name__] = function
    return function


def new(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


@page
def augmentation():
    picture = np.zeros((3, 48, 64), "uint8")
    objects = {"boxes": [[4, 4, 30, 40]], "masks": np.ones((1, 48, 64), "uint8"), "labels": [7]}
    return images() | {"scenes": [{"image": picture} | objects] * 4}


@page
def audio():
    import pyarrow as pa
    import pyarrow.parquet as pq

    from tests.codecs.sounds import encoded

    row = {"audio": {"bytes": encoded("flac", 9000), "path": "0.flac"}, "text": "a tone"}
    pq.write_table(pa.Table.from_pylist([row] * 2), "speech.parquet")
    return {}


@page
def blocks():
    from tests.datasets.blocks.blocked import Blocked

    return {"dataset": Blocked([50] * 12)}


@page
def datasets():
    from tests.datasets.formats.calibration_files import write_model, write_samples
    from tests.datasets.formats.megatron_files import write
    from tests.datasets.support import idx_bytes

    # With these in place, download=True has nothing to fetch.
    new("data/train-images-idx3-ubyte").write_bytes(idx_bytes(np.zeros((10, 28, 28), "uint8")))
    new("data/train-labels-idx1-ubyte").write_bytes(idx_bytes(np.arange(10, dtype="uint8")))
    write_samples(new("calibration.h5"), [[np.zeros((1, 4), "float32")]] * 3)
    write_model(new("net.circle"), ("float32", (1, 4)))
    np.arange(40_000, dtype="uint16").tofile(new("shards/0.bin"))
    write("corpus")
    return {}


@page
def distributed():
    data = al.datasets.ArrayDataset(IMAGES, LABELS)
    state = al.DataLoader(data, 32, shuffle=True).state_dict()
    return {"train_set": data, "test_set": data[:100], "checkpoint": {"loader": state}, "epochs": 2}


@page
def formats():
    import gzip

    for lane in (1, 2):
        new(f"reads/{lane}.fastq.gz").write_bytes(gzip.compress(b"@id\nACGT\n+\nIIII\n" * 40))
    np.array([(4, np.arange(4))] * 300, "<i4, (4,)<f4").tofile("base.fvecs")
    return {}


@page
def from_torch():
    import torch

    return {
        "dataset": torch.utils.data.TensorDataset(torch.zeros(200, 4), torch.arange(200) % 10),
        "model": torch.nn.Linear(4, 10),
        "criterion": torch.nn.CrossEntropyLoss(),
    }


@page
def gpu():
    import torch

    from asyncloader.memory import _driver

    np.save("images.npy", IMAGES)
    side = torch.cuda.Stream(_driver._driver.side_stream())
    return {"torch": torch, "side": side, "encoder": len}


@page
def hdf5():
    import h5py

    with h5py.File(new("shards/0.h5"), "w") as file:
        file.create_dataset("images", data=IMAGES, compression="gzip")
        file["labels"] = LABELS
    return {}


@page
def gpu_decoding():
    return images()


@page
def images():
    from PIL import Image

    for name in ("cats", "dogs"):
        Image.new("RGB", (320, 240)).save(new(f"photos/train/{name}/0.jpg"))
        Image.new("RGB", (320, 240)).save(new(f"photos/val/{name}/0.jpg"))
    new("photos/labels.csv").write_text("file,label\ntrain/cats/0.jpg,0\ntrain/dogs/0.jpg,1\n")
    return {}


@page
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


@page
def mixtures():
    for name in ("web", "code"):
        for shard in range(8):
            new(f"{name}/{shard}.jsonl").write_text('{"text": "some words"}\n' * 50)
    sources = {name: al.datasets.ArrayDataset(LABELS) for name in ("web", "books", "code")}
    return sources | {"tokenize": lambda row: list(row["text"].encode())}


@page
def other_loaders():
    return {"text": "A dataset is anything with a length and an index.", "seq_len": 6}


@page
def packing():
    new("corpus/0.jsonl").write_text('{"text": "A document."}\n')
    return {"tokenize": lambda line: list(line["text"].encode())}


@page
def pipeline():
    return {
        "source": range(100),
        "decode": lambda number: IMAGES[number],
        "keep": lambda frame: frame.mean() > 120,
        "queue": asyncio.Queue(),
        "pipeline": al.Pipeline(range(100)).batch(8),
    }


@page
def samplers():
    return {"labels": LABELS, "texts": [np.arange(1 + n % 50) for n in range(200)]}


@page
def serving():
    return {"embed": lambda batch: batch[0].sum(axis=1)}


@page
def streams():
    import gzip

    for shard in range(4):
        lines = (f'{{"text": "document {row} of shard {shard}"}}\n' for row in range(500))
        new(f"corpus/{shard}.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))
    return {}


@page
def tables():
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {name: np.arange(2000.0) for name in ("distance", "fare", "tip")}
    pq.write_table(pa.table(columns), new("trips/0.parquet"))
    reviews = pa.table({"text": ["good", "bad"], "label": [1, 0]})
    with pa.ipc.new_stream(new("reviews/train/data.arrow"), reviews.schema) as writer:
        writer.write_table(reviews)
    new("reviews/train/state.json").write_text('{"_data_files": [{"filename": "data.arrow"}]}')
    new("reviews/dataset_dict.json").write_text('{"splits": ["train"]}')
    return {}


@page
def tar():
    from tests.datasets.formats.tar_files import pairs, write

    for shard in range(147):
        write(new(f"train-{shard:04}.tar"), pairs([f"n01/{shard + 1:04}"]))
    return {}


@page
def trainers():
    import datasets
    import tokenizers
    import torch
    import transformers

    words = {word: number for number, word in enumerate(["[PAD]", "good", "bad", "film"])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sizes = {"dim": 4, "n_heads": 1, "n_layers": 1, "hidden_dim": 4}
    config = transformers.DistilBertConfig(vocab_size=len(words), **sizes)
    return {
        "transformers": transformers,
        "torch": torch,
        "pairs": torch.utils.data.TensorDataset(torch.rand(20, 4), torch.rand(20, 1)),
        "dataset": datasets.Dataset.from_dict({"text": ["good film", "bad"], "label": [1, 0]}),
        "tokenizer": transformers.PreTrainedTokenizerFast(
            tokenizer_object=splitter, pad_token="[PAD]", model_max_length=8
        ),
        "model": transformers.DistilBertForSequenceClassification(config),
    }


@page
def video():
    from tests.codecs.video.clips import encode
    from tests.datasets.formats.tar_files import write

    for name in ("diving", "rowing"):
        new(f"videos/train/{name}/0.mp4").write_bytes(encode())
    write(new("clips-0.tar"), {"a.mp4": encode(), "a.cls": b"0"}.items())
    return {}


@page
def zarr():
    import zarr

    group = zarr.open_group("weather.zarr")
    for name in ("temperature", "pressure"):
        group.create_array(name, data=np.ones((1000, 8, 8), "float32"), chunks=(200, 8, 8))
    return {}
