"""What the formats that read zip archives share."""

import contextlib
import lzma
import zipfile
import zlib
from collections.abc import Iterator

from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError, LoaderError

_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, OSError)


def is_data(name: str) -> bool:
    """Whether a member is neither a folder nor one of the notes that macOS adds."""
    return not name.endswith("/") and not name.startswith("__MACOSX/")


@contextlib.contextmanager
def reporting_damage(file: File, kind: str) -> Iterator[None]:
    try:
        yield
    except (*_ERRORS, ValueError, OverflowError) as error:
        for cause in (error, error.__context__):  # zipfile takes a failed read for a bad file.
            if isinstance(cause, LoaderError):
                raise cause from None
        raise DataError(
            f"{file.path!r} is a truncated or damaged {kind}: {str(error)!r}."
        ) from None
