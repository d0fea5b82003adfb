"""What the engine counts. Lanes add to these without a lock; they only inform."""

from asyncloader._engine.job import STAGES, Stage


class StageCounter:
    __slots__ = ("batches", "busy", "items", "peak_depth", "waited", "width")

    def __init__(self) -> None:
        self.items = 0
        self.batches = 0
        self.busy = 0.0  # seconds inside the stage's steps, summed over its workers
        self.waited = 0.0  # seconds that batches spent in its queue
        self.peak_depth = 0
        self.width = 1


class Counters:
    """Kept by a loader over all of its runs."""

    __slots__ = ("batches", "consumer_busy", "consumer_waited", "items", "stages")

    def __init__(self) -> None:
        self.stages: dict[Stage, StageCounter] = {stage: StageCounter() for stage in STAGES}
        self.items = 0
        self.batches = 0
        self.consumer_busy = 0.0  # seconds between a delivery and the next request
        self.consumer_waited = 0.0
