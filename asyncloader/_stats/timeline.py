"""The engine's spans as a file in Chrome's Trace Event Format, which Perfetto opens."""

import contextlib
import json
import os
from collections import deque
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

from asyncloader._engine.counters import Counters, Span
from asyncloader.errors import UsageError

MAX_SPANS = 200_000


@contextlib.contextmanager
def recording(counters: Counters, path: str | os.PathLike[str]) -> Iterator[None]:
    if counters.spans is not None:
        raise UsageError("This loader is being traced already. End that trace first.")
    with open(os.fspath(path), "w", encoding="utf-8") as file:
        began = perf_counter()
        counters.spans = spans = deque[Span](maxlen=MAX_SPANS)
        try:
            yield
        finally:
            counters.spans = None
            file.write(json.dumps({"traceEvents": list(_events(spans.copy(), began))}))


def _events(spans: Iterable[Span], origin: float) -> Iterator[dict[str, Any]]:
    def microseconds(time: float) -> float:
        return round(max(0.0, time - origin) * 1e6, 3)

    process = os.getpid()
    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": "asyncloader"}}
    for number, (name, row) in enumerate(_rows(spans), 1):
        place = {"pid": process, "tid": number}
        yield {"ph": "M", **place, "name": "thread_name", "args": {"name": name}}
        for span in row:
            began, ended = microseconds(span.began), microseconds(span.ended)
            times = {"ts": began, "dur": round(ended - began, 3)}
            details = {"job": span.job, "samples": span.samples}
            yield {"ph": "X", **place, "name": span.name, **times, "args": details}


def _rows(spans: Iterable[Span]) -> Iterator[tuple[str, list[Span]]]:
    """Viewers drop spans that overlap in one row, so a track gets as many rows as it needs."""
    tracks: dict[str, list[list[Span]]] = {}
    for span in sorted(spans, key=lambda span: (span.began, span.ended)):
        rows = tracks.setdefault(span.track, [])
        row = next((row for row in rows if row[-1].ended <= span.began), None)
        if row is None:
            rows.append([span])
        elif (row[-1].name, row[-1].job, row[-1].ended) == (span.name, span.job, span.began):
            row[-1] = span._replace(began=row[-1].began)  # two steps of one stage
        else:
            row.append(span)
    for track, rows in tracks.items():
        for number, row in enumerate(rows):
            yield track if len(rows) == 1 else f"{track}.{number}", row
