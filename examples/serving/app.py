"""The routes, and the status that each of a batcher's errors gets."""

import contextlib
import gc

import prometheus_client
from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse

import asyncloader as al

from . import embed, generate, metrics
from .gate import BUSY, Gate

ROUTES = {"/embed": embed, "/generate": generate}


@contextlib.asynccontextmanager
async def lifespan(api):
    embed.encoder.load()
    gc.freeze()  # or each full collection would stop the loop to look through the libraries
    async with embed.batcher, generate.batcher:
        yield


api = FastAPI(lifespan=lifespan, openapi_url=None)
gate = Gate(api)
app = metrics.timed(gate, ROUTES)

for path, module in ROUTES.items():
    api.add_route(path, module.route, ["POST"])  # `api.post` would look for parameters to inject


@api.get("/stats")
async def stats():
    return vars(embed.batcher.stats()) | {"rejected_at_gate": gate.rejected["/embed"]}


@api.get("/metrics")
async def prometheus():
    for path, module in ROUTES.items():
        metrics.QUEUE_DEPTH.labels(path).set(module.batcher.stats().queue_depth)
    text = prometheus_client.generate_latest()
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


@api.exception_handler(al.Overloaded)
async def overloaded(request, error):
    gate.shut(request.scope["path"])
    return BUSY


@api.exception_handler(al.errors.UsageError)
async def closed(request, error):
    return JSONResponse({"detail": str(error)}, 503)


@api.exception_handler(TimeoutError)
async def expired(request, error):
    return JSONResponse({"detail": str(error)}, 504)
