"""Blocks of rows of CSV files."""

import functools
import itertools
import math
import re
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from asyncloader._util.exceptions import warn
from asyncloader._util.progress import Progress
from asyncloader.datasets._formats.tables import csv_syntax
from asyncloader.datasets._formats.tables.cells import CellOptions, CellParser, TypeInference
from asyncloader.datasets._formats.tables.csv_quotes import StrayQuotes
from asyncloader.datasets._formats.tables.csv_syntax import Cells, Header, Layout, Syntax
from asyncloader.datasets._formats.tables.lines import Span, TextFiles, count_lines
from asyncloader.datasets._formats.tables.names import check_known, find_column, folded, no_column
from asyncloader.datasets._formats.tables.table_format import TableFormat
from asyncloader.errors import DataError

_TOTALS = {"total", "totals", "grand total", "sum"}
_EMPTY_CELL = re.compile(rb'^""\r?$', re.MULTILINE)  # pandas writes a lone null so.
_MAX_DOUBTS = 3  # The warning shows this many.


class _Block(NamedTuple):
    span: Span
    header: Header
    positions: dict[str, int]  # It holds the chosen columns that the file has.
    is_padded: bool


class CSVBlocks(TableFormat):
    def __init__(
        self,
        texts: TextFiles,
        columns: list[str] | None,
        stated: dict[str, Any],
        layout: Layout,
        options: CellOptions,
    ) -> None:
        super().__init__(texts.files)
        self._texts, self._options = texts, options
        self._blocks: list[_Block] = []
        self._columns, self._stated = columns, stated
        self._doubts: list[str] = []  # These are guesses that the user should know of.
        self._trimmed: dict[str, tuple[int, int]] = {}  # Here only some cells lose spaces.
        self._names: dict[str, None] = {}  # These are the names in all headers.
        inferences: dict[str, TypeInference] = {}
        with texts.progress() as bar:
            with_totals = [self._index(n, layout, inferences, bar) for n in range(len(texts.files))]
        if not self._blocks:
            raise DataError(f"{texts.files[0].path!r} has no rows of data.")
        check_known("types", stated, list(inferences))
        present = set(map(folded, self._names))
        for name in columns or ():
            if folded(name) not in present:
                raise no_column(name, list(self._names), repr(texts.files[0].path))
        self._parsers = [c.conclude(self.place, self._doubts) for c in inferences.values()]
        rows = sum(self.sizes)
        self._with_nulls = {name for name, c in inferences.items() if c.filled < rows}
        self.large_integers = {name for name, c in inferences.items() if c.has_large_integer}
        for name, parser in zip(inferences, self._parsers, strict=True):
            self.types[name] = pa.string() if parser is None else parser.kind
            if parser is None and name in self._trimmed:
                self._doubts.append(
                    f"Column {name!r} has spaces around some cells, as in "
                    f"{self.place(*self._trimmed[name])}, and they are dropped. Pass "
                    f"types={{{name!r}: str}} to keep them."
                )
        self._refuse_units(list(inferences.values()))
        for blocks in filter(None, with_totals):
            self._refuse_totals(blocks)
        if shown := self._doubts[:_MAX_DOUBTS]:
            more = len(self._doubts) - len(shown)
            warn("\n".join(shown) + f"\nThere are {more} more." * bool(more))

    def _index(
        self, file: int, layout: Layout, inferences: dict[str, TypeInference], bar: Progress
    ) -> range | None:
        """Read one file. Returns its blocks if its last row is labelled as a total."""
        where = functools.partial(self._texts.where, file)
        opening: tuple[int, Syntax] | None = None

        def cut(data: bytes, line: int) -> int:
            nonlocal opening
            if line > 1 and opening is not None:
                return opening[1].cut(data, line, where)
            start, syntax = opening = csv_syntax.preamble(data, layout, where)
            size = syntax.cut(data[start:], line + count_lines(data[:start]), where)
            # The first block must reach the header.
            return start + size if any(syntax.rows(data[start : start + size], 1)) else 0

        header, quotes, first, label = None, None, len(self._blocks), ""
        empty_line = 0
        for span, data in self._texts.blocks(file, cut, bar):
            if header is None or quotes is None:
                assert opening is not None
                header = csv_syntax.header(data, *opening, layout, where)
                quotes = StrayQuotes(header.syntax, len(header.names), layout.quoted is None)
                is_aligned = header.syntax.is_padded(data[: header.end])
                positions = self._choose(header, file, inferences)
                line, data = span.line + count_lines(data[: header.end]), data[header.end :]
                span = Span(file, span.start + header.end, len(data), line)
            cells, written, is_padded = self._cells(data, span, header, None)
            if len(cells) == 1 and (empty := _EMPTY_CELL.search(data)):
                empty_line = empty_line or span.line + count_lines(data[: empty.start()])
            if not len(cells[0]):
                continue
            number = len(self._blocks)
            self._blocks.append(_Block(span, header, positions, is_padded))
            self.sizes.append(len(cells[0]))
            self.paths.append(self._texts.files[file].path)
            self._refuse_unnamed(cells, number)
            quotes.add(data, span.line, len(cells[0]))
            for name, position in positions.items():
                inferences[name].add(cells[position], number, header.syntax.separator)
                self.object_bytes += cells[position].nbytes
                if is_padded and not is_aligned and name not in self._stated:
                    self._note_trimming(name, cells[position], written[position], number)
            label = next(filter(None, (column[-1].as_py() for column in cells)))
        if empty_line:
            self._doubts.append(
                f"The only cell in {where(empty_line)} is empty, so that row is left out. Write NA "
                "for a missing value."
            )
        if quotes is not None:
            quotes.conclude(where, self._doubts)
        return range(first, len(self._blocks)) if label.strip(": ").lower() in _TOTALS else None

    def _note_trimming(self, name: str, cells: Any, written: Any, block: int) -> None:
        """Spaces around the names or all cells are layout, but around some they may be data."""
        changed = pc.not_equal(cells, written)
        row = pc.index(changed, True).as_py()
        if row >= 0 and not pc.all(pc.or_(changed, pc.equal(cells, ""))).as_py():
            self._trimmed.setdefault(name, (block, row))

    def _choose(
        self, header: Header, file: int, inferences: dict[str, TypeInference]
    ) -> dict[str, int]:
        """The position of each chosen column that a file has. New columns join `inferences`."""
        named = [name for position, name in enumerate(header.names) if name or position == 0]
        known, present = set(map(folded, inferences)), set(map(folded, named))
        new = [name for name in named if folded(name) not in known]
        place = f"The header in {self._texts.where(file, header.line)}"
        if (self._columns or known) and present.isdisjoint(
            map(folded, self._columns or inferences)
        ):
            raise no_column(next(iter(self._columns or inferences)), named, place)
        for name in self._columns or new:
            if name not in inferences:
                inferences[name] = TypeInference(name, self._stated.get(name), self._options)
        self._names.update(dict.fromkeys(named))
        # Only the first column may go without a name.
        return {
            name: find_column(name, header.names if name else header.names[:1], place)
            for name in inferences
            if folded(name) in present
        }

    def _refuse_unnamed(self, cells: list[Any], block: int) -> None:
        names = self._blocks[block].header.names
        for position in range(1, len(names)) if self._columns is None else ():
            if names[position]:
                continue
            if (row := pc.index(pc.not_equal(cells[position], ""), True).as_py()) >= 0:
                raise DataError(
                    f"Column {position + 1} has no name, but a value in {self.place(block, row)}. "
                    "Name it, choose others with columns=, or skip a title with skip_lines=."
                )

    def _refuse_units(self, columns: list[TypeInference]) -> None:
        """The first row is no sample if it alone keeps several columns, and all, from a type."""
        odd = [column.odd_place for column in columns if column.odd_place is not None]
        if len(odd) > 1 and set(odd) == {(0, 0)} and not any(self._parsers):
            raise DataError(
                f"The row in {self.place(0, 0)} has text where the rows below have numbers or "
                "dates, so it seems to give units or more names. Remove it, or pass names= and "
                "skip_lines=. If it is a sample, state with types= that those columns are str."
            )

    def _refuse_totals(self, blocks: range) -> None:
        """A last row that is labelled as a total is one if it also holds a column's sum."""
        positions = self._blocks[blocks[0]].positions
        typed = enumerate(zip(self.types, self._parsers, strict=True))
        numeric = [i for i, (name, how) in typed if name in positions and how and how.is_number]
        sums = dict.fromkeys(numeric, 0.0)
        for block in blocks:
            columns = self.read(block)
            for i in numeric:
                sums[i] += pc.sum(columns[i].cast(pa.float64(), safe=False), min_count=0).as_py()
        for i in numeric:
            if (last := columns[i][-1].as_py()) and math.isclose(2 * last, sums[i], rel_tol=1e-4):
                raise DataError(
                    f"The row in {self.place(blocks[-1], len(columns[i]) - 1)} holds the totals of "
                    "the rows above, so it is no sample. Remove it."
                )

    def _cells(self, data: bytes, span: Span, header: Header, is_padded: bool | None) -> Cells:
        width = len(header.names)
        if is_padded is None:
            is_padded = header.syntax.is_padded(data)
        try:
            return header.syntax.parse(data, width, is_padded)
        except pa.ArrowInvalid as error:
            for line, _, cells in header.syntax.rows(data, span.line):
                if len(cells) != width:
                    raise DataError(
                        f"The row in {self._texts.where(span.file, line)} has {len(cells)} cells, "
                        f"but there are {width} columns. Is it cut short, or does a cell with "
                        f"{header.syntax.separator!r} in it lack quotes? If line {header.line} is "
                        "not the header, pass skip_lines=; for another separator, separator=."
                    ) from None
            where = self._texts.where(span.file, span.line)
            raise DataError(f"The rows from {where} on are not CSV: {str(error)!r}.") from None

    def find_nulls(self, names: list[str]) -> list[str]:
        return self.refuse_rounding([name for name in names if name in self._with_nulls])

    def read(self, block: int) -> list[Any]:
        span, header, positions, is_padded = self._blocks[block]
        cells, written, _ = self._cells(self._texts.read(span), span, header, is_padded)
        found = {n: written[i] if n in self._stated else cells[i] for n, i in positions.items()}
        return [
            self._column(parser, found[name]) if name in found else None
            for name, parser in zip(self.types, self._parsers, strict=True)
        ]

    def _column(self, parser: CellParser | None, cells: Any) -> Any:
        if parser is None:
            return self._options.text(cells)
        return parser.read(self._options.values(cells))

    def place(self, block: int, row: int) -> str:
        span, header, *_ = self._blocks[block]
        rows = header.syntax.rows(self._texts.read(span), span.line)
        return self._texts.where(span.file, next(itertools.islice(rows, row, None))[0])
