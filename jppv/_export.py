"""Results as JSON, CSV and NetCDF."""

import csv
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ._decomposition import Decomposition
from ._layout import all_columns, term_labels


def _terms(d: Decomposition) -> dict[str, np.ndarray]:
    return dict(zip(term_labels(d.variables), np.moveaxis(d.take(all_columns(d.layout)), -1, 0)))


def _jsonable(values: Any) -> Any:
    """JSON has no infinity, so an infinite variance is the text "inf"."""
    return np.where(np.isinf(values), "inf", np.asarray(values, object)).tolist()


def as_json(d: Decomposition) -> str:
    """One object with `mean`, `total`, `residual`, and `terms` by label."""
    whole = {name: _jsonable(getattr(d, name)) for name in ("mean", "total", "residual")}
    terms = {label: _jsonable(values) for label, values in _terms(d).items()}
    diagnostics = {"method": d.method, **{name: _jsonable(values) for name, values in d.measures.items()}}
    return json.dumps({"variables": d.variables, **whole, "terms": terms, "diagnostics": diagnostics}, indent=2)


def as_csv(d: Decomposition) -> str:
    """A row for the mean, the total, the residual and each term, at each point of a batch."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow([*d.dims, "quantity", "value"])
    for name, values in {"mean": d.mean, "total": d.total, "residual": d.residual, **_terms(d)}.items():
        # A spreadsheet would run a name that starts like a formula.
        label = f"'{name}" if name[0] in "=+-@\t\r" else name
        writer.writerows([*index, label, float(value)] for index, value in np.ndenumerate(values))
    return text.getvalue().removesuffix("\n")


def holds_same_sweep(path: Path, fingerprint: str) -> bool:
    """Whether this file is the result of the same config and data, so that writing it again loses nothing."""
    import h5netcdf

    with suppress(OSError), h5netcdf.File(path, "r") as file:
        return bool(file.attrs.get("jppv_fingerprint") == fingerprint)
    return False


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only once it is whole."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        draft.touch()
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
