"""The manual's pictures: `python -m benchmarks.pictures RESULTS.json ...`, after `make bench`."""

import argparse
import asyncio
import json
import statistics
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from PIL import Image

import asyncloader as al

from .harness.case import OURS

DOCS = Path(__file__).parent.parent / "docs"
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#e69f00", "#009e73", "#b0b0b0"
COLOURS = {"fetch": BLUE, "collate": ORANGE, "step": GREEN, "wait": GREY}
HEADLINES = ["arrays", "per-sample", "disk, cold", "latency", "python", "hdf5", "jpeg, 500x375"]
PEERS = {"torch": ORANGE, "torchdata": GREY, "SPDL": GREEN, "Grain": "#cc79a7"}


def save(figure, axes, name):
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / name, dpi=110, bbox_inches="tight")


def median_rates(runs, name):
    """Each contestant's median over the runs that have this case."""
    found = [case["results"] for run in runs for case in run["cases"] if case["name"] == name]
    return {
        row: statistics.median(statistics.median(results[row]["rates"]) for results in found)
        for row in found[0]
    }


def headline(runs):
    """Each library's fastest row, as a share of asyncloader's rate with the workload's options."""
    figure, axes = plt.subplots(figsize=(7.5, 5.5))
    for place, (library, colour) in enumerate({OURS: BLUE, **PEERS}.items()):
        rows, shares = [], []
        for row, case in enumerate(HEADLINES):
            rates = median_rates(runs, case)
            own = [rate for name, rate in rates.items() if name.split()[0].rstrip(",") == library]
            if own:
                rows.append(row + 0.17 * (place - 2))
                shares.append(1.0 if library == OURS else max(own) / rates[OURS])
        bars = axes.barh(rows, shares, 0.16, color=colour, label=library)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.set_yticks(range(len(HEADLINES)), HEADLINES)
    axes.set_xlabel("samples a second, relative to asyncloader; each peer's fastest form")
    axes.legend(ncols=5, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    save(figure, axes, "speed.png")


def jitter(batch):
    images, labels = batch
    noise = al.rng().standard_normal(images.shape, np.float32)
    return images.astype(np.float32) / 255 + 0.05 * noise, labels


async def traced_training(folder):
    """The events of an epoch in which a small network learns from JPEG files."""
    rng = np.random.default_rng(0)
    for number in range(256):
        path = folder / str(number % 2) / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype="u1")).resize((500, 375)).save(
            path
        )
    nn = torch.nn
    torch.set_num_threads(1)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2)),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    photos = al.datasets.ImageFolder(folder, size=(64, 64))
    async with al.DataLoader(photos, 16, batch_transform=jitter, backend="torch") as loader:
        for _ in range(2):  # the first epoch warms torch up
            with loader.trace(folder / "trace.json"):
                async for images, labels in loader:
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(model(images), labels).backward()
                    optimizer.step()
    return json.loads((folder / "trace.json").read_text())["traceEvents"]


def timeline():
    with tempfile.TemporaryDirectory() as folder:
        events = asyncio.run(traced_training(Path(folder)))
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans = [e for e in events if e["name"] in COLOURS and e["args"]["job"] < 12]
    spans.sort(key=lambda span: span["ts"])
    rows = sorted({e["tid"] for e in spans}, key=lambda tid: names[tid] == "consumer")
    figure, axes = plt.subplots(figsize=(9, 2.6))
    for span in spans:
        row, start, length = rows.index(span["tid"]), span["ts"] / 1e3, span["dur"] / 1e3
        axes.barh(row, length, 0.7, start, color=COLOURS[span["name"]], edgecolor="white", lw=0.5)
        if length > spans[-1]["ts"] / 5e4 and span["name"] != "wait":
            style = {"ha": "center", "va": "center", "color": "white", "fontsize": 7}
            axes.text(start + length / 2, row, span["args"]["job"], **style)
    axes.set_yticks(range(len(rows)), [names[tid] for tid in rows])
    axes.set_xlabel("milliseconds; the numbers are batches")
    keys = [plt.Rectangle((0, 0), 1, 1, color=colour) for colour in COLOURS.values()]
    axes.legend(keys, COLOURS, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    save(figure, axes, "timeline.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="written by the benchmarks' --json")
    headline([json.loads(path.read_text()) for path in parser.parse_args().results])
    timeline()
