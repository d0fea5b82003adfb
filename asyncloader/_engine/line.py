"""A plan set up for work: its stations joined end to end, and the tasks that serve them."""

import asyncio
import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from asyncloader._engine.flow import Explain, Flow
from asyncloader._engine.job import Job, Step
from asyncloader._engine.lanes import Lanes
from asyncloader._engine.plan import Segment
from asyncloader._engine.station import LoopBench, Station, Workbench
from asyncloader._engine.supervisor import Supervisor
from asyncloader._engine.window import Window


class Line:
    """A job that is put in reaches `arrive` when it is through or has failed, on any thread.

    Whoever puts jobs in also bounds them. `number` tells apart lines that run on the same lanes.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        flow: Flow,
        lanes: Lanes,
        loop: asyncio.AbstractEventLoop | None,
        arrive: Callable[[Job], None],
        *,
        number: int = 0,
    ) -> None:
        steps = [step for segment in segments for step in segment.steps]
        self.where = functools.partial(_where, flow.explain, steps)
        self.supervisor = Supervisor(loop, lanes.supervisors) if loop else None
        self.stations: list[Station] = []
        self._strays = lanes.strays
        widths = [segment.width or 1 for segment in segments if segment.lane == "async"]
        shared = flow.one_window and sum(width > 1 for width in widths) > 1
        limiter = asyncio.Semaphore(max(widths)) if shared else None
        onward = arrive
        for segment in reversed(segments):
            after = segment.first + len(segment.steps)
            following = steps[after].stage if after < len(steps) else None
            if segment.lane == "delivery":
                continue
            parts = (segment, flow, segment.steps[-1].stage != following, onward)
            stage = segment.steps[0].stage
            ring = self.supervisor.bells[stage].ring if self.supervisor else _nobody
            station: Station
            if segment.lane == "async":
                station = Window(*parts)
                station.open()
                station.ring, station.limiter = ring, limiter if station.width > 1 else None
            elif segment.lane == "loop":
                station = LoopBench(*parts)
                station.ring, station.hosted, station.strays = ring, bool(loop), lanes.strays
            else:
                station = Workbench(*parts)
                station.strays, station.summon = lanes.strays, operator.call
                if segment.lane != "inline":
                    station.pool = lanes.pool(segment.name, segment.first, station.width, number)
                    station.summon = station.pool.post
            self.stations.insert(0, station)
            onward = station.put
        self.put = onward

    def start(self, stop: Callable[[], None], *, on_loop: bool) -> None:
        """Create the tasks. They call `stop` if something else ends them, such as their loop."""
        if self.supervisor and on_loop:
            self.supervisor.start(self.stations, stop)
        elif self.supervisor:
            self.supervisor.loop.call_soon_threadsafe(self.supervisor.start, self.stations, stop)

    def stop(self, in_flight: Iterable[Job]) -> None:
        """Drop the queues and end the tasks, once the flow is stopped. Safe in a finalizer."""
        self._strays.update(dict.fromkeys(in_flight, self.where))
        for station in self.stations:
            station.stop()
        if self.supervisor:
            self.supervisor.stop()


def _nobody() -> None:
    pass


def _where(explain: Explain, steps: Sequence[Step], job: Job) -> str:
    """The step and the sample that a job is at. Empty for one that is through."""
    if (at := job.at) >= len(steps) or job.error is not None:
        return ""
    return explain(job, steps[at], getattr(job.progress, "offset", None))
