"""Runs a program on a loader class, and records everything that the program can see."""

import asyncio
import dataclasses
import hashlib
import itertools
import pickle
import pprint
import random
import re
import warnings
from collections.abc import Mapping

import numpy as np
import torch

from asyncloader.errors import StateError
from tests.torch.differential import arguments
from tests.torch.differential.datasets import DRAWS
from tests.torch.differential.programs import asking_at_once

END = "the end"
MOST_BATCHES = 300


def _digest(content):
    return hashlib.sha1(content).hexdigest()[:12]


def describe(value):
    """Plain data that is equal only for values with the same types, layout and bits."""
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().resolve_conj()
        strides = value.stride() if value.layout == torch.strided else str(value.layout)
        flat = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).flatten()
        bits = _digest(flat.view(torch.uint8).numpy())
        return kind, str(value.dtype), tuple(value.shape), strides, value.requires_grad, bits
    if isinstance(value, np.ndarray):
        layout = value.shape, value.strides, value.flags.writeable
        return kind, str(value.dtype), *layout, _digest(value.tobytes())
    if dataclasses.is_dataclass(value):
        return kind, describe(vars(value))
    if isinstance(value, Mapping):
        return kind, [(key, describe(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return kind, [describe(item) for item in value]
    return kind, repr(value)


def describe_error(error):
    """A worker's error holds a traceback between its first and last lines, which may differ."""
    if isinstance(error, AssertionError):  # torch's text names its private classes
        return "error", "AssertionError"
    lines = str(error).strip().splitlines() or [""]
    # Torch's workers report tensors of unequal shapes in either way, and ours in the clear one.
    unequal = re.search("Trying to resize storage|stack expects each tensor", lines[-1])
    return "error", type(error).__name__, lines[0], "unequal shapes" if unequal else lines[-1]


def features(batch):
    """The first tensor in `batch` that the model can take, if there is one."""
    if isinstance(batch, torch.Tensor):
        return batch if batch.dtype == torch.float32 and batch.shape[-1:] == (4,) else None
    if dataclasses.is_dataclass(batch):
        batch = vars(batch)
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    return features(batch[0]) if isinstance(batch, list | tuple) and batch else None


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Run:
    """One execution of a program. `trace` gets an entry for everything that it sees."""

    def __init__(self, program, loader_class, asynchronous=False, seed=None):
        self.program, self.loader_class, self.asynchronous = program, loader_class, asynchronous
        self.trace, self.held, self.iterators = [], [], {}
        self.loader = None
        seed_everything(program.seed if seed is None else seed)
        self.generator = torch.Generator().manual_seed(program.seed + 1)
        layers = torch.nn.Linear(4, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1)
        self.model = torch.nn.Sequential(*layers)

    def generator_states(self):
        return {
            "random": random.getstate(),
            "numpy": np.random.get_state(),
            "torch": torch.get_rng_state().numpy(),
            "generator": self.generator.get_state().numpy(),
        }

    def note_generators(self):
        states = self.generator_states()
        self.trace.append({name: _digest(pickle.dumps(state)) for name, state in states.items()})

    def build(self):
        self.loader = arguments.make_loader(self.loader_class, self.program, self.generator)

    async def play(self):
        try:
            self.build()
        except Exception as error:
            self.trace.append(describe_error(error))
            return
        for name, *values in self.program.moves:
            self.trace.append((name, *values))
            try:
                await getattr(self, name)(*values)
            except Exception as error:
                self.trace.append(describe_error(error))
                if name == "start":
                    break
            if not (name == "start" and self.program.asks_at_once):
                self.note_generators()
        self.close()

    def close(self):
        self.iterators.clear()
        self.loader = None
        self.trace.append(("weights", describe(list(self.model.parameters()))))
        changed = [before for batch, before in self.held if describe(batch) != before]
        self.trace.append(("held batches that changed", changed))

    async def set_epoch(self, epoch):
        arguments.set_epoch(self.loader, epoch)

    async def set_grad(self, enabled):
        torch.set_grad_enabled(enabled)

    async def assign(self, name, value):
        setattr(self.loader, name, value)

    async def measure(self):
        self.trace.append(len(self.loader))

    async def start(self, name):
        self.iterators[name] = aiter(self.loader) if self.asynchronous else iter(self.loader)

    async def drop(self, name):
        del self.iterators[name]

    async def draw(self):
        self.trace.append([DRAWS[name]() for name in self.program.loop_draws])
        if "loop" in self.program.generator_users:
            self.trace[-1].append(torch.rand((), generator=self.generator).item())

    async def take(self, name, count):
        for _ in range(count):
            await self.step(name)

    async def finish(self, name):
        first = len(self.trace)
        for _ in range(MOST_BATCHES):
            if not await self.step(name):
                break
        if self.program.is_unordered:
            # An error's first line names its worker.
            seen = [e[:2] if e[:1] == ("error",) else e for e in self.trace[first:]]
            self.trace[first:] = sorted(seen, key=repr)

    async def step(self, name):
        """Take one batch and use it, going on after an error. Returns False at the end."""
        iterator = self.iterators[name]
        try:
            batch = await anext(iterator, END) if self.asynchronous else next(iterator, END)
        except StateError:
            raise
        except Exception as error:
            self.trace.append(describe_error(error))
            # Frames in the traceback would keep the iterator alive until a collection.
            error.__traceback__ = None
            return True
        if batch is END:
            self.trace.append((END,))
            return False
        self.trace.append(("batch", describe(batch)))
        # The memory of a batch that is let go may be used again, which must not harm the others.
        if len(self.trace) % 3 == 0:
            self.held.append((batch, self.trace[-1][1]))
        if not self.program.is_unordered:
            await self.draw()
        if self.program.trains and (x := features(batch)) is not None:
            self.train(x)
        return True

    def train(self, x):
        with torch.enable_grad():
            loss = self.model(x).tanh().square().mean()
            gradients = torch.autograd.grad(loss, list(self.model.parameters()))
        with torch.no_grad():
            for parameter, gradient in zip(self.model.parameters(), gradients, strict=True):
                parameter -= 0.01 * gradient


def execute(coroutine, asynchronous):
    """Returns the coroutine's result and its warnings. A plain run has no event loop."""
    with warnings.catch_warnings(record=True) as caught, torch.enable_grad():
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "Sparse invariant")  # given once in each process
        if asynchronous:
            result = asyncio.run(coroutine)
        else:
            try:
                coroutine.send(None)
            except StopIteration as stop:
                result = stop.value
    texts = {str(warning.message)[:90] for warning in caught if warning.category is UserWarning}
    return result, sorted(texts)


def trace(program, loader_class, asynchronous=False):
    run = Run(program, loader_class, asynchronous)
    _, warned = execute(run.play(), asynchronous)
    return [*run.trace, ("warnings", warned)]


def _narrow(wanted, got):
    """The smallest parts of two descriptions that hold their first difference."""
    if all(isinstance(side, list | tuple) for side in (wanted, got)) and len(wanted) == len(got):
        parts = next(pair for pair in zip(wanted, got, strict=True) if pair[0] != pair[1])
        if len(repr(wanted)) > 200:
            return _narrow(*parts)
    return wanted, got


def assert_same(program, expected, actual):
    for position, pair in enumerate(itertools.zip_longest(expected, actual)):
        if pair[0] != pair[1]:
            before = pprint.pformat(expected[max(0, position - 4) : position], depth=2, width=400)
            wanted, got = _narrow(*pair)
            raise AssertionError(
                f"{program}\nafter {before}\nentry {position} should have\n{wanted}\nbut has\n{got}"
            )


def check(program, loader_class, asynchronous=False):
    """Compare the class with torch's on the program."""
    if asynchronous:
        program = asking_at_once(program)
    expected = trace(program, torch.utils.data.DataLoader)
    actual = trace(program, loader_class, asynchronous)
    if asynchronous and len(expected) > 4 and expected[-5] in [("start", "a"), ("start", "b")]:
        assert expected[-4] in actual  # the error of `iter()` comes with the first request
    else:
        assert_same(program, expected, actual)
    return expected
