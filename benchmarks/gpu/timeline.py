"""A loader's trace, with the GPU's own times of copies and kernels added to it."""

import contextlib
import json
import threading
from time import perf_counter

import pytest

from asyncloader.memory._driver import cuda


class Timeline:
    def __init__(self, card):
        self._card = card
        self._lock = threading.Lock()  # copy threads share a stream
        self._spans = []

    @contextlib.contextmanager
    def on_gpu(self, track, stream_handle):
        """Time the work that is queued on a stream meanwhile."""
        start = self._mark(stream_handle)
        yield
        self._spans.append((track, start, self._mark(stream_handle)))

    @contextlib.contextmanager
    def recording(self, loader, path):
        runtime, driver = self._card.runtime, cuda()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(driver, "copy", self._timing("copy", driver.copy))
            patch.setattr(driver, "launch", self._timing("Normalize", driver.launch))
            runtime.deviceSynchronize()
            origin = self._mark(0)
            origin.synchronize()
            at_origin = perf_counter()
            with loader.trace(path):
                lead = perf_counter() - at_origin  # the trace counts from here
                yield
                runtime.deviceSynchronize()

        def microseconds(event):
            return runtime.eventElapsedTime(origin.ptr, event.ptr) * 1e3 - lead * 1e6

        trace = json.loads(path.read_text())
        events, name = trace["traceEvents"], "simulated GPU" if self._card.simulated else "GPU"
        events.append({"ph": "M", "pid": 0, "name": "process_name", "args": {"name": name}})
        for number, track in enumerate(sorted({span[0] for span in self._spans}), 1):
            place = {"pid": 0, "tid": number}
            events.append({"ph": "M", **place, "name": "thread_name", "args": {"name": track}})
            for _, start, end in (span for span in self._spans if span[0] == track):
                began, ended = microseconds(start), microseconds(end)
                events.append(
                    {"ph": "X", **place, "name": track, "ts": began, "dur": ended - began}
                )
        path.write_text(json.dumps(trace))

    def _mark(self, stream_handle):
        event = self._card.cupy.cuda.Event()
        self._card.runtime.eventRecord(event.ptr, stream_handle)
        return event

    def _timing(self, track, enqueue):
        def timed(*arguments):
            with self._lock, self.on_gpu(track, arguments[-1].ptr):
                enqueue(*arguments)

        return timed


def summary(path):
    """For each kind of span: its name, how many, their mean ms, and their share during steps."""
    spans = {}
    for event in json.loads(path.read_text())["traceEvents"]:
        if event["ph"] == "X":
            spans.setdefault(event["name"], []).append((event["ts"], event["ts"] + event["dur"]))
    for name in ("fetch", "copy", "Normalize", "model"):
        total = sum(end - start for start, end in spans[name])
        during = sum(
            max(0, min(end, step_end) - max(start, step_start))
            for start, end in spans[name]
            for step_start, step_end in spans["model"]
        )
        count = len(spans[name])
        yield [name, str(count), f"{total / count / 1e3:.2f}", f"{during / total:.0%}"]
