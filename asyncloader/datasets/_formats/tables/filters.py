"""Which rows of Parquet files pass `filters`."""

import hashlib
import itertools
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from asyncloader._util.dtypes import Array
from asyncloader._util.progress import Progress
from asyncloader.datasets._formats.tables import arrow
from asyncloader.datasets._formats.tables.names import listing
from asyncloader.datasets._formats.tables.parquet import RowGroups
from asyncloader.datasets._formats.tables.partitions import Partitioned, keys_in, with_partitions
from asyncloader.datasets._formats.tables.search import TableFiles
from asyncloader.datasets._formats.tables.table_format import Kept, TableFormat
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError, OptionError

_MAX_FLOAT_COLUMNS = 4  # Each doubles the work of using the statistics.


def _parse(filters: Any) -> Any:
    """The option as an expression."""
    try:
        expression = pq.filters_to_expression(filters)
    except (pa.ArrowException, TypeError, ValueError, LookupError, OverflowError) as error:
        raise OptionError(
            "filters must be a pyarrow expression, a list of tuples such as [('age', '>', 17)], "
            f"or a list of such lists, not {filters!r:.200}: {str(error)[:300]!r}."
        ) from None
    if "FieldPath(" in str(expression):
        raise OptionError("filters must refer to columns by name, and not by position.")
    return expression


def keep_passing(filters: Any, source: TableFormat, found: TableFiles) -> str:
    """Leave `source` with the rows that pass, and return a digest of which they are."""
    expression = _parse(filters)
    known = [*_stored(source).known, *(key for file in found.files for key in keys_in(file.path))]
    known, text = list(dict.fromkeys(known)), str(expression)
    # An expression does not list its columns. In its text they stand alone and without quotes.
    names = [n for n in known if re.search(rf'(?<![\w"]){re.escape(n)}(?![\w"(])', text)]
    tested = source
    if set(names) != source.types.keys():
        tested = with_partitions(_only_named, found, names or None, {})
    try:
        kept = _Filter(expression, tested, names, known).evaluate()
    finally:
        for file in found.files:
            file.release()
    digest = hashlib.sha256()
    for block, rows in enumerate(kept):
        if rows is not False:
            digest.update(b"%d," % block + (b"all" if rows is True else rows.tobytes()))
    source.keep(kept)
    return digest.hexdigest()[:16]


def _only_named(files: list[File], columns: list[str] | None, _: Any) -> RowGroups:
    return RowGroups(files, columns or [])


def _stored(table: TableFormat) -> RowGroups:
    groups = table.source if isinstance(table, Partitioned) else table
    assert isinstance(groups, RowGroups)
    return groups


class _Filter:
    def __init__(
        self, expression: Any, table: TableFormat, names: list[str], known: list[str]
    ) -> None:
        self._expression, self._table = expression, table
        self._schema = pa.schema([(name, arrow.plain(table.types[name])) for name in names])
        self._folders = table.added if isinstance(table, Partitioned) else {}
        try:
            self._mask(self._schema.empty_table())
        except (pa.ArrowException, TypeError) as error:
            raise OptionError(
                f"filters cannot be applied to {table.files[0].path!r}, whose columns are "
                f"{listing(known)}: {str(error)[:300]!r}."
            ) from None

    def _mask(self, table: Any) -> Array:
        result = ds.dataset(table).to_table({"": self._expression}, use_threads=False).column(0)
        if result.type != pa.bool_():
            raise TypeError(f"it gives {result.type}, and not true or false")
        mask: Array = result.fill_null(False).to_numpy()
        return mask

    def evaluate(self) -> list[Kept]:
        """Statistics and folders settle what they can, and only the other row groups are read."""
        passes = self._expression
        may_pass, may_fail = self._possible(passes), self._possible(~passes | passes.is_null())
        kept: list[Kept] = [block in may_pass for block in range(len(self._table.sizes))]
        doubtful = sorted(may_pass & may_fail)
        with Progress("Filtering", len(doubtful)) as bar:

            def read(block: int) -> None:
                kept[block] = self._read(block)
                bar.advance(self._table.paths[block])

            self._table.map(read, doubtful)
        return kept

    def _read(self, block: int) -> Kept:
        table, rows = self._table, self._table.sizes[block]
        try:
            stored = dict(zip(table.types, table.read(block), strict=True))
            columns = [
                table.conformed(field.name, stored[field.name], block, rows).cast(field.type)
                for field in self._schema
            ]
            given = pa.table(columns, self._schema) if columns else pa.table({"": pa.nulls(rows)})
            given.validate(full=True)
            mask = self._mask(given)
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise DataError(
                f"filters cannot be applied to the row group that starts at "
                f"{table.place(block, 0)}, which may be damaged: {str(error)[:300]!r}."
            ) from None
        return np.packbits(mask) if 0 < mask.sum() < rows else bool(mask[0])

    def _possible(self, expression: Any) -> set[int]:
        """The blocks that may have a row for which an expression is true."""
        floats = [field for field in self._schema if pa.types.is_floating(field.type)]
        has_inner_floats = "FieldRef.Nested" in str(expression) and any(
            field.type.num_fields and re.search("float|double", str(field.type))
            for field in self._schema
        )
        if len(floats) > _MAX_FLOAT_COLUMNS or has_inner_floats:
            return set(range(len(self._table.sizes)))
        # Statistics leave NaN out, so each column of floats is also tried as NaN.
        nans = [[None, pc.field(f.name) == pa.scalar(float("nan"), f.type)] for f in floats]
        possible, groups = set[int](), enumerate(_stored(self._table).groups)
        for part, own in itertools.groupby(groups, lambda item: item[1][0]):
            blocks = {group: block for block, (_, group) in own}
            values = {name: column[min(blocks.values())] for name, column in self._folders.items()}
            facts = [
                pc.field(name) == value if value.is_valid else pc.field(name).is_null()
                for name, value in values.items()
            ]
            for case in itertools.product(*nans):
                known = [*facts, *(fact for fact in case if fact is not None)]
                found = part.groups_that_may_pass(expression, self._schema, known)
                possible.update(blocks[group] for group in found if group in blocks)
        return possible
