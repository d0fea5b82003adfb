"""Files and objects for the pages on trainers, GPUs and other loaders."""

from tests.manual.givens.common import page


@page("guides/gpu")
def gpu():
    import torch

    from asyncloader.memory import _driver

    side = torch.cuda.Stream(_driver._driver.side_stream())
    return {"side": side, "encoder": len}


@page("reference/other-loaders")
def other_loaders():
    return {"text": "A dataset is anything with a length and an index.", "seq_len": 6}


@page("guides/trainers")
def trainers():
    import datasets
    import tokenizers
    import transformers

    words = {word: number for number, word in enumerate(["[PAD]", "good", "bad", "film"])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sizes = {"dim": 4, "n_heads": 1, "n_layers": 1, "hidden_dim": 4}
    config = transformers.DistilBertConfig(vocab_size=len(words), **sizes)
    return {
        "dataset": datasets.Dataset.from_dict({"text": ["good film", "bad"], "label": [1, 0]}),
        "tokenizer": transformers.PreTrainedTokenizerFast(
            tokenizer_object=splitter, pad_token="[PAD]", model_max_length=8
        ),
        "model": transformers.DistilBertForSequenceClassification(config),
    }
