"""What the givens of all pages share."""

from pathlib import Path

import numpy as np

IMAGES = np.random.default_rng(0).integers(0, 256, (600, 3, 8, 8), np.uint8)
LABELS = np.arange(600) % 10
PAGES = {}


def page(*names):
    """The function writes the files of these pages, and returns their objects."""

    def register(function):
        PAGES.update(dict.fromkeys(names, function))
        return function

    return register


def new(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)
