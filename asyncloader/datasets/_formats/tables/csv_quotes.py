"""Quotes that are ordinary characters, but pair up across lines and so would join several rows."""

from asyncloader.datasets._formats.tables.csv_syntax import NUMBER, Syntax, Where
from asyncloader.datasets._formats.tables.lines import count_lines
from asyncloader.errors import DataError


class StrayQuotes:
    """Finds out whether one file's quoted line breaks are more likely the ends of rows."""

    def __init__(self, syntax: Syntax, width: int, in_doubt: bool) -> None:
        self._syntax, self._width = syntax, width
        self._is_possible = in_doubt and width > 1
        self._signs = self._line = 0  # The row that starts in this line has the most signs.

    def add(self, data: bytes, line: int, rows: int) -> None:
        """Look at a block, which starts in `line` and has this many rows."""
        if not self._is_possible or b'"' not in data or count_lines(data) <= rows:
            return
        separator, lines = self._syntax.separator, data.splitlines()
        if any(text.count(separator.encode()) != self._width - 1 for text in lines if text.strip()):
            self._is_possible = False
            return
        for first, _, cells in self._syntax.rows(data, line):
            if not (breaks := count_lines("|".join(cells).encode())):
                continue
            own = lines[first - line : first - line + breaks + 1]
            apart = [text.decode().split(separator) for text in own if text.strip()]
            numeric = [i for i, cell in enumerate(cells) if NUMBER.fullmatch(cell)]
            if not all(NUMBER.fullmatch(row[i].strip()) for row in apart for i in numeric):
                self._is_possible = False
                return
            # Real text seldom has tabs, numbers in the right places, or many lines that fit.
            if (signs := (separator == "\t") + bool(numeric) + (breaks > 1)) > self._signs:
                self._signs, self._line = signs, first

    def conclude(self, where: Where, doubts: list[str]) -> None:
        """Raise, or add a warning where there is only one sign."""
        if not (self._is_possible and self._signs):
            return
        message = (
            f"A quote in {where(self._line)} joins several lines, although each of them is a whole "
            "row. If quotes are ordinary characters in this file, pass quoted=False. If the line "
            "breaks belong to the cell, pass quoted=True."
        )
        if self._signs > 1:
            raise DataError(message)
        doubts.append(message)
