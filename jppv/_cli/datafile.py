"""Columns of numbers and of labels from a delimited text file, as spreadsheets save one."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import chardet
import numpy as np

from jppv._base.names import unknown

_ENCODINGS: Any = {"include_encodings": ("utf-8", "utf-16", "utf-32", "cp1252", "latin-1"), "prefer_superset": True}
_DELIMITERS = ",;\t| "
_HEADER_WITHIN = 1000  # lines
_TOTAL = re.compile(r"(?:.* |sub)?totals?(?: \(.*\))?:?", re.IGNORECASE)
# These are also ordinary labels, so they count only once in a column, and near its end.
_SUMMARY = re.compile(r"(?:sum|mean|average|overall|pooled|combined)(?: \(.*\))?:?", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"\s*-?[\d.]+,(?:\d\d?|\d{4,})\s*")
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
    data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    encoding = encoding or chardet.detect(data, max_bytes=len(data) + 1, **_ENCODINGS)["encoding"]
    try:
        if encoding and "\0" not in (text := data.decode(encoding)):
            return text.removeprefix("\N{BYTE ORDER MARK}")
    except (LookupError, UnicodeDecodeError):
        raise ValueError(f"{path} cannot be read as {encoding!r}. Save it as UTF-8, or mend its `encoding`.") from None
    raise ValueError(f"{path} is not text. Save a spreadsheet as CSV (UTF-8).")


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


def _is_number(text: str) -> bool:
    return any(pattern.fullmatch(tidy(text)) for pattern in _NUMBER.values())


def _find_header(path: Path, lines: list[str], names: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter, and the last line and the cells of the row that names every column, next above the numbers."""
    wanted, found, seen = set(map(_heading, names)), [], []
    for rank, delimiter in enumerate(_DELIMITERS):
        match, numbers = None, False
        for row in (reader := _rows(lines[:_HEADER_WITHIN], delimiter)):
            words = sum(x[:1].isalpha() for x in row)
            seen.append((len(wanted & set(map(_heading, row))), delimiter != " ", words, row))
            if seen[-1][0] == len(wanted):
                match = (reader.line_num, -len(row), rank, row)  # type: ignore[attr-defined]
            elif numbers := bool(match and any(map(_is_number, row))):
                break
        # Spaces also split a title into words, so they are the last resort.
        found += [((delimiter == " ", not numbers), *match)] if match else []
    if not any(any(row) for *_, row in seen):
        raise ValueError(f"{path} is empty.")
    if not found:
        row = max(seen, key=lambda x: x[:3])[3]
        missing = next(name for name in names if _heading(name) not in map(_heading, row))
        raise unknown(f"column of {path}:", missing, filter(None, map(tidy, row)))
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


def _body(path: Path, lines: list[str], start: int, delimiter: str, width: int) -> tuple[list[int], list[list[str]]]:
    """The rows that hold anything, and the line of each."""
    rows, numbers, line = [], [], start + 1
    for row in (reader := _rows(lines[start:], delimiter)):
        following = start + reader.line_num + 1  # type: ignore[attr-defined]
        if following - line > 1 and any(x.count(delimiter) >= width - 1 and re.search(r"\n.*\d", x) for x in row):
            raise ValueError(f"{path}, line {line}: a quotation mark opens a cell that swallows the next row.")
        if "".join(row).strip() or (width == 1 and '"' in lines[line - 1]):  # which is how pandas writes a lone NaN
            rows.append(row)
            numbers.append(line)
        line = following
    if not rows:
        raise ValueError(f"{path} has no rows under its header.")
    return numbers, rows


def _columns(path: Path, numbers: list[int], rows: list[list[str]], width: int, spaced: bool) -> list[tuple[str, ...]]:
    """A row may lack its last remarks or end in empty cells, unless its cells could have shifted."""
    columns = list(islice(zip_longest(*rows, [""] * width, fillvalue=""), width))
    columns = [column[:-1] for column in columns]
    if (lengths := set(map(len, rows))) != {width}:
        least = width if spaced else max((i + 1 for i, x in enumerate(columns) if any(map(_is_number, x))), default=0)
        trailing = len(lengths) == 1 or all(map(str.strip, columns[-1]))
        for line, row in zip(numbers, rows):
            if len(row) < least or (len(row) > width and not (trailing and not "".join(row[width:]).strip())):
                raise ValueError(f"{path}, line {line}: {len(row)} cells stand under {width} headings. Check the row.")
    for column in columns:
        for text in dict.fromkeys(column):
            last = text in column[-3:] and _SUMMARY.fullmatch(text.strip()) and column.count(text) == 1
            if last or _TOTAL.fullmatch(text.strip()):
                line = numbers[column.index(text)]
                raise ValueError(f"{path}, line {line}: the row {text!r} looks like a summary. Delete or rename it.")
    return columns


def _cells(path: Path, lines: list[str], names: Sequence[str]) -> tuple[_Cells, bool]:
    """And whether the file may come from where "1.234" means 1234."""
    delimiter, start, header = _find_header(path, lines, names)
    places = {name: _place(path, header, name) for name in names}
    if len(set(places.values())) < len(places):
        raise ValueError(f"Two of the names {', '.join(places)} match the same column of {path}. Use one spelling.")
    numbers, rows = _body(path, lines, start, delimiter, len(header))
    columns = _columns(path, numbers, rows, len(header), delimiter == " ")
    continental = delimiter == ";" or any(map(_DECIMAL_COMMA.fullmatch, chain(*rows[:_HEADER_WITHIN])))
    return _Cells(path, numbers, {name: list(map(tidy, columns[at])) for name, at in places.items()}), continental


def _decimal_mark(cells: _Cells, names: Sequence[str], continental: bool) -> str:
    """The one decimal mark under which every cell is a number."""
    possible, ambiguous = set(_NUMBER), None
    for name in names:
        for text in dict.fromkeys(cells.text[name]):
            fits = {mark for mark in possible if _NUMBER[mark].fullmatch(text)}
            if not fits and _is_number(text):
                raise cells.refuse(name, text, f"{text!r} has another decimal mark than other numbers. Use only one.")
            if not fits:
                raise cells.refuse(name, text, f"{text!r} is not a number." if text else _EMPTY)
            possible = fits
            if not ambiguous and ("," in text or ("." in text and continental)):
                ambiguous = name, text
    if len(possible) == 1:
        return possible.pop()
    if ambiguous:
        why = f"{ambiguous[1]!r} could have a decimal mark or a thousands mark. Add a 0 or drop the mark."
        raise cells.refuse(*ambiguous, why)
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
        cells, continental = _cells(path, lines, list(dict.fromkeys([*numbers, *labels])))
    except csv.Error as error:
        raise ValueError(f"{path} is not a table: {error}. Look for a quotation mark that is never closed.") from None
    mark = _decimal_mark(cells, numbers, continental)
    digits = str.maketrans({mark: ".", _OTHER[mark]: None, " ": None, "'": None})
    found = {name: np.array("\n".join(cells.text[name]).translate(digits).split(), float) for name in numbers}
    return Columns(found, {name: _labels(cells, name) for name in labels})
