"""What a page takes for granted: the reader's own objects, and files in the working folder."""

import numpy as np

import asyncloader as al
from tests.manual.givens import files, loading, media, pipelines, serving, training  # noqa: F401
from tests.manual.givens.common import IMAGES, LABELS, PAGES


def for_page(name):
    if name == "README" or name.startswith("start/"):  # a reader pastes these as they are
        return {}
    common = {"al": al, "np": np, "dataset": al.datasets.ArrayDataset(IMAGES, LABELS)}
    return common | PAGES.get(name, dict)()
