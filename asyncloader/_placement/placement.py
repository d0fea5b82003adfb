"""One loader's dtype, device, backend and memory options, and the batch plans that they give."""

import copy
import math
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asyncloader._codecs.images.encoded import images_in
from asyncloader._kernels import gather
from asyncloader._placement import backends, copies, encoded_images, shardings, specs
from asyncloader._placement.batch_plan import BatchPlan, HostBatch, empty
from asyncloader._placement.cuda import frameworks
from asyncloader._placement.cuda.copy_stream import CopyStream
from asyncloader._placement.field_choices import CPU, Origin, check_pair, plan_fields
from asyncloader._util import buffers, dtypes, subclasses, trees
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader._util.trees import Structure, field_name
from asyncloader.collate._stacking import Column, Columns, build
from asyncloader.errors import OptionError, OptionTypeError
from asyncloader.memory import HostMemory, MemoryResource, PinnedMemory, Pooled
from asyncloader.memory._resolve import resolve_device
from asyncloader.transforms._normalize import Normalize

_MAX_PLANS = 512


def _parse_device(given: Any) -> Any:
    if type(given).__name__ in ("Mesh", "PartitionSpec", "P"):
        raise OptionTypeError(f"device takes a NamedSharding(mesh, spec), not only {given!r}.")
    return shardings.checked(given) if shardings.is_sharding(given) else resolve_device(given)


def gpu_names(gpus: list[int]) -> str:
    return ", ".join(f"cuda:{index}" for index in gpus)


class Placement:
    def __init__(
        self,
        *,
        dtype: Any = None,
        device: Any = None,
        backend: Any = None,
        memory: MemoryResource | None = None,
        device_memory: MemoryResource | None = None,
    ) -> None:
        self.dtype = specs.parse(dtype, dtypes.parse)
        self.backend = specs.parse(backend, specs.parse_backend)
        self.device = specs.parse(device, _parse_device)
        devices = specs.values(self.device)
        self.shardings = list(filter(shardings.is_sharding, devices))
        self.row_multiple = math.lcm(*map(shardings.parts_of_rows, self.shardings))
        self.gpus = sorted({d.index for d in devices if d not in (CPU, *self.shardings)})
        self._options = {"dtype": self.dtype, "device": self.device, "backend": self.backend}
        self.has_options = bool(specs.values(self._options))
        self.backends = set(specs.values(self.backend))
        self._check(memory, device_memory)
        if self.shardings:
            self.backends.add("jax")
        self.normalizers: Sequence[Normalize] = ()
        self.scratch = Pooled(HostMemory())
        self.host = self.scratch if memory is None else memory
        self.pinned: MemoryResource | None = None
        if self.gpus:
            self.pinned = Pooled(PinnedMemory(self.gpus[0])) if memory is None else memory
        self.copy_streams = {index: CopyStream(index, device_memory) for index in self.gpus}
        # A resource of the user's may run out, so batches must ask for it in their order.
        self.host_is_bounded = memory is not None
        self.device_is_bounded = device_memory is not None
        self._plans: dict[tuple[Structure, tuple[Origin, ...]], BatchPlan] = {}
        self._jax_x64 = False
        self.decodes = True  # whether encoded images end here. A worker passes them on.
        self._decoded = Counter[str]()
        self._counting = threading.Lock()

    def _check(self, memory: Any, device_memory: Any) -> None:
        for name, resource in (("memory", memory), ("device_memory", device_memory)):
            if resource is not None and not isinstance(resource, MemoryResource):
                raise OptionTypeError(
                    f"{name} must be an instance of al.memory.MemoryResource, not {resource!r}."
                )
        if memory is not None and not memory.host_accessible:
            raise OptionError(
                f"Batches are assembled in memory=, but the host cannot write to {memory!r}. "
                "Pass it as device_memory=."
            )
        if device_memory is not None and self.shardings and not self.gpus:
            raise OptionError("JAX allocates the arrays of a sharding. Leave device_memory= out.")
        if device_memory is not None:
            place = device_memory.device
            if not device_memory.device_accessible or place.type != "cuda":
                raise OptionError(
                    f"device_memory must lie on a GPU, but {device_memory!r} is host memory. "
                    "Pass it as memory=."
                )
            if not self.gpus or (place.index is not None and self.gpus != [place.index]):
                wanted = gpu_names(self.gpus) or "the CPU"
                raise OptionError(
                    f"device_memory lies on {place}, but the batches go to {wanted}. "
                    f'Pass device="{place}".'
                )
        if isinstance(self.backend, str) and not isinstance(self.device, tuple | dict):
            check_pair(self.backend, self.device or CPU, "the batch")
        elif isinstance(self.backend, str) and self.shardings:
            check_pair(self.backend, self.shardings[0], "the batch")
        for index in self.gpus:
            for backend in self.backends - {"numpy"}:
                frameworks.check_sees(backend, index)

    def with_normalizers(self, normalizers: Sequence[Normalize]) -> "Placement":
        """The same placement, which first applies these transforms."""
        other = copy.copy(self)
        other.normalizers, other._plans = normalizers, {}
        return other

    def check_rows(self, rows: int, batch: str, advice: str) -> None:
        """Refuse beforehand a batch of this many rows, if a sharding could not split it."""
        if rows % (parts := self.row_multiple):
            raise OptionError(
                f"device= splits the rows of a batch into {parts} equal parts, but {batch}. "
                + advice
            )

    def refresh(self) -> None:
        """Drop the plans if JAX's precision has changed. Call it before each epoch."""
        if (x64 := backends.jax_x64_enabled()) != self._jax_x64:
            self._jax_x64 = x64
            self._plans.clear()

    def release(self) -> list[threading.Thread]:
        """Free idle memory. Anything that waits for a GPU runs on the thread that is returned."""
        self.scratch.release()
        if not any(copy_stream.open for copy_stream in self.copy_streams.values()):
            return []
        thread = threading.Thread(target=self.abandon, name="asyncloader.release", daemon=True)
        thread.start()
        return [thread]

    def abandon(self) -> None:
        """Close the copy streams. After this, a batch on a GPU frees its own memory."""
        for copy_stream in self.copy_streams.values():
            copy_stream.close()
        if not self.host_is_bounded and isinstance(self.pinned, Pooled):
            self.pinned.release()

    def batch_plan(self, structure: Structure, origins: tuple[Origin, ...]) -> BatchPlan:
        plan = self._plans.get((structure, origins))
        if plan is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            fields = plan_fields(self._options, self.normalizers, structure, origins)
            plan = BatchPlan(structure, fields, self.host, self.pinned, self.scratch)
            self._plans[structure, origins] = plan
        return plan

    def kernel(self) -> str:
        """What has gathered and converted the batches so far."""
        plans = [field for plan in list(self._plans.values()) for field in plan.field_plans]
        others = dict.fromkeys(plan.name for plan in plans if plan.on_host and not plan.kernel)
        if not gather.native:
            return "NumPy"
        name = f"native ({gather.native.INSTRUCTIONS})"
        return f"{name}, and NumPy to convert {', '.join(others)}" if others else name

    def count_decoded(self, reasons: list[str]) -> None:
        with self._counting:
            self._decoded.update(reasons)

    def decoded(self) -> tuple[int, dict[str, int]]:
        """How many encoded images the GPU has decoded, and the CPU for each reason."""
        with self._counting:
            counts = dict(self._decoded)
        return counts.pop("", 0), counts

    def _encoded(self, leaf: Any, kind: str) -> Origin:
        field = encoded_images.field_of(leaf) if self.decodes else None
        return None if field is None else (field, kind, False)

    def assemble(self, columns: Columns) -> HostBatch:
        """Write collated columns straight into their slabs."""
        structure, leaves = columns
        if self.has_options and any(type(c) is list and dtypes.holds_arrays(c) for c in leaves):
            # The options also reach arrays that were gathered into lists.
            return self.adopt(build(columns, lambda field: empty(self.scratch, field)))
        kind = "torch" if any(isinstance(c, Column) and c.tensor for c in leaves) else "numpy"
        origins = tuple(
            (c.field, kind, False) if isinstance(c, Column) else self._encoded(c, kind)
            for c in leaves
        )
        self._refuse_foreign_arrays(leaves, structure)
        plan = self.batch_plan(structure, origins)
        host_batch = plan.allocate(leaves)
        inputs = plan.inputs(host_batch)
        for field_plan in plan.field_plans:
            column = leaves[field_plan.leaf]
            column.write(inputs[field_plan.leaf])
            if column.subclass:
                host_batch.subclasses.append((field_plan.leaf, column.subclass))
        plan.convert(inputs, host_batch)
        return host_batch

    def adopt(
        self, batch: Any, *, numbers: bool = False, ours: Mapping[int, Array] | None = None
    ) -> HostBatch:
        """Put a batch from user code in slabs. With `numbers`, plain numbers count as arrays.

        `BatchPlan.adopt` describes `ours`.
        """
        shells: list[Any] = []
        leaves, structure = trees.flatten(batch, open_list=dtypes.holds_arrays, shells=shells)
        origins: list[Origin] = [None] * len(leaves)
        classes, others = [], []
        for number, leaf in enumerate(leaves):
            array, kind = self._as_array(leaf, numbers)
            if array is None:
                leaves[number] = buffers.detached(leaf)
                others.append(number)
                continue
            channels_last = kind == "torch" and dtypes.is_channels_last(array)
            origins[number] = Field(array.shape, array.dtype), kind, channels_last
            leaves[number] = array
            if array is not leaf and (subclass := subclasses.of(leaf)):
                classes.append((number, subclass))
        for number in others:
            if images_in(leaves[number]):
                tensors = any(origin and origin[1] == "torch" for origin in origins)
                origins[number] = self._encoded(leaves[number], "torch" if tensors else "numpy")
        self._refuse_foreign_arrays(leaves, structure)
        host_batch = self.batch_plan(structure, tuple(origins)).adopt(leaves, ours)
        host_batch.shells, host_batch.subclasses = shells, classes
        return host_batch

    def _as_array(self, leaf: Any, numbers: bool) -> tuple[Any, str]:
        """Return a leaf as a NumPy array, or None if it is left alone, and name its backend."""
        active = self.has_options or bool(self.normalizers)
        if isinstance(leaf, np.ndarray):
            movable = copies.is_plain_array(leaf) or (
                active and not (leaf.dtype.hasobject or isinstance(leaf, np.ma.MaskedArray))
            )
            return (np.asarray(leaf) if movable else None), "numpy"
        if dtypes.is_tensor(leaf):
            movable = dtypes.is_host_tensor(leaf) if active else copies.is_plain_tensor(leaf)
            return (dtypes.from_tensor(leaf) if movable else None), "torch"
        if active and dtypes.is_jax(leaf):
            return np.asarray(leaf), "jax"
        if active and isinstance(leaf, (np.number, np.bool_, *((int, float) if numbers else ()))):
            array = np.asarray(leaf)  # of objects, for an integer past 64 bits
            return (None if array.dtype.hasobject else array), "numpy"
        return None, ""

    def _refuse_foreign_arrays(self, leaves: list[Any], structure: Structure) -> None:
        if not self.has_options:
            return
        for number, leaf in enumerate(leaves):
            if hasattr(leaf, "__dlpack__") and type(leaf) is not np.ndarray:
                for option, spec in self._options.items():
                    if any(number in span for _, span, _ in specs.assign(option, spec, structure)):
                        raise OptionError(
                            f"{option}= applies to dense, unmasked arrays on the host, but "
                            f"{field_name(structure.paths()[number])} is a "
                            f"{type(leaf).__name__} that is not one. Give None for that field."
                        )
