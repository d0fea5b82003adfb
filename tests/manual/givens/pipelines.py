"""Files and objects for the pages on pipelines."""

import asyncio

import asyncloader as al
from tests.manual.givens.common import IMAGES, page


@page("reference/pipeline")
def pipeline():
    return {
        "source": range(100),
        "decode": lambda number: IMAGES[number],
        "keep": lambda frame: frame.mean() > 120,
        "queue": asyncio.Queue(),
        "pipeline": al.Pipeline(range(100)).batch(8),
    }
