"""The example server, started as a user starts it, on loopback."""

import contextlib
import os
import re
import signal
import subprocess
import sys

from tests import ROOT

COMMAND = [sys.executable, ROOT / "examples" / "embedding_server.py", "--port", "0"]


def environment(**settings):
    ours = ("EMBED_", "GENERATE_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    own = {"PYTHONPATH": os.pathsep.join(sys.path), "FASTAPI_OTEL_AUTO_CONFIGURE": "false"}
    return kept | own | {"HF_HUB_DISABLE_TELEMETRY": "1"} | settings


def wait_for(process, pattern):
    """Read the log up to a line that matches."""
    log = ""
    while not (found := re.search(pattern, log)):
        line = process.stderr.readline()
        assert line, log
        log += line
    assert "Traceback" not in log, log
    return found


@contextlib.contextmanager
def serving(*arguments, **settings):
    """Yield the port and the process. Ctrl-C then ends it, and its log must have no traceback."""
    command, env = [*COMMAND, *arguments], environment(**settings)
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield int(wait_for(process, r"running on http://127\.0\.0\.1:(\d+)")[1]), process
            expected = process.returncode or 0
            process.send_signal(signal.SIGINT)
            process.wait(30)
            log = process.stderr.read()
        finally:
            process.kill()
    assert "Traceback" not in log, log
    assert process.returncode == expected
