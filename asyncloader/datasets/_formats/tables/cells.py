"""The type of a CSV column: the one way of reading it that all of its cells allow."""

import datetime
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from asyncloader.datasets._formats.tables.arrow import EXACT, dtype_of
from asyncloader.errors import DataError, OptionError, OptionTypeError

Place = tuple[int, int]  # It is a block and a row in it.

_GROUP = "[ '\u2019\u00a0\u202f{}]"  # These may separate thousands.
_SPECIAL = "(?i:nan|inf|infinity)"
_DAYS = (
    *("%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)
_TIMES = ("", " %H:%M", " %H:%M:%S")
_ISO = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?$"
_SMALL_INTEGER = r"^-?(0|[1-9]\d{0,14})$"
_PLAIN_DECIMAL = r"^-?(0|[1-9]\d{0,14})(\.\d+)?$"
_CODE = re.compile("0[0-9]+")  # A code, such as a postcode, makes its column text.
# These are pandas' markers of a missing value, without "nan", which is a float.
_MISSING = (
    *("", "NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "NULL", "null", "None"),
    *("1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
# What a person would call a number, a date or a truth value, whether or not we can read it.
_LOOKS_TYPED = (
    "^(-?[\uff0c-\uff0e\uff10-\uff19]+"  # These are full-width digits and marks.
    r"|(?i:true|false)|\d{4}[-/]\d\d?[-/]\d\d?([T ]\d\d?:\d\d.*)?"
    r"|(\d\d?[-.]\d\d?[-.]\d{4}|\d\d?/\d\d?/\d\d(\d\d)?)( \d\d?:\d\d.*)?"
    r"|\(?[-+" + "\u2212" + r"]?[$€£¥]? ?"
    r"((0|[1-9]\d{0,18}|[1-9]\d{0,2}(" + _GROUP.format(".,") + r"\d{3})+)([.,]\d+)?|\.\d+)"
    r"([eE][-+]?\d{1,3})?(\)|-| ?[%$€£¥]| [\pL°][\pL/²³]{0,3})?)$"
)


@dataclass(frozen=True)
class CellOptions:
    """The user's options for reading cells."""

    null_values: list[str]
    decimal: str | None
    date_format: str | None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise OptionError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if not isinstance(self.date_format, str | None):
            raise OptionTypeError(
                f"date_format must be a string such as '%d/%m/%Y', not {self.date_format!r}."
            )

    def text(self, cells: Any) -> Any:
        """The cells with nulls for the markers."""
        if not self.null_values:
            return cells
        return pc.if_else(pc.is_in(cells, pa.array(self.null_values)), None, cells)

    def values(self, cells: Any) -> Any:
        """The cells as a `CellParser` takes them: trimmed, and with nulls for the missing."""
        cells = pc.utf8_trim_whitespace(cells)
        return pc.if_else(pc.is_in(cells, pa.array([*_MISSING, *self.null_values])), None, cells)


class CellParser(NamedTuple):
    """One way to turn cells into values."""

    kind: Any  # This is an Arrow type.
    form: str = ""  # It is a decimal mark or a strptime format, or empty for integers and ISO 8601.
    stated: bool = False  # The user says that these are numbers, so 007 is one.

    @property
    def is_number(self) -> bool:
        return bool(pa.types.is_integer(self.kind) or pa.types.is_floating(self.kind))

    def read(self, cells: Any) -> Any:
        """Raises `ValueError` unless every cell can be read in this way."""
        if self.is_number:
            return self._numbers(cells)
        if self.kind == pa.bool_():
            _require(cells, "^(?i:true|false|[01])$" if self.stated else "^(?i:true|false)$")
        elif self.form:
            return self._dates(cells)
        else:
            _require(cells, _ISO)
        return cells.cast(self.kind)

    def _numbers(self, cells: Any) -> Any:
        if _all_match(cells, _SMALL_INTEGER):
            return cells.cast(self.kind)
        group, mark = _GROUP.format("." if self.form == "," else ","), f"[{self.form or '.'}]"
        # A float would round a longer integer, and a leading zero marks a code.
        whole = r"\d+" if self.stated else r"0|[1-9]\d{0,14}" if self.form else r"0|[1-9]\d*"
        if self.form:
            whole += rf"|[1-9]\d{{0,2}}({group}\d{{3}})+"
        number = f"({whole})({mark}0*)?" if self.form else whole
        if pa.types.is_floating(self.kind):
            lead = r"\d*" if self.stated else r"(0|[1-9]\d*)?"
            number = rf"(({whole})({mark}\d*)?|{lead}{mark}\d+)([eE][-+]?\d{{1,3}})?|{_SPECIAL}"
        _require(cells, f"^[-+\u2212]?({number})$")
        if _matches(cells, f"^[+\u2212]|{group}"):
            cells = pc.replace_substring_regex(cells, rf"^\+|{group}", "")
            cells = pc.replace_substring(cells, "\u2212", "-")
        if pa.types.is_integer(self.kind):
            return pc.replace_substring_regex(cells, f"{mark}0*$", "").cast(self.kind)
        cells = pc.replace_substring(cells, ",", ".") if self.form == "," else cells
        numbers = cells.cast(self.kind)
        if _matches(cells.filter(pc.is_inf(numbers)), r"\d"):
            raise ValueError("out of range")
        return numbers

    def _dates(self, cells: Any) -> Any:
        # Arrow's own strptime would take the 31st of February for a day in March.
        texts = pc.unique(cells.drop_null())
        dates = [datetime.datetime.strptime(text.as_py(), self.form) for text in texts]
        known = pa.array(dates, pa.timestamp("us")).cast(self.kind)
        return pa.chunked_array([known]).take(pc.index_in(cells, texts))

    def first_failure(self, cells: Any) -> int | None:
        """The row of the first cell that cannot be read."""
        if self._allows(cells.slice(0, 1)) and self._allows(cells):
            return None
        low, high = 0, len(cells)
        while high - low > 1:
            middle = 1 if high == len(cells) and low == 0 else (low + high) // 2
            low, high = (middle, high) if self._allows(cells[low:middle]) else (low, middle)
        return low

    def _allows(self, cells: Any) -> bool:
        try:
            self.read(cells)
        except ValueError:
            return False
        return True


def _matches(cells: Any, pattern: str) -> int:
    return int(pc.sum(pc.match_substring_regex(cells, pattern), min_count=0).as_py())


def _all_match(cells: Any, pattern: str) -> bool:
    return bool(_matches(cells, pattern) == len(cells) - cells.null_count)


def _require(cells: Any, pattern: str) -> None:
    if not _all_match(cells, pattern):
        raise ValueError("another spelling")


def _candidate_parsers(stated: Any, options: CellOptions) -> list[CellParser]:
    """The ways in which a column might be read, best first."""
    marks = options.decimal or ".,"
    if stated is not None:
        forms = [""] if stated == pa.bool_() else marks
        return [CellParser(stated, form, True) for form in forms]
    moment = pa.timestamp("us")
    formats = [day + time for day in _DAYS for time in _TIMES]
    dates = [
        CellParser(moment if any(code in form for code in ("%H", "%I")) else pa.date32(), form)
        for form in ([options.date_format] if options.date_format else formats)
    ]
    numbers = [CellParser(pa.int64()), *(CellParser(pa.float64(), mark) for mark in marks)]
    moments = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
    iso = [CellParser(kind) for kind in (pa.date32(), *moments)]
    return [*dates, *numbers, CellParser(pa.bool_()), *iso]


class TypeInference:
    """What the cells seen so far say about one column."""

    def __init__(self, name: str, stated: Any, options: CellOptions) -> None:
        self._name, self._stated, self._options = name, stated, options
        self._candidates = [] if stated == pa.string() else _candidate_parsers(stated, options)
        self.filled = self._typed = 0
        self._failure: tuple[Place, str] | None = None  # The last candidate failed on this cell.
        self._example: tuple[Place, str] | None = None  # It is the first cell with a mark or slash.
        self._separator = ""  # This is the separator of the file that holds the example.
        self._spaced: tuple[Place, str] | None = None  # It is the first cell such as "1 200".
        self.has_large_integer = False  # A float64 would round it.
        self.odd_place: Place | None = None  # This cell made a column of values text.

    def add(self, cells: Any, block: int, separator: str) -> None:
        if self._stated == pa.string():
            return
        cells = self._options.values(cells)
        filled = len(cells) - cells.null_count
        self.filled += filled
        if not filled:
            return
        settled = self._candidates and all(parser.is_number for parser in self._candidates)
        has_points = self._example and self._candidates == [CellParser(pa.float64(), ".")]
        nothing_new = _PLAIN_DECIMAL if has_points else _SMALL_INTEGER
        if settled and self._stated is None and _all_match(cells, nothing_new):
            self._typed += filled
            return
        self._typed += _matches(cells, _LOOKS_TYPED)
        if not self._candidates:
            return
        if self._example is None:
            row = pc.index(pc.match_substring_regex(cells, r"[.,/]|\d-"), True).as_py()
            if row >= 0:
                self._example, self._separator = ((block, row), cells[row].as_py()), separator
        if self._spaced is None and self._example is None:
            row = pc.index(pc.match_substring_regex(cells, r"^\d+( \d+)+$"), True).as_py()
            self._spaced = ((block, row), cells[row].as_py()) if row >= 0 else None
        failures = [parser.first_failure(cells) for parser in self._candidates]
        self._candidates = [
            r for r, row in zip(self._candidates, failures, strict=True) if row is None
        ]
        if not self._candidates:
            row = max(row for row in failures if row is not None)
            self._failure = (block, row), cells[row].as_py()
        elif pa.types.is_integer((best := self._candidates[0]).kind):
            ends = pc.min_max(best.read(cells)).values()
            self.has_large_integer |= any(abs(end.as_py()) > EXACT for end in ends)

    def conclude(self, where: Callable[[int, int], str], doubts: list[str]) -> CellParser | None:
        """Return the column's parser, or None if it is text. Adds what deserves a warning."""
        name, candidates = self._name, self._candidates
        as_text = f"types={{{name!r}: str}}"

        def has(place: Place, cell: str) -> str:
            return f"Column {name!r} has {cell[:80]!r} in {where(*place)}"

        if self._failure is not None:
            cell = self._failure[1]
            marker = f"null_values=[{cell[:80]!r}] if it marks a missing value"
            if self._stated is not None:
                raise DataError(
                    f"{has(*self._failure)}, which cannot be read as {dtype_of(self._stated)}. "
                    f"Pass {marker}, or {as_text} to keep the column as text."
                )
            if 2 * self._typed < self.filled or _CODE.fullmatch(cell):
                return None
            if cell == name:
                raise DataError(f"{has(*self._failure)}, so the header is repeated. Remove it.")
            self.odd_place = self._failure[0]
            doubts.append(
                f"{has(*self._failure)}, which cannot be read as a number, date or truth value, "
                "so the column is text. Remove any units beside numbers. Otherwise pass "
                f"{marker}, date_format= for dates, a dtype such as 'uint64' in types= for long "
                f"numbers, or {as_text} if it is text."
            )
        if not candidates or (self._stated is None and not self.filled):
            return None
        forms = [parser.form for parser in candidates]
        is_guess = candidates[0].is_number and not self._options.decimal
        if self._example is None:
            if is_guess and self._spaced and self._stated is None:
                raise DataError(
                    f"{has(*self._spaced)}, which may be one number or several. Pass "
                    f"types={{{name!r}: int}} or {as_text}."
                )
        elif is_guess:
            # Where commas separate cells, a point is decimal and a comma may make a list.
            is_plain = "," not in self._example[1] and self._separator != ";"
            if (forms == [".", ","] and not is_plain) or (forms == [","] == [self._separator]):
                raise DataError(
                    f"{has(*self._example)}, and nothing shows which mark is the decimal one. "
                    f"Pass decimal='.' or decimal=',', or {as_text}."
                )
            if forms == [","] and self._separator != ";" and self._stated is None:
                doubts.append(
                    f"{has(*self._example)}, which is read as one number with a decimal comma. "
                    f"Pass decimal=',' if that is right, or {as_text} if it is a list."
                )
        elif len(forms) > 1 and forms[0].startswith("%d") and forms[1].startswith("%m"):
            raise DataError(
                f"{has(*self._example)}, and no date shows whether the day or the month comes "
                f"first. Pass date_format={forms[0]!r} or date_format={forms[1]!r}, or {as_text}."
            )
        return candidates[0]
