"""The error of a decoder, which does not know where its bytes came from."""

from asyncloader.errors import DataError


class Undecodable(DataError):
    """Its message is a clause. Callers catch it, and raise a `DataError` that names the file."""


def cut_short(size: int, claimed: int) -> Undecodable:
    return Undecodable(f"it is cut short: it has {size:,} bytes, and its header says {claimed:,}")
