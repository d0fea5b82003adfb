"""One round: a consumer that takes a few batches, does something rude, and goes on."""

import asyncio
import contextlib
import json
import os
from collections import Counter

import psutil

from asyncloader.errors import WorkerError
from tests.soak.checker import BatchChecker, Failure, entry
from tests.soak.data import Glitch
from tests.soak.scenario import LOCAL, REMOTE

_MOVES = 14
_HELD = 12  # batches


class Round:
    """All that is random is drawn here, so a replay makes the same moves. Timing still varies.

    A `resident` loader outlives its rounds. It is neither closed nor loses workers, so that what
    it leaks adds up.
    """

    def __init__(self, scenario, random, folder, resident=None):
        self.scenario = scenario
        self.plain = random.random() < 0.3
        self.uvloop = random.random() < 0.3
        self.tally = Counter()
        self.pids = set()  # of the workers that made its batches
        self.log = []
        self._folder = folder
        self._resident = resident
        self._first_epoch = random.randrange(1000)
        weights = {"leave": 2, "resume": 3, "save": 3, "rewind": 3, "peek": 2, "finish": 2}
        weights |= {"cancel_wait": 3, "cancel_task": 3} if not self.plain else {}
        weights |= {"glitch": 3} if scenario.kind != "arrays" else {}
        # The checker's batches are the order's steps, unless Skip can leave one out whole.
        if scenario.kind != "stream" and (scenario.replace or not scenario.bad):
            weights |= {"seek": 2}
        if resident is None:
            weights |= {"close": 0.5, "restart": 0.5}
            if scenario.executor in REMOTE and scenario.kind != "arrays":
                weights |= {"kill": 1, "die": 1}
        moves = random.choices(list(weights), list(weights.values()), k=_MOVES)
        self._script = [(random.randint(0, 6), move, random.random()) for move in moves]
        self._batches = self._pid = None
        self._excuses = Counter()  # errors that may yet arrive, by type
        self._held = []

    def __str__(self):
        return f"plain={self.plain}, {self.scenario}\n{'; '.join(self.log)}"

    async def play(self):
        self._checker = BatchChecker(self.scenario, self._first_epoch)
        self._loader = self._resident or self.scenario.loader(self._folder)
        try:
            self._loader.set_epoch(self._first_epoch)
            self._loader.reset()
            await self._save(0)
            for count, move, dice in [*self._script, (0, "finish", 0)]:
                self.log.append(f"take {count}, {move}")
                for _ in range(count):
                    await self._take()
                await getattr(self, f"_{move}")(dice)
                self.tally[move] += 1
        finally:
            self._batches = None
            if self._resident is None:
                await self._shut()
            for order in self._folder.iterdir():
                order.unlink(missing_ok=True)
        self._check_held(0)
        self.tally["samples"] = self._checker.samples

    async def _take(self, patience=None):
        """One batch, and the end of the epoch if that was its last."""
        await self._ask(patience)
        while not self._checker.owed:
            await self._ask(None)

    async def _ask(self, patience):
        if self._batches is None:
            self._batches = iter(self._loader) if self.plain else aiter(self._loader)
        try:
            async with asyncio.timeout(patience) as limit:
                batch = (
                    next(self._batches, None) if self.plain else await anext(self._batches, None)
                )
        except TimeoutError as error:
            if not limit.expired():
                raise Failure(f"hung: {error}") from error
            self.tally["waits cancelled"] += 1
        except (Glitch, WorkerError) as error:
            self._excuse(error)
            await self._resume(0)
        else:
            self._receive(batch)

    def _receive(self, batch):
        if batch is None:
            self._batches = None
            self._checker.end_epoch()
            self.tally["epochs"] += 1
            return
        got = self._checker.receive(batch)
        if (pid := int(batch["pid"][0])) not in (0, os.getpid()):
            self._pid = pid
            self.pids.add(pid)
        if got[0][0] % 3:
            batch["payload"][:] = -1  # it is ours, so this must harm no other
        else:
            self._held.append((batch, got))
            self._check_held(_HELD)

    def _check_held(self, keep):
        while len(self._held) > keep:
            batch, got = self._held.pop(0)
            with contextlib.suppress(Failure):
                if entry(batch, self.scenario.width) == got:
                    continue
            raise Failure(f"wrong: a batch changed while it was held, from {got}")

    def _excuse(self, error):
        if not self._excuses[type(error)]:
            raise Failure(f"an error without a cause: {error!r}") from error
        self._excuses[type(error)] -= 1
        self.tally["errors"] += 1

    def _state(self):
        return json.loads(json.dumps(self._loader.state_dict()))

    async def _shut(self):
        if self.plain:
            self._loader.close()
        else:
            await self._loader.aclose()

    # The moves. Each gets a number from 0 to 1.

    async def _finish(self, _):
        epoch = self._checker.epoch
        while self._checker.epoch == epoch:
            await self._take()

    async def _leave(self, _):
        """After a `break`, a new loop is the next epoch."""
        await self._take()
        if self._batches is not None:
            self._batches = None
            self._checker.begin(self._checker.epoch + 1)
            while self._batches is None:  # a state names that epoch only once it has begun
                await self._take()

    async def _resume(self, dice):
        if dice < 0.5:
            self._batches = None
        self._loader.load_state_dict(self._state())
        self._batches = None

    async def _save(self, _):
        self._saved = self._state(), self._checker.epoch, self._checker.owed

    async def _rewind(self, _):
        state, self._checker.epoch, self._checker.owed = self._saved
        self._loader.load_state_dict(state)
        self._batches = None

    async def _seek(self, dice):
        self._checker.begin(self._checker.epoch)
        batch = int(dice * len(self._checker.owed))
        self._checker.owed = self._checker.owed[batch:]
        self._loader.seek(self._checker.epoch, batch)
        self._batches = None

    async def _close(self, dice):
        await self._shut()
        await self._resume(dice)

    async def _restart(self, _):
        state, self._batches = self._state(), None
        await self._shut()
        self._loader = self.scenario.loader(self._folder)
        self._loader.load_state_dict(state)

    async def _peek(self, _):
        try:
            self._checker.check(await self._loader.peek())
        except Glitch as error:
            self._excuse(error)
        except WorkerError as error:
            self._excuse(error)
            await self._resume(0)  # the loop in progress has lost its worker too

    async def _cancel_wait(self, dice):
        for _ in range(6):
            await self._take(patience=dice**3 / 500)

    async def _cancel_task(self, dice):
        async def consume():
            async for batch in self._loader:
                self._receive(batch)
                if not self._checker.owed:
                    return

        await self._resume(dice)
        before = self._state(), self._checker.owed
        task = asyncio.create_task(consume())
        await asyncio.sleep(dice**2 / 100)
        self.tally["tasks cancelled"] += task.cancel()
        try:
            await task
        except asyncio.CancelledError:
            pass
        except (Glitch, WorkerError) as error:
            self._excuse(error)
        if self._checker.owed:
            await self._resume(0)
        else:  # the epoch may or may not be over: bad samples may be left
            state, self._checker.owed = before
            self._loader.load_state_dict(state)

    async def _glitch(self, _):
        self._excuses[Glitch] += 1
        (self._folder / "glitch").touch()

    async def _die(self, _):
        """A worker kills itself in the middle of a batch. On Ray that must not show."""
        self._excuses[WorkerError] += self.scenario.executor in LOCAL
        (self._folder / "die").touch()

    async def _kill(self, _):
        """Kill the worker that made the last batch, whatever it is doing now."""
        for child in psutil.Process().children(recursive=True):
            if child.pid == self._pid:
                self._excuses[WorkerError] += self.scenario.executor in LOCAL
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
                    self.tally["workers killed"] += 1
