"""The error of a decoder, which does not know where its bytes came from."""

from asyncloader.errors import DataError


class Undecodable(DataError):
    """Its message is a clause. Callers catch it, and raise a `DataError` that names the file."""
