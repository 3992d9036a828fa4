"""A config's [data]: which columns of a file go to which inputs."""

import copy
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jppv._base.limits import require_memory
from jppv._base.names import unknown
from .datafile import Columns, read_columns, tidy
from .values import only, read_value

FILE_KEYS = ("file", "encoding")
_OF_LABELS = ("labels", "count")
_FORMS = 'a column\'s name, as in y = "score"; a list of names; or { labels = "county" } for a column of names'


def leaves(table: dict[str, Any], stops: Collection[str] = (), prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A nested table's entries by dotted name, as TOML nests those. A table with a key in `stops` is one entry."""
    for key, entry in table.items():
        nested = isinstance(entry, dict) and not entry.keys() & stops
        yield from leaves(entry, stops, f"{prefix}{key}.") if nested else [(prefix + key, entry)]


def as_list(entry: Any, where: str) -> list[str]:
    """One column's name, or several."""
    names = entry if isinstance(entry, list) else [entry]
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{where} must be {_FORMS}; got {entry!r}.")
    return names


def read(table: dict[str, Any], folder: Path, file: Path | None, numbers: list[str], labels: list[str]) -> Columns:
    """Columns of the table's `file`, or of the one that takes its place."""
    if not all(isinstance(table.get(key, ""), str) for key in FILE_KEYS):
        raise ValueError('`file` and `encoding` are text, as in file = "data.csv".')
    if file is None and "file" not in table:
        raise ValueError("Add 'file' to [data], or pass --data.")
    return read_columns(file or folder / table["file"], numbers, labels, table.get("encoding"))


def _named_columns(sources: dict[str, Any], *, indicators: bool) -> tuple[list[str], list[str]]:
    """Those of numbers, and those of labels."""
    numbers, labels = list[str](), list[str]()
    for name, entry in leaves(sources, _OF_LABELS):
        if isinstance(entry, dict):
            only(entry, f"[data] {name}", _OF_LABELS)
            labels += as_list(list(entry.values()), f"[data] {name}")
            if indicators and not name.startswith("design."):
                raise ValueError(f'`{name}` takes numbers. Name their column, as in {name} = "score".')
        else:
            numbers += as_list(entry, f"[data] {name}")
    return numbers, labels


def _without(table: dict[str, Any], names: Collection[str], prefix: str = "") -> dict[str, Any]:
    kept = {key: x for key, x in table.items() if prefix + key not in names}
    return {key: _without(x, names, f"{prefix}{key}.") if isinstance(x, dict) else x for key, x in kept.items()}


class Data:
    """The columns that a config reads, and the inputs that come of them.

    A column of labels gives each row's number, counting its labels from 0 as they first appear, or with `indicators`
    a matrix with a column for each label.
    """

    def __init__(self, config: dict[str, Any], folder: Path, file: Path | None, *, indicators: bool) -> None:
        self._inputs, self._indicators = config["inputs"], indicators
        self._sources = {key: x for key, x in config["data"].items() if key not in FILE_KEYS}
        numbers, self._grouping = _named_columns(self._sources, indicators=indicators)
        self._earlier = dict[str, list[str]]()  # by column, the labels that already have their numbers
        given = (*leaves(self._inputs, ["label"]), *leaves(config["new"] or {}, ["label"]))
        picks = {name: entry for name, entry in given if isinstance(entry, dict)}
        for name, entry in picks.items():
            only(entry, f"[inputs] {name}", ["column", "label"], ["column"])
        if not self._sources and (config["data"] or file or picks):
            raise ValueError('The config reads no column from the data. Under [data], add a line such as y = "score".')
        labels = [*self._grouping, *(str(entry["column"]) for entry in picks.values())]
        self.columns = read(config["data"], folder, file, numbers, labels) if self._sources else Columns({}, {})

    def inputs(self, *, integers: bool) -> dict[str, Any]:
        """The entries of [inputs] and [data]. With `integers`, a column of whole numbers has that type."""
        given = {name: read_value(name, self._picked(entry)) for name, entry in self._inputs.items()}
        for name, entry in self._sources.items():
            column = self._column(entry, integers)
            if isinstance(column, dict) and isinstance(own := given.get(name), dict) and not own.keys() & column.keys():
                column |= own
            elif name in given:
                raise ValueError(f"{name!r} is under both [data] and [inputs]. Remove one.")
            given[name] = column
        return given

    def for_prediction(self, table: dict[str, Any], folder: Path, observed: Collection[str]) -> "Data":
        """A config's [new]. Its file has the columns of [data], except those of the `observed` inputs.

        A label keeps its number, in any letter case, and new labels take the next ones.
        """
        new = copy.copy(self)
        new._inputs, new._sources = {key: x for key, x in table.items() if key not in FILE_KEYS}, {}
        if "file" in table:
            new._sources = _without(self._sources, [*observed, *new._inputs])
            if not new._sources:
                raise ValueError(
                    "[new] has a file, but [data] names no column besides the observed ones to read from it."
                )
            numbers, labels = read(table, folder, None, *_named_columns(new._sources, indicators=False))
            new._earlier = {column: list(self._levels(column)) for column in labels}
            for column, earlier in new._earlier.items():
                spelt = {label.casefold(): label for label in earlier}
                labels[column] = [spelt.get(label.casefold(), label) for label in labels[column]]
            new.columns = Columns(numbers, self.columns.labels | labels)
        return new

    def unseen(self) -> dict[str, list[str]]:
        """By column, the labels that the fit's file does not have."""
        found = {column: list(self._levels(column))[len(earlier) :] for column, earlier in self._earlier.items()}
        return {column: labels for column, labels in found.items() if labels}

    def _levels(self, column: str) -> dict[str, int]:
        labels = dict.fromkeys([*self._earlier.get(column, ()), *self.columns.labels[column]])
        return {label: code for code, label in enumerate(labels)}

    def _coded(self, column: str, labels: list[str]) -> np.ndarray:
        levels = self._levels(column)
        codes = np.array([levels[label] for label in labels])
        if not self._indicators or column not in self._grouping:
            return codes
        require_memory(9 * len(codes) * len(levels), f"A column for each label of {column!r}", "Merge some labels.")
        return (codes[:, None] == np.arange(len(levels))).astype(float)

    def _column(self, entry: Any, integers: bool) -> Any:
        if isinstance(entry, dict) and "labels" in entry:
            return self._coded(entry["labels"], self.columns.labels[entry["labels"]])
        if isinstance(entry, dict) and "count" in entry:
            return len(self._levels(entry["count"]))
        if isinstance(entry, dict):
            return {key: self._column(inner, integers) for key, inner in entry.items()}
        numbers = self.columns.numbers
        x = numbers[entry] if isinstance(entry, str) else np.stack([numbers[name] for name in entry], axis=-1)
        return x.astype(int) if integers and np.array_equal(x, x.clip(-1e9, 1e9).round()) else x

    def _picked(self, entry: Any) -> Any:
        """An input, with the number of each label that it names in that label's place."""
        if not isinstance(entry, dict):
            return entry
        if "label" not in entry:
            return {key: self._picked(inner) for key, inner in entry.items()}
        column, wanted = str(entry["column"]), tidy(str(entry["label"]))
        spelt = {label.casefold(): label for label in self._levels(column)}
        if wanted.casefold() not in spelt:
            raise unknown(f"label in the column {column!r}:", wanted, spelt.values())
        if column not in self._grouping and len(spelt) < len(self.columns.labels[column]):
            raise ValueError(f"The column {column!r} repeats a label, so it cannot name a row. Give each row its own.")
        code = self._coded(column, [spelt[wanted.casefold()]])[0]
        return code if code.ndim else int(code)
