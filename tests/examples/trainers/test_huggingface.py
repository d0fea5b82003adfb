"""examples/train_huggingface.py with its real tokenizer."""

import itertools

import pytest
import torch
from transformers import AutoTokenizer, BatchEncoding

import asyncloader as al
from examples import train_huggingface as example

EPOCHS = 3


@pytest.fixture(scope="module")
def tokenizer():
    try:
        return AutoTokenizer.from_pretrained(example.TOKENIZER)
    except OSError as error:
        pytest.skip(f"{example.TOKENIZER} cannot be downloaded: {error}")


class Watched(example.BagOfTokens):
    """Lists its batches, and crashes on batch `crash_at`."""

    def __init__(self, tokenizer, crash_at=None):
        super().__init__(len(tokenizer))
        self.batches, self.crash_at = [], crash_at

    def forward(self, input_ids, **batch):
        if len(self.batches) == self.crash_at:
            raise MemoryError
        self.batches.append(input_ids.tolist())
        return super().forward(input_ids, batch["attention_mask"], batch["labels"])


def train(tokenizer, path, crash_at=None, run=example.train):
    model = Watched(tokenizer, crash_at)
    with example.make_loader(example.reviews(), tokenizer) as loader:
        run(loader, model, path, EPOCHS)
    return model


def test_batches_are_what_the_tokenizer_makes_of_the_same_texts(tokenizer):
    reviews, widths = example.reviews(), set()
    with example.make_loader(reviews, tokenizer) as loader:
        order = iter(al.samplers.Random(len(reviews)))
        for batch in list(loader):  # each call sets the tokenizer's padding, so none may overlap
            rows = reviews[list(itertools.islice(order, example.BATCH_SIZE))]
            expected = tokenizer(rows["text"], padding=True, return_tensors="pt")
            expected["labels"] = torch.tensor(rows["label"])
            assert isinstance(batch, BatchEncoding)
            torch.testing.assert_close(dict(batch), dict(expected))
            widths.add(batch["input_ids"].shape[1])
    assert next(order, None) is None
    assert len(widths) > 1


@pytest.mark.parametrize("saved", [5, 10, 15], ids=["within", "at the end", "in the second"])
def test_a_resumed_run_is_the_unbroken_one(tmp_path, tokenizer, saved):
    unbroken = train(tokenizer, tmp_path / "unbroken.pt")
    with pytest.raises(MemoryError):
        train(tokenizer, tmp_path / "broken.pt", crash_at=saved + 3)
    resumed = train(tokenizer, tmp_path / "broken.pt")
    assert resumed.batches == unbroken.batches[saved:]
    assert torch.equal(resumed.votes, unbroken.votes)


def test_the_trainer_resumes_too(tmp_path, tokenizer):
    run = example.train_with_trainer
    unbroken = train(tokenizer, tmp_path / "unbroken", run=run)
    with pytest.raises(MemoryError):
        train(tokenizer, tmp_path / "broken", crash_at=18, run=run)
    resumed = train(tokenizer, tmp_path / "broken", run=run)
    assert resumed.batches == unbroken.batches[15:]
    assert torch.equal(resumed.votes, unbroken.votes)


def test_the_script_learns_with_a_tokenizer_from_a_folder(tmp_path, tokenizer, monkeypatch, capsys):
    tokenizer.save_pretrained(tmp_path)
    arguments = [str(tmp_path / "reviews.pt"), "--tokenizer", str(tmp_path)]
    monkeypatch.setattr("sys.argv", ["train_huggingface.py", *arguments])
    example.main()
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 5
    assert losses[-1] < 0.1 < losses[0]
