"""Random programs: a dataset, a loader's arguments, and what the training loop does with it."""

import dataclasses
import inspect
import os
import random

import torch
from torch.utils import data

from tests.torch.differential import arguments, datasets

# Options that torch refuses, at least beside some others. Both classes must say the same.
DOUBTFUL_OPTIONS = [
    {"num_workers": -1},
    {"timeout": -1},
    {"timeout": 100},
    {"prefetch_factor": 0},
    {"prefetch_factor": -1},
    {"batch_size": 0},
    {"batch_size": 2.0},
    {"batch_size": None, "drop_last": True},
    {"drop_last": 1},
    {"num_workers": 0, "persistent_workers": True},
    {"multiprocessing_context": "thread"},
    {"multiprocessing_context": 3},
    {"shuffle": True, "sampler": [0]},
    {"batch_size": 2, "batch_sampler": [[0]]},
]


@dataclasses.dataclass
class Program:
    seed: int
    dataset: str = "indexed"
    length: int = 12
    keys: str = "int"
    container: str = "tuple"
    fields: tuple = ()
    sample_draws: tuple = ()
    bad_samples: tuple = ()
    error: str = "value"
    tells_worker: bool = False
    tells_calls: bool = False
    sampler: str | None = None
    batch_sampler: str | None = None
    collate: str | None = None
    worker_init: str | None = None
    start_method: str | None = None
    generator_users: tuple = ()
    options: dict = dataclasses.field(default_factory=dict)
    loop_draws: tuple = ()
    trains: bool = False
    moves: tuple = ()
    asks_at_once: bool = False

    @property
    def workers(self):
        return self.options.get("num_workers", 0)

    @property
    def is_stream(self):
        return self.dataset in datasets.STREAMS

    @property
    def is_unordered(self):
        return self.workers > 1 and not self.options.get("in_order", True)


def seeds(count):
    """`count` seeds, or those that ASYNCLOADER_PROGRAMS gives as `500` or `200:500`."""
    return range(*map(int, os.environ.get("ASYNCLOADER_PROGRAMS", str(count)).split(":")))


class Chooser(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def one(self, names, probability=1.0):
        return self.choice(list(names)) if self.chance(probability) else None

    def some(self, names, most):
        return tuple(self.sample(list(names), self.randint(0, most)))


def random_program(seed, doubtful=True):
    choose = Chooser(seed)
    program = Program(seed)
    _choose_dataset(program, choose)
    _choose_order(program, choose)
    _choose_workers(program, choose)
    program.collate = choose.one(arguments.COLLATES, 0.35)
    if program.container == "record" or {"none", "numpy_text", "growing"} & set(program.fields):
        # The default collate refuses these, which is worth seeing only now and then.
        program.collate = choose.one(["list", "record"], 0.9)
    if program.options.get("batch_size", 1) is None and program.collate in ("default", "drawing"):
        program.collate = "list"  # they would stack one sample's fields
    program.generator_users = choose.some(["loader", "sampler", "loop"], 3)
    program.loop_draws = choose.some(datasets.DRAWS, 2)
    program.trains = choose.chance(0.6)
    if choose.chance(0.1):
        program.options["pin_memory"] = True
        # Older versions pin for this device, and fail without a GPU. Newer ones only warn.
        if choose.choice([False, False, True]) and torch.__version__ >= "2.7":
            program.options["pin_memory_device"] = "cpu"
    if choose.chance(0.06) and doubtful:
        program.options |= choose.choice(DOUBTFUL_OPTIONS)
    if "in_order" in inspect.signature(data.DataLoader).parameters and choose.chance(0.1):
        program.options["in_order"] = False
    if program.is_unordered:
        _remove_what_timing_decides(program)
    program.moves = tuple(_moves(program, choose, choose.randint(1, 3)))
    return program


def asking_at_once(program):
    """The program with a request right after each start, as in a loop statement.

    That is all that `async for` can match, since `aiter()` leaves its work to the first request.
    """
    moves = []
    for move in program.moves:
        if move[0] == "start" and not (program.is_unordered or program.worker_init == "failing"):
            moves += [move, ("take", move[1], 1)]
        elif move[0] != "draw" or not program.is_unordered:
            moves.append(move)
    return dataclasses.replace(program, moves=tuple(moves), asks_at_once=True)


def _choose_dataset(program, choose):
    streams = choose.chance(0.35)
    program.dataset = choose.one(datasets.STREAMS if streams else [*datasets.INDEXED, "indexed"])
    program.length = choose.choice([0, 1, 2]) if choose.chance(0.08) else choose.randint(5, 30)
    program.container = choose.one(datasets.CONTAINERS)
    program.fields = choose.some(datasets.FIELDS, 8 if "tensor" in program.dataset else 3)
    program.sample_draws = choose.some(datasets.DRAWS, 3)
    program.tells_worker = choose.chance(0.5)
    program.tells_calls = choose.chance(0.3)
    if choose.chance(0.25):
        program.bad_samples = choose.some(range(15), 3)
        program.error = choose.one(datasets.ERRORS)


def _choose_order(program, choose):
    if not program.is_stream and (program.dataset == "unsized" or choose.chance(0.55)):
        program.sampler = choose.one(arguments.SAMPLERS | arguments.INTEGER_SAMPLERS)
        program.batch_sampler = choose.one(["buckets", "torch"], 0.25)
        if program.sampler in arguments.SAMPLERS:
            if program.dataset in ("indexed", "unsized", "batch_reader"):
                program.keys = choose.one(datasets.KEYS)
            elif program.dataset in ("tensors", "array"):
                program.keys = choose.one(["int", "numpy", "tensor"])
    elif not program.is_stream or program.dataset == "pipe":
        program.options["shuffle"] = choose.choice([True, True, True, False, None])
    if not program.batch_sampler:
        program.options["batch_size"] = choose.choice([None, 1, 2, 3, 3, 4, 4, 5, 8])
        if program.options["batch_size"]:
            program.options["drop_last"] = choose.chance(0.3)


def _choose_workers(program, choose):
    workers = choose.choice([0, 0, 0, 1, 2, 2, 3])
    program.options["num_workers"] = workers
    if workers:
        program.start_method = choose.one(["fork"], 0.3)
        if program.seed % 100 in (98, 99):  # they start slowly
            program.start_method = "spawn" if program.seed % 200 < 100 else "forkserver"
        program.worker_init = choose.one(list(arguments.WORKER_INITS)[:-1], 0.4)
        if choose.chance(0.03):
            program.worker_init = "failing"
        program.options["prefetch_factor"] = choose.choice([None, None, 1, 3])
        program.options["persistent_workers"] = choose.chance(0.4)
        program.options["timeout"] = choose.choice([0, 0, 100])


def _remove_what_timing_decides(program):
    """Out of order, timing picks each batch's worker and place, so only whole epochs compare."""
    program.sample_draws = ()
    program.tells_worker = program.tells_calls = program.trains = False
    program.collate = program.collate and "list"
    program.worker_init = None
    if program.sampler in ("drawing", "failing", "longer"):
        program.sampler = "list"
    if program.dataset == "endless_stream":
        program.dataset = "stream"


def _moves(program, choose, rounds):
    """Each move is a method of `Run`, with its arguments."""
    endless = program.dataset == "endless_stream"
    persistent = program.options.get("persistent_workers")
    # How far a persistent worker gets in an abandoned epoch depends on when others' streams end.
    whole = program.is_unordered or (persistent and program.is_stream and program.workers > 1)
    if whole and endless:
        whole = False
        program.bad_samples = ()
    if program.worker_init == "failing":
        # What torch raises after each worker's first error is an accident of its code.
        yield from [("start", "a"), ("take", "a", 1)]
        return
    for epoch in range(rounds):
        yield "set_epoch", epoch
        if choose.chance(0.3):
            yield ("measure",)
        if choose.chance(0.15):
            yield "set_grad", choose.chance(0.3)
        if choose.chance(0.08):
            yield "assign", *choose.choice([("batch_size", 2), ("collate_fn", arguments.as_list)])
        yield "start", "a"
        if choose.chance(0.3):
            yield ("draw",)
        plan = "whole" if whole else choose.choice(["whole", "whole", "break", "two"])
        if plan == "two":
            yield from [("take", "a", choose.randint(0, 3)), ("start", "b")]
            for _ in range(choose.randint(1, 4)):
                yield "take", choose.choice("ab"), choose.randint(1, 3)
        if plan == "break" or endless:
            yield "take", "a", choose.randint(0, 7)
        else:
            yield "finish", "a"
        if choose.chance(0.7):
            yield "drop", "a"
