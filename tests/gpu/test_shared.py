"""Shared memory, pinned in place, on a real card."""

import os
import subprocess
import sys

import numpy as np
import pytest

import asyncloader as al
from asyncloader.memory import Pooled, SharedMemory
from tests.placement.cuda.contract import each_its_own, numbered, on_gpu

each_adaptor = pytest.mark.parametrize("adaptor", [lambda r: r, Pooled], ids=["bare", "pooled"])


@each_adaptor
def test_it_keeps_the_contract(adaptor):
    al.testing.check_memory_resource(adaptor(SharedMemory(pinned=True)))


@each_adaptor
def test_batches_reach_the_gpu_through_it(gpu, adaptor):
    loader = on_gpu(gpu, numbered(20), memory=adaptor(SharedMemory(pinned=True)))
    with loader:
        assert [np.unique(gpu.read(batch)).tolist() for batch in loader] == each_its_own(20)


def test_a_buffer_is_pinned_until_it_goes_back():
    from cupy.cuda.pinned_memory import is_memory_pinned

    shared = SharedMemory(pinned=True)
    first, second = shared.allocate(5000), shared.allocate(5000)
    assert is_memory_pinned(first.ptr) and is_memory_pinned(first.ptr + 4999)
    shared.deallocate(first)
    assert not is_memory_pinned(first.ptr) and is_memory_pinned(second.ptr)
    shared.deallocate(second)


def test_the_gpu_reads_what_another_process_wrote_also_in_a_reused_place():
    import cupy

    script = """if True:
        import mmap, sys
        descriptor, start, count, mark = map(int, sys.argv[1:])
        mmap.mmap(descriptor, 0)[start : start + count] = bytes([mark]) * count
    """
    shared, count = SharedMemory(pinned=True), 3 << 20
    shared._hold()
    descriptor, target = shared._descriptor(), cupy.zeros(count, np.uint8)
    runtime = cupy.cuda.runtime
    for mark in (1, 2):
        buffer = shared.allocate(count)
        arguments = map(str, (descriptor, shared._offset(buffer.ptr), count, mark))
        subprocess.run(
            [sys.executable, "-c", script, *arguments], pass_fds=[descriptor], check=True
        )
        runtime.memcpy(target.data.ptr, buffer.ptr, count, runtime.memcpyDefault)
        assert (target.get() == mark).all()
        shared.deallocate(buffer)
    os.close(descriptor)
