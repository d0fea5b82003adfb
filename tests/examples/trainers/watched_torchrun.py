"""examples/train_distributed.py, with each step noted.

Arguments: a folder for the notes, the step at which to hang (or -1), and the example's own.
"""

import itertools
import json
import os
import sys
import threading
from pathlib import Path

from examples import train_distributed as example


def main():
    folder, hang_at = Path(sys.argv.pop(1)), int(sys.argv.pop(1))
    images, _ = example.digits()[0].get_batch(range(example.TRAIN_SIZE))
    index = {image.tobytes(): number for number, image in enumerate(images)}
    learn, steps = example.learn, itertools.count()

    def noted(model, optimiser, images, labels, weights):
        if next(steps) == hang_at:
            os.write(1, b"hanging\n")
            threading.Event().wait()
        learn(model, optimiser, images, labels, weights)
        samples = [index[image.tobytes()] for image in images.numpy()]
        with (folder / f"{os.environ['RANK']}.jsonl").open("a") as notes:
            print(json.dumps(list(zip(samples, weights.tolist(), strict=True))), file=notes)

    example.learn = noted
    example.main()


if __name__ == "__main__":
    main()
