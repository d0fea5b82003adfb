"""Compressed shards of simple sentences, and a byte-level tokenizer that is trained on them."""

import json
import random
from pathlib import Path

from tests.datasets.io.compressors import zstd

WORDS = [["the cat", "a dog", "our café"], ["sees", "likes"], ["rain.", "the sea.", "a bird."]]


def texts(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        yield " ".join(rng.choice(words) for words in WORDS * rng.randint(1, 12))


def write_shards(folder, shards=12):
    Path(folder).mkdir(parents=True)
    for shard in range(shards):
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts(shard, 20))
        Path(folder, f"{shard}.jsonl.zst").write_bytes(zstd.compress(lines.encode()))


def tokenizer():
    import tokenizers
    import transformers

    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(texts(0, 50), 300, show_progress=False, special_tokens=["<eos>"])
    trained = tokenizers.Tokenizer.from_str(trained.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=trained, eos_token="<eos>")
