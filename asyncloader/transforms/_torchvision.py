"""Running torchvision's v2 transforms on chosen fields, with draws that repeat."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from asyncloader._codecs.images.encoded import refuse_encoded
from asyncloader._util import checks, trees
from asyncloader._util.exceptions import require
from asyncloader._util.rng import BATCH_TRANSFORM, COLLATE, current_scope, rng
from asyncloader.errors import OptionError, OptionTypeError
from asyncloader.transforms._repeats import RepeatCheck


class Torchvision:
    """Runs a torchvision v2 transform on a sample or a batch, and gives tensors.

    The transform gets copies, and runs its arithmetic on the calling thread where torch has OpenMP.
    Its random draws come from `al.rng()`, so they are the same with any workers and after a resume.

    `field` is a position, a key or a path of keys. A list passes those fields together as a tuple,
    as mixup needs, and `None` passes the whole sample. Masks, boxes and keypoints must be
    `tv_tensors`. In a batch, labels with two axes must be probabilities or have "label" in their
    key.
    """

    thread_safe = True
    """A loader may call it on several threads at once, unless `transform.thread_safe` is false."""

    def __init__(
        self, transform: Callable[[Any], Any], *, field: Hashable | list[Hashable] | None = 0
    ) -> None:
        if isinstance(transform, list | tuple | type):
            raise OptionTypeError(
                f"Torchvision takes one transform, not {transform!r}. Make an instance, and join "
                "several with v2.Compose([...])."
            )
        checks.function("transform", transform)
        if field == []:
            raise OptionError("field is an empty list. Name a field, or pass None for all of them.")
        v2 = require("torchvision.transforms.v2", purpose="Torchvision", install="torchvision")
        self._transform = transform
        self._field = field
        parts = list(_parts(transform))
        self.thread_safe = all(getattr(part, "thread_safe", True) for part in parts)
        self._mixes = any(isinstance(part, v2.MixUp | v2.CutMix) for part in parts)
        # Only v2's draws are known. Some of the older transforms use Python's random module.
        self._has_other_code = any(
            not type(part).__module__.startswith(f"{v2.__name__}.") or hasattr(part, "lambd")
            for part in parts
        )
        self._needs_pillow = _needs_pillow(parts)
        self._check = RepeatCheck()

    def __getstate__(self) -> dict[str, Any]:
        return {"transform": self._transform, "field": self._field}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Torchvision.__init__(self, **state)

    def __call__(self, sample: Any) -> Any:
        """A sample or a batch like this one, with the fields transformed. It is not changed."""
        from asyncloader.transforms import _torch_calls, _tv_tensors

        shells: list[Any] = []
        leaves, structure = trees.flatten(sample, open_list=_tv_tensors.is_branch, shells=shells)
        chosen, numbers = self._choose(structure)
        paths, scope = structure.paths(), current_scope.get()
        is_batch = self._mixes or bool(scope and scope.stream[0] in (COLLATE, BATCH_TRANSFORM))
        given = [leaves[number] for number in numbers]
        refuse_encoded(given)
        if self._mixes and len(given) < 2:
            raise OptionError(
                "MixUp and CutMix need a batch's images and its labels. Pass "
                "batch_transform=Torchvision(..., field=[0, 1]), or the keys of those two fields."
            )
        if self._needs_pillow and any(map(_is_uint8_image, given)):
            raise OptionError(
                "ToTensor() scales only Pillow's images, and Torchvision passes this one as a "
                "uint8 tensor. Use v2.ToDtype(torch.float32, scale=True) in its place."
            )
        marks = _tv_tensors.marks(given, [paths[number] for number in numbers], is_batch=is_batch)
        seed = int(rng().integers(2**63))

        def run(global_draws: set[str] | None = None) -> Any:
            with _torch_calls.one_thread():
                value = chosen.build(map(_tv_tensors.marked_copy, given, marks))
                with _torch_calls.seeded(seed, global_draws):
                    return _tv_tensors.unmarked(self._transform(value), marks)

        result = self._check.call(run, self._transform) if self._has_other_code else run()
        if self._field is None and chosen == structure:
            return result
        for number, leaf in zip(numbers, self._split(result, chosen), strict=True):
            leaves[number] = leaf
        return structure.build(leaves, shells)

    def _choose(self, structure: trees.Structure) -> tuple[trees.Structure, list[int]]:
        """The structure of what the transform is given, and the numbers of its leaves."""
        if self._field is None:
            return _plain(structure), list(range(len(structure.paths())))
        fields = self._field if isinstance(self._field, list) else [self._field]
        option = "Torchvision(field=)"
        nodes = tuple(_plain(trees.find(structure, field, option)[1]) for field in fields)
        numbers = [number for field in fields for number in trees.select(structure, field, option)]
        if len(set(numbers)) < len(numbers):
            raise OptionError(f"{option} names a field twice: {fields}.")
        together = trees.Structure(tuple, tuple(range(len(nodes))), nodes)
        return together if isinstance(self._field, list) else nodes[0], numbers

    def _split(self, result: Any, node: trees.Structure) -> Iterator[Any]:
        """What takes the place of each leaf. One may become several, as in FiveCrop."""
        if node.kind is None:
            yield result
            return
        if not isinstance(result, dict | tuple | list) or {*trees.keys_of(result)} != {*node.keys}:
            raise OptionError(
                f"The transform in Torchvision(field={self._field!r}) must return the fields that "
                f"it was given, {list(node.keys)}, but its {type(result).__name__} does not match."
            )
        for value, child in zip(trees.values_of(result, node.keys), node.children, strict=True):
            yield from self._split(value, child)

    def __repr__(self) -> str:
        return f"Torchvision({' '.join(repr(self._transform).split())}, field={self._field!r})"


def _parts(transform: Any) -> Iterator[Any]:
    yield transform
    for part in getattr(transform, "transforms", ()):
        yield from _parts(part)


def _needs_pillow(parts: list[Any]) -> bool:
    """Whether a `ToTensor` comes before anything that could make a Pillow image or floats."""
    for kind in map(type, parts):
        converts = kind.__name__ in ("ToPILImage", "Lambda", "ToDtype", "ConvertImageDtype")
        if converts or not kind.__module__.startswith("torchvision."):
            return False
        if kind.__name__ == "ToTensor":
            return True
    return False


def _is_uint8_image(leaf: Any) -> bool:
    is_uint8 = str(getattr(leaf, "dtype", None)) in ("uint8", "torch.uint8")
    return is_uint8 and leaf.ndim >= 3 and type(leaf).__name__ != "Mask"


def _plain(node: trees.Structure) -> trees.Structure:
    """torchvision does not look into dataclasses or other mappings, so those become dicts."""
    if node.kind is None:
        return node
    kind = node.kind if issubclass(node.kind, tuple | list) else dict
    return trees.Structure(kind, node.keys, tuple(map(_plain, node.children)))
