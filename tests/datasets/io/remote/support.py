import io
from datetime import timedelta

import numpy as np

from asyncloader.datasets._io.opening import open_files

MIB = 1 << 20
_MOMENT = timedelta(milliseconds=2)
QUICK = {"retry_config": {"backoff": {"init_backoff": _MOMENT, "max_backoff": 5 * _MOMENT}}}


def s3_options(endpoint):
    keys = {"access_key_id": "dummy-key-id", "secret_access_key": "dummy-secret"}
    return {"endpoint": endpoint, "region": "us-east-1", **keys, **QUICK}


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


def served(server, data, name="data.bin", **options):
    """The file of `data`, with the requests that opened it forgotten."""
    server.files[name] = data
    (file,) = open_files(f"{server.url}/{name}", **{"storage_options": QUICK, **options})
    server.requests.clear()
    return file


def whole(file):
    return file.read_ranges([0], [file.size])[0]
