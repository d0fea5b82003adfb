"""Files and objects for the pages on torch, trainers, GPUs and ranks."""

import numpy as np

import asyncloader as al
from tests.manual.givens.common import IMAGES, LABELS, page


@page("guides/many-machines")
def distributed():
    data = al.datasets.ArrayDataset(IMAGES, LABELS)
    state = al.DataLoader(data, 32, shuffle=True).state_dict()
    return {"train_set": data, "test_set": data[:100], "checkpoint": {"loader": state}, "epochs": 2}


@page("guides/from-torch")
def from_torch():
    import torch

    return {
        "dataset": torch.utils.data.TensorDataset(torch.zeros(200, 4), torch.arange(200) % 10),
        "model": torch.nn.Linear(4, 10),
        "criterion": torch.nn.CrossEntropyLoss(),
    }


@page("guides/gpu")
def gpu():
    import torch

    from asyncloader.memory import _driver

    np.save("images.npy", IMAGES)
    side = torch.cuda.Stream(_driver._driver.side_stream())
    return {"torch": torch, "side": side, "encoder": len}


@page("reference/other-loaders")
def other_loaders():
    return {"text": "A dataset is anything with a length and an index.", "seq_len": 6}


@page("guides/trainers")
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
