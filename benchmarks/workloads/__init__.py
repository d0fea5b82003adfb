"""The registry: a workload is a function from `Settings` to a list of `Case`."""

from . import (
    arrays,
    disk,
    hdf5,
    jpeg,
    latency,
    overlap,
    per_sample,
    scale,
    serve,
    tables,
    tar,
    tokens,
)

WORKLOADS = {
    "arrays": arrays.cases,
    "per-sample": per_sample.cases,
    "disk": disk.cases,
    "tokens": tokens.cases,
    "hdf5": hdf5.cases,
    "hdf5-gzip": hdf5.gzip_cases,
    "hdf5-scale": hdf5.scale_cases,
    "tar": tar.cases,
    "tar-scale": tar.scale_cases,
    "jpeg": jpeg.cases,
    "tables": tables.cases,
    "tables-scale": tables.scale_cases,
    "latency": latency.cases,
    "overlap": overlap.cases,
    "scale": scale.cases,
    "serve": serve.cases,
}
