"""Downloads that leave either the right file or none."""

import hashlib
import os
import re
import uuid
from collections.abc import Sequence
from pathlib import Path

from asyncloader._util import checks, filenames
from asyncloader.errors import DownloadError, OptionError

_SILENCE = 30.0  # A mirror may send nothing for this many seconds.
_CHUNK = 1 << 16


def fetch(mirrors: Sequence[str], target: Path, md5: str, max_bytes: int) -> None:
    """Download `target.name` from the first mirror that has it intact."""
    from http.client import HTTPException  # This import is slow, and seldom needed.

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DownloadError(f"Cannot download into {str(target.parent)!r}: {error}.") from None
    failures = []
    for mirror in mirrors:
        url = f"{mirror.rstrip('/')}/{target.name}"
        # Ranks that download at once each write their own file, and rename the same bytes.
        partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.part")
        try:
            _fetch_from(url, partial, md5, max_bytes)
            partial.replace(target)
            return
        except (OSError, HTTPException, ValueError) as error:
            failures.append(f"{url!r}: {str(error)!r}")
        finally:
            partial.unlink(missing_ok=True)
    raise DownloadError(
        f"Could not download {target.name} ({'; '.join(failures)}). "
        f"Pass another mirror=, or put the file in {str(target.parent)!r} yourself."
    )


def _fetch_from(url: str, partial: Path, md5: str, max_bytes: int) -> None:
    from urllib.error import HTTPError
    from urllib.request import urlopen

    try:
        response = urlopen(url, timeout=_SILENCE)
    except HTTPError as error:
        error.close()
        raise
    digest = hashlib.md5(usedforsecurity=False)
    with response, partial.open("xb") as file:
        while chunk := response.read(_CHUNK):
            digest.update(chunk)
            file.write(chunk)
            if file.tell() > max_bytes:
                raise DownloadError(f"it is longer than {max_bytes} bytes")
        if digest.hexdigest() != md5:
            raise DownloadError(
                f"the {file.tell()} bytes that came have the checksum (MD5) "
                f"{digest.hexdigest()}, not {md5}"
            )
        file.flush()
        os.fsync(file.fileno())


def local_root(root: filenames.PathLike, name: str) -> Path:
    """Check the `root` argument of the dataset called `name`."""
    text = filenames.text(root)
    if filenames.is_url(text):
        raise OptionError(
            f"{filenames.shown(text)!r} is a URL, but the root of {name} is a local folder. "
            "Pass the URL as mirror=, with download=True."
        )
    path = Path(text).absolute()
    try:
        is_file = path.is_file()
    except OSError as error:
        if error.errno not in filenames.NO_FILE:
            raise
        raise filenames.missing(str(path), error) from None
    if is_file:
        raise OptionError(f"{str(path)!r} is a file. Give {name} the folder that holds it.")
    return path


def chosen_mirrors(known: tuple[str, ...], mirror: str | None, download: bool) -> tuple[str, ...]:
    """Where a dataset's arguments allow it to download from."""
    if mirror is not None and not re.match(r"(https?|file)://", str(mirror)):
        raise OptionError(f"mirror must be an http, https or file URL, not {mirror!r}.")
    if not checks.flag("download", download):
        return ()
    return known if mirror is None else (str(mirror),)
