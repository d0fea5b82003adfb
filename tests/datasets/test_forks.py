"""A child that is forked while a loader's threads are in the middle of a read."""

import subprocess
import sys

from tests import ROOT

_SCRIPT = """
import gc, gzip, os, pickle, signal, sys, threading
import h5py, numpy as np
import asyncloader as al
from asyncloader.datasets._formats import spool
from asyncloader.datasets._formats.hdf5 import file as h5
from tests.datasets.blocks.blocked import Blocked

parent, ROWS = os.getpid(), list(range(12))

def pause(*_):
    if os.getpid() == parent and threading.current_thread() is not threading.main_thread():
        inside.set()
        forked.wait()

def epoch(dataset):
    with al.DataLoader(dataset, 4) as loader:
        return np.concatenate(list(loader)).tolist()

def indexed():
    class Unsafe:
        def __len__(self):
            return 12
        def __getitem__(self, index):
            return pause() or index
    return Unsafe()

def stream():
    class Unsafe:
        def __iter__(self):
            return (pause() or row for row in ROWS)
    return Unsafe()

def chunks():
    class Unsafe:
        def __len__(self):
            return 1
        def read_chunk(self, index):
            return pause() or ROWS
    return al.datasets.ChunkDataset(Unsafe())

def blocks():
    dataset = Blocked([6, 6])
    dataset.decoder.before = pause
    return dataset

def hdf5():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=ROWS, compression="lzf")
    def check_unchanged(file):
        if threading.current_thread() is not threading.main_thread() or os.getpid() != parent:
            with h5._collector.paused():  # as for a URL
                pause()
    h5.check_unchanged = check_unchanged
    return al.datasets.HDF5Dataset("a.h5")

def temporary_copy():
    with h5py.File("b.h5", "w") as file:
        file["x"] = ROWS
    with open("b.h5", "rb") as plain, gzip.open("b.h5.gz", "wb") as packed:
        packed.write(plain.read())
    pieces = spool.DecompressedFile._pieces
    spool.DecompressedFile._pieces = lambda self: (pause() or piece for piece in pieces(self))
    return pickle.loads(pickle.dumps(al.datasets.HDF5Dataset("b.h5.gz")))

os.chdir(sys.argv[1])
for name in sys.argv[2:]:
    inside, forked, rows = threading.Event(), threading.Event(), []
    dataset = globals()[name]()
    consumer = threading.Thread(target=lambda: rows.extend(epoch(dataset)))
    consumer.start()
    inside.wait()
    if os.fork() == 0:
        signal.alarm(20)
        os._exit(not (epoch(dataset) == ROWS and gc.isenabled()))
    status = os.wait()[1]
    forked.set()
    consumer.join()
    print(name, status, rows == ROWS)
"""
KINDS = ["indexed", "stream", "chunks", "blocks", "temporary_copy", "hdf5"]


def test_the_child_reads_the_dataset_and_so_does_the_parent(tmp_path):
    command = [sys.executable, "-c", _SCRIPT, tmp_path, *KINDS]
    printed = subprocess.check_output(command, text=True, cwd=ROOT, timeout=100)
    assert printed.splitlines() == [f"{kind} 0 True" for kind in KINDS]
