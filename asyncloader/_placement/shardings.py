"""A `jax.sharding.Sharding` as a device. JAX moves its fields there from host slabs."""

import math
import sys
from typing import Any

from asyncloader._util.dtypes import Array
from asyncloader.datasets._readers import is_instance
from asyncloader.errors import OptionError


def is_sharding(value: object) -> bool:
    return is_instance(value, "jax.sharding", "Sharding")


def checked(sharding: Any) -> Any:
    """The sharding, if it gives every part of an array a place in this process."""
    jax, spec = sys.modules["jax"], _spec(sharding)
    abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    if abstract or any(axes is jax.sharding.PartitionSpec.UNCONSTRAINED for axes in spec):
        raise OptionError(
            f"device={sharding} does not say where each part lies. Give it a Mesh of real devices, "
            "and a PartitionSpec without UNCONSTRAINED."
        )
    if not sharding.is_fully_addressable:
        raise OptionError(
            "device= is a sharding over the devices of several processes, which is not supported. "
            "Load each process's rows with shard=al.Shard(jax.process_index(), "
            "jax.process_count()), and pass each array to "
            "jax.make_array_from_process_local_data(sharding, array)."
        )
    return sharding


def parts_of_rows(sharding: Any) -> int:
    """Into how many parts it splits the first axis. 1 if that depends on the array."""
    axes = next(iter(_spec(sharding)), None) or ()
    names = axes if isinstance(axes, tuple) else (axes,)
    return math.prod(sharding.mesh.shape[name] for name in names)


def for_field(sharding: Any, shape: tuple[int, ...], name: str, *, named: bool) -> Any:
    """The sharding without the axes that this field lacks. `named`: it serves no other field."""
    spec, rank = _spec(sharding), len(shape)
    if len(spec) > rank:
        if named and any(spec[rank:]):
            raise OptionError(
                f"{name} has shape {shape}, but its sharding's {sharding.spec} needs more axes."
            )
        types = sys.modules["jax.sharding"]
        shorter = types.PartitionSpec(*spec[:rank])
        sharding = types.NamedSharding(sharding.mesh, shorter, memory_kind=sharding.memory_kind)
    if shape and shape[0] % (parts := parts_of_rows(sharding)):
        raise OptionError(
            f"{name} has {shape[0]} rows, which its sharding cannot split into {parts} equal "
            "parts. If this is a short last batch, pass drop_last=True. Otherwise pad each batch "
            "in a collate_fn, or give this field a sharding of its own."
        )
    try:
        sharding.shard_shape(shape)
    except ValueError as error:
        raise OptionError(
            f"{name} has shape {shape}, which its sharding cannot split into equal parts. Pad it, "
            "as al.collate.Pad(multiple_of=...) does, or give this field a sharding of its own."
        ) from error
    return sharding


def put(sharding: Any, array: Array) -> Any:
    # The slab may be reused once the copy has ended. On the CPU, JAX may alias it instead, and then
    # keeps a reference to each part, which holds the slab's lease.
    return sys.modules["jax"].device_put(array, sharding).block_until_ready()


def _spec(sharding: Any) -> tuple[Any, ...]:
    """The mesh axes of each array axis. Only a `NamedSharding` has them."""
    return tuple(getattr(sharding, "spec", ()))
