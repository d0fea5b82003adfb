"""What a batcher counts, and the snapshot of it."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

_RECENT = 10_000


@dataclass(frozen=True)
class Percentiles:
    """`p50`, `p90`, `p99` and `max` in seconds, over the last 10,000 requests. Zero before any."""

    p50: float
    p90: float
    p99: float
    max: float

    def __str__(self) -> str:
        return ", ".join(f"{name} {value * 1e3:.2f} ms" for name, value in vars(self).items())


@dataclass(frozen=True)
class BatcherStats:
    """From `Batcher.stats()`. Each request ends in one of the five counts after `requests`."""

    requests: int
    """Requests so far. A stream is one, and so is each sample of a list."""
    answered: int
    """Given their result."""
    failed: int
    """Given an error."""
    rejected: int
    """Given `Overloaded`."""
    expired: int
    """Past their `timeout`, or in a batch that passed `batch_timeout`."""
    cancelled: int
    """By their callers."""
    queue_depth: int
    """Requests that wait now."""
    batches: int
    """Sent to be collated and run, retries included."""
    batch_sizes: Mapping[int, int]
    """How many batches had each size."""
    mean_batch_size: float
    """Over all of `batches`."""
    queue_time: Percentiles
    """From a call to its batch's dispatch."""
    latency: Percentiles
    """From a call to its answer, or to the end of its stream."""

    def __str__(self) -> str:
        return (
            f"{self.requests:,} requests: {self.answered:,} answered, {self.failed:,} failed, "
            f"{self.rejected:,} rejected, {self.expired:,} expired, {self.cancelled:,} cancelled; "
            f"{self.queue_depth:,} queued\n"
            f"{self.batches:,} batches of {self.mean_batch_size:.1f} on average\n"
            f"queue time: {self.queue_time}\n"
            f"latency: {self.latency}"
        )


class BatcherCounters:
    """Changed only on the batcher's loop."""

    def __init__(self) -> None:
        self.requests = self.answered = self.failed = 0
        self.rejected = self.expired = self.cancelled = 0
        self.sizes = Counter[int]()
        self.queue_times = deque[float](maxlen=_RECENT)
        self.latencies = deque[float](maxlen=_RECENT)

    def snapshot(self, queue_depth: int) -> BatcherStats:
        sizes = dict(sorted(self.sizes.copy().items()))
        batches = sum(sizes.values())
        return BatcherStats(
            self.requests,
            self.answered,
            self.failed,
            self.rejected,
            self.expired,
            self.cancelled,
            queue_depth,
            batches,
            sizes,
            sum(size * count for size, count in sizes.items()) / max(1, batches),
            _percentiles(self.queue_times),
            _percentiles(self.latencies),
        )


def _percentiles(seconds: deque[float]) -> Percentiles:
    return Percentiles(*np.percentile(list(seconds) or [0.0], [50, 90, 99, 100]).tolist())
