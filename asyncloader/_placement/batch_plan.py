"""How to assemble, convert and place one kind of batch, worked out once for all such batches."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncloader._codecs.images.encoded import images_in
from asyncloader._kernels.gather import Kernel, cast_kernel, take
from asyncloader._placement import backends, shardings
from asyncloader._placement.cuda.image_copy import EncodedField, ImageCopy
from asyncloader._placement.cuda.kernels import Conversion
from asyncloader._placement.cuda.slab_copy import SlabCopy
from asyncloader._util import dtypes
from asyncloader._util.dtypes import Array, DType
from asyncloader._util.layout import SHARED_BELOW, Field, SlabLayout, pack
from asyncloader._util.subclasses import Subclass
from asyncloader._util.trees import Structure
from asyncloader.memory import Device, MemoryResource
from asyncloader.memory._lease import SlabRing, is_leased, lease
from asyncloader.transforms._affine import Affine

_NO_SLABS: Mapping[SlabCopy, Array] = {}


@dataclass
class FieldPlan:
    """How one array of a batch is converted, and where it goes."""

    leaf: int
    name: str
    source: Field
    affines: list[Affine]
    dtype: DType  # as delivered
    device: Device
    backend: str
    channels_last: bool  # whether `source` is a tensor's, with axis 1 moved to the end
    sharding: Any = None  # where JAX puts the array, after it was assembled on the CPU

    def __post_init__(self) -> None:
        before = self.affines[-1].dtype if self.affines else self.source.dtype
        self._checked = dtypes.can_overflow(before, self.dtype)
        self.encoded = isinstance(self.source, EncodedField)
        changes = self.encoded or bool(self.affines) or self.dtype != self.source.dtype
        self.on_device: Conversion | None = None
        if changes and self.device.type == "cuda" and not self._checked and len(self.affines) < 2:
            self.on_device = _conversion(self.source, self.affines, self.dtype)
        self.on_host = changes and self.on_device is None
        self.host_field = self.source if self.on_device else Field(self.source.shape, self.dtype)
        self.kernel: Kernel | None = None
        if self.on_host and not self._checked and len(self.affines) < 2:
            cast = cast_kernel(self.source.dtype, self.dtype)
            self.kernel = self.affines[0].kernel(self.dtype) if self.affines else cast

    def convert(self, source: Array, out: Array) -> None:
        """Write `source` into its host slab, converting it unless the GPU will."""
        if self.kernel and self.kernel(source, None, out):
            return
        if self.on_host:
            for affine in self.affines:
                if affine is self.affines[-1] and not self._checked:
                    affine.apply(source, out)
                    return
                affine.apply(source, source := np.empty(source.shape, affine.dtype))
            if self._checked:
                dtypes.check_fits(source, self.dtype, self.name, self._advice())
        np.copyto(out, source, casting="unsafe")

    def gather(self, array: Array, rows: Array, out: Array) -> None:
        """`convert(array[rows], out)`, in one pass if there is a kernel for it."""
        if not self.on_host:
            take(array, rows, out)
        elif not (self.kernel and self.kernel(array, rows, out)):
            take(array, rows, stored := np.empty(self.source.shape, self.source.dtype))
            self.convert(stored, out)

    def wrapper(self) -> Callable[[Array], Any] | None:
        """What makes the delivered array from one on the CPU. None if that is delivered itself."""
        if self.sharding is None:
            return backends.on_host(self.backend)
        return functools.partial(shardings.put, self.sharding)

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
    """A batch in host slabs. A slab is one allocation, which may hold several arrays."""

    __slots__ = ("leaves", "plan", "rows", "shells", "slabs", "subclasses")

    def __init__(self, plan: "BatchPlan", leaves: list[Any], slabs: list[Array]) -> None:
        self.plan = plan
        self.leaves = leaves
        self.slabs = slabs  # one for each of the plan's `slab_copies`
        self.rows: int | None = None  # how many to deliver, if bad ones were left out late
        self.shells: list[Any] | None = None  # the containers of a batch that user code made
        self.subclasses: list[tuple[int, Subclass]] = []  # by leaf


class BatchPlan:
    """Fields that stay on the CPU are put in `host`, and those bound for a GPU in `pinned`."""

    def __init__(
        self,
        structure: Structure,
        field_plans: Sequence[FieldPlan],
        host: MemoryResource,
        pinned: MemoryResource | None,
        scratch: MemoryResource,
    ) -> None:
        self.structure = structure
        self._encoded = [plan for plan in field_plans if plan.encoded]  # they need no host slab
        self.field_plans = field_plans = [plan for plan in field_plans if not plan.encoded]
        self.count = len(structure.paths())
        self._scratch = scratch
        self._host = host
        self._pinned = pinned
        self._converted = [plan for plan in field_plans if plan.on_host]
        self._on_cpu = on_cpu = [plan for plan in field_plans if plan.device.type == "cpu"]
        self._layouts = pack([(plan.leaf, plan.host_field) for plan in on_cpu])
        self._wrappers: list[tuple[int, Callable[[Array], Any]]] = [
            (plan.leaf, wrap) for plan in on_cpu if (wrap := plan.wrapper())
        ]
        self._channels_last = [plan.leaf for plan in field_plans if plan.channels_last]
        self.slab_copies = _slab_copies([p for p in field_plans if p.device.type == "cuda"])

    def allocate(
        self,
        leaves: list[Any],
        layouts: list[SlabLayout] | None = None,
        filled: Mapping[SlabCopy, Array] = _NO_SLABS,
    ) -> HostBatch:
        """Lease the slabs. `leaves` supplies the leaves that are not arrays, and is not changed."""
        leaves = leaves.copy()
        for layout in self._layouts if layouts is None else layouts:
            slab = lease(self._host, layout.nbytes)
            for leaf, field, offset in layout.members:
                leaves[leaf] = np.ndarray(field.shape, field.dtype, slab, offset)
        slabs = []
        for slab_copy in self.slab_copies:
            assert self._pinned is not None
            nbytes = slab_copy.nbytes
            slab = filled[slab_copy] if slab_copy in filled else lease(self._pinned, nbytes)
            slabs.append(slab)
            slab_copy.write_constants(slab)
            for leaf, field, offset in slab_copy.members:
                leaves[leaf] = np.ndarray(field.shape, field.dtype, slab, offset)
        return HostBatch(self, leaves, slabs)

    def inputs(self, batch: HostBatch) -> list[Any]:
        """Where to write each unconverted field: its slab, or scratch if it needs converting."""
        inputs = batch.leaves.copy()
        for plan in self._converted:
            inputs[plan.leaf] = empty(self._scratch, plan.source)
        return inputs

    def convert(self, inputs: list[Any], batch: HostBatch) -> None:
        """Convert what was written to the scratch arrays of `inputs` into the slabs."""
        for plan in self._converted:
            plan.convert(inputs[plan.leaf], batch.leaves[plan.leaf])

    def adopt(self, leaves: list[Any], ours: Mapping[int, Array] | None = None) -> HostBatch:
        """Copy arrays that user code made into slabs, since it may reuse its buffers.

        Passing `ours` says that nothing else holds the arrays, so they may be kept. It maps
        addresses to the pinned slabs that they lie in.
        """
        for leaf in self._channels_last:
            leaves[leaf] = np.moveaxis(leaves[leaf], 1, -1)
        kept = {
            plan.leaf
            for plan in self._on_cpu
            if not plan.on_host
            and (ours is not None or is_leased(leaves[plan.leaf], self._host))
            and leaves[plan.leaf].flags.carray
        }
        others = [(plan.leaf, plan.host_field) for plan in self._on_cpu if plan.leaf not in kept]
        filled = self._in_place(leaves, ours) if ours else {}
        batch = self.allocate(leaves, pack(others) if kept else None, filled)
        kept.update(slab_copy.members[0][0] for slab_copy in filled)
        for plan in self.field_plans:
            if plan.leaf not in kept:
                plan.convert(leaves[plan.leaf], batch.leaves[plan.leaf])
        return batch

    def _in_place(self, leaves: list[Any], pinned: Mapping[int, Array]) -> dict[SlabCopy, Array]:
        """Find the copies whose only field already lies in a pinned slab of its own."""
        converted = {plan.leaf for plan in self._converted}
        filled = {}
        for slab_copy in self.slab_copies:
            leaf, field, _ = slab_copy.members[0]
            if field.nbytes >= SHARED_BELOW and leaf not in converted and leaves[leaf].flags.carray:
                slab = pinned.get(leaves[leaf].ctypes.data)
                if slab is not None and len(slab) >= slab_copy.nbytes:
                    filled[slab_copy] = slab[: slab_copy.nbytes]
        return filled

    def image_copies(self, batch: HostBatch) -> list[ImageCopy]:
        """The work of decoding each field of encoded images."""
        return [
            ImageCopy(
                plan.leaf,
                images_in(batch.leaves[plan.leaf]),
                plan.source.shape,
                plan.on_device,
                plan.device.index or 0,
                plan.backend,
            )
            for plan in self._encoded
            if plan.on_device
        ]

    def finisher(self) -> Callable[[list[Any]], Any]:
        """A function that converts and wraps CPU fields that lie in our slabs, for one thread."""
        work = [
            (p.leaf, p.convert, SlabRing(self._host, p.host_field).take) for p in self._converted
        ]
        wrappers, build = self._wrappers, self.structure.builder()

        def finish(leaves: list[Any]) -> Any:
            for leaf, convert, allocate in work:
                convert(leaves[leaf], out := allocate())
                leaves[leaf] = out
            for leaf, wrap in wrappers:
                leaves[leaf] = wrap(leaves[leaf])
            return build(leaves)

        return finish

    def finish(self, batch: HostBatch) -> Any:
        """Build the batch, once every slab has been copied to its GPU."""
        leaves = batch.leaves
        if batch.rows is not None:
            leaves = [leaf[: batch.rows] for leaf in leaves]
        for leaf, wrap in self._wrappers:
            leaves[leaf] = wrap(leaves[leaf])
        for leaf in self._channels_last:
            leaves[leaf] = dtypes.channels_first(leaves[leaf])
        for leaf, subclass in batch.subclasses:
            leaves[leaf] = subclass.wrap(leaves[leaf])
        return self.structure.build(leaves, batch.shells)


def empty(resource: MemoryResource, field: Field) -> Array:
    """An array with a slab to itself."""
    return np.ndarray(field.shape, field.dtype, lease(resource, field.nbytes))


def _slab_copies(field_plans: list[FieldPlan]) -> list[SlabCopy]:
    groups: dict[tuple[Device, str, bool], dict[int, FieldPlan]] = {}
    for plan in field_plans:
        groups.setdefault((plan.device, plan.backend, not plan.on_device), {})[plan.leaf] = plan
    return [
        SlabCopy(
            layout,
            device.index or 0,
            backend,
            {leaf: c for leaf, _, _ in layout.members if (c := group[leaf].on_device)},
        )
        for (device, backend, _), group in groups.items()
        for layout in pack([(leaf, plan.host_field) for leaf, plan in group.items()])
    ]
