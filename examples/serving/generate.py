"""`POST /generate`: the continuation of a prompt, streamed as a line of JSON for each token."""

import asyncio
import contextlib
import json

from fastapi import HTTPException, Request
from fastapi.responses import StreamingResponse
from pydantic import Field
from tokenizers.decoders import DecodeStream

import asyncloader as al

from .bodies import MAX_CHARACTERS, Body
from .generator import MODEL, Generator, Prompt
from .metrics import BATCH_SIZE

MAX_TOKENS = 256  # in a prompt, and again in its continuation


class Query(Body):
    prompt: str = Field(min_length=1, max_length=MAX_CHARACTERS)
    max_tokens: int = Field(32, ge=1, le=MAX_TOKENS)
    temperature: float = Field(0.7, ge=0, le=2)
    seed: int = Field(0, ge=0, lt=2**64)


def model(prompts):
    BATCH_SIZE.labels("/generate").observe(len(prompts))
    yield from generator.generate(prompts)


generator = Generator()
batcher = al.Batcher(
    model,
    collate_fn=list,
    max_batch_size=16,
    max_delay=0.02,  # nobody can join a running batch, so a short wait for company pays
    max_queue=32,
    batch_timeout=60,
)
loading = asyncio.Lock()


async def load_once():
    """The first request loads the model, so that a server used for embeddings never does."""
    async with loading:
        if generator.network is None:
            try:
                await asyncio.to_thread(generator.load)
            except Exception as error:
                detail = f"Cannot get the model {MODEL!r}; GENERATE_MODEL may name a folder."
                raise HTTPException(503, f"{detail} {error}") from None


async def route(request: Request):
    query = await Query.read(request)
    await load_once()
    ids = generator.tokenizer.encode(query.prompt).ids
    if len(ids) > MAX_TOKENS:
        raise HTTPException(422, f"prompt: {len(ids)} tokens are over {MAX_TOKENS}. Shorten it.")
    tokens = batcher.stream(Prompt(ids, query.max_tokens, query.temperature, query.seed))
    first = await anext(tokens, None)  # before the headers go out, a refusal can still be a 503
    return StreamingResponse(lines(first, tokens, query), media_type="application/x-ndjson")


async def lines(token, tokens, query):
    decoder, count = DecodeStream(), 0
    async with contextlib.aclosing(tokens):
        try:
            while token is not None:
                # A character can span tokens. Its text then comes with the last of them.
                text = decoder.step(generator.tokenizer, token) or ""
                yield json.dumps({"token": token, "text": text}) + "\n"
                token, count = await anext(tokens, None), count + 1
            last = {"finish": "length" if count == query.max_tokens else "end"}
        except Exception as error:  # the status has been sent, so only a line can tell
            last = {"error": str(error)}
    yield json.dumps(last) + "\n"
