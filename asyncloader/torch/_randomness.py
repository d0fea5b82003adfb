"""What decides the order of a sampler or a stream: random generators, and `epoch` attributes."""

import contextlib
import json
import random
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

GLOBALS = ("torch", "numpy", "random")
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

States = dict[str, bytes | int]


def unwrap(source: Any, inner: tuple[str, ...]) -> list[Any]:
    """The source, and those that it wraps under these names, from the outside in."""
    layers = [source]
    for layer in layers:
        for name in inner:
            found = getattr(layer, "__dict__", {}).get(name)
            if found is not None and not any(found is other for other in layers):
                layers.append(found)
    return layers


class Randomness:
    """The global generators, the loader's, and the generators and epochs of a source's layers."""

    def __init__(self, layers: list[Any], generator: torch.Generator | None) -> None:
        self._generators: dict[str, Any] = {
            "torch": torch.default_generator,
            "numpy": np.random,
            "random": random,
        }
        self._epochs: dict[str, Any] = {}
        found: dict[str, Any] = {"loader": generator}
        for depth, layer in enumerate(layers):
            for name, value in getattr(layer, "__dict__", {}).items():
                if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
                    found[f"{depth}.{name}"] = value
            counts_epochs = hasattr(layer, "set_epoch") or "epoch" in getattr(layer, "__dict__", {})
            if counts_epochs and isinstance(getattr(layer, "epoch", None), int | np.integer):
                self._epochs[f"{depth}.epoch"] = layer
        for name, value in found.items():
            if value is not None and not any(value is g for g in self._generators.values()):
                self._generators[name] = value

    @property
    def has_epoch(self) -> bool:
        return bool(self._epochs)

    def get(self, *, own_only: bool = False) -> States:
        """The present states. `own_only` leaves out the global generators."""
        states: States = {name: int(layer.epoch) for name, layer in self._epochs.items()}
        for name, generator in self._generators.items():
            if not (own_only and name in GLOBALS):
                states[name] = _get_state(generator)
        return states

    def used_since(self, before: States, *, keep_own: bool) -> States:
        """The epochs in `before`, and the generators that have moved since.

        `keep_own` adds the source's other generators, which it may draw from later.
        """
        now = self.get()
        kept = self._epochs.keys() | (before.keys() - GLOBALS if keep_own else set())
        return {name: state for name, state in before.items() if name in kept or now[name] != state}

    def set(self, states: Mapping[str, Any]) -> None:
        for name, state in states.items():
            if name in self._generators:
                _set_state(self._generators[name], state)
            elif name in self._epochs and (layer := self._epochs[name]).epoch != state:
                if hasattr(layer, "set_epoch"):
                    layer.set_epoch(state)
                else:
                    layer.epoch = state

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        before = self.get()
        try:
            yield
        finally:
            self.set(before)


def _get_state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if generator is random or isinstance(generator, random.Random):
        _, words, gauss = generator.getstate()
        return struct.pack("<625I?d", *words, gauss is not None, gauss or 0.0)
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    else:
        state = generator.get_state(legacy=False)
    return json.dumps(state, default=np.ndarray.tolist, separators=(",", ":")).encode()


def _set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif generator is random or isinstance(generator, random.Random):
        *words, has_gauss, gauss = struct.unpack("<625I?d", state)
        generator.setstate((3, tuple(words), gauss if has_gauss else None))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(state)
    else:
        generator.set_state(json.loads(state))
