"""Finding the images and the classes in a folder."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from asyncloader._codecs.images import formats
from asyncloader._util.folders import composed, is_folder, visible_entries
from asyncloader._util.progress import Progress
from asyncloader.errors import MissingFileError, OptionError

EXTENSIONS = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".bmp", ".tif", ".tiff", ".gif"}
    | {".avif", ".ppm", ".pgm", ".pbm", ".pnm"}
)
_OTHER_IMAGES = frozenset({".heic", ".heif", ".jxl", ".jp2", ".dng"})
_EXTENSION = re.compile(r"\.[a-z][a-z0-9]*\Z")

_Identity = tuple[int, int]


def _identity(path: str | Path) -> _Identity:
    status = os.stat(path)
    return status.st_dev, status.st_ino


class _ImageFinder:
    def __init__(self, extensions: frozenset[str] | None, bar: Progress) -> None:
        self._extensions, self._bar = extensions, bar
        self.skipped = Counter[str]()

    def is_image(self, entry: os.DirEntry[str]) -> bool:
        match = _EXTENSION.search(entry.name.lower())
        if match:
            found = match[0] in (self._extensions or EXTENSIONS)
        elif found := self._extensions is None and os.path.isfile(entry):
            with open(entry, "rb") as file:
                found = formats.format_of(file.read(formats.HEAD)) is not None
        if not found:
            self.skipped[match[0] if match else ""] += 1
        return found

    def below(self, top: str, seen: set[_Identity]) -> Iterator[str]:
        """The images at any depth. A folder in `seen` is not entered again."""
        pending = [top]
        while pending:
            folder = pending.pop()
            if (identity := _identity(folder)) in seen:
                continue
            seen.add(identity)
            inner = []
            entries = visible_entries(folder)
            self._bar.advance(folder, len(entries))
            for entry in entries:
                if is_folder(entry):
                    inner.append(entry.path)
                elif self.is_image(entry):
                    yield entry.path
            pending += reversed(inner)


def scan(root: str, extensions: frozenset[str] | None) -> dict[str, list[str]]:
    """The paths of each class, both in an order that does not depend on the file system."""
    if not os.path.exists(root):
        raise MissingFileError(f"There is no folder {root!r}.")
    if not os.path.isdir(root):
        raise OptionError(f"{root!r} is a file. ImageFolder needs a folder of class folders.")
    real = Path(root).resolve()
    above = {_identity(folder) for folder in (real, *real.parents)}
    classes, loose, left_out = dict[str, list[str]](), [], []
    with Progress("Finding images") as bar:
        search, entries = _ImageFinder(extensions, bar), visible_entries(root)
        for entry in entries:
            if is_folder(entry):
                if paths := list(search.below(entry.path, set(above))):
                    classes.setdefault(composed(entry.name), []).extend(paths)
            elif search.is_image(entry):
                loose.append(entry.path)
            elif entry.is_symlink() and not os.path.exists(entry):
                left_out.append(f"the broken link {entry.name!r}")
    if entries and not classes and not loose:
        seen = ", ".join(f"{n} with extension {e!r}" for e, n in search.skipped.most_common(8))
        raise MissingFileError(
            f"There are no images in {root!r}. Looked for "
            f"{' '.join(sorted(extensions or EXTENSIONS))} in any case; "
            f"files skipped: {seen or 'none, apart from any hidden ones'}."
        )
    if loose and classes:
        left_out.append(f"{len(loose)} outside any class folder, such as {loose[0]!r}")
    if extensions is None:
        unread = sorted(_OTHER_IMAGES & search.skipped.keys())
        left_out += [f"{search.skipped[e]} in the unsupported format {e}" for e in unread]
    if left_out:
        warnings.warn(f"Images left out of {root!r}: {'; '.join(left_out)}.", stacklevel=3)
    return {composed(real.name): loose} if loose and not classes else classes
