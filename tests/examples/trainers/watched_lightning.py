"""examples/train_lightning.py, with each step noted.

As a script it trains an epoch on two devices. Argument: a folder for the checkpoint and the notes.
"""

import json
import sys
from pathlib import Path

import lightning

from examples import train_lightning as example

QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


class Crash(Exception):
    pass


def samples():
    data = example.Digits()
    data.setup("fit")
    return data.samples


class Notes(lightning.Callback):
    """Lists the samples of each step, and crashes before step `crash_at`."""

    def __init__(self, crash_at=None):
        images, _ = samples().get_batch(range(example.TRAIN_SIZE))
        self.index = {image.tobytes(): number for number, image in enumerate(images)}
        self.crash_at = crash_at
        self.steps = []

    def on_train_batch_start(self, trainer, module, batch, number):
        if trainer.global_step == self.crash_at:
            raise Crash
        self.steps.append([self.index[image.tobytes()] for image in batch[0].numpy()])


def main():
    folder, notes = Path(sys.argv[1]), Notes()
    trainer = example.train(folder, save_every=1, callbacks=[notes], max_epochs=1, devices=2)
    result = {"steps": notes.steps, "accuracy": trainer.callback_metrics["accuracy"].item()}
    (folder / f"{trainer.global_rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
