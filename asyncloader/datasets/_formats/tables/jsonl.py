"""Blocks of lines of JSON Lines files.

The `json` module is the reference, and says what is wrong with a line. Arrow is faster, and parses
the blocks for which it gives the same values.
"""

import contextlib
import json
from collections.abc import Container, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.json

from asyncloader._util.exceptions import warn
from asyncloader.datasets._formats.tables import arrow, json_syntax
from asyncloader.datasets._formats.tables.converter import Converter
from asyncloader.datasets._formats.tables.json_files import JSONFiles
from asyncloader.datasets._formats.tables.json_objects import ObjectConverter, stacked
from asyncloader.datasets._formats.tables.json_types import KeyType, add_columns, by_key, examples
from asyncloader.datasets._formats.tables.lines import Span, whole_lines
from asyncloader.datasets._formats.tables.names import check_known, no_column
from asyncloader.datasets._formats.tables.table_format import TableFormat
from asyncloader.errors import DataError


class JSONLBlocks(TableFormat):
    def __init__(self, texts: JSONFiles, columns: list[str] | None, stated: dict[str, Any]) -> None:
        super().__init__(texts.files)
        self._texts, self._columns, self._stated = texts, columns, stated
        self._spans: list[Span] = []
        self._keys: dict[str, KeyType] = {}  # These are the chosen keys that were found.
        found: dict[str, None] = {}
        with texts.progress() as bar:
            for file in range(len(texts.files)):
                for span, data in texts.blocks(file, lambda data, _: whole_lines(data), bar):
                    self._index(span, data, found)
        first = texts.files[0].path
        if not found:
            raise DataError(f"{first!r} has no object with a key.")
        for name in columns or ():
            if name not in found:
                raise no_column(name, list(found), repr(first))
        check_known("types", stated, columns or list(found))
        self.types = {name: self._keys[name].arrow_type() for name in columns or found}
        self.large_integers = {name for name, key in self._keys.items() if key.has_large_integer}
        if texts.single_objects and sum(self.sizes) == 1:
            warn(
                f"{first!r} is one JSON object, so the dataset has one sample. If the samples are "
                "inside it, save them as an array of objects, as pandas does with "
                "orient='records'.",
            )

    def converter(self, name: str, fill_null: Any) -> Converter:
        if self.types[name] is None:
            return ObjectConverter(name, self._keys[name].is_nested, fill_null)
        return super().converter(name, fill_null)

    def find_nulls(self, names: list[str]) -> list[str]:
        return self.refuse_rounding([name for name in names if self._keys[name].has_gap])

    @property
    def is_uniform(self) -> bool:
        """Whether the collate step would give each key one form and dtype in all batches."""
        return all(self._keys[name].is_uniform for name, kind in self.types.items() if kind is None)

    def stack(self, name: str, values: list[Any]) -> Any:
        """The default batch of a key that holds lists or objects."""
        return stacked(self._keys[name], values, name)

    def _index(self, span: Span, data: bytes, found: dict[str, None]) -> None:
        if not (rows := _rows(data)):
            return
        block = len(self._spans)
        self._spans.append(span)
        self.sizes.append(len(rows))
        self.paths.append(self._texts.files[span.file].path)
        if not json_syntax.has_whole_lines(data, rows):
            raise self._line_error(data, span)
        is_sparse = json_syntax.has_sparse_keys(data)
        table = None if is_sparse else _parse(data, len(rows))
        objects = []
        if (columns := self._examples(table)) is None:
            columns = by_key(objects := self._objects(data, span))
        found.update(dict.fromkeys(columns))
        chosen = {name: columns[name] for name in self._columns or columns if name in columns}
        if table is not None:
            self.object_bytes += self._size(table)
        elif not is_sparse:
            self.object_bytes += self._size_of(objects, chosen, otherwise=len(data))
        elif json_syntax.has_inner_objects(data):
            self.object_bytes += len(data)
        else:
            self.object_bytes += self._sparse_size(objects, chosen)
        add_columns(self._keys, chosen, not block, self._stated)
        stated = {name: self._keys[name].arrow_type() for name in chosen if name in self._stated}
        if stated and (objects or _parse(data, len(rows), stated) is None):
            objects = objects or self._objects(data, span)
            for name in stated:
                self._values(name, objects, block)

    def _examples(self, table: Any) -> dict[str, list[Any]] | None:
        """For each key, values that show its type. None means that only Python can tell."""
        if table is None:
            return None
        columns: dict[str, list[Any]] = {name: [] for name in table.column_names}
        try:
            for name in columns.keys() & (self._columns or columns):
                # Arrow lets half of a surrogate pair through, and mistakes some lists of nulls.
                table[name].validate(full=True)
                columns[name] = [value for chunk in table[name].chunks for value in examples(chunk)]
        except (pa.ArrowInvalid, OverflowError):
            return None
        return columns

    def _size(self, table: Any) -> int:
        """This sets the default window of a block shuffle, so a new estimate changes the order."""
        names = set(table.column_names).intersection(self._columns or table.column_names)
        return sum(table[name].nbytes for name in names if not arrow.is_number(table[name].type))

    def _size_of(self, objects: list[Any], names: Container[str], otherwise: int) -> int:
        """The `_size` of these keys, without what Arrow may have refused: other keys, and NaN."""
        kept = ({name: row[name] for name in row if name in names} for row in objects)
        text = "\n".join(map(json.dumps, kept)).replace("NaN", "0.5")
        table = _parse(text.replace("Infinity", "0.500000").encode(), len(objects))
        return otherwise if table is None else self._size(table)

    def _sparse_size(self, objects: list[Any], columns: dict[str, list[Any]]) -> int:
        """The same, without making a column for each rare key. Its values count as text."""
        rows = len(objects)
        rare = {name for name, found in columns.items() if len(found) * json_syntax.SPARSE < rows}
        size = self._size_of(objects, columns.keys() - rare, otherwise=0)
        for name in rare:
            if texts := [str(v) for v in columns[name] if isinstance(v, str | list)]:
                size += len("".join(texts).encode(errors="replace")) + 4 * rows + -(-rows // 8)
        return size

    def read(self, block: int) -> list[Any]:
        """A key without an Arrow type gives a list of Python objects."""
        data = self._texts.read(self._spans[block])
        if (table := _parse(data, self.sizes[block], self.types)) is not None:
            return list(table.columns)
        objects = self._objects(data, self._spans[block])
        columns = ((self._values(name, objects, block), kind) for name, kind in self.types.items())
        return [v if kind is None else pa.chunked_array([v], kind) for v, kind in columns]

    def _objects(self, data: bytes, span: Span) -> list[dict[str, Any]]:
        rows = _rows(data)
        with contextlib.suppress(ValueError):
            objects: list[dict[str, Any]] = json.loads(f"[{b','.join(rows).decode()}]")
            if len(objects) == len(rows):
                return objects
        raise self._line_error(data, span)

    def _line_error(self, data: bytes, span: Span) -> DataError:
        for line, text in _lines(data, span):
            place = self._texts.where(span.file, line)
            brackets = text.count(b"[") + text.count(b"{")
            if brackets > arrow.MAX_DEPTH and json_syntax.is_deeper(text, arrow.MAX_DEPTH):
                return json_syntax.depth_error(place)
            try:
                if isinstance(json.loads(text.decode()), dict):
                    continue
                fault = "it is another kind of value"
            except ValueError as error:
                fault = f"{json_syntax.fault(error)} at character {getattr(error, 'colno', 1)}"
            return DataError(
                f"The text in {place}, {text.decode()[:40]!r}, is not a JSON object: {fault}. "
                "A file holds one whole object a line, or one array of objects, and no trailing "
                "commas, comments or code fences."
            )
        raise AssertionError("Valid lines make a valid block.")

    def _values(self, name: str, objects: list[dict[str, Any]], block: int) -> list[Any]:
        key, values = self._keys[name], [row.get(name) for row in objects]
        for row, value in enumerate(values if key.stated is not None else ()):
            try:
                values[row] = key.as_stated(value)
            except ValueError as error:
                raise DataError(
                    f"{name!r} has {repr(error.args[0])[:80]} in {self.place(block, row)}, which "
                    "does not fit what types= states, or the key's other values. Write null for a "
                    "missing value, or leave the key out of types=."
                ) from None
        return values

    def place(self, block: int, row: int) -> str:
        span = self._spans[block]
        return self._texts.where(span.file, list(_lines(self._texts.read(span), span))[row][0])


def _parse(data: bytes, rows: int, types: dict[str, Any] | None = None) -> Any:
    """Arrow's table, or None if it refuses the text or finds another number of rows."""
    if types and any(kind is None for kind in types.values()):
        return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(
                explicit_schema=pa.schema(types) if types else None,
                unexpected_field_behavior="ignore" if types else "infer",
            ),
        )
        return table if len(table) == rows and table.column_names else None
    except (pa.ArrowInvalid, UnicodeError):  # A key may be half of a surrogate pair.
        return None


def _rows(data: bytes) -> list[bytes]:
    return list(filter(bytes.strip, data.splitlines()))


def _lines(data: bytes, span: Span) -> Iterator[tuple[int, bytes]]:
    return ((line, text) for line, text in enumerate(data.splitlines(), span.line) if text.strip())
