import asyncio
import time

import pytest

from benchmarks.harness.case import OURS
from benchmarks.http_server import DEADLINE, UNBATCHED, load
from benchmarks.http_server.measure import BUSY, LOW, NEAR, OVER, Level, Result, summarize
from benchmarks.http_server.workload import disturbances, judge


async def test_latency_counts_from_the_schedule_when_the_generator_is_held_up():
    handlers = []

    async def answer(reader, writer):
        handlers.append(asyncio.current_task())
        while line := await reader.readline():
            if line == b"stall\n":
                time.sleep(0.2)  # on the generator's own loop
            status = 200 if line == b"stall\n" else 503
            writer.write(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n" % (status, len(line)))
            await asyncio.sleep(0)
            writer.write(line)
        writer.close()
        await writer.wait_closed()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        client = load.Client(port, [b"stall\n", b"next\n"], keep_bodies=True)
        first, second = await client.run([0, 0.05])
        await asyncio.gather(*handlers)
    assert (first.status, first.body) == (200, b"stall\n")
    assert (second.status, second.body) == (503, b"next\n")
    assert second.latency >= 0.15


def test_late_refused_and_lost_requests_are_not_on_time():
    outcomes = [(0.1, 200), (DEADLINE + 0.2, 200), (0.001, 503), (0.5, 504), (float("inf"), 0)]
    result = summarize([load.Call(0, 0, *outcome) for outcome in outcomes], 2, [])
    assert (result.on_time_per_second, result.on_time, result.refused) == (0.5, 0.2, 0.4)
    assert result.p50_ms == pytest.approx(400)


@pytest.mark.parametrize(
    ("level", "ours", "missed"),
    [
        (LOW, Result(5, 9, 100, 1, 0, [100, 100]), None),
        (LOW, Result(7, 9, 100, 1, 0, [100, 100]), "low load"),
        (BUSY, Result(7, 9, 100, 1, 0, [100, 100]), "busy"),
        (NEAR, Result(5, 11, 100, 1, 0, [100, 100]), "ahead of unbatched"),
        (OVER, Result(5, 9, 89, 1, 0, [100, 100]), "90% of its peak"),
        (OVER, Result(5, 9, 100, 1, 0, [100, 103]), "memory"),
    ],
)
def test_each_target_can_be_missed(level, ours, missed):
    good, other = Result(5, 9, 100, 1, 0, [100, 100]), Result(6, 10, 90, 1, 0, [100, 100])
    levels = {
        name: Level(100, {OURS: ours if name == level else good, UNBATCHED: other})
        for name in ("capacity", LOW, BUSY, NEAR, OVER)
    }
    misses = [text for text, _, met in judge(levels) if not met]
    assert [missed in text for text in misses] == ([True] if missed else [])


def test_a_turn_that_lost_cpu_time_to_other_work_is_named():
    results = {OURS: summarize([], 1, [], 0.9), UNBATCHED: summarize([], 1, [], 0.05)}
    (warning,) = disturbances({BUSY: Level(100, results)}, cores=2)
    assert f"0.9 cores at busy, {OURS}" in warning
