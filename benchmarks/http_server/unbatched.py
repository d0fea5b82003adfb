"""The example server with a thread pool in place of its batcher, and nothing else changed."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import embedding_server
import numpy as np
from serving import embed

import asyncloader as al


class Pool:
    """One text a call. It sheds when full, and a request that expires in the queue never runs."""

    def __init__(self):
        self._threads = ThreadPoolExecutor(embed.CONCURRENCY)
        self._room = embed.CONCURRENCY + embed.MAX_QUEUE

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self._threads.shutdown(cancel_futures=True)

    async def __call__(self, ids, *, timeout):
        if not self._room:
            raise al.Overloaded("The queue is full.")
        self._room -= 1
        try:
            async with asyncio.timeout(timeout):
                return await asyncio.get_running_loop().run_in_executor(self._threads, _embed, ids)
        finally:
            self._room += 1


def _embed(ids):
    return embed.model((ids[None], np.ones((1, len(ids)), bool)))[0]


if __name__ == "__main__":
    embed.batcher = Pool()
    embedding_server.main()
