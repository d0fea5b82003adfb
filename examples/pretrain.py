"""Pre-train a tiny Llama on compressed shards, and resume on any number of ranks.

    torchrun --nproc-per-node 2 examples/pretrain.py "corpus/*.jsonl.zst" llama.pt

Each line of a shard is an object with a "text". Run it again with more --steps to go on from the
checkpoint. docs/guides/language-models.md explains each part.
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.nn.parallel import DistributedDataParallel

import asyncloader as al

STEP_ROWS = 12  # over all ranks, so that their number does not change the training
PARTITIONS = 12  # Any number of ranks that divides a step also shares these out evenly.
EPOCH_STEPS = 10**9  # The corpus repeats, and --steps ends the run.


def packed_rows(shards, tokenizer, seq_len):
    def tokenize(document):
        return tokenizer(document["text"], verbose=False)["input_ids"]

    documents = al.datasets.JSONLStream(shards, ["text"], partitions=PARTITIONS).map(tokenize)
    length = EPOCH_STEPS * STEP_ROWS
    return al.datasets.Pack(documents, seq_len, eos_id=tokenizer.eos_token_id, length=length)


def network(tokenizer):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def learn(model, optimiser, batch):
    """Take a step on the mean loss over all ranks' tokens, of which each has its own number."""
    tokens = (batch["labels"][:, 1:] != -100).sum()
    dist.all_reduce(tokens)
    loss = model(**batch, num_items_in_batch=tokens.clamp(min=1)).loss
    optimiser.zero_grad()
    (loss * dist.get_world_size()).backward()  # The ranks' gradients are averaged.
    optimiser.step()
    dist.all_reduce(loss := loss.detach())
    return loss.item()


def save(path, step, model, optimiser, loader):
    """Every rank calls it, since each knows only its own places in the shards."""
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, loader.state_dict())
    if dist.get_rank() == 0:
        parts = {"model": model.state_dict(), "optimiser": optimiser.state_dict()}
        draft = path.with_name(path.name + ".draft")  # A kill then leaves the old one whole.
        with draft.open("wb") as file:
            torch.save({**parts, "loader": states, "step": step}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def restore(path, model, optimiser, loader):
    checkpoint = torch.load(path, weights_only=True)
    model.load_state_dict(checkpoint["model"])
    optimiser.load_state_dict(checkpoint["optimiser"])
    loader.load_state_dict(checkpoint["loader"])
    report(f"resumed after step {checkpoint['step']}")
    return checkpoint["step"]


def report(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


def train(options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    model = network(tokenizer)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with al.DataLoader(
        packed_rows(options.shards, tokenizer, options.seq_len),
        STEP_ROWS // dist.get_world_size(),
        shuffle="blocks",
        shard=al.Shard.from_env(),
        num_workers=2,
        backend="torch",
    ) as loader:
        parts = model, optimiser, loader
        done = restore(options.checkpoint, *parts) if options.checkpoint.exists() else 0
        replicated = DistributedDataParallel(model)
        for step, batch in zip(range(done + 1, options.steps + 1), loader, strict=False):
            report(f"step {step}: loss {learn(replicated, optimiser, batch):.5f}")
            if step % options.save_every == 0 or step == options.steps:
                save(options.checkpoint, step, *parts)


def main():
    parser = argparse.ArgumentParser(description="Pre-train a tiny Llama, under torchrun.")
    parser.add_argument("shards", help="a folder, a glob or a URL of JSON Lines files")
    parser.add_argument("checkpoint", type=Path, help="a file that every rank can read")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--seq-len", type=int, default=128, metavar="TOKENS")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    options = parser.parse_args()
    if options.save_every < 1:
        parser.error(f"--save-every must be at least 1, not {options.save_every}")
    if not options.checkpoint.parent.is_dir():
        parser.error(f"{str(options.checkpoint.parent)!r} is not a folder")
    if not dist.is_torchelastic_launched():
        sys.exit(f"Start this with torchrun: torchrun --nproc-per-node 2 {' '.join(sys.argv)}")
    if STEP_ROWS % (ranks := int(os.environ["WORLD_SIZE"])):
        sys.exit(f"{ranks} ranks cannot share a step of {STEP_ROWS} rows. Change STEP_ROWS.")

    dist.init_process_group("gloo")
    try:
        train(options)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
