"""The samplers and functions of the random programs, and the loader that they make together."""

import multiprocessing
import random

import numpy as np
import torch
from torch.utils import data

from tests.torch.differential.datasets import INDEXED, KEYS, STREAMS, Record, worker_facts


class Shuffling:
    """A hand-written sampler, which shuffles when its first key is taken."""

    def __init__(self, keys, shuffle):
        self.keys, self.shuffle = keys, shuffle

    def __iter__(self):
        keys = list(self.keys)
        self.shuffle(keys)
        yield from keys

    def __len__(self):
        return len(self.keys)


class EagerShuffling(Shuffling):
    """Shuffles at each `iter()`, so that the number of those calls shows."""

    def __iter__(self):
        return iter(list(super().__iter__()))


class Drawing:
    """Draws each key when it is taken, so that the distance of reading ahead shows."""

    def __init__(self, keys, generator):
        self.keys, self.generator = keys, generator

    def __iter__(self):
        for _ in self.keys:
            yield self.keys[torch.randint(len(self.keys), (), generator=self.generator)]


class Failing(Shuffling):
    def __iter__(self):
        yield from self.keys[:-2]
        raise LookupError("the sampler failed")


class Buckets:
    """A batch sampler with batches of several sizes."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        batch = []
        for position, key in enumerate(self.sampler):
            batch.append(key)
            if position % 7 in (0, 2, 6):
                yield batch
                batch = []


SAMPLERS = {
    "list": lambda keys, generator: keys[::-1],
    "subset_random": lambda keys, generator: data.SubsetRandomSampler(keys, generator),
    "python_shuffle": lambda keys, generator: Shuffling(keys, random.shuffle),
    "numpy_shuffle": lambda keys, generator: EagerShuffling(keys, np.random.shuffle),
    "drawing": Drawing,
    "failing": lambda keys, generator: Failing(keys, None),
}

INTEGER_SAMPLERS = {
    "sequential": lambda keys, generator: data.SequentialSampler(keys),
    "random": lambda keys, generator: data.RandomSampler(keys, generator=generator),
    "longer": lambda keys, generator: data.RandomSampler(keys, False, len(keys) * 2 + 1, generator),
    "replacement": lambda keys, generator: data.RandomSampler(keys, True, 37, generator),
    "weighted": lambda keys, generator: data.WeightedRandomSampler(
        [key + 1 for key in keys], 11, generator=generator
    ),
    "distributed": lambda keys, generator: data.DistributedSampler(keys, 2, 1, seed=3),
}


def as_list(samples):
    return samples


def drawing_collate(samples):
    return data.default_collate(samples), torch.rand(2), random.random(), worker_facts()


def record_collate(samples):
    grid = torch.arange(24.0).reshape(2, 3, 2, 2)
    views = [grid, grid, grid[1], grid.contiguous(memory_format=torch.channels_last)]
    return Record(samples, [*views, grid.numpy().copy().T, torch.eye(2).to_sparse(), {1, 2}])


def none_collate(samples):
    return None if random.random() < 0.5 else samples


def failing_collate(samples):
    if random.random() < 0.3:
        raise ZeroDivisionError("collation failed")
    return samples


COLLATES = {
    "default": data.default_collate,
    "list": as_list,
    "drawing": drawing_collate,
    "record": record_collate,
    "none": none_collate,
    "failing": failing_collate,
}


def seed_from_torch(worker):
    np.random.seed(torch.initial_seed() % 2**32)
    random.seed(torch.initial_seed() + 1)


def tag_dataset(worker):
    dataset = data.get_worker_info().dataset
    if hasattr(dataset, "tag"):
        dataset.tag += worker + 1 + random.randrange(100)


def seed_from_id(worker):
    torch.manual_seed(worker)


def failing_init(worker):
    raise OSError(f"worker {worker} cannot start")


WORKER_INITS = {
    "seed_from_torch": seed_from_torch,
    "tag_dataset": tag_dataset,
    "seed_from_id": seed_from_id,
    "failing": failing_init,
}


def make_loader(loader_class, program, generator):
    dataset = (INDEXED | STREAMS)[program.dataset](program)
    options = dict(program.options)
    if "loader" in program.generator_users:
        options["generator"] = generator
    if program.sampler:
        keys = [KEYS[program.keys](number) for number in range(program.length)]
        options["sampler"] = (SAMPLERS | INTEGER_SAMPLERS)[program.sampler](
            keys, generator if "sampler" in program.generator_users else None
        )
    if program.batch_sampler == "buckets":
        options["batch_sampler"] = Buckets(options.pop("sampler"))
    elif program.batch_sampler == "torch":
        options["batch_sampler"] = data.BatchSampler(options.pop("sampler"), 3, False)
    if program.collate:
        options["collate_fn"] = COLLATES[program.collate]
    if program.worker_init:
        options["worker_init_fn"] = WORKER_INITS[program.worker_init]
    if program.start_method:
        method = program.start_method
        options["multiprocessing_context"] = (
            multiprocessing.get_context(method) if program.seed % 2 else method
        )
    return loader_class(dataset, **options)


def set_epoch(loader, epoch):
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
