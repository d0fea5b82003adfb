"""Offline inference that keeps ids with results, and goes on where it was interrupted.

python examples/batch_inference.py FOLDER

It writes FOLDER/results.jsonl. Stop it at any moment and run it again: each id gets one line.
"""

import argparse
import asyncio
import json
import os
import sys
from pathlib import Path

import numpy as np

import asyncloader as al

BATCH_SIZE = 256
FEATURES, CLASSES = 64, 10
WEIGHTS = np.random.default_rng(0).standard_normal((FEATURES, CLASSES), np.float32)


def made_up_rows(count):
    features = np.random.default_rng(1).standard_normal((count, FEATURES), np.float32)
    return al.datasets.ArrayDataset(id=1000 + 7 * np.arange(count), features=features)


def classify(batch):
    """The model. The ids pass through it, so they cannot part from their results."""
    return batch["id"], (batch["features"] @ WEIGHTS).argmax(axis=1)


def as_lines(result):
    ids, labels = result
    pairs = zip(ids.tolist(), labels.tolist(), strict=True)
    return [json.dumps({"id": key, "label": label}).encode() + b"\n" for key, label in pairs]


def commit(output, lines, checkpoint, progress):
    """Append the lines, and only when they are on disk record how far the output is good."""
    output.writelines(lines)
    output.flush()
    os.fsync(output.fileno())
    draft = checkpoint.with_suffix(".tmp")
    with draft.open("w") as file:
        json.dump(progress | {"bytes": output.tell()}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(checkpoint)


async def infer(dataset, model, folder):
    results, checkpoint = folder / "results.jsonl", folder / "checkpoint.json"
    loader = al.DataLoader(dataset, BATCH_SIZE)
    async with al.Pipeline(loader).map(model, concurrency=2).map(as_lines) as pipeline:
        size = results.stat().st_size if results.exists() else 0
        if checkpoint.exists():
            progress = json.loads(checkpoint.read_text())
            pipeline.load_state_dict(progress["state"])
            if size < progress["bytes"]:
                sys.exit(f"{str(results)!r} has lost lines. Use a new folder.")
        elif size:
            sys.exit(f"{str(results)!r} has no checkpoint beside it. Use a new folder.")
        else:
            progress = {"rows": 0, "bytes": 0, "state": pipeline.state_dict()}

        rows = progress["rows"]
        print(f"{rows:,} of {len(dataset):,} rows were done before", flush=True)
        if rows == len(dataset):
            return  # the state saved on the last batch would start another epoch
        with results.open("ab") as output:
            output.truncate(progress["bytes"])  # lines past the checkpoint will come again
            output.seek(0, os.SEEK_END)
            await asyncio.to_thread(commit, output, [], checkpoint, progress)
            async for lines in pipeline:
                rows += len(lines)
                progress = {"rows": rows, "state": pipeline.state_dict()}
                await asyncio.to_thread(commit, output, lines, checkpoint, progress)
        print(f"{rows:,} rows are in {str(results)!r}")


def main():
    parser = argparse.ArgumentParser(description="Offline inference that can be resumed.")
    parser.add_argument("folder", type=Path, help="for the results and the checkpoint")
    parser.add_argument("--rows", type=int, default=200_000)
    options = parser.parse_args()
    if options.rows < 1:
        parser.error(f"--rows must be at least 1, not {options.rows}")
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
        asyncio.run(infer(made_up_rows(options.rows), classify, options.folder))
    except (al.LoaderError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command goes on from here.")


if __name__ == "__main__":
    main()
