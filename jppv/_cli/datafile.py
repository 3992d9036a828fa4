"""Columns of numbers and of labels from a delimited text file, as spreadsheets save one."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from bs4 import UnicodeDammit

from .._names import unknown

_DELIMITERS = ",;\t| "
_HEADER_WITHIN = 1000  # lines
_SUMMARY = re.compile(r"\s*(?:(?:sub ?|grand )?totals?|sum|mean|average):?\s*", re.IGNORECASE)
_OTHER = {".": ",", ",": "."}
# By decimal mark. Thousands may be grouped by the other mark, a space or an apostrophe.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other}' ]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    )
    for mark, other in _OTHER.items()
}
_EMPTY = "the cell is empty. Fill it, or delete the row."


class Columns(NamedTuple):
    """What was read, by the names that were asked for."""

    numbers: dict[str, np.ndarray]
    labels: dict[str, list[str]]


class _Cells(NamedTuple):
    """Each column's text, and the line of each row."""

    path: Path
    lines: list[int]
    text: dict[str, list[str]]

    def refuse(self, column: str, text: str, why: str) -> ValueError:
        """The error for a column's first cell with this text."""
        line = self.lines[self.text[column].index(text)]
        return ValueError(f"{self.path}, line {line}, column {column!r}: {why}")


def read_text(path: Path, encoding: str | None = None) -> str:
    """A file in UTF-8, UTF-16 or Western Windows' code page, unless `encoding` names another."""
    # By a byte-order mark or else in this order, and by no statistical guess, which would misread short files.
    found = UnicodeDammit(path.read_bytes(), user_encodings=[encoding or "utf-8", "windows-1252", "latin-1"])
    if "\0" in (text := found.unicode_markup or ""):
        raise ValueError(f"{path} is not text. Save a spreadsheet as CSV (UTF-8).")
    if encoding and found.original_encoding != encoding.lower():
        raise ValueError(f"{path} cannot be read as {encoding!r}. Name a code page such as 'cp1250', or leave it out.")
    return text


def tidy(text: str) -> str:
    """A cell without the differences that a reader cannot see."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\N{MINUS SIGN}", "-").replace("\N{ZERO WIDTH SPACE}", "")
        text = text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return " ".join(text.split())


def _heading(text: str) -> str:
    return tidy(text.replace("_", " ")).casefold()


def _rows(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    spaced = map(str.strip, lines) if delimiter == " " else lines
    return csv.reader(spaced, delimiter=delimiter, skipinitialspace=True)


def _find_header(path: Path, lines: list[str], names: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter, and the last line and the cells of the first row that names every column."""
    wanted, found, seen = set(map(_heading, names)), [], []
    for rank, delimiter in enumerate(_DELIMITERS):
        for row in (reader := _rows(lines[:_HEADER_WITHIN], delimiter)):
            seen.append(row)
            if wanted <= set(map(_heading, row)):
                # Spaces also split a title into words, so they are the last resort.
                found.append((delimiter == " ", reader.line_num, -len(row), rank, row))  # type: ignore[attr-defined]
                break
    if not any(map(any, seen)):
        raise ValueError(f"{path} is empty.")
    if not found:
        row = max(seen, key=lambda row: (len(wanted & set(map(_heading, row))), sum(x[:1].isalpha() for x in row)))
        missing = next(name for name in names if _heading(name) not in map(_heading, row))
        raise unknown(f"column of {path}:", missing, map(tidy, row))
    _, line, _, rank, header = min(found)
    # In a file of one column, a comma can only be part of a cell.
    return "\t" if len(header) == 1 else _DELIMITERS[rank], line, header


def _place(path: Path, header: list[str], name: str) -> int:
    """Where a column stands. Case tells two apart only where one is spelt exactly as asked and the file has both."""
    alike = [i for i, cell in enumerate(header) if _heading(cell) == _heading(name)]
    exact = [i for i in alike if tidy(header[i]) == name]
    if len(alike) > 1 and len(exact) != 1:
        raise ValueError(f"{path} has more than one column {name!r}. Rename the others.")
    return (exact or alike)[0]


def _cells(path: Path, lines: list[str], names: Sequence[str]) -> tuple[_Cells, str]:
    delimiter, start, header = _find_header(path, lines, names)
    places, width = {name: _place(path, header, name) for name in names}, len(header)
    if len(set(places.values())) < len(places):
        raise ValueError(f"Two of the names {', '.join(places)} match the same column of {path}. Use one spelling.")
    rows, numbers, line = [], [], start + 1
    for row in (reader := _rows(lines[start:], delimiter)):
        following = start + reader.line_num + 1  # type: ignore[attr-defined]
        if following - line > 1 and any("\n" in x and x.count(delimiter) >= width - 1 for x in row):
            raise ValueError(
                f"{path}, line {line}: a quotation mark opens a cell that swallows the next row. Close it."
            )
        if "".join(row).strip():
            if len(row) != width and ("".join(row[width:]).strip() or delimiter == " "):
                raise ValueError(f"{path}, line {line}: {len(row)} cells stand under {width} headings. Check the row.")
            rows.append(row + [""] * (width - len(row)))
            numbers.append(line)
        line = following
    if not rows:
        raise ValueError(f"{path} has no rows under its header.")
    columns = list(islice(zip(*rows), width))
    for column in columns:
        if summary := next(filter(_SUMMARY.fullmatch, dict.fromkeys(column)), None):
            line = numbers[column.index(summary)]
            raise ValueError(f"{path}, line {line}: the row {summary!r} looks like a summary. Delete or rename it.")
    return _Cells(path, numbers, {name: list(map(tidy, columns[at])) for name, at in places.items()}), delimiter


def _decimal_mark(cells: _Cells, names: Sequence[str], delimiter: str) -> str:
    """The one decimal mark under which every cell is a number."""
    possible, doubtful = set(_NUMBER), None
    for name in names:
        for text in dict.fromkeys(cells.text[name]):
            fits = {mark for mark in possible if _NUMBER[mark].fullmatch(text)}
            if not fits and any(pattern.fullmatch(text) for pattern in _NUMBER.values()):
                raise cells.refuse(name, text, f"{text!r} has another decimal mark than other numbers. Use only one.")
            if not fits:
                raise cells.refuse(name, text, f"{text!r} is not a number." if text else _EMPTY)
            possible = fits
            # Only a file with semicolons is likely to come from where "1.234" means 1234.
            if not doubtful and ("," in text or ("." in text and delimiter == ";")):
                doubtful = name, text
    if len(possible) == 1:
        return possible.pop()
    if doubtful:
        why = f"{doubtful[1]!r} could have a decimal mark or a thousands mark. Add a 0 or drop the mark."
        raise cells.refuse(*doubtful, why)
    return "."


def _labels(cells: _Cells, name: str) -> list[str]:
    spellings: dict[str, str] = {}
    for text in dict.fromkeys(cells.text[name]):
        if not text:
            raise cells.refuse(name, text, _EMPTY)
        if (first := spellings.setdefault(text.casefold(), text)) != text:
            raise cells.refuse(name, text, f"{text!r} differs from {first!r} only in case. Respell one of them.")
    return cells.text[name]


def read_columns(
    path: Path, numbers: Sequence[str], labels: Sequence[str] = (), encoding: str | None = None
) -> Columns:
    """The named columns. Case, spacing, the delimiter, a title and empty rows make no difference."""
    lines = list(io.StringIO(read_text(path, encoding), newline=None))
    try:
        cells, delimiter = _cells(path, lines, list(dict.fromkeys([*numbers, *labels])))
    except csv.Error as error:
        raise ValueError(f"{path} is not a table: {error}. Look for a quotation mark that is never closed.") from None
    mark = _decimal_mark(cells, numbers, delimiter)
    digits = str.maketrans({mark: ".", _OTHER[mark]: None, " ": None, "'": None})
    return Columns(
        {name: np.array("\n".join(cells.text[name]).translate(digits).split(), float) for name in numbers},
        {name: _labels(cells, name) for name in labels},
    )
