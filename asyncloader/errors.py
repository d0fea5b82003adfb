"""The errors of asyncloader itself. Each derives from `LoaderError` and from a built-in error."""

__all__ = [
    "BatchTimeoutError",
    "CastError",
    "CollateError",
    "ContractError",
    "DataError",
    "DeviceError",
    "DownloadError",
    "LoaderError",
    "MissingFileError",
    "MissingPackageError",
    "OptionError",
    "OptionTypeError",
    "OutOfMemory",
    "Overloaded",
    "SampleIndexError",
    "StateError",
    "UsageError",
    "WorkerError",
]


class LoaderError(Exception):
    """The base of every error that asyncloader itself raises."""


class OptionError(LoaderError, ValueError):
    """An argument has a value that cannot work."""


class OptionTypeError(LoaderError, TypeError):
    """An argument has the wrong type, or does not exist."""


class DataError(LoaderError, ValueError):
    """A file or a sample is damaged, or has changed."""


class MissingFileError(LoaderError, FileNotFoundError):
    """A path or a glob matches no file."""


class DownloadError(LoaderError, OSError):
    """A download or a remote read failed, or a checksum is wrong."""


class SampleIndexError(LoaderError, IndexError):
    """An index lies outside its dataset."""


class CollateError(LoaderError, ValueError):
    """Samples do not fit together in one batch."""


class CastError(LoaderError, OverflowError, ValueError):
    """A value does not fit the dtype that it must take."""


class StateError(LoaderError, ValueError):
    """A saved state is damaged, or belongs to another loader."""


class UsageError(LoaderError, RuntimeError):
    """A call came at a time when it cannot be served."""


class BatchTimeoutError(LoaderError, TimeoutError):
    """A batch did not arrive in time."""


class DeviceError(LoaderError, RuntimeError):
    """A device is missing, unsupported or failing."""


class MissingPackageError(LoaderError, ImportError):
    """An optional package is not installed."""


class OutOfMemory(LoaderError, MemoryError):
    """A memory resource cannot serve an allocation."""


class WorkerError(LoaderError, RuntimeError):
    """A worker process or a Ray actor died, or could not send its result."""


class Overloaded(LoaderError, RuntimeError):
    """A batcher's queue is full, so the request was not accepted."""


class ContractError(LoaderError, AssertionError):
    """A class of yours breaks a rule that `al.testing` checks."""
