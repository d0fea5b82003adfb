"""Worker processes that feed the GPU."""

import os

import numpy as np

from .epochs import Ours, compare, image_file, torch_epochs


class Flipped:
    """A user's dataset: each image of a memory map, with its lower half mirrored."""

    def __init__(self, path, length):
        self.path, self.length, self.images = path, length, None

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.images is None:  # in a worker, so the map is never pickled
            self.images = np.asarray(np.load(self.path, mmap_mode="r"))
        image = self.images[index].copy()
        half = image.shape[1] // 2
        image[:, half:] = self.images[index, :, half:, ::-1]
        return image


def workers(card):
    sizes, batches = card.sizes, card.sizes.cold_batches
    count = min(8, len(os.sched_getaffinity(0)))
    dataset = Flipped(image_file(card, batches), batches * sizes.batch)
    options = {"executor": "process", "num_workers": count, "backend": "torch"}
    contestants = {
        "asyncloader, to the GPU": Ours(card, dataset, device="cuda", **options),
        "asyncloader, to the host only": Ours(card, dataset, **options),
        "torch with `pin_memory=True`": torch_epochs(
            card, dataset, count, batch_size=sizes.batch, shuffle=True
        ),
    }
    print(f"{batches} batches from a user's `__getitem__`, in {count} worker processes.\n")
    ours, _, peer = compare(card, contestants, batches, min(2, sizes.rounds)).values()
    card.targets([("ahead of torch", peer / ours, peer > ours)])
