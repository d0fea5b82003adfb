"""The one consumer that every contestant feeds, and the check of what it received."""

import math
import time

import numpy as np


class WrongOutput(Exception):
    """A contestant did not deliver the case's samples."""


def _sleep(seconds):
    started = time.perf_counter()
    time.sleep(seconds)
    return time.perf_counter() - started


def _compute(seconds):
    """Only CPU time counts as busy, so a wait for the GIL or for a core does not."""
    started = time.thread_time()
    while (spent := time.thread_time() - started) < seconds:
        sum(range(2000))
    return spent


class Tally:
    """Counts an epoch and sums it in a way that does not depend on the order.

    Each sample is weighted by its label, so a sample under the wrong label changes the sum. Timed
    epochs read one value from the middle of each sample; a `thorough` one reads them all.
    """

    def __init__(self, *, thorough=False, step_seconds=0.0, step_computes=False, tolerance=0.0):
        self.tolerance = tolerance
        self.thorough = thorough
        self.step_seconds = step_seconds
        self.step = _compute if step_computes else _sleep
        self.count = 0
        self.middle_sum = 0.0
        self.whole_sum = 0.0
        self.layout = None
        self.opening = None
        self.first_batch_at = None
        self.busy_seconds = 0.0

    def add(self, batch):
        if isinstance(batch, dict):
            batch = list(batch.values())
        if isinstance(batch, tuple | list):
            values, weights = np.asarray(batch[0]), np.asarray(batch[1]) + 1.0
            if len(batch) > 2:
                weights += np.asarray(batch[2])
        else:
            values = np.asarray(batch)
            weights = np.ones(len(values))
        rows = values.reshape(len(values), -1)
        middle = rows[:, rows.shape[1] // 2 + math.isqrt(rows.shape[1]) // 2]
        if self.first_batch_at is None:
            self.first_batch_at = time.perf_counter()
            self.layout = f"{values.dtype} {values.shape[1:]}"
            self.opening = middle[:16].copy()
        self.count += len(rows)
        self.middle_sum += weights.dot(middle)
        if self.thorough:
            self.whole_sum += weights.dot(rows.sum(axis=1, dtype=np.float64))
        if self.step_seconds:
            self.busy_seconds += self.step(self.step_seconds)

    def check(self, expected, shuffled=True):
        """Raise unless this epoch is a shuffle of `expected`, a thorough tally in stored order."""
        if self.count != expected.count:
            raise WrongOutput(f"{self.count} samples in an epoch, not {expected.count}")
        if self.layout != expected.layout:
            raise WrongOutput(f"samples are {self.layout}, not {expected.layout}")
        sums = [(self.middle_sum, expected.middle_sum)]
        if self.thorough:
            sums.append((self.whole_sum, expected.whole_sum))
        for got, wanted in sums:
            # Dividing by 255 and multiplying by its inverse differ in float32's last place.
            if not math.isclose(got, wanted, rel_tol=2e-7 + expected.tolerance):
                raise WrongOutput(f"the checksum is {got:.3f}, not {wanted:.3f}")
        if shuffled and np.allclose(self.opening, expected.opening):
            raise WrongOutput("the epoch was not shuffled")
