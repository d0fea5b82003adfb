"""A memory resource of your own: write it, check it, and plug it into a loader.

Each slab here is a mapping of its own, so the system gets it back the moment it is returned.

    python examples/custom_memory.py
"""

import asyncio
import mmap

import numpy as np

import asyncloader as al


class MappedMemory(al.memory.MemoryResource):
    device = al.memory.Device("cpu")
    host_accessible = True
    device_accessible = False

    def allocate(self, nbytes, *, alignment=256, stream=None):
        try:
            block = np.frombuffer(mmap.mmap(-1, nbytes + alignment), np.uint8)
        except OSError as error:
            raise al.OutOfMemory(f"Cannot map {nbytes:,} bytes.") from error
        start = block.ctypes.data
        return al.memory.Buffer(start + -start % alignment, nbytes, owner=block)

    def deallocate(self, buffer, *, stream=None):
        buffer.owner = None  # the last reference to the mapping


async def main():
    al.testing.check_memory_resource(MappedMemory())
    print("MappedMemory keeps the contract.")

    # Tracked inside Pooled counts the mappings that are really made.
    mappings = al.memory.Tracked(MappedMemory())
    rows = np.ones((6400, 256), np.float32)
    total = 0
    async with al.DataLoader(rows, 64, memory=al.memory.Pooled(mappings)) as loader:
        async for batch in loader:
            total += int(batch.sum())
    print(
        f"{len(loader)} batches, summing to {total:,}, took {mappings.stats.allocations} mappings."
    )


if __name__ == "__main__":
    asyncio.run(main())
