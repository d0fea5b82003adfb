"""Every kind of call at once, with each outcome checked. The soak runs it too."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import threading
from collections import Counter
from random import Random

import numpy as np

import asyncloader as al
from asyncloader._batcher.replies import MAX_UNREAD
from asyncloader.errors import BatchTimeoutError, UsageError
from tests.batcher.support import as_async, counts
from tests.loader.support import PATIENCE, other_tasks, soon

CLIENTS, BATCH_TIMEOUT, SINGLE = 40, 0.05, -1
GOOD, POISONED, DECLINED, BREAKS, HANGS = range(5)


class Broken(Exception):
    """The model failed after its first piece, which all open streams of the batch must share."""


class Storm:
    """A sample is its number, its kind, and the length of its stream or `SINGLE`."""

    def __init__(self, seed, calls, *, asynchronous, hangs, drain):
        """`drain` is the timeout with which the batcher is closed while the clients are at work."""
        self.tally = Counter()
        self._seed, self._calls, self._drain = seed, calls, drain
        self._kinds = [GOOD] * 300 + [POISONED, DECLINED, BREAKS] * 3 + [HANGS] * hangs
        self._numbers = itertools.count()
        self._begun = 0
        self._generating = set()  # the numbers in each generator that is open
        self._generated = set()
        self._batcher = al.Batcher(
            self._async_model if asynchronous else self._model,
            max_batch_size=8,
            max_queue=30,
            concurrency=2,
            batch_timeout=BATCH_TIMEOUT if hangs else None,
        )
        self._hangs = hangs
        self._closing = False

    async def play(self):
        async with asyncio.timeout(3 * PATIENCE), self._batcher:
            clients = asyncio.gather(*(self._client() for _ in range(CLIENTS)))
            await soon(lambda: self._begun >= self._calls or clients.done())
            self._closing = True
            await self._batcher.aclose(self._drain)
            await clients
        await soon(lambda: not self._generating and not other_tasks())
        assert counts(self._batcher)

    # The model. Each of its results is a view of one buffer, which it goes on to overwrite.

    def _model(self, batch):
        if HANGS in batch[:, 1]:
            threading.Event().wait(2 * BATCH_TIMEOUT)
        return self._result(batch, self._generate)

    async def _async_model(self, batch):
        await (asyncio.Future() if HANGS in batch[:, 1] else asyncio.sleep(0))
        return self._result(batch, as_async(self._generate))

    def _result(self, batch, generate):
        rows = batch.tolist()
        if rows[0][2] != SINGLE:
            return generate(rows)
        return _entries(rows, np.empty((len(rows), 2), int), SINGLE - 1)

    def _generate(self, rows):
        self._generating.add(numbers := tuple(row[0] for row in rows))
        buffer = np.empty((len(rows), 2), int)
        try:
            for step in itertools.count():
                if step == 2 and any(row[1] == BREAKS for row in rows):
                    raise Broken
                yield _entries(rows, buffer, step)
        finally:
            self._generated.update(numbers)
            self._generating.discard(numbers)

    # The callers.

    async def _client(self):
        while not self._closing:
            self._begun += 1
            random = Random(f"{self._seed} {self._begun}")
            call = random.choice([self._single] * 2 + [self._stream, self._many, self._submit])
            task = asyncio.create_task(call(random))
            if turns := random.choice([0] * 20 + [1, 2, 8, 30]):
                for _ in range(turns):
                    await asyncio.sleep(0)
                task.cancel()
            await asyncio.wait([task])
            ending = "cancelled" if task.cancelled() else task.result()
            self.tally[f"{call.__name__[1:]} {ending}"] += 1
            if ending == "rejected":
                await asyncio.sleep(0.002)

    def _sample(self, random, length=SINGLE):
        return np.array([next(self._numbers), random.choice(self._kinds), length])

    def _judge(self, sample, outcome, timeout=None):
        """Name the outcome, which must be the request's own."""
        number, kind, _ = sample.tolist()
        if not isinstance(outcome, Exception):
            assert kind not in (POISONED, DECLINED), (sample, outcome)
            assert outcome.tolist() == [number, SINGLE - 1], (sample, outcome)
            return "answered"
        if type(outcome) is al.Overloaded:
            return "rejected"
        if type(outcome) is BatchTimeoutError and (self._hangs or timeout is not None):
            return "expired"
        if type(outcome) is UsageError and self._closing:
            assert self._drain is not None or "is closed" in str(outcome), outcome
            return "closed"
        own = {POISONED: KeyError, DECLINED: ValueError}.get(kind)
        assert (type(outcome), outcome.args) == (own, (number,)), (sample, outcome)
        return "failed"

    async def _single(self, random):
        sample, options = self._sample(random), _options(random)
        return self._judge(
            sample, await _outcome(self._batcher(sample, **options)), options["timeout"]
        )

    async def _many(self, random):
        samples = [self._sample(random) for _ in range(random.choice([1, 5, 40]))]
        options = _options(random) | {"return_exceptions": random.random() < 0.5}
        results = await _outcome(self._batcher.many(samples, **options))
        if isinstance(results, Exception):
            own = [sample for sample in samples if results.args == (sample[0],)]
            return self._judge((own or samples)[0], results, options["timeout"])
        for sample, result in zip(samples, results, strict=True):
            self._judge(sample, result, options["timeout"])
        return "answered"

    async def _submit(self, random):
        sample, options, leaves = self._sample(random), _options(random), random.random() < 0.2

        def in_thread():
            future = self._batcher.submit(sample, **options)
            if leaves:
                concurrent.futures.wait([future], random.random() / 500)
                future.cancel()
            assert not concurrent.futures.wait([future], PATIENCE).not_done
            return None if future.cancelled() else future.result()

        outcome = await _outcome(asyncio.to_thread(in_thread))
        return "left" if outcome is None else self._judge(sample, outcome, options["timeout"])

    async def _stream(self, random):
        stalls = random.random() < 0.02
        length = MAX_UNREAD + 20 if stalls else random.randrange(12)
        sample, leaves_at, step = self._sample(random, length), random.randrange(1, 40), 0
        try:
            async with contextlib.aclosing(self._batcher.stream(sample)) as stream:
                async for piece in stream:
                    assert piece.tolist() == [sample[0], step], (sample, piece)
                    step += 1
                    if stalls and step == 1:
                        await soon(lambda: sample[0] in self._generated)
                    elif step == leaves_at and not stalls:
                        return "left"
                    elif not random.randrange(4):
                        await asyncio.sleep(0)
        except Broken:
            return "broken"
        except al.Overloaded:
            assert step == 0 or (stalls and step > MAX_UNREAD), (sample, step)
            return "fell behind" if step else "rejected"
        except (KeyError, ValueError, TimeoutError, UsageError) as error:
            return self._judge(sample, error)
        assert step == length, (sample, step)
        return "answered"


def _entries(rows, buffer, step):
    entries = []
    for (number, kind, length), entry in zip(rows, buffer, strict=True):
        if kind == POISONED:
            raise KeyError(number)
        entry[:] = number, step
        ended = StopIteration if step >= length else entry
        entries.append(ValueError(number) if kind == DECLINED else ended)
    return entries


def _options(random):
    timeout = random.choice([None] * 9 + [3600, 0, 0.002])
    return {"timeout": timeout, "priority": random.choice([0] * 8 + [1, -1])}


async def _outcome(call):
    try:
        return await call
    except Exception as error:
        return error
