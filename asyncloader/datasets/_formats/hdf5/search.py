"""From a key to the parts that hold its rows, through external links and virtual datasets."""

import os
import re
from typing import Any, NamedTuple
from urllib.parse import quote

from asyncloader._util import filenames
from asyncloader._util.columns import Column
from asyncloader._util.dtypes import DType
from asyncloader.datasets._formats.hdf5 import file as _h5
from asyncloader.datasets._formats.hdf5.parts import choose
from asyncloader.datasets._formats.spool import Spool
from asyncloader.datasets._io.opening import open_files, pinned
from asyncloader.errors import DataError, MissingFileError, OptionError

_MAX_LISTED = 1000  # Listing the keys looks at no more links than this.
_MAX_SHOWN = 40
_MAX_SOURCES = 100_000  # Nested virtual datasets multiply the look-ups for one key.


class _Lookup(NamedTuple):
    """Rows of a dataset that is yet to be looked up."""

    file: _h5.H5File
    path: str
    rows: range | None = None  # None means all rows.
    referrer: str = ""  # This names the link or the virtual dataset that leads here.
    row_kind: Any = None  # A virtual dataset expects this row shape and dtype.
    total: int | None = None  # It expects this many rows, if it takes them all.
    depth: int = 0


class LinkResolver:
    """Looks into the files at `paths`, and into those that they refer to. Close it afterwards."""

    def __init__(self, paths: filenames.Paths, **storage: Any) -> None:
        self._storage, self._spool = pinned(storage), Spool()
        self.given = [_h5.H5File(file, self._spool) for file in open_files(paths, **self._storage)]
        self.files = list(self.given)
        self._by_path = {file.path: file for file in self.given}
        self._folders = {_resolved(file.path, "") for file in self.given}

    def close(self) -> None:
        for file in self.files:
            file.close()

    def parts(self, file: _h5.H5File, key: str) -> list[Column]:
        """At least one part. Together they hold the key's rows, in order."""
        parts, pending = [], [_Lookup(file, key)]
        for _ in range(_MAX_SOURCES):
            lookup = pending.pop()
            if lookup.depth > _h5.MAX_LINKS:
                raise DataError(
                    f"{key!r} in {file.path!r} leads through a loop of external links or virtual "
                    f"datasets, or more than {_h5.MAX_LINKS} of them."
                )
            with lookup.file.reading() as root:
                found = self._look_up(lookup, root)
            if isinstance(found, Column):
                parts.append(found)
            else:
                pending += reversed(found)
            if not pending:
                return parts
        raise DataError(f"{key!r} in {file.path!r} has more than {_MAX_SOURCES} sources.")

    def _look_up(self, lookup: _Lookup, root: Any) -> Column | list[_Lookup]:
        file = lookup.file
        node = file.trace(root, lookup.path)
        if isinstance(node, _h5.ExternalLink):
            other = self._referred_file(file, node.filename, node.link)
            return [
                lookup._replace(
                    file=other, path=node.path, referrer=node.link, depth=lookup.depth + 1
                )
            ]
        if not _h5.is_dataset(node):
            fault = "has no dataset" if node is None else "has a group or a type, not a dataset, at"
            reason = f", which {lookup.referrer} refers to" if lookup.referrer else ""
            raise (DataError if lookup.referrer else OptionError)(
                f"{file.path!r} {fault} {lookup.path!r}{reason}. {_describe(*_datasets(root))}"
            )
        if _is_open_ended(node):
            raise _unsupported(file.place(node), "grows with its sources")
        if not node.shape:
            raise DataError(
                f"{file.place(node)} holds a single value or none: it has no first axis of samples."
            )
        if node.dtype.hasobject and _has_damaged_type(node.id.get_type()):
            raise DataError(
                f"{file.place(node)} is damaged: its type of variable length is unknown."
            )
        if _holds_references(node.dtype):
            raise DataError(
                f"{file.place(node)} holds references, which mean nothing outside the file. "
                "Choose the datasets that they refer to."
            )
        rows = range(node.shape[0]) if lookup.rows is None else lookup.rows
        if lookup.row_kind is not None and (
            lookup.row_kind != _row_kind(node)
            or rows.stop > node.shape[0]
            or lookup.total not in (None, node.shape[0])
        ):
            raise DataError(
                f"{lookup.referrer} is a virtual dataset that needs {lookup.total or rows.stop} "
                f"rows of {lookup.row_kind[1]}{list(lookup.row_kind[0])} from {file.place(node)}, "
                f"which is {node.dtype}{list(node.shape)}."
            )
        if node.is_virtual and rows:
            return self._sources(lookup, node, rows)
        return choose(file, node, rows)

    def _sources(self, lookup: _Lookup, dataset: Any, rows: range) -> list[_Lookup]:
        """Where a virtual dataset takes `rows` from."""
        place, mappings = lookup.file.place(dataset), []
        everything = _h5.library().h5s.SEL_ALL
        for source in dataset.virtual_sources():
            here = _whole_rows(source.vspace, dataset.shape)
            takes_all = source.src_space.get_select_type() == everything
            there = here and range(len(here))
            if here and not takes_all:
                there = _whole_rows(source.src_space, dataset.shape)
            if not (here and there and len(here) == len(there)):
                raise _unsupported(
                    place, f"does not map {source.file_name!r} to a run of whole rows"
                )
            mappings.append((here, there, len(here) if takes_all else None, source))
        lookups, covered = [], 0
        for here, there, total, source in sorted(mappings, key=lambda each: each[0].start):
            if here.start != covered:
                count = "no source" if here.start > covered else "two sources"
                raise _unsupported(place, f"has {count} for row {min(covered, here.start)}")
            covered = here.stop
            if taken := there[max(0, rows.start - here.start) : max(0, rows.stop - here.start)]:
                name, path = (n.replace("%%", "%") for n in (source.file_name, source.dset_name))
                file = lookup.file if name == "." else self._referred_file(lookup.file, name, place)
                kind = _row_kind(dataset)
                lookups.append(_Lookup(file, path, taken, place, kind, total, lookup.depth + 1))
        if covered < rows.stop:
            raise _unsupported(place, f"has no source for row {covered}")
        return lookups

    def _referred_file(self, file: _h5.H5File, name: str, referrer: str) -> _h5.H5File:
        """The file that `file` calls `name`, if it lies where the user has pointed us."""
        is_remote = filenames.is_url(file.path)
        # HDF5 does the same, for folders that were moved.
        if os.path.isabs(name) and (is_remote or not os.path.exists(name)):
            name = os.path.basename(name)
        path = _resolved(file.path, name)
        if not any(path.startswith(folder.rstrip("/") + "/") for folder in self._folders):
            raise DataError(
                f"{referrer} refers to {path!r}. That is refused, because it lies outside the "
                "folders of the files that were given. Move it there, or open it directly."
            )
        if path not in self._by_path:
            missing = MissingFileError(f"{referrer} refers to {path!r}, which does not exist.")
            if is_remote and re.search(r"[*?[{]", path):
                raise DataError(f"{referrer} refers to {path!r}, which is a pattern in a URL.")
            if not (is_remote or os.path.exists(path)):
                raise missing
            try:
                (other,) = open_files(path, **self._storage)
            except MissingFileError:
                raise missing from None
            self.files.append(_h5.H5File(other, self._spool))
            self._by_path[path] = self.files[-1]
        return self._by_path[path]


def _resolved(path: str, name: str) -> str:
    """The path or URL of `name`, which is relative to the folder of `path`."""
    root = ""
    if filenames.is_url(path):
        scheme, host, key = re.split("/+", f"{path}/", maxsplit=2)
        root, path = f"{scheme}//{host}", f"/{key[:-1]}"
        name = quote(name) if scheme.lower().startswith("http") else name
    return root + os.path.normpath(os.path.join(os.path.dirname(path), name))


def default_keys(file: _h5.H5File) -> str | dict[str, str]:
    """The file's only dataset of rows, or all of them by name if they have one length."""
    with file.reading() as root:
        shapes, is_all = _datasets(root)
    lengths = {shape and shape[0] for shape in shapes.values()}
    if len(lengths) != 1 or None in lengths or not is_all:
        raise OptionError(
            f"It is not clear which rows of {file.path!r} are the samples, so name them: "
            f"HDF5Dataset(paths, keys). {_describe(shapes, is_all)}"
        )
    return next(iter(shapes)) if len(shapes) == 1 else {name: name for name in shapes}


def _datasets(root: Any) -> tuple[dict[str, Any], bool]:
    """The shapes of the datasets with rows (None if it lies elsewhere), and whether that is all."""
    h5py = _h5.library()
    links: dict[str, Any] = {}

    def note(name: str, link: Any) -> bool | None:
        links[name] = link
        return len(links) > _MAX_LISTED or None

    is_all = not root.visititems_links(note)
    shapes: dict[str, Any] = {}
    for name, link in links.items():
        if isinstance(link, h5py.ExternalLink):
            shapes[name] = None
        elif isinstance(link, h5py.HardLink) and _h5.is_dataset(node := root[name]):
            shapes[name] = None if _is_open_ended(node) else node.shape or ()
    return {name: shape for name, shape in shapes.items() if shape != ()}, is_all


def _describe(shapes: dict[str, Any], is_all: bool) -> str:
    if not shapes and is_all:
        return "It has no dataset with rows."
    shown = [
        f"{name!r} {'(in other files)' if shape is None else shape}"
        for name, shape in list(shapes.items())[:_MAX_SHOWN]
    ]
    more = [] if is_all and len(shapes) <= _MAX_SHOWN else ["and more"]
    return f"Its keys are {', '.join(shown + more)}."


def _row_kind(dataset: Any) -> tuple[tuple[int, ...], DType]:
    return dataset.shape[1:], dataset.dtype.newbyteorder("=")


def _whole_rows(space: Any, shape: tuple[int, ...]) -> range | None:
    """The rows that a dataspace selects, if they are consecutive and have the row shape."""
    h5s = _h5.library().h5s
    if space.get_select_type() == h5s.SEL_ALL:
        return range(shape[0])
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    starts, strides, counts, blocks = space.get_regular_hyperslab()
    axes = list(zip(strides, counts, blocks, strict=True))
    if any(n > 1 and step != size for step, n, size in axes):
        return None
    height, *sides = (n * size for _, n, size in axes)
    is_whole = tuple(sides) == shape[1:] and not any(starts[1:])
    return range(starts[0], starts[0] + height) if is_whole else None


def _is_open_ended(dataset: Any) -> bool:
    """Whether it is virtual, and HDF5 would search for its sources to learn its shape."""
    h5s = _h5.library().h5s
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        space = source.vspace
        if space.get_select_type() == h5s.SEL_HYPERSLABS and space.is_regular_hyperslab():
            _, _, counts, blocks = space.get_regular_hyperslab()
            if h5s.UNLIMITED in counts + blocks:
                return True
    return False


def _has_damaged_type(stored: Any) -> bool:
    """Whether a type of variable length is neither text nor a sequence. HDF5 crashes on those."""
    h5t = _h5.library().h5t
    if stored.get_class() == h5t.COMPOUND:
        members = map(stored.get_member_type, range(stored.get_nmembers()))
        return any(map(_has_damaged_type, members))
    if stored.get_class() == h5t.VLEN and stored.encode()[3] & 0xF:  # A sequence has 0 there.
        return True
    return stored.get_class() in (h5t.VLEN, h5t.ARRAY) and _has_damaged_type(stored.get_super())


def _holds_references(dtype: DType) -> bool:
    h5py, dtype = _h5.library(), dtype.base
    if dtype.names:
        return any(_holds_references(dtype[name]) for name in dtype.names)
    inner = h5py.check_vlen_dtype(dtype)
    if inner not in (None, str, bytes):
        return _holds_references(inner)
    return h5py.check_ref_dtype(dtype) is not None


def _unsupported(place: str, fault: str) -> DataError:
    return DataError(
        f"{place} is a virtual dataset that {fault}. Only those that join runs of whole rows, "
        "end to end, can be read. Open its sources instead, or copy it with h5repack."
    )
