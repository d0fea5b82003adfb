"""One loader's placement options, and the routes that follow from them."""

import copy
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncloader import _backends, _dtypes, _tree
from asyncloader._cuda import frameworks
from asyncloader._cuda.transfer import Courier
from asyncloader._dtypes import DType
from asyncloader._errors import OptionError, OptionTypeError
from asyncloader._layout import Field
from asyncloader._normalize import Affine, Normalize
from asyncloader._placement import specs
from asyncloader._placement.route import Move, Route, Staged, empty
from asyncloader._stacking import Column, Columns
from asyncloader._tree import Structure, field_name
from asyncloader.memory import Device, HostMemory, MemoryResource, PinnedMemory, Pooled
from asyncloader.memory._lease import is_leased
from asyncloader.memory._resolve import resolve_device

CPU = Device("cpu")
_MAX_ROUTES = 512

# An array as a route sees it: its field, and the backend that it came from. None for the rest.
Origin = tuple[Field, str] | None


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
        self.dtype = specs.parse(dtype, _dtypes.parse)
        self.backend = specs.parse(backend, specs.parse_backend)
        self.device = specs.parse(device, resolve_device)
        self.gpus = sorted({d.index for d in specs.values(self.device) if d.type == "cuda"})
        self.asks = any(specs.values(spec) for spec in (self.dtype, self.device, self.backend))
        self.backends = set(specs.values(self.backend))
        self._check(memory, device_memory)
        self.normalizers: Sequence[Normalize] = ()
        self.scratch = Pooled(HostMemory())
        self.host = memory or self.scratch
        self.pinned = (memory or Pooled(PinnedMemory(self.gpus[0]))) if self.gpus else None
        self.couriers = {index: Courier(index, device_memory) for index in self.gpus}
        # A resource of the user's may run out, so batches must ask for it in their order.
        self.host_is_bounded = memory is not None
        self.device_is_bounded = device_memory is not None
        self._routes: dict[tuple[Structure, tuple[Origin, ...]], Route] = {}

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
        if device_memory is not None:
            place = device_memory.device
            if not device_memory.device_accessible or place.type != "cuda":
                raise OptionError(
                    f"device_memory must lie on a GPU, but {device_memory!r} is host memory. "
                    "Pass it as memory=."
                )
            if not self.gpus or (place.index is not None and self.gpus != [place.index]):
                wanted = ", ".join(f"cuda:{index}" for index in self.gpus) or "the CPU"
                raise OptionError(
                    f"device_memory lies on {place}, but the batches go to {wanted}. "
                    f'Pass device="{place}".'
                )
        if isinstance(self.backend, str) and not isinstance(self.device, tuple | dict):
            _check_pair(self.backend, self.device or CPU, "the batch")
        for index in self.gpus:
            for backend in self.backends - {"numpy"}:
                frameworks.check_sees(backend, index)

    def ending_with(self, normalizers: Sequence[Normalize]) -> "Placement":
        """The same placement, which first applies these transforms."""
        other = copy.copy(self)
        other.normalizers, other._routes = normalizers, {}
        return other

    def release(self) -> list[threading.Thread]:
        """Give back idle memory. What waits for a GPU is done on the thread that is returned."""
        self.scratch.release()
        if not any(courier.open for courier in self.couriers.values()):
            return []
        thread = threading.Thread(target=self.abandon, name="asyncloader.release", daemon=True)
        thread.start()
        return [thread]

    def abandon(self) -> None:
        """From now on a batch on a GPU returns its memory by itself."""
        for courier in self.couriers.values():
            courier.close()
        if not self.host_is_bounded and isinstance(self.pinned, Pooled):
            self.pinned.release()

    def route(self, structure: Structure, origins: tuple[Origin, ...]) -> Route:
        route = self._routes.get((structure, origins))
        if route is None:
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            moves = self._moves(structure, origins)
            route = Route(structure, moves, self.host, self.pinned, self.scratch)
            self._routes[structure, origins] = route
        return route

    def assemble(self, columns: Columns) -> Staged:
        """Write collated columns straight into their slabs."""
        structure, leaves = columns
        kind = "torch" if any(isinstance(c, Column) and c.tensor for c in leaves) else "numpy"
        origins = tuple((c.field, kind) if isinstance(c, Column) else None for c in leaves)
        self._refuse_unreachable(leaves, structure)
        route = self.route(structure, origins)
        staged = route.allocate(leaves)
        inputs = route.inputs(staged)
        for move in route.moves:
            leaves[move.leaf].write(inputs[move.leaf])
        route.convert(inputs, staged)
        return staged

    def adopt(self, batch: Any, *, numbers: bool = False) -> Staged:
        """Stage a batch that user code made. With `numbers`, plain numbers count as arrays."""
        leaves, structure = _tree.flatten(batch, open_list=_dtypes.holds_arrays)
        origins: list[Origin] = []
        for number, leaf in enumerate(leaves):
            array, kind = self._as_array(leaf, numbers)
            origins.append(None if array is None else (Field(array.shape, array.dtype), kind))
            leaves[number] = leaf if array is None else array
        self._refuse_unreachable(leaves, structure)
        return self.route(structure, tuple(origins)).adopt(leaves)

    def secure(self, batch: Any) -> Any:
        """A batch whose host arrays are ours, for when user code runs again before `adopt`."""

        def own(leaf: Any) -> Any:
            array, kind = self._as_array(leaf, False)
            if array is None or kind == "jax" or not array.ndim or is_leased(array, self.scratch):
                return leaf
            out = empty(self.scratch, Field(array.shape, array.dtype))
            np.copyto(out, array)
            return _dtypes.to_tensor(out) if kind == "torch" else out

        leaves, structure = _tree.flatten(batch, open_list=_dtypes.holds_arrays)
        return structure.build(map(own, leaves))

    def _as_array(self, leaf: Any, numbers: bool) -> tuple[Any, str]:
        """A leaf that we place, as a NumPy array with its backend; None for one that we leave."""
        active = self.asks or bool(self.normalizers)
        if isinstance(leaf, np.ndarray):
            plain = type(leaf) in (np.ndarray, np.memmap) and not leaf.dtype.hasobject
            return (np.asarray(leaf) if plain else None), "numpy"
        if _dtypes.is_tensor(leaf):
            plain = type(leaf).__name__ == "Tensor" and not leaf.requires_grad
            movable = _dtypes.is_host_tensor(leaf) and (plain or active)
            return (_dtypes.from_tensor(leaf) if movable else None), "torch"
        if active and _dtypes.is_jax(leaf):
            return np.asarray(leaf), "jax"
        if active and isinstance(leaf, (np.number, np.bool_, *((int, float) if numbers else ()))):
            return np.asarray(leaf), "numpy"
        return None, ""

    def _refuse_unreachable(self, leaves: list[Any], structure: Structure) -> None:
        if not self.asks:
            return
        for number, leaf in enumerate(leaves):
            if hasattr(leaf, "__dlpack__") and type(leaf) is not np.ndarray:
                given = (("dtype", self.dtype), ("device", self.device), ("backend", self.backend))
                for option, spec in given:
                    if any(number in span for _, span, _ in specs.assign(option, spec, structure)):
                        raise OptionError(
                            f"{option}= applies to dense arrays in host memory, but "
                            f"{field_name(structure.paths()[number])} is a "
                            f"{type(leaf).__name__} that is not one. Give None for that field."
                        )

    def _moves(self, structure: Structure, origins: tuple[Origin, ...]) -> list[Move]:
        names = [field_name(path) for path in structure.paths()]
        affines: list[list[Affine]] = [[] for _ in origins]
        fields = [origin[0] if origin else None for origin in origins]
        for normalize in self.normalizers:
            for leaf in normalize._leaves(structure):
                field = fields[leaf]
                affines[leaf].append(affine := normalize._affine(field, names[leaf]))
                fields[leaf] = field and Field(field.shape, affine.dtype)
        dtypes = self._dtypes(structure, fields, names)
        devices = _spread("device", self.device, structure, len(fields))
        backends = _spread("backend", self.backend, structure, len(fields))
        moves = []
        for leaf, (origin, dtype) in enumerate(zip(origins, dtypes, strict=True)):
            if origin is None or dtype is None:
                continue
            device, backend = devices[leaf] or CPU, backends[leaf] or origin[1]
            if _dtypes.category(dtype) == "other":  # text, dates and records stay as they are
                device, backend = CPU, "numpy"
            elif backends[leaf] is None and backend == "numpy" and device != CPU:
                backend = "cupy"
            elif backend == "cupy" and device == CPU and self.gpus and self.backend == "cupy":
                backend = "numpy"  # one backend for a batch that is partly on the host
            _check_pair(backend, device, names[leaf])
            dtype = _backends.held_as(backend, dtype, names[leaf])
            if device != CPU:
                frameworks.check_sees(backend, device.index or 0)
                frameworks.check_holds(backend, dtype, names[leaf])
            moves.append(Move(leaf, names[leaf], origin[0], affines[leaf], dtype, device, backend))
        if self.gpus and all(move.device == CPU for move in moves):
            raise OptionError(
                "device= names a GPU, but the batch has no numeric array to put there. Return "
                "arrays or tensors, in tuples, lists, mappings or dataclasses."
            )
        return moves

    def _dtypes(
        self, structure: Structure, fields: list[Field | None], names: list[str]
    ) -> list[DType | None]:
        dtypes = [_native(field.dtype) if field else None for field in fields]
        kinds = [_dtypes.category(field.dtype) if field else "other" for field in fields]
        for dtype, span, named in specs.assign("dtype", self.dtype, structure):
            kind = _dtypes.category(dtype)
            chosen = [i for i in span if kinds[i] == kind or (named and kinds[i] != "other")]
            if not chosen:
                held = ", ".join(
                    f"{names[i]} is {field.dtype if (field := fields[i]) else 'no array'}"
                    for i in span
                )
                form = specs.example(structure, str(dtype))
                raise OptionError(
                    f"dtype {dtype} applies to no field: {held}."
                    + f" One dtype converts only {kind} fields. Name the field: dtype={form}."
                    * (not named)
                )
            for i in chosen:
                if kinds[i] == "complex" != kind:
                    raise OptionError(f"{names[i]} is complex, and {dtype} would lose a part.")
                dtypes[i] = dtype
        return dtypes


def _native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _spread(option: str, spec: Any, structure: Structure, count: int) -> list[Any]:
    values: list[Any] = [None] * count
    for value, span, _ in specs.assign(option, spec, structure):
        values[span.start : span.stop] = [value] * len(span)
    return values


def _check_pair(backend: str, device: Device, name: str) -> None:
    if backend == "cupy" and device == CPU:
        raise OptionError(f'backend="cupy" needs a GPU, but {name} stays on the CPU. Set device=.')
    if backend == "numpy" and device != CPU:
        raise OptionError(
            f'backend="numpy" holds host arrays, but {name} goes to {device}. '
            'Choose "cupy", "torch" or "jax".'
        )
