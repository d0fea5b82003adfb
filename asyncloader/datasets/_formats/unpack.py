"""Taking known files out of a compressed tar archive."""

import io
import tarfile
import tempfile
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from asyncloader.datasets._io.opening import open_files
from asyncloader.errors import DataError, DownloadError


def unpack(archive: Path, names: Collection[str], folder: Path, max_bytes: int) -> None:
    """Write the regular members with these base names into `folder`, once all are known intact.

    No path, link or permission from the archive reaches the disk.
    """
    contents = _members(archive, names, max_bytes)
    try:
        folder.mkdir(exist_ok=True)
        # Ranks that unpack at once each stage their own files, and rename the same bytes.
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as staging:
            for name, content in contents.items():
                Path(staging, name).write_bytes(content)
            for name in contents:
                Path(staging, name).replace(folder / name)
    except OSError as error:
        raise DownloadError(
            f"Cannot unpack {archive.name} into {str(folder)!r}: {error}."
        ) from None


def _members(archive: Path, names: Collection[str], max_bytes: int) -> dict[str, memoryview]:
    place, contents = repr(str(archive)), {}
    try:
        with open_files(archive)[0].open(decompress=True) as stream:
            data = stream.read(max_bytes + 1)  # The CRC is checked at the end.
    except DataError as error:
        raise DataError(f"{error} Delete it and download it again.") from None
    if len(data) > max_bytes:
        raise DataError(f"{place} unpacks to more than {max_bytes} bytes.")
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
            for member in tar:
                name = PurePosixPath(member.name).name
                if name in names and member.isreg() and not member.issparse():
                    contents[name] = memoryview(data)[member.offset_data :][: member.size]
    except tarfile.TarError as error:
        raise DataError(
            f"{place} is truncated, damaged or not a tar.gz archive: {str(error)!r}. "
            "Delete it and download it again."
        ) from None
    if missing := [name for name in names if name not in contents]:
        raise DataError(f"{place} has no regular file named {', '.join(missing)}.")
    return contents
