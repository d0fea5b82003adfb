"""Jobs of several ranks on loopback, which leave no process behind."""

import contextlib
import os
import socket
import subprocess
import sys

import psutil

from tests import ROOT


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *arguments):
    rendezvous = ["--rdzv-backend=static", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    places = ["--nnodes=1", f"--nproc-per-node={ranks}", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", *rendezvous, *places, *arguments]


def kill(process):
    """SIGKILL for a launcher and its ranks, which torchrun puts in sessions of their own."""
    if process.poll() is not None:
        return
    launcher = psutil.Process(process.pid)
    launcher.suspend()  # so that it starts no more
    ranks = launcher.children(recursive=True)
    for rank in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.kill()
    process.kill()
    process.wait()


@contextlib.contextmanager
def started(arguments):
    """Yield Python, running with `arguments`. Its `stdout` has both streams of every rank."""
    own = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | own | {"MASTER_ADDR": "127.0.0.1"},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            kill(process)


def finished(arguments, status=0):
    """The output of a whole run. It ends only when every rank has let go of the pipe."""
    with started(arguments) as process:
        output = process.stdout.read()
        assert process.wait() == status, output
    return output
