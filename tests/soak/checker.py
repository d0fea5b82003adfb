"""What a loader still owes, and the check of each batch against that."""

from collections import Counter

import numpy as np

from tests.soak.data import payload


class Failure(Exception):
    """The soak found something."""


def entry(batch, width):
    """A batch as `(index, draw)` pairs, once its payload has been checked."""
    indices = batch["index"].tolist()
    if not np.array_equal(batch["payload"], payload(indices, width)):
        raise Failure(f"wrong: the payload of samples {indices} is not theirs")
    return tuple(zip(indices, batch["draw"].tolist(), strict=True))


class BatchChecker:
    def __init__(self, scenario, epoch):
        self._scenario = scenario
        self._epochs = {}
        self.samples = 0
        self.begin(epoch)

    def begin(self, epoch):
        if epoch not in self._epochs:
            self._epochs[epoch] = self._calm_epoch(epoch)
        self.epoch, self.owed = epoch, self._epochs[epoch]

    def check(self, batch):
        """The batch's entry, if it may come next."""
        got = entry(batch, self._scenario.width)
        if got in (self.owed[:1] if self._scenario.in_order else self.owed):
            return got
        place = f"samples {_indices(got)} in epoch {self.epoch}"
        if got in self.owed:
            raise Failure(f"lost: samples {_indices(self.owed[0])} were due before {place}")
        if got in self._epochs[self.epoch]:
            raise Failure(f"repeated: {place} had been delivered")
        raise Failure(f"wrong: a calm run has no batch of {place} with these draws")

    def receive(self, batch):
        got = self.check(batch)
        at = self.owed.index(got)
        self.owed = self.owed[:at] + self.owed[at + 1 :]
        self.samples += len(got)
        return got

    def end_epoch(self):
        if self.owed:
            missing = _indices(sum(self.owed, ()))
            raise Failure(f"lost: epoch {self.epoch} ended without samples {missing}")
        self.begin(self.epoch + 1)

    def _calm_epoch(self, epoch):
        """This rank's batches in an undisturbed run, which is itself checked over all ranks."""
        scenario, ranks = self._scenario, []
        for rank in range(scenario.world_size):
            with scenario.calm_loader(rank) as loader:
                loader.set_epoch(epoch)
                ranks.append(tuple(entry(batch, scenario.width) for batch in loader))
        counts = Counter(index for batches in ranks for got in batches for index, _ in got)
        good = set(range(scenario.length)) - scenario.bad
        if missing := good - set(counts):
            raise Failure(f"lost: a calm epoch {epoch} lacks samples {sorted(missing)}")
        if extra := set(counts) - good:
            raise Failure(f"wrong: a calm epoch {epoch} has samples {sorted(extra)}")
        due = scenario.length if scenario.replace else len(good)
        if counts.total() != due:
            kind = "repeated" if counts.total() > due else "lost"
            raise Failure(f"{kind}: a calm epoch {epoch} has {counts.total()} samples, not {due}")
        return ranks[scenario.rank]


def _indices(got):
    return [index for index, _ in got]
