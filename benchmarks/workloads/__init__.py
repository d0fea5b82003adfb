"""The registry: a workload is a function from `Settings` to a list of `Case`."""

from . import arrays, disk, latency, overlap, per_sample, scale, serve, tokens

WORKLOADS = {
    "arrays": arrays.cases,
    "per-sample": per_sample.cases,
    "disk": disk.cases,
    "tokens": tokens.cases,
    "latency": latency.cases,
    "overlap": overlap.cases,
    "scale": scale.cases,
    "serve": serve.cases,
}
