"""A Hugging Face dataset, tokenizer and padding collator on `al.DataLoader`, with resume.

    python examples/train_huggingface.py reviews.pt             # in a loop of its own
    python examples/train_huggingface.py reviews/ --trainer     # under the Trainer

Stop it and run it again: it goes on with the batch after the last checkpoint. The first run
downloads the tokenizer from the Hugging Face Hub.
"""

import argparse
import itertools
import os
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read on import

import datasets
import torch
from transformers import AutoTokenizer, DataCollatorWithPadding, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import asyncloader as al
from asyncloader.torch import TrainerMixin

TOKENIZER = "distilbert/distilbert-base-uncased"
BATCH_SIZE = 16
SAVE_EVERY = 5


def reviews():
    """Made-up reviews of different lengths. Any dataset with `text` and `label` would do."""
    openings = ["", "Honestly, ", "After three weeks of daily use I must say that "]
    things = ["the kettle", "this café's crème brûlée", "the 2-in-1 charger", "it", "the sequel"]
    verdicts = [
        ["is awful", "broke at once", "was a waste of money", "disappoints", "is useless"],
        ["is superb", "works well", "was worth every penny", "delights", "is excellent"],
    ]
    rows = [
        {"text": f"{opening}{thing} {verdict}.", "label": label}
        for opening, thing, label in itertools.product(openings, things, range(2))
        for verdict in verdicts[label]
    ]
    return datasets.Dataset.from_list(rows)


def make_loader(dataset, tokenizer, **options):
    """Texts are tokenized as they are read, and each batch is padded to its longest."""

    def tokenize(row):
        return {**tokenizer(row["text"], truncation=True), "label": row["label"]}

    pad = DataCollatorWithPadding(tokenizer)
    return al.DataLoader(
        dataset, BATCH_SIZE, shuffle=True, transform=tokenize, collate_fn=pad, **options
    )


class BagOfTokens(torch.nn.Module):
    """Takes the arguments of a transformers classifier, and trains in a moment."""

    def __init__(self, vocabulary):
        super().__init__()
        self.votes = torch.nn.Parameter(torch.zeros(vocabulary, 2))

    def forward(self, input_ids, attention_mask, labels, token_type_ids=None):
        votes = torch.nn.functional.embedding(input_ids, self.votes)
        scores = (votes * attention_mask[..., None]).sum(1)
        return {"loss": torch.nn.functional.cross_entropy(scores, labels), "logits": scores}


def save(parts, path):
    """A kill at any moment leaves either the old checkpoint or the new one, whole."""
    draft = path.with_name(path.name + ".draft")
    with draft.open("wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def train(loader, model, path, epochs):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.05)
    parts = {"model": model, "optimiser": optimiser, "loader": loader}
    if path.exists():
        for name, state in torch.load(path, weights_only=True).items():
            parts[name].load_state_dict(state)
        print("resumed at epoch {}, step {}".format(*loader.position))

    for epoch in range(loader.position[0], epochs):
        for batch in loader:  # a BatchEncoding, as the collator made it
            optimiser.zero_grad()
            loss = model(**batch)["loss"]
            loss.backward()
            optimiser.step()
            if loader.position[1] % SAVE_EVERY == 0:
                save(parts, path)
        print(f"epoch {epoch}: last loss {loss.item():.4f}", flush=True)


class LoaderTrainer(TrainerMixin, Trainer):
    """It takes a loader in place of a dataset, and keeps the loader's state in its checkpoints."""


def train_with_trainer(loader, model, folder, epochs):
    arguments = TrainingArguments(
        str(folder),
        num_train_epochs=epochs,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=0.05,
        save_steps=SAVE_EVERY,
        save_total_limit=2,
        report_to="none",
    )
    trainer = LoaderTrainer(model, arguments, train_dataset=loader)
    trainer.train(get_last_checkpoint(folder))


def main():
    parser = argparse.ArgumentParser(description="Train on a Hugging Face dataset, and resume.")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--tokenizer", default=TOKENIZER, help="a name on the Hub, or a folder")
    parser.add_argument("--trainer", action="store_true", help="use the Trainer, and a folder")
    options = parser.parse_args()
    if not options.checkpoint.parent.is_dir():
        parser.error(f"{str(options.checkpoint.parent)!r} is not a folder")

    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    with make_loader(reviews(), tokenizer) as loader:
        run = train_with_trainer if options.trainer else train
        run(loader, BagOfTokens(len(tokenizer)), options.checkpoint, options.epochs)


if __name__ == "__main__":
    main()
