"""The datasets of the random programs. Spawned workers import this file, so it stays light."""

import dataclasses
import itertools
import random
from collections import OrderedDict, namedtuple

import numpy as np
import torch
from torch.utils import data

Pair = namedtuple("Pair", ["x", "rest"])


@dataclasses.dataclass
class Record:
    x: object
    rest: object


class TwoArgumentError(Exception):
    """Torch cannot rebuild this from a worker's message."""

    def __init__(self, text, code):
        super().__init__(f"{text}, code {code}")


ERRORS = {
    "value": ValueError,
    "key": KeyError,
    "index": IndexError,
    "file": FileNotFoundError,
    "two_arguments": lambda text: TwoArgumentError(text, 7),
}

DRAWS = {
    "random": random.random,
    "gauss": lambda: random.gauss(0, 1),  # keeps a second value for the next call
    "numpy": lambda: np.random.rand(),
    "numpy_normal": lambda: np.random.randn(),  # so does this
    "torch": lambda: torch.rand(()).item(),
    "torch_normal": lambda: torch.randn(1, dtype=torch.float64).item(),  # and this
}


def _ramp(number, *shape):
    return (torch.arange(int(np.prod(shape))) + number).reshape(shape)


FIELDS = {
    "int": lambda n: n,
    "float": lambda n: n / 3,
    "bool": lambda n: n % 2 == 0,
    "text": lambda n: f"sample {n}",
    "bytes": lambda n: bytes([n % 256, 255]),
    "none": lambda n: None,
    "numpy_scalar": lambda n: np.float32(n),
    "numpy": lambda n: _ramp(n, 2, 3).numpy().astype(np.uint8),
    "fortran": lambda n: np.asfortranarray(_ramp(n, 2, 3).numpy()),
    "numpy_text": lambda n: np.array([str(n)]),
    "scalar": lambda n: torch.tensor(n),
    "empty": lambda n: torch.zeros(0, 2),
    "bfloat16": lambda n: _ramp(n, 3).bfloat16(),
    "complex": lambda n: _ramp(n, 2) * 1j,
    "transposed": lambda n: _ramp(n, 2, 3).T,
    "permuted": lambda n: _ramp(n, 4, 5, 3).permute(2, 0, 1),
    "sliced": lambda n: _ramp(n, 4, 6)[1:, ::2],
    "expanded": lambda n: _ramp(n, 3).expand(2, 3),
    "ragged": lambda n: _ramp(n, 1 + n % 7 // 6),
    "large": lambda n: _ramp(n, 40_000).float(),
    "growing": lambda n: _ramp(n, 1 + n % 32 // 8 * 9000),
    "nested": lambda n: {"a": [n, (n, "b")], "c": {"d": _ramp(n, 2)}},
    "range": lambda n: range(n, n + 2),
    "grad_mode": lambda n: torch.is_grad_enabled(),
}

CONTAINERS = {
    "tuple": lambda x, rest: (x, *rest),
    "list": lambda x, rest: [x, *rest],
    "dict": lambda x, rest: {"x": x, **dict(enumerate(rest))},
    "ordered": lambda x, rest: OrderedDict(x=x, rest=rest),
    "named": Pair,
    "record": Record,
    "bare": lambda x, rest: x,
}


def worker_facts():
    info = data.get_worker_info()
    if info is None:
        return [-1]
    tag = getattr(info.dataset, "tag", -1)
    return [info.id, info.num_workers, info.seed, tag, torch.get_num_threads()]


class Samples:
    """Makes the sample with a given number, as the program asks."""

    tag = 0  # set by `worker_init_fn`

    def __init__(self, program):
        self.program = program
        self.calls = 0

    def __repr__(self):
        return type(self).__name__

    def make(self, number):
        program = self.program
        self.calls += 1
        noise = [DRAWS[name]() for name in program.sample_draws]
        if number in program.bad_samples:
            raise ERRORS[program.error](f"sample {number} is bad")
        rest = [FIELDS[name](number) for name in program.fields] + noise
        if program.tells_worker:
            rest.append(worker_facts())
        if program.tells_calls:
            rest.append(self.calls)
        x = torch.tensor([number / 10, sum(noise), 1.0, self.tag])
        return CONTAINERS[program.container](x, rest)


KEYS = {
    "int": lambda n: n,
    "numpy": np.int64,
    "tensor": torch.tensor,
    "text": lambda n: str(n),
    "tuple": lambda n: (n, "view"),
}


class Unsized(Samples, data.Dataset):
    def __getitem__(self, key):
        if type(key) is not type(KEYS[self.program.keys](0)):
            raise TypeError(f"the key {key!r} is not what the sampler gave")
        return self.make(int(key[0] if isinstance(key, tuple) else key))


class Indexed(Unsized):
    def __len__(self):
        return self.program.length


class BatchReader(Indexed):
    def __getitems__(self, keys):
        return [self[key] for key in reversed(keys)]


class Stream(Samples, data.IterableDataset):
    """Every worker gives all samples."""

    def numbers(self):
        return range(self.program.length)

    def __iter__(self):
        for number in self.numbers():
            yield self.make(number)


class ShardedStream(Stream):
    def numbers(self):
        info = data.get_worker_info()
        return super().numbers()[slice(info.id, None, info.num_workers) if info else slice(None)]

    def __len__(self):
        return self.program.length


class UnevenStream(Stream):
    def numbers(self):
        info = data.get_worker_info()
        worker = info.id if info else 0
        return range(worker * 100, worker * 100 + self.program.length * (worker * 2 + 1) % 13)


class EagerStream(Stream):
    """Draws in `__iter__` itself, and goes on after an error, which a generator cannot."""

    def __iter__(self):
        return map(self.make, np.random.permutation(self.program.length).tolist())


class EndlessStream(Stream):
    def numbers(self):
        return itertools.count()


class StatefulStream(ShardedStream):
    """Keeps its place by torchdata's protocol."""

    given = 0
    start = 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        return self._rest()

    def _rest(self):
        for number in self.numbers()[self.given :]:
            self.given += 1
            yield self.make(number)

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


def _tensors(program):
    rows = program.length
    columns = [_ramp(0, rows, 4) / 10, _ramp(0, rows)]
    extra = {
        "transposed": _ramp(0, 3, rows).T,
        "permuted": _ramp(0, rows, 4, 5, 3).permute(0, 3, 1, 2),
        "sliced": _ramp(0, rows, 6)[:, ::2],
        "expanded": _ramp(0, 1, 3).expand(rows, 3),
        "bfloat16": _ramp(0, rows, 2).bfloat16(),
        "bool": _ramp(0, rows) % 2 == 0,
        # Torch's workers lose the lazy conjugation, and so give wrong values.
        "complex": _ramp(0, rows) * 1j if program.workers else (_ramp(0, rows) * 1j).conj(),
        "empty": torch.zeros(rows, 0),
    }
    return data.TensorDataset(*columns, *(extra[name] for name in program.fields if name in extra))


def _subset(dataset):
    return data.Subset(dataset, [(n * 5 + 1) % len(dataset) - n % 2 for n in range(len(dataset))])


def _pipe(program):
    numbers = data.datapipes.iter.IterableWrapper(range(program.length))
    return numbers.shuffle().sharding_filter().map(Samples(program).make)


INDEXED = {
    "indexed": Indexed,
    "unsized": Unsized,
    "batch_reader": BatchReader,
    "tensors": _tensors,
    "tensor_subset": lambda program: _subset(_tensors(program)),
    "subset": lambda program: _subset(BatchReader(program)),
    "concat": lambda program: data.ConcatDataset([Indexed(program), Indexed(program)]),
    "list": lambda program: [(torch.full((4,), n / 10), str(n)) for n in range(program.length)],
    "array": lambda program: _ramp(0, program.length, 4).float().numpy(),
}

STREAMS = {
    "stream": Stream,
    "sharded_stream": ShardedStream,
    "uneven_stream": UnevenStream,
    "eager_stream": EagerStream,
    "endless_stream": EndlessStream,
    "stateful_stream": StatefulStream,
    "chain": lambda program: data.ChainDataset([ShardedStream(program), UnevenStream(program)]),
    "pipe": _pipe,
}
