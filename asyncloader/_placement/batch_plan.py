"""The way of one kind of batch from its samples to the consumer, worked out once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncloader._kernels.affine import Affine
from asyncloader._placement import backends
from asyncloader._placement.cuda.kernels import Conversion
from asyncloader._placement.cuda.slab_copy import SlabCopy
from asyncloader._util import dtypes
from asyncloader._util.dtypes import Array, DType
from asyncloader._util.layout import SHARED_BELOW, Field, SlabLayout, pack
from asyncloader._util.trees import Structure
from asyncloader.memory import Device, MemoryResource
from asyncloader.memory._lease import SlabRing, is_leased, lease

_NONE: Mapping[SlabCopy, Array] = {}


@dataclass
class FieldPlan:
    """What happens to one array."""

    leaf: int
    name: str
    source: Field
    affines: list[Affine]
    dtype: DType  # as delivered
    device: Device
    backend: str

    def __post_init__(self) -> None:
        before = self.affines[-1].dtype if self.affines else self.source.dtype
        self._checked = dtypes.can_overflow(before, self.dtype)
        changes = bool(self.affines) or self.dtype != self.source.dtype
        self.on_device: Conversion | None = None
        if changes and self.device.type == "cuda" and not self._checked and len(self.affines) < 2:
            self.on_device = _conversion(self.source, self.affines, self.dtype)
        self.on_host = changes and self.on_device is None
        self.staged = self.source if self.on_device else Field(self.source.shape, self.dtype)

    def convert(self, source: Array, out: Array) -> None:
        """Write the values as the host slab holds them."""
        if self.on_host:
            for affine in self.affines:
                if affine is self.affines[-1] and not self._checked:
                    affine.apply(source, out)
                    return
                affine.apply(source, source := np.empty(source.shape, affine.dtype))
            if self._checked:
                dtypes.check_fits(source, self.dtype, self.name, self._advice())
        np.copyto(out, source, casting="unsafe")

    def writer(self) -> Callable[[Array, Array], None] | None:
        """`convert` with its decisions made. None if it is a plain assignment."""
        if self._checked or len(self.affines) > 1:
            return self.convert
        return self.affines[0].apply if self.affines else None

    def _advice(self) -> str:
        if self.backend == "jax" and self.dtype.itemsize == 4:
            return 'JAX holds 64 bits only after jax.config.update("jax_enable_x64", True).'
        return "Choose a wider dtype for it."


def _conversion(source: Field, affines: list[Affine], dtype: DType) -> Conversion | None:
    if not affines:
        return Conversion.cast(source.dtype, dtype)
    (a,) = affines
    return Conversion.affine(source.dtype, a.dtype, dtype, a.shift, a.scale, a.inner)


class HostBatch:
    """A batch in host slabs. `leaves` has None for an array that is yet to be given a place."""

    __slots__ = ("leaves", "plan", "shells", "slabs")

    def __init__(self, plan: "BatchPlan", leaves: list[Any], slabs: list[Array]) -> None:
        self.plan = plan
        self.leaves = leaves
        self.slabs = slabs  # one for each of the route's parcels
        self.shells: list[Any] | None = None  # the branches of a batch that user code made


class BatchPlan:
    """`host` and `pinned` serve fields that stay on the host and that go to a GPU."""

    def __init__(
        self,
        structure: Structure,
        moves: Sequence[FieldPlan],
        host: MemoryResource,
        pinned: MemoryResource | None,
        scratch: MemoryResource,
    ) -> None:
        self.structure = structure
        self.moves = moves
        self.count = len(structure.paths())
        self._scratch = scratch
        self._host = host
        self._pinned = pinned
        self._converted = [move for move in moves if move.on_host]
        staying = [move for move in moves if move.device.type == "cpu"]
        self._staying = staying
        self._layouts = pack([(move.leaf, move.staged) for move in staying])
        self._wraps: list[tuple[int, Callable[[Array], Any]]] = [
            (move.leaf, wrap) for move in staying if (wrap := backends.on_host(move.backend))
        ]
        self.slab_copies = _slab_copies([move for move in moves if move.device.type == "cuda"])

    def allocate(
        self,
        leaves: list[Any],
        layouts: list[SlabLayout] | None = None,
        filled: Mapping[SlabCopy, Array] = _NONE,
    ) -> HostBatch:
        """Lease the slabs. `leaves` holds those that are no arrays, and is not changed."""
        leaves = leaves.copy()
        for layout in self._layouts if layouts is None else layouts:
            slab = lease(self._host, layout.nbytes)
            for leaf, field, offset in layout.members:
                leaves[leaf] = np.ndarray(field.shape, field.dtype, slab, offset)
        slabs = []
        for slab_copy in self.slab_copies:
            assert self._pinned is not None
            slab = (
                filled[slab_copy] if slab_copy in filled else lease(self._pinned, slab_copy.nbytes)
            )
            slabs.append(slab)
            slab_copy.write_constants(slab)
            for leaf, field, offset in slab_copy.members:
                leaves[leaf] = np.ndarray(field.shape, field.dtype, slab, offset)
        return HostBatch(self, leaves, slabs)

    def inputs(self, staged: HostBatch) -> list[Any]:
        """Where to write each field as it is stored: its slab, or scratch if it is converted."""
        inputs = staged.leaves.copy()
        for move in self._converted:
            inputs[move.leaf] = empty(self._scratch, move.source)
        return inputs

    def convert(self, inputs: list[Any], staged: HostBatch) -> None:
        """Finish what was written to `inputs`."""
        for move in self._converted:
            move.convert(inputs[move.leaf], staged.leaves[move.leaf])

    def adopt(self, leaves: list[Any], ours: Mapping[int, Array] | None = None) -> HostBatch:
        """Stage arrays that user code made. They are copied, since it may reuse its buffers.

        `ours` says that nobody else has them, and gives the pinned slabs under them by address.
        """
        kept = {
            move.leaf
            for move in self._staying
            if not move.on_host
            and (ours is not None or is_leased(leaves[move.leaf], self._host))
            and leaves[move.leaf].flags.carray
        }
        others = [(move.leaf, move.staged) for move in self._staying if move.leaf not in kept]
        filled = self._in_place(leaves, ours) if ours else {}
        staged = self.allocate(leaves, pack(others) if kept else None, filled)
        kept.update(slab_copy.members[0][0] for slab_copy in filled)
        for move in self.moves:
            if move.leaf not in kept:
                move.convert(leaves[move.leaf], staged.leaves[move.leaf])
        return staged

    def _in_place(self, leaves: list[Any], pinned: Mapping[int, Array]) -> dict[SlabCopy, Array]:
        """The parcels whose one field lies in a pinned slab of its own already."""
        converted = {move.leaf for move in self._converted}
        filled = {}
        for slab_copy in self.slab_copies:
            leaf, field, _ = slab_copy.members[0]
            if field.nbytes >= SHARED_BELOW and leaf not in converted:
                slab = pinned.get(leaves[leaf].ctypes.data)
                if slab is not None and len(slab) >= slab_copy.nbytes:
                    filled[slab_copy] = slab[: slab_copy.nbytes]
        return filled

    def finisher(self) -> Callable[[list[Any]], Any]:
        """Makes batches, on one thread, of arrays that lie in our slabs and stay on the host."""
        work = [(m.leaf, m.writer(), SlabRing(self._host, m.staged).take) for m in self._converted]
        wraps, build = self._wraps, self.structure.builder()

        def finish(leaves: list[Any]) -> Any:
            for leaf, write, take in work:
                source = leaves[leaf]
                leaves[leaf] = out = take()
                if write is None:
                    out[...] = source
                else:
                    write(source, out)
            for leaf, wrap in wraps:
                leaves[leaf] = wrap(leaves[leaf])
            return build(leaves)

        return finish

    def finish(self, staged: HostBatch) -> Any:
        """The batch, once every parcel has been shipped."""
        leaves = staged.leaves
        for leaf, wrap in self._wraps:
            leaves[leaf] = wrap(leaves[leaf])
        return self.structure.build(leaves, staged.shells)


def empty(resource: MemoryResource, field: Field) -> Array:
    """An array with a slab to itself."""
    return np.ndarray(field.shape, field.dtype, lease(resource, field.nbytes))


def _slab_copies(moves: list[FieldPlan]) -> list[SlabCopy]:
    groups: dict[tuple[Device, str, bool], dict[int, FieldPlan]] = {}
    for move in moves:
        groups.setdefault((move.device, move.backend, not move.on_device), {})[move.leaf] = move
    return [
        SlabCopy(
            layout,
            device.index or 0,
            backend,
            {leaf: c for leaf, _, _ in layout.members if (c := group[leaf].on_device)},
        )
        for (device, backend, _), group in groups.items()
        for layout in pack([(leaf, move.staged) for leaf, move in group.items()])
    ]
