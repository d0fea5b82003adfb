"""WebDataset's rules for grouping members into samples, and the packed index that results."""

import array
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader._util.progress import Progress
from asyncloader.datasets._formats.tar.members import (
    BLOCK,
    FILE,
    HARD_LINK,
    REPORTED_EVERY,
    Member,
    is_header,
    members,
    text,
)
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError

KEY = "__key__"

_MOST_LISTED = 12
_SMALL_MEMBER = 1 << 15  # Up to this size, a disk reads through a member sooner than it skips it.
_AHEAD = 1 << 21
_SLASH, _UNDERSCORE = b"/_"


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
    key, has_dot, extension = name.partition(b".")
    if key and key[-1] != _SLASH and key[0] != _UNDERSCORE and _SLASH not in extension:
        return (key, extension) if has_dot else None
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


def scan(file: File, selection: MemberFilter, bar: Progress) -> Shard:
    """Read every header of one archive, and check that its samples are whole."""
    counted = advised = 0

    def reach(position: int) -> None:
        """The kernel does not read ahead of a reader that skips, so it is asked to."""
        nonlocal counted, advised
        if position - counted <= REPORTED_EVERY * _SMALL_MEMBER and advised < position + _AHEAD:
            start, advised = max(advised, position), position + 2 * _AHEAD
            file._advise(np.zeros(1, np.int64), start, 1, advised - start)
        bar.advance(file.path, position - counted)
        counted = position

    bar.advance(file.path, 0)
    with file._scan() as stream:
        # The first member's name may begin like compressed data.
        codec = None if is_header(stream.read(BLOCK)) else file._codec
        if codec is None:
            stream.seek(0)
            groups = _Groups(members(stream, file.path, None, reach), file.path, selection)
    if codec is not None:
        with file.open(decompress=True) as stream:
            found = members(stream, file.path, selection.max_unpacked_bytes, lambda _: None)
            groups = _Groups(found, file.path, selection)
    bar.advance(file.path, file.size - counted)
    fields = selection.fields or {name: (name,) for name in groups.usual_fields()}
    keys = list(groups.keys)
    chosen = np.full((len(keys), len(fields)), -1)
    for numbers, extensions in zip(chosen.T, fields.values(), strict=True):
        for column in filter(None, map(groups.columns.get, reversed(extensions))):
            has = np.fromiter(map(column.get, keys, itertools.repeat(-1)), np.int64, len(keys))
            np.copyto(numbers, has, where=has >= 0)
    is_whole = chosen.min(1, initial=0) >= 0
    if not is_whole.all():
        if not selection.skip_incomplete:
            row = is_whole.argmin()
            lacks = map(";".join, itertools.compress(fields.values(), chosen[row] < 0))
            raise DataError(
                f"{groups.about(keys[row])}, and lacks {_listed(lacks)}. "
                "To leave such samples out, pass skip_incomplete=True."
            )
        keys, chosen = list(itertools.compress(keys, is_whole)), chosen[is_whole]
    spans = np.array([groups.offsets, groups.sizes], np.int64).T
    return Shard(codec, tuple(fields), keys, spans[chosen].tobytes())


class _Groups:
    """The members of one archive, by field and key. A member is its number in the three lists."""

    def __init__(self, found: Iterable[Member], path: str, selection: MemberFilter) -> None:
        self._path = path
        self._names: list[bytes] = []
        self.offsets: list[int] = []
        self.sizes: list[int] = []
        self.keys: dict[bytes, None] = {}
        self.columns: dict[str, dict[bytes, int]] = {}
        wanted = selection.fields and set(itertools.chain(*selection.fields.values()))
        stored: dict[bytes, int] = {}  # A hard link may name any of these.
        by_extension: dict[bytes, tuple[str, dict[bytes, int]]] = {}
        for number, (name, kind, offset, size, target) in enumerate(found):
            if kind == HARD_LINK and target in stored:
                kind, offset, size = FILE, self.offsets[stored[target]], self.sizes[stored[target]]
            self._names.append(name)
            self.offsets.append(offset)
            self.sizes.append(size)
            if kind == FILE:
                stored[name] = number
            if (parts := split_name(name)) is None:
                continue
            key, extension = parts
            if extension not in by_extension:
                field = text(extension).lower()
                by_extension[extension] = field, self.columns.setdefault(field, {})
            field, column = by_extension[extension]
            if (kind != FILE or key in column or field == KEY) and (not wanted or field in wanted):
                if kind != FILE:
                    raise DataError(
                        f"In {path!r}, {text(name)!r} is a link to {text(target)!r} and has no "
                        "data. Pack it again with `tar --dereference`, or leave it out with "
                        "fields=."
                    )
                is_new = key not in self.keys
                about = f"In {path!r}, each sample has a key" if is_new else self.about(key)
                raise DataError(
                    f"{about}, and the member {text(name)!r} gives it {field!r} again. "
                    "Rename or remove that member, or leave the field out with fields=."
                )
            self.keys[key] = None
            column[key] = number

    def usual_fields(self) -> list[str]:
        """The fields that every sample has. If they differ, the error is about an unusual one."""
        if all(len(column) == len(self.keys) for column in self.columns.values()):
            return sorted(self.columns)
        samples: dict[bytes, set[str]] = {key: set() for key in self.keys}
        for field, column in self.columns.items():
            for key in column:
                samples[key].add(field)
        kinds = Counter(map(frozenset, samples.values()))
        usual = max(kinds, key=lambda kind: (kinds[kind], len(kind)))
        odd = next(key for key, fields in samples.items() if fields != usual)
        raise DataError(
            f"{self.about(odd)}, but {kinds[usual]} of the {len(samples)} samples have "
            f"{_listed(usual)}. A key ends at the first dot of a file's name. Choose with "
            'fields=["jpg;png", "cls"], say, and add skip_incomplete=True to leave out the samples '
            "that lack one."
        )

    def about(self, key: bytes) -> str:
        sample = {field: column[key] for field, column in self.columns.items() if key in column}
        names = _listed(text(self._names[number]) for number in sample.values())
        return (
            f"In {self._path!r}, the sample {text(key)!r} has the fields {_listed(sample)} "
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
