"""What a format of tables gives to `Records`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import pyarrow as pa

from asyncloader._util.dtypes import Array
from asyncloader.datasets._formats.tables import arrow
from asyncloader.datasets._formats.tables.converter import Converter
from asyncloader.datasets._formats.tables.names import no_column
from asyncloader.datasets._io.file import File, first_remote
from asyncloader.errors import DataError

_T = TypeVar("_T")
Kept = bool | Array  # It stands for all rows of a block, for none, or has a packed bit for each.


class TableFormat(ABC):
    """Files of one format, cut into blocks, none of them empty. It pickles."""

    in_place = False  # `take` reads rows where they lie, so no block is decoded whole.

    def __init__(self, files: list[File]) -> None:
        self.files = files
        self.types: dict[str, Any] = {}  # It holds the Arrow type of each chosen column.
        self.sizes: list[int] = []  # It holds the number of rows in each block.
        self.paths: list[str] = []  # It holds the file of each block.
        self.object_bytes = 0  # This is the rough decoded size of all text and lists.
        self.large_integers: set[str] = set()  # These columns are known to pass `arrow.EXACT`.
        self._origins: dict[str, str] = {}  # It holds the file that settled each type.

    def merge_type(self, name: str, kind: Any, path: str) -> None:
        """Add a column to `types`, or widen its type so that it also holds this file's."""
        known = self.types.get(name)
        both = kind if known is None or known is kind else arrow.merged(known, kind)
        if both is None:
            raise DataError(
                f"Column {name!r} is {known} in {self._origins[name]!r} but {kind} in {path!r}. "
                "Leave it out with columns=, or join a dataset for each file with Concat."
            )
        if both is not known:
            self.types[name], self._origins[name] = both, path

    def order_types(self, names: list[str], known: list[str]) -> None:
        """Put the chosen columns in this order. Some file must have each of them."""
        for name in names:
            if name not in self.types:
                others = " (like the other files)" * (len(self.files) > 1)
                raise no_column(name, known, repr(self.files[0].path) + others)
        self.types = {name: self.types[name] for name in names}

    def map(self, function: Callable[[int], _T], blocks: Sequence[int]) -> list[_T]:
        """Call a function that reads a block on each, concurrently if the files are remote."""
        return (first_remote(self.files) or self.files[0])._map(function, blocks)

    def conformed(self, name: str, column: Any, block: int, rows: int) -> Any:
        """A block's column in the type that all files share."""
        kind = self.types[name]
        if kind is None:  # These are Python objects, for a converter of the format's own.
            return column
        if column is not None and len(column) != rows:
            raise pa.ArrowInvalid(f"a column does not have {rows} rows")
        if column is None or pa.types.is_null(column.type):
            return pa.chunked_array([pa.nulls(rows, arrow.plain(kind))])
        if column.type == kind or arrow.plain(column.type) == arrow.plain(kind):
            return column
        try:
            return column.cast(arrow.plain(kind))
        except pa.ArrowException as error:
            raise DataError(
                f"Column {name!r} is {column.type} in {self.paths[block]!r}, and other "
                f"files make it {kind}, which cannot hold its values: {str(error)[:300]!r}. "
                "Leave it out with columns=, or join a dataset for each file with Concat."
            ) from None

    def converter(self, name: str, fill_null: Any) -> Converter:
        return Converter(name, self.types[name], fill_null)

    def refuse_rounding(self, lacking: list[str]) -> list[str]:
        """Return these columns with missing numbers, unless NaN would cost one its exactness."""
        for name in lacking:
            if name in self.large_integers:
                raise DataError(
                    f"Column {name!r} of {self.paths[0]!r} lacks numbers, and float64, which has "
                    f"NaN for them, would round its integers. {null_advice(name)}"
                )
        return lacking

    @abstractmethod
    def find_nulls(self, names: list[str]) -> list[str]:
        """Those of these columns of numbers that lack one. A null in place of a list is no gap."""

    @abstractmethod
    def read(self, block: int) -> list[Any]:
        """For each of `types`, a chunked array of that or a narrower type. Thread-safe.

        None stands for a column that the block's file lacks.
        """

    def take(self, parts: list[tuple[int, Array]]) -> list[Any]:
        """As `read`, for these rows of these blocks of one file. Only `in_place` needs it."""
        raise NotImplementedError

    def keep(self, kept: list[Kept]) -> None:
        """Leave out the other rows of each block from now on. Only Parquet has this."""
        raise NotImplementedError

    def release(self) -> None:  # noqa: B027
        """Free what it holds besides its files."""

    @abstractmethod
    def place(self, block: int, row: int) -> str:
        """Where a block's row is, for messages."""


def null_advice(name: str) -> str:
    return (
        f"Say what stands for a null with fill_null={{{name!r}: value}}, or leave the column out "
        "with columns=."
    )
