"""Data-parallel training that survives a kill, and resumes on any number of ranks.

    torchrun --nproc-per-node 2 examples/train_distributed.py digits.pt

Run it again to go on from the checkpoint. docs/guides/many-machines.md explains each part.
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import asyncloader as al

STEP_SIZE = 96  # samples over all ranks, so that their number does not change the training
TRAIN_SIZE = 1540


def digits():
    """The training set and the test set."""
    images, labels = load_digits(return_X_y=True)
    everything = al.datasets.ArrayDataset((images / 16).astype("float32"), labels)
    return everything[:TRAIN_SIZE], everything[TRAIN_SIZE:]


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))


def save(parts, path):
    """A kill at any moment leaves either the old checkpoint or the new one, whole."""
    draft = path.with_name(path.name + ".draft")
    with draft.open("wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def restore(parts, path):
    checkpoint = torch.load(path, weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])


def weighted(loader):
    """One epoch's batches, each with its samples' weights in the loss.

    The last step is padded with repeats so that every rank takes it. Those get weight 0, and the
    other weights make the mean of the ranks' gradients the mean over the step's samples.
    """
    shard = loader.options.shard
    left = len(loader.dataset) - loader.state_dict()["position"]
    for images, labels in loader:
        size = len(labels)
        real = shard.rank * size + torch.arange(size) < left
        count = min(left, size * shard.world_size)
        yield images, labels, real * (shard.world_size / count)
        left -= count


def learn(model, optimiser, images, labels, weights):
    optimiser.zero_grad()
    (cross_entropy(model(images), labels, reduction="none") @ weights).backward()
    optimiser.step()


@torch.no_grad()
def evaluate(model, loader):
    """Ranks may take different numbers of steps here, so they meet only after the loop."""
    totals = torch.zeros(3, dtype=torch.float64)
    for images, labels in loader:
        scores = model(images)
        totals[0] += len(labels)
        totals[1] += (scores.argmax(1) == labels).sum()
        totals[2] += cross_entropy(scores.double(), labels, reduction="sum")
    dist.all_reduce(totals)
    count, correct, loss = totals.tolist()
    return f"{correct:.0f} of {count:.0f} right, loss {loss / count:.6f}"


def report(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


def train(path, epochs, save_every):
    train_set, test_set = digits()
    shard = al.Shard.from_env()
    batch_size = max(1, STEP_SIZE // shard.world_size)
    model = network()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with (
        al.DataLoader(train_set, batch_size, shuffle=True, shard=shard, backend="torch") as loader,
        al.DataLoader(test_set, 64, shard=al.Shard.from_env("exact"), backend="torch") as tests,
    ):
        parts = {"model": model, "optimiser": optimiser, "loader": loader}
        if path.exists():
            restore(parts, path)
            report("resumed at epoch {}, step {}".format(*loader.position))
        replicated = DistributedDataParallel(model)

        for epoch in range(loader.position[0], epochs):
            for batch in weighted(loader):
                learn(replicated, optimiser, *batch)
                # The step count is 0 after an epoch's last batch, so that is saved too.
                if shard.rank == 0 and loader.position[1] % save_every == 0:
                    save(parts, path)
            report(f"epoch {epoch}: {evaluate(model, tests)}")
        report(f"result: {evaluate(model, tests)}")


def main():
    parser = argparse.ArgumentParser(description="Train on several ranks, under torchrun.")
    parser.add_argument("checkpoint", type=Path, help="a file that every rank can read")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--save-every", type=int, default=5, metavar="STEPS")
    options = parser.parse_args()
    if options.save_every < 1:
        parser.error(f"--save-every must be at least 1, not {options.save_every}")
    if not options.checkpoint.parent.is_dir():
        parser.error(f"{str(options.checkpoint.parent)!r} is not a folder")
    if not dist.is_torchelastic_launched():
        sys.exit(f"Start this with torchrun: torchrun --nproc-per-node 2 {' '.join(sys.argv)}")

    dist.init_process_group("gloo")
    try:
        train(options.checkpoint, options.epochs, options.save_every)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
