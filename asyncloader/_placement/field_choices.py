"""Choosing each array's dtype, device and backend from the placement options."""

from collections.abc import Sequence
from typing import Any

from asyncloader._placement import backends, shardings, specs
from asyncloader._placement.batch_plan import FieldPlan
from asyncloader._placement.cuda import frameworks
from asyncloader._util import dtypes
from asyncloader._util.dtypes import DType
from asyncloader._util.layout import Field
from asyncloader._util.trees import Structure, field_name
from asyncloader.collate._packed import offset_leaves
from asyncloader.errors import OptionError
from asyncloader.memory import Device
from asyncloader.transforms._affine import Affine
from asyncloader.transforms._normalize import Normalize

CPU = Device("cpu")

# An array's shape and dtype, the backend that it came from, and whether it is a channels-last
# tensor. None for a leaf that is no array.
Origin = tuple[Field, str, bool] | None


def plan_fields(
    options: dict[str, Any],
    normalizers: Sequence[Normalize],
    structure: Structure,
    origins: tuple[Origin, ...],
) -> list[FieldPlan]:
    """Plan each array of such a batch. `options` has the parsed dtype, device and backend."""
    elsewhere = [device for device in specs.values(options["device"]) if device != CPU]
    on_gpu = not all(map(shardings.is_sharding, elsewhere))
    names = [field_name(path) for path in structure.paths()]
    affines: list[list[Affine]] = [[] for _ in origins]
    fields = [origin[0] if origin else None for origin in origins]
    for normalize in normalizers:
        for leaf in normalize._leaves(structure):
            field = fields[leaf]
            affines[leaf].append(affine := normalize._affine(field, names[leaf]))
            fields[leaf] = field and Field(field.shape, affine.dtype)
    chosen_dtypes = _choose_dtypes(options["dtype"], structure, fields, names)
    devices = _per_leaf("device", options["device"], structure, len(fields))
    chosen_backends = _per_leaf("backend", options["backend"], structure, len(fields))
    given = specs.assign("device", options["device"], structure)
    alone = {span.start for _, span, named in given if named}
    whole = offset_leaves(structure) - alone  # Every device of a sharding gets all of these.
    plans = []
    for leaf, (origin, dtype) in enumerate(zip(origins, chosen_dtypes, strict=True)):
        if origin is None or dtype is None:
            continue
        device, backend = devices[leaf] or CPU, chosen_backends[leaf] or origin[1]
        if dtypes.category(dtype) == "other":  # text, dates and records stay as they are
            device, backend = CPU, "numpy"
        elif chosen_backends[leaf] is None and shardings.is_sharding(device):
            backend = "jax"
        elif chosen_backends[leaf] is None and backend == "numpy" and device != CPU:
            backend = "cupy"
        elif backend == "cupy" and device == CPU and on_gpu and options["backend"] == "cupy":
            backend = "numpy"  # one backend for a batch that is partly on the host
        check_pair(backend, device, names[leaf])
        dtype = backends.held_as(backend, dtype, names[leaf])
        sharding = None
        if shardings.is_sharding(device):
            shape = () if leaf in whole else origin[0].shape
            sharding = shardings.for_field(device, shape, names[leaf], named=leaf in alone)
            device = CPU
        elif device != CPU:
            frameworks.check_sees(backend, device.index or 0)
            frameworks.check_holds(backend, dtype, names[leaf])
        source, steps = origin[0], affines[leaf]
        if channels_last := origin[2] and backend == "torch":
            source = Field(dtypes.channels_last(source.shape), source.dtype)
            steps = [affine.channels_last() for affine in steps]
        place = device, backend, channels_last, sharding
        plans.append(FieldPlan(leaf, names[leaf], source, steps, dtype, *place))
        if plans[-1].encoded:
            _check_decodes(plans[-1])
    if elsewhere and all(plan.device == CPU and plan.sharding is None for plan in plans):
        raise OptionError(
            f"device= names a {'GPU' if on_gpu else 'sharding'}, but the batch has no numeric "
            "array to put there. Return arrays or tensors, in tuples, lists, mappings or "
            "dataclasses."
        )
    return plans


def _check_decodes(plan: FieldPlan) -> None:
    if plan.device == CPU:
        raise OptionError(
            f'{plan.name} has decoder="cuda", which needs that field to go to one GPU. '
            'Pass device="cuda", or decoder="cpu".'
        )
    if plan.on_host:
        raise OptionError(
            f'{plan.name} has decoder="cuda", but only the host can convert it to {plan.dtype} '
            'in this way. Use one Normalize or one floating dtype, or pass decoder="cpu".'
        )


def _choose_dtypes(
    spec: Any, structure: Structure, fields: list[Field | None], names: list[str]
) -> list[DType | None]:
    chosen_dtypes = [dtypes.native(field.dtype) if field else None for field in fields]
    kinds = [dtypes.category(field.dtype) if field else "other" for field in fields]
    for leaf in offset_leaves(structure):  # Attention kernels take only int32 there.
        kinds[leaf] = "offsets" if fields[leaf] else "other"
    for dtype, span, named in specs.assign("dtype", spec, structure):
        kind = dtypes.category(dtype)
        chosen = [i for i in span if kinds[i] == kind or (named and kinds[i] != "other")]
        if not chosen:
            held = ", ".join(
                f"{names[i]} is {field.dtype if (field := fields[i]) else 'no array'}" for i in span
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
            chosen_dtypes[i] = dtype
    return chosen_dtypes


def _per_leaf(option: str, spec: Any, structure: Structure, count: int) -> list[Any]:
    values: list[Any] = [None] * count
    for value, span, _ in specs.assign(option, spec, structure):
        values[span.start : span.stop] = [value] * len(span)
    return values


def check_pair(backend: str, device: Any, name: str) -> None:
    if backend != "jax" and shardings.is_sharding(device):
        raise OptionError(f'A sharding gives JAX arrays, but {name} has backend="{backend}".')
    if backend == "cupy" and device == CPU:
        raise OptionError(f'backend="cupy" needs a GPU, but {name} stays on the CPU. Set device=.')
    if backend == "numpy" and device != CPU:
        raise OptionError(
            f'backend="numpy" holds host arrays, but {name} goes to {device}. '
            'Choose "cupy", "torch" or "jax".'
        )
