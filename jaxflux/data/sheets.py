"""The layout of a CSV file: its separator, the line of its header, and its grid of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import pandas as pd
from bs4.dammit import UnicodeDammit

from .cells import TableError, decimal_marks, key

_SEPARATORS = ",;\t|"
_SAMPLE_ROWS, _SAMPLE_CELLS = 200, 5000


class Row(NamedTuple):
    """A row's first and last line, counted from 1, and its cells without the empty ones at its end."""

    line: int
    last_line: int
    cells: list[str]

    def has_numbers(self) -> bool:
        return any(map(decimal_marks, self.cells))


@dataclass(frozen=True)
class Sheet:
    """A table's names, its first rows, and the text below its header, which starts on `first_line`."""

    separator: str
    names: list[str]
    sample: list[Row]
    body: str
    first_line: int

    def grid(self, decimal: str | None) -> pd.DataFrame:
        """The rows that aren't empty, indexed by line, with columns by position and NaN for an empty cell.

        A column of plain numbers with this decimal mark arrives as numbers; with None, all are text.
        """
        width = len(self.names)
        self._check_widths(self.sample)
        # Rows may end in any number of spare separators, and pandas needs a column for each.
        spare = max(line.count(self.separator) for line in islice(_lines(self.body), len(self.sample)))
        try:
            grid = self._parse(max(width, spare) + 1, decimal)
        except pd.errors.ParserError:
            self._check_widths(_rows(self.body, self.separator, self.first_line, strict=True))
            grid = self._parse(width, decimal, usecols=range(width))
        grid.index = self._line_numbers(len(grid))
        for place, column in grid.items():
            if column.dtype.kind == "O":
                text = column.astype("string").str.strip()
                grid[place] = text.mask(text == "")
        if grid.iloc[:, width:].notna().any(axis=None):
            self._check_widths(_rows(self.body, self.separator, self.first_line))
        return grid.iloc[:, :width].dropna(how="all")

    def _parse(self, columns: int, decimal: str | None, usecols: range | None = None) -> pd.DataFrame:
        return pd.read_csv(
            io.BytesIO(self.body.encode()),
            sep=self.separator,
            names=range(columns),
            usecols=usecols,
            index_col=False,
            decimal=decimal or ".",
            dtype=None if decimal else str,
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
        )

    def _line_numbers(self, rows: int) -> pd.Index:
        if rows == self.body.count("\n"):
            return pd.RangeIndex(self.first_line, self.first_line + rows)
        # A quoted cell spans lines. Strictness keeps a stray quotation mark from swallowing rows.
        records = _rows(self.body, self.separator, self.first_line, strict=True)
        return pd.Index([row.line for row in records])

    def _check_widths(self, rows: Iterable[Row]) -> None:
        for row in rows:
            if len(row.cells) > len(self.names):
                raise TableError(
                    f"line {row.line} has {len(row.cells)} cells, but there are {len(self.names)} columns; "
                    f"a cell that holds {self.separator!r} needs quotation marks"
                )


def decode(content: bytes, encoding: str | None, skip: Collection[int]) -> str:
    """The file's text, with each line ended by a line feed, and the lines in `skip` emptied."""
    text = _text(content, encoding).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise TableError(f"line {line} holds a NUL character; save a spreadsheet as CSV, or pass encoding=")
    if skip:
        text = "\n".join("" if number in skip else line for number, line in enumerate(text.split("\n"), 1))
    return text if text.endswith("\n") else text + "\n"


def read(text: str, separator: str | None, header: bool | int | None, wanted: Collection[str]) -> Sheet:
    """Finds what isn't given of the layout. `wanted` are names that the header is expected to hold."""
    first_line = 1 if header is None or header is False else int(header)
    text = _from_line(text, first_line)
    separator = separator or _separator(text, headed=header is not False)
    rows = _sample(text, separator, first_line)
    if not rows:
        raise TableError("it is empty" if first_line == 1 else f"it has nothing from line {first_line} on")
    if header is False:
        return Sheet(separator, [str(place) for place in range(len(_typical(rows)))], rows, text, first_line)

    top = rows[0] if header else _header(rows, wanted)
    names = [top.cells[0].removeprefix("# "), *top.cells[1:]]  # NumPy writes its header as a comment.
    below = [row for row in rows if row.line > top.line]
    if not below:
        raise TableError(f"it has no rows below the header on line {top.line}")
    return Sheet(separator, names, below, _from_line(text, top.last_line - first_line + 2), top.last_line + 1)


def _text(content: bytes, encoding: str | None) -> str:
    if not content:
        return ""
    if encoding:
        try:
            return content.decode(encoding)
        except UnicodeDecodeError as error:
            raise TableError(f"it is not in the encoding {encoding!r} ({error})") from None
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    text, found = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    # No Western word has four accented letters in a row.
    if not found.startswith("utf") and (found != "windows-1252" or re.search(r"[^\0-\x7f]{4}", text)):
        raise TableError(
            "it is not text in Unicode or Windows' Western encoding; "
            "save a spreadsheet as CSV in UTF-8, or pass an encoding= such as 'cp1251'"
        )
    return text


def _from_line(text: str, line: int) -> str:
    parts = text.split("\n", line - 1)
    return parts[-1] if len(parts) == line else ""


def _lines(text: str) -> Iterator[str]:
    """As `io.StringIO(text)`, but without a copy of a large text of which only the top is read."""
    start = 0
    while end := text.find("\n", start) + 1:
        yield text[start:end]
        start = end


def _rows(text: str, separator: str, first_line: int, strict: bool = False) -> Iterator[Row]:
    reader = csv.reader(_lines(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = first_line
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            yield Row(line, first_line + reader.line_num - 1, cells)
            line = first_line + reader.line_num
    except csv.Error as error:
        raise TableError(
            f"line {line} has a quotation mark that isn't closed, or a huge cell ({error})"
        ) from None


def _sample(text: str, separator: str, first_line: int = 1) -> list[Row]:
    """The first rows that aren't empty. Of very wide ones, a few are enough."""
    sample: list[Row] = []
    for row in _rows(text, separator, first_line):
        if row.cells:
            sample.append(row)
        if len(sample) >= _SAMPLE_ROWS or sum(len(row.cells) for row in sample[:-4]) > _SAMPLE_CELLS:
            break
    return sample


def _typical(rows: list[Row]) -> list[str]:
    """A data row of the width that holds the most cells. The top half is left out: it may be a preamble."""
    lower = rows[len(rows) // 2 :]
    counts = Counter(len(row.cells) for row in lower)
    return max((row.cells for row in lower), key=lambda cells: counts[len(cells)] * len(cells))


def _separator(text: str, headed: bool) -> str:
    """The one that divides both the names and the data, and leaves the most text in whole numbers."""
    for candidates in (_SEPARATORS, " "):
        scores = {}
        for separator in candidates:
            try:
                rows = _sample(text, separator) if separator in text else []
            except TableError:
                continue
            if rows and (width := len(_typical(rows))) > 1:
                cells = [cell for row in rows for cell in row.cells]
                has_names = any(len(row.cells) > 1 and not all(map(decimal_marks, row.cells)) for row in rows)
                if has_names or not headed or len(rows[0].cells) > 1:
                    scores[separator] = sum(len(cell) for cell in cells if decimal_marks(cell)), width
        if scores:
            return max(scores, key=lambda separator: scores[separator])
    # One column, whose commas are decimal commas unless they close the line.
    return "," if ",\n" in text else ";"


def _header(rows: list[Row], wanted: Collection[str]) -> Row:
    """The first row with the wanted names, or else the first that spans the table. Titles lie above it."""
    typical, keys = _typical(rows), set(map(key, wanted))
    width = len(typical)
    named = [row for row in rows if keys and keys <= set(map(key, row.cells)) and 2 * len(row.cells) > width]
    if named:
        return max(named, key=lambda row: len(row.cells) >= width)
    for row, following in zip(rows, [*rows[1:], None]):
        is_comment = row.cells[0].startswith("#") and following and not following.has_numbers()
        # A column of row numbers has no name.
        spans_the_table = len(row.cells) >= width and row.cells.count("") <= typical.count("") + 1
        if spans_the_table and not is_comment:
            break
    if row.has_numbers():
        raise TableError(
            f"line {row.line} holds numbers, and no line above it names all {width} columns; "
            "pass header=False if the file has no names, or their line's number as header="
        )
    return row
