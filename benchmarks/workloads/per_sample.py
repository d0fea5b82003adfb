"""The data of `arrays`, with every sample read through a user's `__getitem__`."""

import asyncloader as al

from .. import data, peers
from ..harness.case import BOUND, OURS, Case, Contestant, faster
from .arrays import BATCH, Images, best_peers, reference, usual_peers


def batch_function(dataset):
    return lambda indices: peers.stack([dataset[index] for index in indices.tolist()])


def ours(dataset):
    return al.DataLoader(dataset, BATCH, shuffle=True)


def bare(dataset):
    batches = peers.IndexBatches(len(dataset), BATCH)
    return peers.Epochs(lambda: map(batch_function(dataset), batches))


def cases(settings):
    size = settings.size(data.FASHION_MNIST_SIZE)
    read = data.fashion_mnist(settings)
    return [
        Case(
            "per-sample",
            f"{size:,} Fashion-MNIST images in RAM, each scaled in a user's `__getitem__`, "
            f'shuffled, batch {BATCH}. The bound is a bare loop, and the "best" rows wrap that '
            "same loop in place of their own fetching and collation.",
            size,
            lambda n: Images(*read(n)),
            reference,
            [
                Contestant(BOUND, bare),
                Contestant(OURS, ours, asynchronous=True),
                *usual_peers(size),
                *best_peers(batch_function),
            ],
            [
                faster(
                    "at least 1.5 times torch's own collation, at its best worker count",
                    1.5,
                    ["torch usual", "torch usual, 2 workers"],
                ),
                faster("no peer ahead", 1, [c.name for c in best_peers(batch_function)]),
            ],
        )
    ]
