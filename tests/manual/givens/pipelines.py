"""Files and objects for the pages on pipelines."""

import asyncio

import asyncloader as al
from tests.manual.givens.common import page


@page("guides/pipelines")
def guide():
    queue = asyncio.Queue()
    for message in [*range(100), None]:
        queue.put_nowait(message)
    return {"queue": queue}


@page("reference/pipeline")
def pipeline():
    return {"pipeline": al.Pipeline(range(100)).batch(8)}
