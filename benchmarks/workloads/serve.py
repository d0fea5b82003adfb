"""Requests to a model that costs almost nothing, so that only the batcher's own work shows."""

import asyncio
import functools
import queue
import threading

import numpy as np

import asyncloader as al

from ..harness.case import BOUND, OURS, Case, Contestant, faster

BATCH = 64
FEATURES = 16
PEER = "batched best"


def model(batch):
    return batch * 2


def model_of_lists(samples):
    return list(model(np.array(samples)))


class Clients:
    """An epoch sends every sample once. A client sends its next when it has its last answer."""

    def __init__(self, make_batcher, count, samples):
        self.predict = make_batcher()
        self.count = count
        self.samples = list(samples)
        self.answers = np.empty_like(samples)

    async def __aiter__(self):
        numbers = np.arange(len(self.samples))  # as labels, they tie each answer to its request
        self.answers.fill(0)
        await self.client(iter([0]))
        yield self.answers[:1], numbers[:1]
        rest = iter(range(1, len(numbers)))
        await asyncio.gather(*(self.client(rest) for _ in range(self.count)))
        yield self.answers[1:], numbers[1:]

    async def client(self, numbers):
        predict, samples, answers = self.predict, self.samples, self.answers
        for number in numbers:
            answers[number] = await predict(samples[number])

    async def aclose(self):
        if hasattr(self.predict, "aclose"):
            await self.predict.aclose()
        elif self.predict._task:  # batched has no way to close, and would poll for ever
            self.predict._task.cancel()


class Bare:
    """The least that runs batches on a thread: no limits, deadlines, copies or errors."""

    def __init__(self):
        self.waiting = []
        self.busy = False
        self.calls = queue.SimpleQueue()
        threading.Thread(target=self.work, daemon=True).start()

    def __call__(self, sample):
        loop = asyncio.get_running_loop()
        self.waiting.append((sample, future := loop.create_future()))
        if not self.busy:
            self.busy = True
            loop.call_soon(self.advance, (), ())
        return future

    def advance(self, futures, answers):
        batch, self.waiting = self.waiting[:BATCH], self.waiting[BATCH:]
        self.busy = bool(batch)
        if batch:
            self.calls.put(batch)
        for future, answer in zip(futures, answers, strict=True):
            future.set_result(answer)

    def work(self):
        while batch := self.calls.get():
            samples, futures = zip(*batch, strict=True)
            loop = futures[0].get_loop()
            loop.call_soon_threadsafe(self.advance, futures, model_of_lists(samples))

    async def aclose(self):
        self.calls.put(None)


def ours():
    return al.Batcher(model, max_batch_size=BATCH)


def peer(**options):
    from batched.aio import AsyncBatchProcessor

    return AsyncBatchProcessor(model_of_lists, batch_size=BATCH, **options)


def case(settings, clients, requests, limit):
    def contestant(name, make_batcher, samples=None):
        open_ = functools.partial(Clients, make_batcher, clients)
        return Contestant(name, open_, asynchronous=True, samples=samples, shuffled=False)

    who = f"{clients} client{'s' * (clients > 1)}"
    return Case(
        f"serve, {who}",
        f"{who} calling a plain function that doubles {FEATURES} floats, which every contestant "
        f"runs on a thread, in batches of up to {BATCH}. A sample is one request. The bound is a "
        "list of futures and one thread. `batched` is at its best with `timeout_ms=0`.",
        settings.size(requests),
        lambda n: np.random.default_rng(0).random((n, FEATURES), np.float32),
        lambda samples: [(samples + samples, np.arange(len(samples)))],
        [
            contestant(BOUND, Bare),
            contestant(OURS, ours),
            contestant("batched usual", peer, samples=40 if clients == 1 else None),
            contestant(PEER, functools.partial(peer, timeout_ms=0)),
        ],
        [faster(f"at least {limit} times `batched` at its best", limit, [PEER, "batched usual"])],
        rounds=5,
    )


def cases(settings):
    return [case(settings, 1, 1_000, 1.5), case(settings, 256, 20_000, 2.5)]
