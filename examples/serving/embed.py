"""`POST /embed`: the vector of one text, or of each in a list."""

import asyncio
import os
from typing import Annotated

import numpy as np
import pydantic_core
from fastapi import HTTPException, Request, Response
from pydantic import Field

import asyncloader as al

from .bodies import MAX_CHARACTERS, Body
from .encoder import Encoder
from .metrics import BATCH_SIZE

CONCURRENCY = int(os.environ.get("EMBED_CONCURRENCY") or 2)
MAX_QUEUE = int(os.environ.get("EMBED_MAX_QUEUE") or 64)
MAX_TEXTS = 2048
MAX_TOKENS = 256
BUCKETS = (8, 12, 16, 20, 24, 32, 40, 48, 64, 96, 128, 192, MAX_TOKENS)

Text = Annotated[str, Field(max_length=MAX_CHARACTERS)]


class Query(Body):
    # A default is not validated, so a field may be left out but may not be null.
    text: Text = None
    texts: list[Text] = Field(None, max_length=MAX_TEXTS, fail_fast=True)
    timeout: float = Field(None, gt=0, le=60)


def bucket(ids):
    """The most tokens that a text can be padded to."""
    return next(size for size in BUCKETS if size >= len(ids))


def model(batch):
    BATCH_SIZE.labels("/embed").observe(len(batch[0]))
    return encoder(batch)


encoder = Encoder()
batcher = al.Batcher(
    model,
    collate_fn=al.collate.Pad(mask=True),
    key=bucket,  # padding costs as much as text, so only similar lengths share a batch
    cost=bucket,
    max_cost=MAX_TOKENS,  # tokens in a batch, padding included
    max_batch_size=32,
    max_queue=MAX_QUEUE,
    concurrency=CONCURRENCY,
    batch_timeout=30,
)


def tokenize(text, place="text"):
    ids = encoder.tokenizer.encode(text).ids
    if len(ids) <= 2:  # the marks for start and end
        raise HTTPException(422, f"{place}: There is nothing in it to embed.")
    if len(ids) > MAX_TOKENS:
        raise HTTPException(422, f"{place}: {len(ids)} tokens are over {MAX_TOKENS}. Split it.")
    return np.array(ids, np.int64)


def respond(vector):
    body = pydantic_core.to_json({"embedding": vector.tolist()})
    return Response(body, media_type="application/json")


def respond_to_list(vectors):
    rows = b",".join(pydantic_core.to_json(vector.tolist()) for vector in vectors)
    return Response(b'{"embeddings":[%b]}' % rows, media_type="application/json")


async def route(request: Request):
    query = await Query.read(request)
    if (query.text is None) == (query.texts is None):
        raise HTTPException(422, "body: Give either text or texts.")
    if query.texts is None:
        return respond(await batcher(tokenize(query.text), timeout=query.timeout or 1))
    # A long list is tokenized and encoded on a thread, so that the loop serves others meanwhile.
    tokenized = (tokenize(text, f"texts.{n}") for n, text in enumerate(query.texts))
    samples = await asyncio.to_thread(list, tokenized)
    vectors = await batcher.many(samples, timeout=query.timeout or 60)
    return await asyncio.to_thread(respond_to_list, vectors)
