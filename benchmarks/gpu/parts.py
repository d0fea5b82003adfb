"""Each part runs in a process of its own, so that a crash or a hang loses only that part."""

import contextlib
import importlib
import math
import multiprocessing
import os
import signal
import sys
import tempfile
from typing import NamedTuple


class Part(NamedTuple):
    title: str
    function: str  # in this package; it takes a `Card`, and prints Markdown
    seconds: float = math.inf


HEADING = Part("The machine", "card.describe")
PARTS = {
    "h2d": Part("`h2d`, from a cached file", "h2d.cached", 100),
    "cold": Part("`h2d`, from a cold disk", "h2d.cold", 50),
    "small": Part("Batches by size", "h2d.by_size", 25),
    "train": Part("`train`, and its timeline", "train.train", 90),
    "workers": Part("Worker processes", "workers.workers", 45),
    "gpu-jpeg": Part("`gpu-jpeg`", "jpeg.gpu_jpeg", 70),
    "tests": Part("Tests", "checks.run_tests"),
}


def run(part, options, seconds, log):
    """What the part printed, and why it failed, if it did. Its other output goes to `log`."""
    if seconds is not None and seconds <= 0:
        return "", "No time was left for it."
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        arguments = (part, options, output, errors)
        process = multiprocessing.get_context("fork").Process(target=_child, args=arguments)
        process.start()
        try:
            process.join(seconds)
            status = process.exitcode
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # also the workers that it started
            process.kill()
            process.join()
        text, complaints = (_read(file) for file in (output, errors))
    with log.open("a") as file:
        file.write(f"--- {part.title}\n{complaints}")
    if text.count("```") % 2:
        text += "\n```\n"
    if status == 0:
        return text.rstrip() + "\n", None
    lines = complaints.splitlines()[-12:]
    if status is None:
        lines.append(f"It was stopped after {seconds:.0f} s. --no-limit lets it finish.")
    elif status < 0 or not lines:
        lines.append(f"It ended with status {status}.")
    return text, "\n".join(lines)


def _read(file):
    file.seek(0)
    return file.read()


def _child(part, options, output, errors):
    os.setpgid(0, 0)
    os.dup2(output.fileno(), 1)
    os.dup2(errors.fileno(), 2)
    sys.stdout, sys.stderr = (open(fd, "w", buffering=1, closefd=False) for fd in (1, 2))  # noqa: SIM115
    from .card import Card

    module, function = part.function.split(".")
    getattr(importlib.import_module(f"{__package__}.{module}"), function)(Card(options))
