"""Text embeddings over HTTP, with concurrent requests batched by `al.Batcher`.

    make serve
    curl localhost:8000/embed --json '{"text": "How do I reset my password?"}'

docs/guides/serving.md describes the answers and the settings.
"""

import argparse
import contextlib
import os
import sys
import time
from pathlib import Path

# These are read on import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from huggingface_hub import hf_hub_download
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect
from tokenizers import Tokenizer

import asyncloader as al

MODEL = os.environ.get("EMBED_MODEL") or "Xenova/all-MiniLM-L6-v2"
CONCURRENCY = int(os.environ.get("EMBED_CONCURRENCY") or 2)
THREADS = int(os.environ.get("EMBED_THREADS") or 1)
MAX_QUEUE = int(os.environ.get("EMBED_MAX_QUEUE") or 64)
MAX_BYTES = 32_768
MAX_TOKENS = 256
BUCKETS = (12, 16, 24, 32, 48, 64, 96, 128, 192, MAX_TOKENS)


def model_files(model):
    """The tokenizer and the network, from a folder or else by name from the Hugging Face Hub."""
    names = ["tokenizer.json", "onnx/model.onnx"]
    if not Path(model).is_dir():
        return [hf_hub_download(model, name) for name in names]
    for name in names:
        if not Path(model, name).is_file():
            raise FileNotFoundError(f"The folder {model!r} has no {name}.")
    return [str(Path(model, name)) for name in names]


class Encoder:
    """Holds nothing until `load`, so that importing this file is quick."""

    def load(self):
        tokenizer_file, network_file = model_files(MODEL)
        self.tokenizer = Tokenizer.from_file(tokenizer_file)
        # The file's own settings would pad every text, and cut a long one silently.
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        # A thread that spins between operators takes a core from the event loop.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(network_file, options, ["CPUExecutionProvider"])

    def tokenize(self, text):
        ids = self.tokenizer.encode(text).ids
        if len(ids) <= 2:  # the marks for start and end
            raise HTTPException(422, "text: There is nothing in it to embed.")
        if len(ids) > MAX_TOKENS:
            raise HTTPException(422, f"text: {len(ids)} tokens are over {MAX_TOKENS}. Split it.")
        return np.array(ids, np.int64)

    def __call__(self, batch):
        """Each row's token vectors, averaged without the padding and scaled to length 1."""
        ids, mask = batch
        inputs = {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": np.zeros_like(ids),
        }
        (states,) = self.session.run(["last_hidden_state"], inputs)
        sums = (mask[:, None].astype(np.float32) @ states)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def bucket(ids):
    """The most tokens that a text can be padded to."""
    return next(size for size in BUCKETS if size >= len(ids))


encoder = Encoder()
batcher = al.Batcher(
    encoder,
    collate_fn=al.collate.Pad(mask=True),
    key=bucket,  # padding costs as much as text, so only similar lengths share a batch
    cost=bucket,
    max_cost=256,  # tokens in a batch, padding included
    max_queue=MAX_QUEUE,
    concurrency=CONCURRENCY,
)


@contextlib.asynccontextmanager
async def lifespan(app):
    encoder.load()
    async with batcher:
        yield


class Gate:
    """For a moment after the batcher refuses a request, refuses more without reading them.

    Routing, parsing and tokenizing what cannot be served would take cores from the model.
    """

    def __init__(self, app):
        self._app = app
        self._opens = 0.0
        self.rejected = 0

    def shut(self):
        self._opens = time.monotonic() + 0.05

    async def __call__(self, scope, receive, send):
        if scope.get("path") == "/embed" and time.monotonic() < self._opens:
            self.rejected += 1
            await BUSY(scope, receive, send)
        else:
            await self._app(scope, receive, send)


BUSY = JSONResponse({"detail": "The queue is full. Try again later."}, 503, {"Retry-After": "1"})
app = FastAPI(lifespan=lifespan, openapi_url=None)
gate = Gate(app)


class Query(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    text: str
    timeout: float = Field(1.0, gt=0, le=60)


class Answer(BaseModel):
    embedding: list[float]


async def read_query(request):
    """FastAPI's own parsing reads a body of any size, and its errors repeat the bad input."""
    body = b""
    with contextlib.suppress(ClientDisconnect):
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BYTES:
                raise HTTPException(422, f"body: It is over {MAX_BYTES} bytes. Split the text.")
    try:
        return Query.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        place = first["loc"][0] if first["loc"] else "body"
        raise HTTPException(422, f"{place}: {first['msg']}.") from None


def respond(vector):
    answer = Answer(embedding=vector.tolist())
    return Response(answer.model_dump_json(), media_type="application/json")


@app.post("/embed")
async def embed(request: Request):
    query = await read_query(request)
    try:
        return respond(await batcher(encoder.tokenize(query.text), timeout=query.timeout))
    except al.Overloaded:
        gate.shut()
        return BUSY
    except TimeoutError as error:
        return JSONResponse({"detail": str(error)}, 504)


@app.get("/stats")
async def stats():
    return vars(batcher.stats()) | {"rejected_at_gate": gate.rejected}


def main():
    parser = argparse.ArgumentParser(description="Serve text embeddings on 127.0.0.1.")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (%(default)s)")
    port = parser.parse_args().port
    try:
        model_files(MODEL)
    except Exception as error:
        sys.exit(f"Cannot get the model {MODEL!r}; EMBED_MODEL may name a folder.\n{error}")
    uvicorn.run(gate, host="127.0.0.1", port=port, access_log=False, proxy_headers=False)


if __name__ == "__main__":
    main()
