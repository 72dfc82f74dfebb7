"""Tables as people save them: CSV with any usual separator, or xlsx, with titles and empty rows."""

import csv
import io
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.errors import InputError
from nnunet_ext.storage import MAX_TEXT_BYTES, read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: dict[int, list[str]]
    """By their numbers in the file, each at least as long as the header."""


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()


def read_table(path: Path, is_header: Callable[[list[str]], bool], remedy: str) -> Table:
    """As `find_table`, but raise `InputError` with `remedy` if there is no header."""
    if table := find_table(path, is_header):
        return table
    raise InputError.at(path, "has no header row that can be recognised", remedy)


def find_table(path: Path, is_header: Callable[[list[str]], bool]) -> Table | None:
    """The rows below the first one that `is_header` accepts, in any sheet and with any separator."""
    for sheet in _sheets(path) if path.suffix.lower() == ".xlsx" else _separations(path):
        rows = ((number, cells) for number, row in enumerate(sheet, 1) if any(cells := _trimmed(row)))
        header = next((cells for _, cells in rows if is_header(cells)), None)
        if header is not None:
            body = {n: cells + [""] * (len(header) - len(cells)) for n, cells in rows if cells != header}
            return Table(header, body)
    return None


def _trimmed(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _separations(path: Path) -> Iterator[list[list[str]]]:
    text = read_text(path)
    for separator in ",;\t|":
        try:
            yield list(csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise InputError.at(path, f"is not a table ({error})", "Save it as CSV or xlsx") from None


def _sheets(path: Path) -> list[list[list[str]]]:
    import openpyxl  # takes a fifth of a second

    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(entry.file_size for entry in archive.infolist())
        if unpacked > MAX_TEXT_BYTES:
            raise InputError.at(
                path, "unpacks to more than the limit of 64 MB", "Save just the table that is needed"
            )
        with path.open("rb") as file:
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            for sheet in sheets:
                sheet.reset_dimensions()  # a sheet's stated size is often wrong
            return [[["" if cell is None else str(cell) for cell in row] for row in s.values] for s in sheets]
    except (OSError, zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise InputError.at(
            path, f"cannot be read as a workbook ({error})", "Save it again as xlsx"
        ) from None
