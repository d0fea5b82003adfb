"""Servers on loopback. Every client is given one of them, and keys that open nothing."""

import os
import subprocess
import sys
import urllib.request
import uuid

import pytest

from tests.datasets.io.remote.support import s3_options

_MOTO = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="package")
def s3_endpoint():
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    with subprocess.Popen(
        [sys.executable, "-c", _MOTO],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, **keys, "AWS_EC2_METADATA_DISABLED": "true"},
    ) as moto:
        yield f"http://127.0.0.1:{int(moto.stdout.readline())}"
        moto.kill()


class Bucket:
    def __init__(self, endpoint):
        from obstore.store import S3Store

        name = uuid.uuid4().hex
        self.url, self.options = f"s3://{name}", s3_options(endpoint)
        self._address = f"{endpoint}/{name}"
        self.make_empty("")
        self.client = S3Store(name, **self.options, client_options={"allow_http": True})

    def make_empty(self, key):
        request = urllib.request.Request(f"{self._address}/{key}", method="PUT")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

    def put(self, key, data):
        self.client.put(key, data)
        return f"{self.url}/{key}"


@pytest.fixture
def bucket(s3_endpoint):
    return Bucket(s3_endpoint)
