"""A table's file as text, whether it is compressed, a workbook or in another encoding."""

import io
import posixpath
import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
from bs4.dammit import UnicodeDammit
from pandas.io.common import get_handle

from .cells import TableError, proven_decimal_mark

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_FORMULA = re.compile(rb"[<:]f[ >]")
# How the files start that are no text, what they are, and what reads them.
_OTHER_FORMATS = {
    rb"\x1f\x8b|BZh\d1|\xfd7zXZ": "compressed, but its name doesn't say so; end it in .gz, .bz2 or .xz",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or an archive, so its name must end in .xlsx, .xls or .zip",
    rb"MATLAB \d": "a MATLAB file; read it with scipy.io.loadmat, or save it with writetable",
    rb"PAR1": "a Parquet file; read it with pandas.read_parquet",
    rb"ARROW1": "a Feather file; read it with pandas.read_feather",
    rb"\x89HDF": "an HDF5 file; read it with h5py or pandas.read_hdf",
    rb"\x93NUMPY": "a NumPy file; read it with numpy.load",
    rb"SQLite format": "an SQLite database; read it with pandas.read_sql",
    rb"RD[AX]\d\n|X\n\0\0": "one of R's own files; save it with write.csv",
    rb"%PDF": "a PDF document",
    rb'\s*(\[\s*)?\{\s*"': "JSON; read it with pandas.read_json",
    rb"(?i)\s*<(\?xml|!doctype|html|table)": "HTML or XML; read it with pandas.read_html or pandas.read_xml",
    rb"(?i)(\s*%[^\n]*\n)*\s*@relation": "an ARFF file; read it with scipy.io.arff.loadarff",
}


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in _WORKBOOKS


def text_of(
    path: Path, encoding: str | None, sheet: str | int | None, skip: Collection[int], decimal: str | None
) -> tuple[str, str | None]:
    """The text, and its decimal mark if that is known. A workbook becomes CSV.

    Each line ends in a line feed, and those in `skip` are emptied.
    """
    # Python's own errors for a missing file or a folder name the path.
    path.open("rb").close()
    if sheet is not None and not is_workbook(path):
        raise TableError(f"sheet= is for a workbook, whose name ends in one of {_WORKBOOKS}")
    if is_workbook(path):
        text, decimal = _as_csv(_sheet(path, sheet), decimal)
    else:
        text = _decoded(_content(path), encoding)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise TableError(f"line {line} holds a NUL character; save a spreadsheet as CSV, or pass encoding=")
    if skip:
        text = "\n".join("" if number in skip else line for number, line in enumerate(text.split("\n"), 1))
    return text if text.endswith("\n") else text + "\n", decimal


def _content(path: Path) -> bytes:
    try:
        with get_handle(path, "rb", compression="infer", is_text=False) as file:
            content = file.handle.read()
    except Exception as error:  # Each kind of archive has errors of its own.
        raise TableError(f"it can't be decompressed as its name suggests ({error})") from None
    for start, what in _OTHER_FORMATS.items():
        if re.match(start, content[:100_000]):
            raise TableError(f"it is {what}")
    return content


def _sheet(path: Path, sheet: str | int | None) -> pd.DataFrame:
    try:
        options = {"header": None, "dtype": object, "keep_default_na": False, "engine": "calamine"}
        found = pd.read_excel(io.BytesIO(path.read_bytes()), None if sheet is None else [sheet], **options)
    except Exception as error:
        raise TableError(f"it can't be read as a workbook ({error})") from None
    filled = {name: cells for name, cells in found.items() if cells.size}
    if len(filled) > 1:
        raise TableError(f"it has the sheets {list(filled)}; choose one with sheet=")
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        for name in filled:
            _refuse_bare_formulas(path, name)
    return next(iter(filled.values()), pd.DataFrame())


def _as_csv(cells: pd.DataFrame, decimal: str | None) -> tuple[str, str | None]:
    """True numbers are written with the decimal mark of those that were typed as text."""
    decimal = decimal or proven_decimal_mark(cell for cell in cells.to_numpy().flat if isinstance(cell, str))
    if decimal == ",":
        cells = cells.map(lambda cell: str(cell).replace(".", ",") if isinstance(cell, float) else cell)
    # A line stays a row of the sheet, so that messages and `skip` count as the spreadsheet does.
    return cells.replace(r"[\r\n]+", " ", regex=True).to_csv(header=False, index=False), decimal


def _refuse_bare_formulas(path: Path, sheet: str | int) -> None:
    """Some programs write formulas without their results, and such cells would be read as empty."""
    with zipfile.ZipFile(path) as book:
        sheets = ElementTree.fromstring(book.read("xl/workbook.xml")).findall(".//{*}sheet")
        entry = sheets[sheet] if isinstance(sheet, int) else next(s for s in sheets if s.get("name") == sheet)
        link = next(value for name, value in entry.items() if name.endswith("}id"))
        links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
        target = next(one.attrib["Target"] for one in links if one.get("Id") == link)
        content = book.read(posixpath.join("/xl", target)[1:])
    for cell in ElementTree.fromstring(content).iterfind(".//{*}c[{*}f]") if _FORMULA.search(content) else ():
        if not cell.findtext("{*}v") and cell.get("t") != "str":
            raise TableError(
                f"cell {cell.get('r')} holds a formula without its result; open the workbook in a "
                "spreadsheet, and save it again"
            )


def _decoded(content: bytes, encoding: str | None) -> str:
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
