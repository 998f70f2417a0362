"""The layout of a table's text: its separator, its header and its units. pandas cuts it into cells."""

import io
import re
from collections import Counter
from collections.abc import Collection
from itertools import compress, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..columns.text import MISSING, decimal_marks, is_unit, loose_key
from .cells import TableError

# A space stands for any run of spaces and tabs.
_SEPARATORS, SPACES = ",;\t|", " "
_SAMPLE_ROWS, _SAMPLE_CELLS = 200, 5000
_QUOTED = re.compile(r'"[^"]*"')


class Row(NamedTuple):
    """A row's first and last line, counted from 1, and its cells without the empty ones at its end."""

    line: int
    last_line: int
    cells: list[str]
    is_comment: bool

    def has_numbers(self) -> bool:
        return any(map(decimal_marks, self.cells))


class Sheet(NamedTuple):
    """A table's names and units, its first rows, and its `lines` of data, which start on `first_line`.

    The first column is `unheaded` if it holds row names for which the header has no cell.
    """

    separator: str
    names: list[str]
    units: list[str]
    has_row_names: bool
    unheaded: bool
    sample: list[Row]
    lines: list[str]
    first_line: int

    def grid(self, decimal: str | None) -> pd.DataFrame:
        """The rows that aren't empty, indexed by line, with columns by position and NaN for an empty cell.

        A column of plain numbers with this decimal mark arrives as numbers; with None, all are text.
        """
        width, options = len(self.names), {"decimal": decimal} if decimal else {"dtype": str}
        grid = _parse(self.lines, self.separator, self.first_line, width, **options)
        for place, column in grid.items():
            if column.dtype.kind == "O":
                text = column.astype("string").str.strip()
                grid[place] = text.mask(text == "")
        filled = grid.notna().to_numpy()
        counts = filled.shape[1] - filled[:, ::-1].argmax(1)
        for row in np.flatnonzero((counts != width) & filled.any(1)):
            line = self.lines[grid.index[row] - self.first_line]
            if counts[row] > width:
                remedy = f"a cell that holds {self.separator!r} needs quotation marks"
            elif line.count('"') % 2 == 0 and (count := _count(line, self.separator)) < width:
                counts[row], remedy = (
                    count,
                    "mark each cell that is missing, or leave the line out with skip=",
                )
            else:
                continue
            raise TableError(
                f"line {grid.index[row]} has {counts[row]} cells, but there are {width} columns; {remedy}"
            )
        return grid.iloc[filled.any(1), :width]


def _count(line: str, separator: str) -> int:
    bare = _QUOTED.sub("q", line) if '"' in line else line
    return len(bare.split()) if separator == SPACES else bare.count(separator) + 1


def _parse(lines: list[str], separator: str, first_line: int, width: int = 1, **options: Any) -> pd.DataFrame:
    """The records, indexed by the line on which each starts."""
    counts = (
        map(len, map(str.split, lines)) if separator == SPACES else map(str.count, lines, repeat(separator))
    )
    most = max(counts) + (separator != SPACES)
    text = "\n".join(map(str.strip, lines) if separator == SPACES else lines) + "\n"
    options |= {
        "sep": r"\s+" if separator == SPACES else separator,
        "names": range(max(width, most) + 1),
        "index_col": False,
    }
    options |= {
        "keep_default_na": False,
        "na_values": [""],
        "skipinitialspace": True,
        "skip_blank_lines": False,
    }
    try:
        grid = pd.read_csv(io.BytesIO(text.encode()), low_memory=False, **options)
    except pd.errors.ParserError:
        odd = (number for number, line in enumerate(lines, first_line) if line.count('"') % 2)
        raise TableError(f"line {next(odd, first_line)} has a quotation mark that isn't closed") from None
    breaks = np.zeros(len(grid), int)
    for _, column in grid.items() if len(grid) < len(lines) and '"' in text else ():
        if column.dtype.kind == "O":
            breaks += column.astype("string").str.count("\n").to_numpy(int, na_value=0)
    grid.index = first_line + np.arange(len(grid)) + np.cumsum(breaks) - breaks
    for line, count in zip(grid.index[breaks > 0] - first_line, breaks[breaks > 0]):
        # A stray quotation mark would swallow whole rows, up to the next.
        if width > 1 and all(one.count(separator) >= width - 1 for one in lines[line : line + count + 1]):
            raise TableError(f"line {line + first_line} has a quotation mark that isn't closed")
    return grid


def _sample(lines: list[str], separator: str, first_line: int) -> list[Row]:
    """The first rows that aren't empty. Of very wide ones, a few are enough."""
    blank = next((number for number, line in enumerate(lines) if line.strip()), 0)
    grid = _parse(
        lines[blank : blank + 2 * _SAMPLE_ROWS], separator, first_line + blank, dtype=str, nrows=_SAMPLE_ROWS
    )
    sample: list[Row] = []
    for line, record in zip(grid.index, grid.to_numpy(object, na_value="").tolist()):
        cells = [cell.strip() for cell in record]
        while cells and not cells[-1]:
            cells.pop()
        if cells and sum(len(row.cells) for row in sample[:-4]) <= _SAMPLE_CELLS:
            sample.append(
                Row(
                    line,
                    line + "".join(record).count("\n"),
                    cells,
                    bool(re.match(r"#(?!\d+$)|%(\s|$)", cells[0])),
                )
            )
    return sample


def read(text: str, separator: str | None, header: bool | int | None, wanted: Collection[str]) -> Sheet:
    """Finds what isn't given of the layout. `wanted` are names that the header is expected to hold."""
    first = 1 if header is None or header is False else int(header)
    lines = text.split("\n")[:-1]
    if not any(map(str.strip, lines[first - 1 :])):
        raise TableError("it is empty" if first == 1 else f"it has nothing from line {first} on")
    separator = separator or _separator(lines[first - 1 :], headed=header is not False)
    if not (rows := _sample(lines[first - 1 :], separator, first)):
        raise TableError("it is empty")
    width, units, has_row_names, unheaded = len(_typical(rows)), [], False, False
    if header is False:
        names, last = [str(place) for place in range(width)], 0
    else:
        if separator == SPACES:
            rows = [_in_words(row, lines[row.line - 1], width) for row in rows]
        rows, with_row_names = _with_row_names(rows, lines, separator, width)
        top = rows[0] if header else _header(rows, wanted, exact=separator == SPACES)
        names, last = [top.cells[0].removeprefix("# "), *top.cells[1:]], top.last_line
        has_row_names = (unheaded := top is with_row_names) or lines[top.line - 1].startswith(
            f'""{separator}'
        )
        rows = [row for row in rows if row.line > last]
        if _holds_units(rows):
            units, last, rows = [cell.strip("[]()") for cell in rows[0].cells], rows[0].last_line, rows[1:]
    body = _without_comments(lines[last:], separator, len(names))
    if not (rows := [row for row in rows if body[row.line - last - 1]]):
        raise TableError(f"it has no rows below the header on line {last}")
    return Sheet(separator, names, units, has_row_names, unheaded, rows, body, last + 1)


def _without_comments(lines: list[str], separator: str, width: int) -> list[str]:
    """A line that starts with `#` or `%` is data if it has a cell for each column, or lies within quotes."""
    quotes, counted = 0, 0
    for number in list(compress(range(len(lines)), map(str.startswith, lines, repeat(("#", "%"))))):
        quotes, counted = quotes + sum(line.count('"') for line in lines[counted:number]), number
        count, stands_alone = _count(lines[number], separator), lines[number][1:2] in " #%"
        is_data = count == width > 1 and not (stands_alone and separator == SPACES)
        if not is_data and quotes % 2 == 0 and (stands_alone or count == 1 < width):
            lines[number] = ""
    return lines


def _typical(rows: list[Row]) -> list[str]:
    """A data row of the width that holds the most cells. The top half is left out: it may be a preamble."""
    rows = [row for row in rows if not row.is_comment] or rows
    lower = rows[len(rows) // 2 :]
    counts = Counter(len(row.cells) for row in lower)
    return max((row.cells for row in lower), key=lambda cells: counts[len(cells)] * len(cells))


def _separator(lines: list[str], headed: bool) -> str:
    """The one that divides both the names and the data, and leaves the most text in whole numbers."""
    top, samples, scores = "\n".join(lines[: 2 * _SAMPLE_ROWS]) + "\n", {}, {}
    for separator in _SEPARATORS + SPACES:
        try:
            rows = _sample(lines, separator, 1) if separator in top + SPACES * ("\t" in top) else []
        except TableError:
            continue
        if rows and (width := len(_typical(rows))) > 1:
            cells = [cell for row in rows for cell in row.cells]
            has_names = any(len(row.cells) > 1 and not all(map(decimal_marks, row.cells)) for row in rows)
            if has_names or not headed or len(rows[0].cells) > 1:
                samples[separator] = [row for row in rows if not row.is_comment]
                scores[separator] = separator != SPACES, sum(len(c) for c in cells if decimal_marks(c)), width
    # One column, whose commas are decimal commas unless they close the line.
    best = max(scores, key=scores.__getitem__, default="," if ",\n" in top else ";")
    spaced = [row for row in samples.get(SPACES, ()) if row.has_numbers()]
    is_regular = len({len(row.cells) for row in spaced}) == 1 and best in samples
    return SPACES if is_regular and _only_seems_to_separate(best, samples[best], spaced, lines) else best


def _only_seems_to_separate(separator: str, rows: list[Row], spaced: list[Row], lines: list[str]) -> bool:
    """Whether tabs only align the numbers, or all commas are decimal commas. `spaced` is cut at spaces."""
    data = {row.line: lines[row.line - 1] for row in spaced}
    others = [row for row in rows if row.line not in data]
    if any(row.has_numbers() and row.line > min(data) for row in others):
        return False
    names = max((len(row.cells) for row in others), default=0)
    if separator == ",":
        is_whole = lambda cell: "," not in cell or re.fullmatch(r"[-+−]?\d+,\d+([eE][-+]?\d+)?", cell)
        return names < 2 and all(is_whole(cell) for row in spaced for cell in row.cells)
    counts = [{line.rstrip(end).count("\t") + 1 for line in data.values()} for end in ("", None)]
    is_run = lambda cell: not decimal_marks(cell) and " " in cell and all(map(decimal_marks, cell.split()))
    has_runs = names not in counts[1] and any(is_run(cell) for row in rows for cell in row.cells)
    is_uneven = min(map(len, counts)) > 1 and names in (0, 1, len(spaced[0].cells))
    return separator == "\t" and (has_runs or is_uneven)


def _in_words(row: Row, line: str, width: int) -> Row:
    """A header between spaces: its comment mark is no name, and a unit belongs to the name before it."""
    if row.has_numbers():
        return row
    line = line.strip().lstrip("#%").strip()
    words = row.cells[1:] if not row.cells[0].strip("#%") else [row.cells[0].lstrip("#%"), *row.cells[1:]]
    ways = re.findall(r"\S+(?:\s+(?:\([^()]*\)|\[[^][]*\]))?", line), re.split(r"\s{2,}|\t", line)
    has_loose_units = any(word[0] in "([" for word in words if word) and not all(
        word[0] in "([" for word in words if word
    )
    names = next(
        (
            way
            for way in (*[words] * (not has_loose_units), *ways)
            if len(way) == width and '"' not in "".join(way)
        ),
        None,
    )
    return row._replace(cells=names or (ways[0] if has_loose_units else row.cells))


def _with_row_names(
    rows: list[Row], lines: list[str], separator: str, width: int
) -> tuple[list[Row], Row | None]:
    """R's `write.table` puts no name above the row names, which it quotes or counts. Gives that row too."""
    top, *data = rows
    firsts = [row.cells[0] for row in data]
    if not data or top.has_numbers() or len(top.cells) != width - 1 or len(set(firsts)) < len(firsts):
        return rows, None
    starts = [lines[row.line - 1].lstrip() for row in rows]
    are_quoted = all(line[0] == '"' for line in starts) and (
        "".join(firsts).isdecimal() or starts[1].count('"') < 2 * width
    )
    are_counted = (
        separator in " \t" and firsts == [str(n + 1) for n in range(len(firsts))] and len(firsts) > 2
    )
    if not (are_quoted or are_counted):
        return rows, None
    return [top := top._replace(cells=["", *top.cells]), *data], top


def _header(rows: list[Row], wanted: Collection[str], exact: bool) -> Row:
    """The first row with the wanted names, or else the first that spans the table. Titles lie above it."""
    typical, keys = _typical(rows), set(map(loose_key, wanted))
    width = len(typical)
    named = [
        row for row in rows if keys and keys <= set(map(loose_key, row.cells)) and 2 * len(row.cells) > width
    ]
    if named:
        return max(named, key=lambda row: len(row.cells) == width if exact else len(row.cells) >= width)
    rows = _below_a_block(rows, width)
    for row, following in zip(rows, [*rows[1:], None]):
        is_comment = row.is_comment and following and (following.is_comment or not following.has_numbers())
        # A column of row numbers has no name.
        spans_the_table = len(row.cells) >= width and row.cells.count("") <= typical.count("") + 1
        if spans_the_table and not is_comment and not (exact and len(row.cells) > width):
            break
    if row.has_numbers():
        raise TableError(
            f"line {row.line} holds numbers, and no line above it names all {width} columns; "
            "pass header=False if the file has no names, or their line's number as header="
        )
    return row


def _below_a_block(rows: list[Row], width: int) -> list[Row]:
    """The rows from the names on, if an empty line parts these from a block such as `Device,X1`."""
    numeric = [place for place, cell in enumerate(rows[-1].cells) if decimal_marks(cell)]
    is_word = lambda cell: cell and not (decimal_marks(cell) or MISSING.fullmatch(cell))
    for number, (above, row) in enumerate(pairwise(rows), 1):
        if not any(is_word(above.cells[place]) for place in numeric if place < len(above.cells)):
            break  # That may be data, which must not be passed over.
        has_names = len(row.cells) == width and all(map(is_word, row.cells))
        if has_names and row.line > above.last_line + 1 and not _holds_units(rows[number:]):
            return rows[number:]
    return rows


def _holds_units(rows: list[Row]) -> bool:
    """Whether the first row has units above the numbers, and nothing but a dash above any text."""
    if len(rows) < 2 or rows[0].is_comment:
        return False
    numeric = {place for row in rows[1:] for place, cell in enumerate(row.cells) if decimal_marks(cell)}
    units = {place: cell for place, cell in enumerate(rows[0].cells) if cell.strip("-[]()")}
    are_marked = all(cell[0] in "[(" for cell in units.values())
    are_units = all(is_unit(cell) and (are_marked or place in numeric) for place, cell in units.items())
    return bool(numeric) and are_units and len(units) >= (1 if are_marked else 2)
