"""The clock of a worker that may be on another machine."""


class Clock:
    """Add `offset` to the worker's `perf_counter` to get ours.

    A task begins after it was sent and ends before its answer arrives. The offset starts at 0,
    which is right on one machine, and moves only as far as those two facts require. So it follows
    drift, and is wrong by at most the time that the quickest message took.
    """

    def __init__(self) -> None:
        self.offset = 0.0

    def observe(self, sent: float, began: float, ended: float, received: float) -> float:
        """The offset after one more task. `began` and `ended` are the worker's readings."""
        self.offset = offset = min(max(self.offset, sent - began), received - ended)
        return offset
