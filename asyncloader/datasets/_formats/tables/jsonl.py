"""Blocks of lines of JSON Lines files."""

import bisect
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from asyncloader.datasets._formats.tables import arrow, records
from asyncloader.datasets._formats.tables.lines import Span, TextFiles, whole_lines
from asyncloader.errors import DataError

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}\r\n'))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_EXACT = 2**53  # A float64 holds every integer up to here.


class JSONLBlocks(records.TableFormat):
    def __init__(self, texts: TextFiles, columns: list[str] | None, stated: dict[str, Any]) -> None:
        super().__init__(texts.files)
        self._texts, self._columns, self._stated = texts, columns, stated
        self._spans: list[Span] = []
        self._may_round: set[int] = set()  # A float64 may have rounded numbers in these blocks.
        self._needs_python: set[int] = set()  # Arrow refuses these blocks, as it does a NaN.
        keys = [self._index(file) for file in range(len(texts.files))]
        filled = [
            (file.path, found) for file, found in zip(texts.files, keys, strict=True) if found
        ]
        if not filled:
            raise DataError(f"{texts.files[0].path!r} has no object with a key.")
        for path, found in filled:
            if columns is None:
                records.check_same_names(*filled[0], path, found)
            for name in columns or ():
                if name not in found:
                    raise records.no_column(name, found, repr(path))
        records.check_known("types", stated, columns or list(self.types))
        self.types = {name: self._final(name, self.types[name]) for name in columns or self.types}
        for block in sorted(self._may_round):
            self._refuse_rounding(block)

    def _index(self, file: int) -> list[str]:
        """Read one file, and return its keys."""
        keys: dict[str, None] = {}
        for span, data in self._texts.blocks(file, lambda data, _: whole_lines(data)):
            rows = list(filter(bytes.strip, data.splitlines()))
            if not rows:
                continue
            block = len(self._spans)
            self._spans.append(span)
            self.sizes.append(len(rows))
            self.paths.append(self._texts.files[file].path)
            self._check_structure(data, rows, span)
            try:
                table = _parse(data)
                keys.update(dict.fromkeys(table.column_names))
            except pa.ArrowInvalid:
                rows = self._rewritten(data, block, keys)
                table = self._checked(rows, None, block)
            if table.num_columns and len(table) != len(rows):
                self._objects(data, span)  # This finds the line with two objects.
            self._add(table, rows, block)
        return list(keys)

    def _check_structure(self, data: bytes, rows: list[bytes], span: Span) -> None:
        """Both parsers recurse without a limit, and Arrow's takes any JSON, across lines too."""
        bare = data.replace(b"\\\\", b"").replace(b'\\"', b"") + b"\n"
        marks = np.frombuffer(bare.translate(None, _NOT_STRUCTURE), np.uint8)
        in_text = np.logical_xor.accumulate(marks == ord('"'))
        depths = np.where(in_text, 0, _STEPS[marks]).cumsum(dtype=np.int32)
        ends = marks <= ord("\r")
        if (
            depths.max() > arrow.MAX_DEPTH
            or depths.min() < 0
            or depths[ends].any()
            or in_text[ends].any()
            or not all(row.lstrip()[:1] == b"{" and row.rstrip()[-1:] == b"}" for row in rows)
        ):
            if len(rows) == 1 and depths.max() > arrow.MAX_DEPTH:
                raise DataError(
                    f"The JSON in {self._where(data, span, 0)} is nested more than "
                    f"{arrow.MAX_DEPTH} levels deep."
                )
            if len(rows) == 1:
                self._objects(data, span)
                return
            lines = data.splitlines(keepends=True)
            half = len(lines) // 2
            for skipped, part in ((0, lines[:half]), (half, lines[half:])):
                if rest := list(filter(bytes.strip, part)):
                    later = span._replace(line=span.line + skipped)
                    self._check_structure(b"".join(part), rest, later)

    def _objects(
        self, data: bytes, span: Span, constant: Callable[[str], float] = float
    ) -> list[dict[str, Any]]:
        """The rows through Python's parser, which says what is wrong with a line."""
        objects, decode = [], json.JSONDecoder(parse_constant=constant).decode
        for line, text in _lines(data, span):
            try:
                objects.append(decode(text.decode()))
                if isinstance(objects[-1], dict):
                    continue
                fault = "it is another kind of value"
            except ValueError as error:
                fault = getattr(error, "msg", str(error)[:100]).removesuffix(" at")
                fault += f" at character {getattr(error, 'colno', 1)}"
            raise DataError(
                f"The text in {self._texts.where(span.file, line)}, {text.decode()[:40]!r}, "
                f"is not a JSON object: {fault}. JSON Lines has one whole object a line, and no "
                "array around them, trailing commas, comments or code fences."
            )
        return objects

    def _rewritten(self, data: bytes, block: int, keys: dict[str, None]) -> list[bytes]:
        """Rows to settle types by, where Arrow refused: the chosen keys, with finite numbers."""
        self._needs_python.add(block)
        rows = []
        for row in self._objects(data, self._spans[block], lambda _: 0.5):
            keys.update(dict.fromkeys(row))
            rows.append(json.dumps({k: row[k] for k in self._columns or row if k in row}).encode())
        return rows

    def _checked(self, rows: list[bytes], schema: Any, block: int) -> Any:
        try:
            return _parse(b"\n".join(rows), schema)
        except pa.ArrowInvalid:
            raise self._mismatch_error(rows, schema, block) from None

    def _mismatch_error(self, rows: list[bytes], schema: Any, block: int) -> DataError:
        """The error for the first row that does not go with those before it, or with `schema`."""

        def fault(count: int) -> str:
            try:
                _parse(b"\n".join(rows[: count + 1]), schema)
            except pa.ArrowInvalid as error:
                return str(error).removeprefix("JSON parse error: ").split(" in row ")[0][:200]
            return ""

        row = bisect.bisect(range(len(rows) - 1), False, key=lambda count: bool(fault(count)))
        return DataError(
            f"The object in {self.place(block, row)} does not fit: {fault(row)!r}. "
            "A key must hold one kind of value throughout, which agrees with any types=. "
            "Write null for a missing value, or leave the key out with columns=."
        )

    def _add(self, table: Any, rows: list[bytes], block: int) -> None:
        names = [n for n in table.column_names if self._columns is None or n in self._columns]
        for name in self.types.keys() - set(names):
            self.first_nulls.setdefault(name, (block, 0))
        for name in names:
            column, kind = table[name], _without_times(table[name].type)
            if name not in self.types and block:
                self.first_nulls[name] = 0, 0
            elif column.null_count and name not in self.first_nulls:
                self.first_nulls[name] = block, pc.index(column.is_null(), True).as_py()
            if arrow.is_list(kind) and pc.list_flatten(column).null_count:
                self.null_items.add(name)
            known = self.types.get(name, pa.null())
            try:
                pair = [pa.schema([(name, known)]), pa.schema([(name, kind)])]
                self.types[name] = pa.unify_schemas(pair, promote_options="permissive")[0].type
            except (pa.ArrowInvalid, pa.ArrowTypeError):
                raise self._mismatch_error(rows, pa.schema([(name, known)]), block) from None
            self.object_bytes += 0 if arrow.is_number(kind) else column.nbytes
            if name not in self._stated and any(map(_has_large_numbers, column.chunks)):
                self._may_round.add(block)
        if stated := [(n, self._final(n, self.types[n])) for n in names if n in self._stated]:
            self._checked(rows, pa.schema(stated), block)

    def _final(self, name: str, kind: Any) -> Any:
        if name not in self._stated:
            return _without_times(kind)
        if arrow.is_list(kind):
            return pa.list_(self._final(name, kind.value_type))
        return self._stated[name]

    def _refuse_rounding(self, block: int) -> None:
        span = self._spans[block]
        data = self._texts.read(span)
        for row, values in enumerate(self._objects(data, span)):
            for name, kind in self.types.items():
                if name not in self._stated and _is_rounded(values.get(name), kind):
                    raise DataError(
                        f"{name!r} has an integer in {self._where(data, span, row)} that would be "
                        "rounded, because the key does not fit int64 throughout. Pass "
                        f"types={{{name!r}: 'uint64'}}, or 'float64' to accept that."
                    )

    def read(self, block: int) -> list[Any]:
        data = self._texts.read(self._spans[block])
        schema = pa.schema(self.types)
        if block in self._needs_python:
            objects = self._objects(data, self._spans[block])
            return list(pa.Table.from_pylist(objects, schema).columns)
        return list(_parse(data, schema).columns)

    def _where(self, data: bytes, span: Span, row: int) -> str:
        return self._texts.where(span.file, list(_lines(data, span))[row][0])

    def place(self, block: int, row: int) -> str:
        return self._where(self._texts.read(self._spans[block]), self._spans[block], row)


def _lines(data: bytes, span: Span) -> Iterator[tuple[int, bytes]]:
    return ((line, text) for line, text in enumerate(data.splitlines(), span.line) if text.strip())


def _parse(data: bytes, schema: Any = None) -> Any:
    return pyarrow.json.read_json(
        pa.BufferReader(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        pyarrow.json.ParseOptions(
            explicit_schema=schema,
            unexpected_field_behavior="infer" if schema is None else "ignore",
        ),
    )


def _without_times(kind: Any) -> Any:
    """Arrow takes text that looks like a time for one."""
    if arrow.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _without_times(field.type)) for field in kind])
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _has_large_numbers(array: Any) -> bool:
    if arrow.is_list(array.type):
        return _has_large_numbers(array.values)
    if pa.types.is_struct(array.type):
        return any(_has_large_numbers(array.field(i)) for i in range(array.type.num_fields))
    if array.type not in (pa.int64(), pa.float64()):
        return False
    return any(abs(end.as_py() or 0) >= _EXACT for end in pc.min_max(array).values())


def _is_rounded(value: Any, kind: Any) -> bool:
    if isinstance(value, list):
        return any(_is_rounded(item, kind.value_type) for item in value)
    if isinstance(value, dict):
        return any(_is_rounded(value.get(field.name), field.type) for field in kind)
    return isinstance(value, int) and kind == pa.float64() and abs(value) > _EXACT
