"""The turns that the servers take, and what is kept of each."""

import asyncio
import contextlib
import json
import time
from dataclasses import dataclass

import numpy as np
import psutil
import uvloop

from ..harness.case import SetupError
from ..harness.memory import tree_bytes
from . import DEADLINE, UNBATCHED, load, processes

LOW, BUSY, NEAR, OVER = "low load", "busy", "near capacity", "three times capacity"
CLIENTS = 64
SETTLE = 0.5  # seconds at the start of a turn that are not counted, while the queue fills


@dataclass(frozen=True)
class Result:
    p50_ms: float | None  # of the answers with status 200, late ones too
    p99_ms: float | None
    on_time_per_second: float
    on_time: float  # this and the next are shares of the requests
    refused: float
    memory_bytes: list[int]  # a third of the way through the last turn, and at its end
    other_cores: float = 0.0  # that other programs or the hypervisor took, in the worst turn


@dataclass(frozen=True)
class Level:
    rate: float | None  # None where each client waits for its answer
    results: dict[str, Result]


def measure(names, scale):
    """Return a `Level` for each load. `scale` multiplies the counted time."""
    requests = [load.request(text) for text in load.texts(4096)]
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(processes.started(name)) for name in names}
        _check_answers(servers, requests)
        closed = _level(servers, requests, None, 1.5 * scale, turns=2)
        capacities = {name: r.on_time_per_second for name, r in closed.results.items()}
        best = max(capacities.values())
        if not capacities[UNBATCHED]:
            raise SetupError(f"this machine is too slow or too busy to answer in {DEADLINE} s")
        return {
            "capacity": closed,
            LOW: _level(servers, requests, 0.1 * best, 1.5 * scale, turns=2),
            BUSY: _level(servers, requests, 0.85 * capacities[UNBATCHED], 1.0 * scale, turns=4),
            NEAR: _level(servers, requests, 0.85 * best, 1.5 * scale, turns=2),
            OVER: _level(servers, requests, 3 * best, 4.5 * scale, turns=1),
        }


def _check_answers(servers, requests):
    """Every server must give a burst of texts the unbatched one's vectors. It warms them too."""
    vectors = {}
    for name, server in servers.items():
        with server.turn():
            calls = uvloop.run(load.Client(server.port, requests, keep_bodies=True).run([0] * 16))
        if statuses := {call.status for call in calls} - {200}:
            raise SetupError(f"the {name} server answered a small burst with {sorted(statuses)}")
        vectors[name] = [json.loads(call.body)["embedding"] for call in calls]
    for name in servers:
        if not np.allclose(vectors[name], vectors[UNBATCHED], atol=1e-4):
            raise SetupError(f"the {name} server's embeddings differ from the unbatched ones")


def _level(servers, requests, rate, seconds, turns):
    """The machine's speed drifts, so the servers alternate in short turns."""
    calls, memory, others = {name: [] for name in servers}, {}, dict.fromkeys(servers, 0.0)
    end = SETTLE + seconds
    for turn in range(turns):
        for name in reversed(servers) if turn % 2 else servers:
            server = servers[name]
            with server.turn():
                start, before = time.monotonic(), _other_cpu_seconds(server)
                made, memory[name] = uvloop.run(_turn(server, requests, rate, end, turn))
                cores = (_other_cpu_seconds(server) - before) / (time.monotonic() - start)
            others[name] = max(others[name], cores)
            calls[name] += [call for call in made if SETTLE <= call.due < end]
    counted = turns * seconds
    return Level(rate, {n: summarize(calls[n], counted, memory[n], others[n]) for n in servers})


def _other_cpu_seconds(server):
    """A running total of what neither the server nor the load generator used."""
    cpu = psutil.cpu_times()
    used = cpu.user + cpu.nice + cpu.system + cpu.steal
    return used - server.cpu_seconds() - time.process_time()


async def _turn(server, requests, rate, seconds, seed):
    async def memory_at(moment):
        await asyncio.sleep(moment)
        return await asyncio.to_thread(tree_bytes, server.pid)

    client = load.Client(server.port, requests)
    if rate is None:
        run = client.run([0] * CLIENTS, repeat_until=seconds)
    else:
        run = client.run(load.arrivals(rate, seconds, seed))
    calls, *memory = await asyncio.gather(run, memory_at(seconds / 3), memory_at(seconds))
    return calls, memory


def summarize(calls, seconds, memory, other_cores=0.0):
    latencies = [call.latency for call in calls if call.status == 200]
    p50, p99 = (1e3 * np.percentile(latencies, [50, 99])).tolist() if latencies else (None, None)
    on_time = sum(latency <= DEADLINE for latency in latencies)
    refused = sum(call.status in (503, 504) for call in calls)
    count = max(len(calls), 1)
    return Result(
        p50, p99, on_time / seconds, on_time / count, refused / count, memory, other_cores
    )
