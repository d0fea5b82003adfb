"""Streaming documents of 2 KB from `.jsonl.zst` shards, as a language model's corpus is read."""

import functools
import itertools
import json
import os
import sys

import numpy as np

import asyncloader as al

from .. import peers
from ..data import atomic
from ..harness.case import BOUND, OURS, Case, Contestant, faster
from .scale import scaled

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BATCH = 256
SHARDS = 100  # A larger corpus repeats these, as hard links.
SHARD_DOCUMENTS = 640
TOKENISED = 8 * SHARD_DOCUMENTS
WORDS = 20_000


@functools.cache
def vocabulary():
    rng = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = ["".join(rng.choice(letters, rng.integers(2, 9))) for _ in range(WORDS)]
    words[10], words[40], words[70] = ".\n", '"quoted"', "café"  # JSON escapes these.
    return np.array(words, object)


def documents(shard, count):
    """The first documents of a shard. Words follow Zipf's law, and lengths are log-normal."""
    rng = np.random.default_rng(shard)
    for number in range(count):
        ranks = WORDS ** rng.random(int(rng.lognormal(5.7, 0.5)))
        text = " ".join(vocabulary()[ranks.astype(int) - 1].tolist())
        yield {"id": shard * SHARD_DOCUMENTS + number, "text": text}


class Corpus:
    """The shards of `count` documents, which are written the first time."""

    def __init__(self, settings, count):
        self.folder = settings.cache / "text"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.sizes = [min(SHARD_DOCUMENTS, left) for left in range(count, 0, -SHARD_DOCUMENTS)]
        self.paths = [str(self._shard(*shard)) for shard in enumerate(self.sizes)]

    def _shard(self, number, size):
        path = self.folder / f"{number:04}-{size}.jsonl.zst"
        if path.exists():
            return path
        if number >= SHARDS:
            path.hardlink_to(self._shard(number % SHARDS, size))
            return path
        lines = "".join(json.dumps(document) + "\n" for document in documents(number, size))
        with atomic(path) as partial:
            partial.write_bytes(zstd.compress(lines.encode()))
        return path


def columns(samples):
    return {key: [sample[key] for sample in samples] for key in ("id", "text")}


def pair(batch):
    """The consumer takes numbers, so it sees each text's length under the document's id."""
    return np.fromiter(map(len, batch["text"]), np.int64), batch["id"]


@functools.cache
def expected(shard, size):
    return pair(columns(list(documents(shard, size))))


def reference(corpus):
    return (expected(number % SHARDS, size) for number, size in enumerate(corpus.sizes))


class Converted:
    """A loader whose batches reach the consumer through `convert`."""

    def __init__(self, loader, convert):
        self.loader, self.convert, self.aclose = loader, convert, loader.aclose

    async def __aiter__(self):
        async for batch in self.loader:
            yield self.convert(batch)


def ours(corpus):
    stream = al.datasets.JSONLStream(corpus.paths)
    return Converted(al.DataLoader(stream, BATCH, shuffle="blocks"), pair)


def bare(corpus):
    def epoch():
        for path in corpus.paths:
            with zstd.open(path) as lines:
                while samples := list(map(json.loads, itertools.islice(lines, BATCH))):
                    yield pair(columns(samples))

    return peers.Epochs(epoch)


def hugging_face(corpus, shuffled):
    import datasets
    import huggingface_hub

    # Otherwise it reports each use of a builder to a server.
    datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = True
    stream = datasets.load_dataset(
        "json", data_files=corpus.paths, split="train", streaming=True, cache_dir=str(corpus.folder)
    )
    stream = stream.shuffle(seed=0) if shuffled else stream
    return peers.Epochs(lambda: map(pair, stream.iter(BATCH)))


def reading(settings):
    size = settings.size(SHARDS * SHARD_DOCUMENTS)
    shuffled, in_order = "datasets shuffled", "datasets in file order"
    return Case(
        "text, reading",
        f'{size:,} documents of 2 KB in cached `.jsonl.zst` shards, `shuffle="blocks"`, batch '
        f"{BATCH}. The bound is a loop of `json.loads` in file order.",
        size,
        functools.partial(Corpus, settings),
        reference,
        [
            Contestant(BOUND, bare, shuffled=False),
            Contestant(OURS, ours, asynchronous=True),
            Contestant(shuffled, functools.partial(hugging_face, shuffled=True)),
            Contestant(in_order, functools.partial(hugging_face, shuffled=False), shuffled=False),
        ],
        [
            faster("1.2 times the bound", 1.2, [BOUND]),
            faster("twice datasets at its faster", 2.0, [shuffled, in_order]),
        ],
    )


def first_batch(settings, shards, _):
    """Each epoch is a new loader's first batch. The consumer sees which documents are right."""
    corpus = Corpus(settings, settings.size(shards) * SHARD_DOCUMENTS)
    lengths = np.concatenate([lengths for lengths, _ in reference(corpus)])
    stream = al.datasets.JSONLStream(corpus.paths)

    def epoch():
        with al.DataLoader(stream, BATCH, shuffle="blocks") as loader:
            found, ids = pair(next(iter(loader)))
        yield (found == lengths[ids])[:, None]

    return peers.Epochs(epoch)


def starting(settings):
    few = f"{OURS}, {settings.size(SHARDS)} shards"
    return Case(
        "text, first batch",
        f"A new loader's first batch of {BATCH}, and its closing, over "
        f"{settings.size(10 * SHARDS):,} such shards that are already listed.",
        BATCH,
        lambda count: count,
        lambda count: [np.ones((count, 1), bool)],
        [
            Contestant(name, functools.partial(first_batch, settings, shards), shuffled=False)
            for name, shards in [(OURS, 10 * SHARDS), (few, SHARDS)]
        ],
        [faster("as fast as with a tenth of the shards, within 10%", 0.9, [few])],
        rounds=5,
    )


def tokenizer_for(corpus):
    """A byte-level BPE, as GPT-2's is. It is trained on the corpus, so nothing is downloaded."""
    import tokenizers

    if not (path := corpus.folder / "tokenizer.json").exists():
        trained = tokenizers.ByteLevelBPETokenizer()
        texts = (document["text"] for document in documents(0, SHARD_DOCUMENTS))
        trained.train_from_iterator(texts, vocab_size=8192, show_progress=False)
        with atomic(path) as partial:
            trained.save(str(partial))
    return tokenizers.Tokenizer.from_file(str(path))


def tokenize(tokenizer, document):
    (encoding,) = tokenizer.encode_batch_fast([document["text"]])
    return {"input_ids": np.array(encoding.ids), "id": document["id"]}


def ours_tokenising(corpus, **options):
    stream = al.datasets.JSONLStream(corpus.paths)
    stream = stream.map(functools.partial(tokenize, tokenizer_for(corpus)))
    loader = al.DataLoader(stream, BATCH, shuffle="blocks", collate_fn=al.collate.Pad(), **options)
    return Converted(loader, lambda batch: (batch["input_ids"].sum(axis=1), batch["id"]))


def bare_tokenising(corpus):
    tokenizer = tokenizer_for(corpus)
    shards = [columns(list(documents(*shard))) for shard in enumerate(corpus.sizes)]

    def epoch():
        for shard in shards:
            encodings = tokenizer.encode_batch_fast(shard["text"])
            yield np.array([sum(encoding.ids) for encoding in encodings]), shard["id"]

    return peers.Epochs(epoch)


def tokenised_reference(corpus):
    tokenizer = tokenizer_for(corpus)
    for shard in enumerate(corpus.sizes):
        stored = columns(list(documents(*shard)))
        yield np.array([sum(tokenizer.encode(text).ids) for text in stored["text"]]), stored["id"]


def tokenising(settings):
    size, cores = settings.size(TOKENISED), len(os.sched_getaffinity(0))
    on_threads = functools.partial(ours_tokenising, num_workers=cores)
    in_processes = functools.partial(on_threads, executor="process")
    return Case(
        "text, tokenising",
        f"{size:,} such documents, tokenised by `.map` and padded. The bound is the tokenizer's "
        "`encode_batch_fast` on all cores, over texts that lie ready in RAM.",
        size,
        functools.partial(Corpus, settings),
        tokenised_reference,
        [
            Contestant(BOUND, bare_tokenising, shuffled=False),
            Contestant(OURS, on_threads, asynchronous=True),
            Contestant(f"{OURS}, one thread by default", ours_tokenising, asynchronous=True),
            Contestant(f"{OURS}, processes", in_processes, asynchronous=True),
        ],
        [
            faster("0.9 of the bound, on threads", 0.9, [BOUND]),
            faster("0.9 of the bound, on processes", 0.9, [BOUND], f"{OURS}, processes"),
        ],
    )


def cases(settings):
    return [reading(settings), starting(settings), tokenising(settings)]


def scale_cases(settings):
    case = reading(settings)
    return [scaled(case, case.samples, [OURS])]
