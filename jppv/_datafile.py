"""Columns of numbers from a delimited text file, as spreadsheets save one."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ._names import unknown

_DELIMITERS = ",;\t| "
_SUMMARIES = {"total", "totals", "subtotal", "grand total", "sum", "mean", "average"}
_OTHER = {".": ",", ",": "."}
# By decimal mark. Thousands may be grouped by the other mark, a space or an apostrophe.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other}' ]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d+)?"
    )
    for mark, other in _OTHER.items()
}


class Cell(NamedTuple):
    """Text, and where it stood."""

    text: str
    line: int
    column: str

    def refuse(self, path: Path, why: str) -> ValueError:
        """The error for this cell."""
        return ValueError(f"{path}, line {self.line}, column {self.column!r}: {why}")


def _plain(text: str) -> str:
    return " ".join(text.replace("\N{MINUS SIGN}", "-").split()).casefold()


def _rows(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, with their line numbers."""
    reader = csv.reader(
        (line.strip() for line in lines) if delimiter == " " else lines, delimiter=delimiter, skipinitialspace=True
    )
    return ((reader.line_num, row) for row in reader if any(cell.strip() for cell in row))


def _find_header(path: Path, lines: list[str], names: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter, and the line and cells of the first row that names every column."""
    wanted, found, seen = set(map(_plain, names)), [], []
    for rank, delimiter in enumerate(_DELIMITERS):
        for line, row in _rows(lines[:100], delimiter):
            header = [_plain(cell) for cell in row]
            seen.append(header)
            if wanted <= set(header):
                # Spaces also split a title into words, so they are the last resort.
                found.append((delimiter == " ", line, -len(header), rank, header))
                break
    if not found:
        if not seen or any("\0" in line for line in lines[:100]):
            raise ValueError(f"{path} is empty or is not UTF-8 text. Save it as CSV (UTF-8).")
        header = max(seen, key=lambda row: (len(wanted & set(row)), sum(cell[:1].isalpha() for cell in row)))
        raise unknown(f"column of {path}:", next(name for name in names if _plain(name) not in header), header)
    _, line, _, rank, header = min(found)
    # In a file of one column, a comma can only be part of a number.
    return "\t" if len(header) == 1 else _DELIMITERS[rank], line, header


def _decimal_mark(path: Path, cells: list[Cell], delimiter: str) -> str:
    """The one decimal mark under which every cell is a number."""
    possible = set(_NUMBER)
    for cell in cells:
        fits = {mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell.text)}
        if not fits:
            raise cell.refuse(
                path,
                f"{cell.text!r} is not a number." if cell.text else "the cell is empty. Fill it, or delete the row.",
            )
        if not fits & possible:
            raise cell.refuse(
                path, f"{cell.text!r} has another decimal mark than the numbers before it. Use one throughout."
            )
        possible &= fits
    if len(possible) == 1:
        return possible.pop()
    # Only a file with semicolons is likely to come from where "1.234" means 1234.
    for cell in cells:
        if "," in cell.text or ("." in cell.text and delimiter == ";"):
            raise cell.refuse(
                path,
                f"{cell.text!r} could have a decimal mark or a thousands mark. Add a 0 or drop the mark.",
            )
    return "."


def read_columns(path: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The named columns. Case, spacing, the delimiter, a title and empty rows make no difference."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines(keepends=True)
    delimiter, start, header = _find_header(path, lines, names)
    for name in names:
        if header.count(_plain(name)) > 1:
            raise ValueError(f"{path} has more than one column {name!r}. Rename the others.")
    places = {name: header.index(_plain(name)) for name in names}
    cells = []
    for line, row in _rows(lines, delimiter):
        if line > start:
            if any(cell.strip() for cell in row[len(header) :]) or (delimiter == " " and len(row) < len(header)):
                raise ValueError(
                    f"{path}, line {line}: {len(row)} cells stand under {len(header)} headings. Check the separators."
                )
            if summary := _SUMMARIES.intersection(_plain(cell).rstrip(":") for cell in row):
                raise ValueError(f"{path}, line {line}: the row {summary.pop()!r} looks like a summary. Delete it.")
            row += [""] * (len(header) - len(row))
            cells += [Cell(_plain(row[place]), line, name) for name, place in places.items()]
    if not cells:
        raise ValueError(f"{path} has no rows under its header.")
    mark = _decimal_mark(path, cells, delimiter)
    digits = str.maketrans({mark: ".", _OTHER[mark]: None, " ": None, "'": None})
    table = np.array([float(cell.text.translate(digits)) for cell in cells]).reshape(-1, len(places))
    return dict(zip(places, table.T))
