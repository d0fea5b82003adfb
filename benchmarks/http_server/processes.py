"""Each server runs in a process group of its own, which is paused outside its turns."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

import psutil

from ..harness.case import OURS, SetupError
from . import LITSERVE, UNBATCHED

ROOT = Path(__file__).parents[2]
MODULES = {
    OURS: "embedding_server",
    UNBATCHED: f"{__package__}.unbatched",
    LITSERVE: f"{__package__}.lit",
}
START_SECONDS = 120  # the first start downloads the model


class Server:
    def __init__(self, process, port):
        self.pid = process.pid
        self.port = port

    @contextlib.contextmanager
    def turn(self):
        self.send(signal.SIGCONT)
        yield
        self.send(signal.SIGSTOP)  # an idle LitServe polls, which would slow the others

    def cpu_seconds(self):
        root = psutil.Process(self.pid)
        return sum(sum(process.cpu_times()[:2]) for process in [root, *root.children(True)])

    def send(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)


@contextlib.contextmanager
def started(name):
    """Start a server on loopback and wait for an answer."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+b") as log:
        # A killed server's temporary files go with the folder, and no traces are exported.
        own = {"TMPDIR": folder, "FASTAPI_OTEL_AUTO_CONFIGURE": "false"}
        command = [sys.executable, "-m", MODULES[name], "--port", str(port)]
        paths = [str(ROOT / "examples"), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = os.environ | own | {"PYTHONPATH": os.pathsep.join(paths)}
        with subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=log, stderr=log, process_group=0
        ) as process:
            server = Server(process, port)
            try:
                limit = time.monotonic() + START_SECONDS
                while not _answers(port):
                    if process.poll() is not None or time.monotonic() > limit:
                        output = Path(log.name).read_text(errors="replace")
                        raise SetupError(f"the {name} server did not start:\n{output[-2000:]}")
                    time.sleep(0.1)
                server.send(signal.SIGSTOP)
                yield server
            finally:
                server.send(signal.SIGKILL)


def _answers(port):
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=2)) as connection:
        try:
            connection.request("POST", "/embed", b'{"text": "ready"}')
            return connection.getresponse().status == 200
        except OSError:
            return False
