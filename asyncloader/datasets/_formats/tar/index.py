"""WebDataset's rules for grouping members into samples, and the packed index that results."""

import array
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader.datasets._formats.tar.members import (
    BLOCK,
    FILE,
    HARD_LINK,
    Member,
    is_header,
    members,
    text,
)
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError

KEY = "__key__"

_Sample = dict[str, tuple[int, int, bytes]]  # It maps a field to (offset, size, member name).
_MOST_LISTED = 12


@dataclass(frozen=True)
class MemberFilter:
    """Which members make a sample."""

    fields: Mapping[str, tuple[str, ...]] | None  # Extensions come best first. None means all.
    skip_incomplete: bool
    max_unpacked_bytes: int


@dataclass(frozen=True)
class Shard:
    """The samples of one archive, in the order of their first members."""

    codec: str | None
    fields: tuple[str, ...]
    keys: list[bytes]
    spans: bytes  # It holds each member's offset and size, as int64 of shape (samples, fields, 2).


def split_name(name: bytes) -> tuple[bytes, bytes] | None:
    """A member's key and extension, or None if it belongs to no sample."""
    if name.startswith(b"__"):
        top = name.partition(b"/")[0]
        if len(top) >= 4 and top.endswith(b"__"):
            return None
    start = name.rfind(b"/") + 1
    dot = name.find(b".", start)
    if dot == start:  # WebDataset keys a hidden file by its folder, if that has no dot.
        folder = name[:start].removesuffix(b"/").rpartition(b"/")[2]
        from_macos = name.startswith(b"._", start) or name[start:] == b".DS_Store"
        if from_macos or not start or b"." in folder:
            return None
    return None if dot < 0 else (name[:dot], name[dot + 1 :])


def scan(file: File, selection: MemberFilter) -> Shard:
    """Read every header of one archive, and check that its samples are whole."""
    with file._scan() as stream:
        # The first member's name may begin like compressed data.
        codec = None if is_header(stream.read(BLOCK)) else file._codec
        if codec is None:
            stream.seek(0)
            samples = _group(members(stream, file.path, None), file.path, selection)
    if codec is not None:
        with file.open(decompress=True) as stream:
            found = members(stream, file.path, selection.max_unpacked_bytes)
            samples = _group(found, file.path, selection)
    fields = selection.fields or {name: (name,) for name in _usual_fields(samples, file.path)}
    keys, spans = [], array.array("q")
    for key, sample in samples.items():
        row: list[int] = []
        for extensions in fields.values():
            for extension in extensions:
                if extension in sample:
                    row += sample[extension][:2]
                    break
        if len(row) == 2 * len(fields):
            keys.append(key)
            spans.extend(row)
        elif not selection.skip_incomplete:
            lacks = [";".join(each) for each in fields.values() if sample.keys().isdisjoint(each)]
            raise DataError(
                f"{_about(file.path, key, sample)}, and lacks {_listed(lacks)}. "
                "To leave such samples out, pass skip_incomplete=True."
            )
    return Shard(codec, tuple(fields), keys, spans.tobytes())


def _group(found: Iterable[Member], path: str, selection: MemberFilter) -> dict[bytes, _Sample]:
    wanted = selection.fields and set(itertools.chain(*selection.fields.values()))
    samples: dict[bytes, _Sample] = {}
    stored: dict[bytes, tuple[int, int, bytes]] = {}  # A hard link may name any of these.
    fields: dict[bytes, str] = {}
    for name, kind, offset, size, target in found:
        if kind == HARD_LINK and target in stored:
            kind, (offset, size, _) = FILE, stored[target]
        member = offset, size, name
        if kind == FILE:
            stored[name] = member
        if (parts := split_name(name)) is None:
            continue
        key, extension = parts
        if (field := fields.get(extension)) is None:
            field = fields[extension] = text(extension).lower()
        if (sample := samples.get(key)) is None:
            sample = samples[key] = {}
        if (kind != FILE or field in sample or field == KEY) and (not wanted or field in wanted):
            if kind != FILE:
                raise DataError(
                    f"In {path!r}, {text(name)!r} is a link to {text(target)!r} and has no data. "
                    "Pack it again with `tar --dereference`, or leave it out with fields=."
                )
            about = _about(path, key, sample) if sample else f"In {path!r}, each sample has a key"
            raise DataError(
                f"{about}, and the member {text(name)!r} gives it {field!r} again. "
                "Rename or remove that member, or leave the field out with fields=."
            )
        sample[field] = member
    return samples


def _usual_fields(samples: dict[bytes, _Sample], path: str) -> list[str]:
    """The fields that every sample has. If they differ, the error is about an unusual one."""
    kinds = Counter(map(frozenset, samples.values()))
    usual = max(kinds, key=lambda kind: (kinds[kind], len(kind)), default=frozenset())
    if len(kinds) > 1:
        key, odd = next(pair for pair in samples.items() if pair[1].keys() != usual)
        raise DataError(
            f"{_about(path, key, odd)}, but {kinds[usual]} of the {len(samples)} samples have "
            f"{_listed(usual)}. A key ends at the first dot of a file's name. Choose with "
            'fields=["jpg;png", "cls"], say, and add skip_incomplete=True to leave out the samples '
            "that lack one."
        )
    return sorted(usual)


def _about(path: str, key: bytes, sample: _Sample) -> str:
    names = _listed(text(name) for _, _, name in sample.values())
    return (
        f"In {path!r}, the sample {text(key)!r} has the fields {_listed(sample)} "
        f"from the members {names}"
    )


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _MOST_LISTED
    return repr(ordered[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


class Index:
    """Where every field of every sample lies. It holds no Python object for a sample."""

    def __init__(self, files: list[File], shards: Iterable[Shard]) -> None:
        self.codecs: list[str | None] = []
        self.fields: tuple[str, ...] = ()
        self._keys = bytearray()
        key_bounds, spans, counts = array.array("q", [0]), bytearray(), [0]
        origin = ""
        for file, shard in zip(files, shards, strict=True):
            if shard.keys and not self.fields:
                self.fields, origin = shard.fields, file.path
            if shard.keys and shard.fields != self.fields:
                raise DataError(
                    f"In {file.path!r}, the sample {text(shard.keys[0])!r} has the fields "
                    f"{_listed(shard.fields)}, but those of {origin!r} have "
                    f"{_listed(self.fields)}. Choose among them with fields=."
                )
            key_bounds.extend(itertools.accumulate(map(len, shard.keys), initial=key_bounds.pop()))
            self._keys += b"".join(shard.keys)
            spans += shard.spans
            counts.append(len(shard.keys))
            self.codecs.append(shard.codec)
        if not self.fields:
            others = f", nor do the other {len(files) - 1} files" if len(files) > 1 else ""
            raise DataError(
                f"{files[0].path!r} holds no sample{others}. A sample is the members named "
                "<key>.<field>, with every field that was asked for."
            )
        self.bounds = np.cumsum(counts, dtype=np.int64)  # Each shard starts at one of these.
        self.spans = np.frombuffer(spans, np.int64).reshape(-1, len(self.fields), 2)
        self._key_bounds = np.frombuffer(key_bounds, np.int64)

    def keys(self, indices: Array) -> list[str]:
        starts, ends = self._key_bounds[indices].tolist(), self._key_bounds[indices + 1].tolist()
        keys = self._keys
        return [text(keys[start:end]) for start, end in zip(starts, ends, strict=True)]

    def shards(self, indices: Array) -> Array:
        return self.bounds.searchsorted(indices, "right") - 1
