"""Results as Markdown that also reads well in a terminal, and as JSON."""

import os
import platform
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import psutil

from .case import BOUND, OURS


def machine(packages):
    """Describe the hardware and the versions that a run used."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "processor": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "versions": {"Python": platform.python_version()} | {p: version(p) for p in packages},
    }


def machine_markdown(facts):
    versions = ", ".join(f"{name} {number}" for name, number in facts["versions"].items())
    return f"{facts['processor']}, {facts['cores']} cores, {facts['memory_gib']} GiB; {versions}.\n"


def case_markdown(case, results):
    good = {name: result for name, result in results.items() if not result.error}
    bound = next((result for name, result in good.items() if name.startswith(BOUND)), None)
    columns = {"samples/s": lambda r: f"{r.rate:,.0f}", "spread": _spread}
    if bound:
        columns["of bound"] = lambda r: f"{r.rate / bound.rate:.2f}"
    if OURS in good:
        columns["speed-up"] = lambda r: f"{good[OURS].rate / r.rate:.2f}"
    if case.step_seconds:
        columns["busy"] = lambda r: f"{r.busy:.1%}"
    columns["first ms"] = lambda r: f"{r.first_batch_seconds * 1e3:.1f}"
    columns["peak MB"] = lambda r: f"{r.peak_bytes / 1e6:.1f}"
    columns["stall ms"] = lambda r: f"{r.worst_stall_seconds * 1e3:.1f}"
    if any(result.samples != case.samples for result in good.values()):
        columns["epoch"] = lambda r: f"{r.samples:,}"

    rows = [[name, *(cell(result) for cell in columns.values())] for name, result in good.items()]
    parts = [f"### {case.name}", case.description, _table(["contestant", *columns], rows)]
    parts += [f"FAILED, {name}: {r.error!r}" for name, r in results.items() if r.error]
    verdicts = []
    for target in case.targets:
        value, verdict = target.judge(results)
        verdicts.append([target.text, "" if value is None else target.form.format(value), verdict])
    if verdicts:
        parts.append(_table(["target", "measured", "result"], verdicts))
    return "\n\n".join(parts) + "\n"


def case_json(case, results):
    verdicts = [(target, *target.judge(results)) for target in case.targets]
    return {
        "name": case.name,
        "description": case.description,
        "results": {name: asdict(result) for name, result in results.items()},
        "targets": [
            {"target": target.text, "measured": value, "result": verdict}
            for target, value, verdict in verdicts
        ],
    }


def _spread(result):
    if len(result.rates) < 2:
        return ""
    return f"{(max(result.rates) - min(result.rates)) / result.rate:.0%}"


def _table(header, rows):
    first, *widths = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in widths)]
    return "\n".join(
        "| " + " | ".join([name.ljust(first), *map(str.rjust, cells, widths)]) + " |"
        for name, *cells in (header, rule, *rows)
    )
