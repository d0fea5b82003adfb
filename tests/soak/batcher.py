"""A round for the batcher: a storm of every kind of call, which ends by closing under load."""

from tests.batcher.storm import Storm
from tests.soak.checker import Failure


class BatcherRound:
    def __init__(self, random):
        self.uvloop = random.random() < 0.3
        self._options = {
            "seed": random.randrange(10**6),
            "calls": random.randrange(200, 1500),
            "asynchronous": random.random() < 0.5,
            "hangs": random.random() < 0.3,
            "drain": random.choice([None, 0, 0.002, 0.02]),
        }
        self._storm = Storm(**self._options)
        self.tally = self._storm.tally

    def __str__(self):
        return str(self._options)

    async def play(self):
        try:
            await self._storm.play()
        except AssertionError as error:
            raise Failure(f"wrong: {error}") from error
        except TimeoutError as error:
            raise Failure("hung: a request, a generator or a task never ended") from error
