"""Results as JSON and CSV."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .._decomposition import Decomposition
from .._derivative import Derivative, Sensitivities
from .._layout import all_columns, term_labels
from .._model import Model
from .._precision import is_float

_WHOLE = ("mean", "total", "residual")
_FORMULA = tuple("=+-@\t\r")


def _quantities(d: Decomposition) -> dict[str, np.ndarray]:
    terms = zip(term_labels(d.variables), np.moveaxis(d.take(all_columns(d.layout)), -1, 0))
    return {name: getattr(d, name) for name in _WHOLE} | dict(terms)


def _jsonable(values: Any) -> Any:
    """JSON has no infinity, so an infinite variance is the text "inf". What is undefined is null."""
    return np.where(
        np.isnan(values), None, np.where(np.isinf(values), np.asarray(values).astype(str), values.astype(object))
    ).tolist()  # type: ignore[call-overload]


def _nested(quantities: dict[str, np.ndarray]) -> dict[str, Any]:
    found = {name: _jsonable(np.asarray(values)) for name, values in quantities.items()}
    return {name: found.pop(name) for name in _WHOLE} | {"terms": found}


def _json(content: dict[str, Any], d: Decomposition) -> str:
    measures = {name: _jsonable(np.asarray(values)) for name, values in d.measures.items()}
    batch = {"dims": d.dims, "coords": {name: x.tolist() for name, x in d.coords.items()}} if d.dims else {}
    return json.dumps({**content, **batch, "diagnostics": {"method": d.method, **measures}}, indent=2, default=str)


def as_json(d: Decomposition) -> str:
    """One object with `mean`, `total`, `residual`, and `terms` by label. An estimate has the same under `stderr`."""
    errors = {} if d.deviations is None else {"stderr": _nested(_errors(d, _quantities))}
    return _json({"variables": d.variables, **_nested(_quantities(d)), **errors}, d)


def _errors(result: Any, quantities: Callable[[Any], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return dict(zip(quantities(result), result.stderr(lambda moved: list(quantities(moved).values()))))


def _csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    for row in (header, *rows):
        # A spreadsheet would run a name that starts like a formula.
        writer.writerow(f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA) else cell for cell in row)
    return text.getvalue().removesuffix("\n")


def as_csv(d: Decomposition) -> str:
    """A row for the mean, the total, the residual and each term, at each point of a batch."""
    columns = {"value": _quantities(d)} | ({} if d.deviations is None else {"stderr": _errors(d, _quantities)})
    coords = d.labels.over(d.total.shape)
    rows = (
        [*(x[index] for x in coords.values()), name, *(float(column[name][index]) for column in columns.values())]
        for name in columns["value"]
        for index in np.ndindex(*d.total.shape)
    )
    return _csv([*coords, "quantity", *columns], rows)


def single_numbers(model: Model) -> list[str]:
    """The inputs that have a derivative and no axes of their own."""
    arrays = model.arrays()

    def is_number(name: str, value: Any) -> bool:
        if name in arrays:
            return is_float(arrays[name]) and not model.is_index(name) and not any(model.sources(name).values())
        return type(whole := getattr(value, "value", None)) is int and model.takes(name, np.array(float(whole)))

    return [name for name, value in model.inputs().items() if is_number(name, value)]


def _slopes(derivative: Derivative) -> dict[str, dict[str, np.ndarray]]:
    def quantities(x: Derivative) -> dict[str, np.ndarray]:
        values, slopes = _quantities(x.value), _quantities(x.slope)
        return {name: x.shown(slopes[name], value) for name, value in values.items()}

    found = {"derivative": quantities(derivative), "elasticity": quantities(derivative.elasticity)}
    return found | ({} if derivative.value.deviations is None else {"stderr": _errors(derivative, quantities)})


def derivatives_as_json(found: Sensitivities) -> str:
    """For each input, `derivative` and `elasticity`, and an estimate's `stderr`, laid out as in `as_json`."""
    inputs = {name: {kind: _nested(x) for kind, x in _slopes(derivative).items()} for name, derivative in found.items()}
    return _json({"inputs": inputs}, found.value)


def derivatives_as_csv(found: Sensitivities) -> str:
    """A row for each element of each input and each quantity, at each point of a batch."""
    slopes, rank = {name: _slopes(derivative) for name, derivative in found.items()}, found.value.total.ndim
    coords = found.value.labels.over(found.value.total.shape)
    rows = (
        [
            *(x[at[:rank]] for x in coords.values()),
            f"{name}{list(at[rank:]) or ''}",
            quantity,
            *(float(x[quantity][at]) for x in columns.values()),
        ]
        for name, columns in slopes.items()
        for quantity, values in columns["derivative"].items()
        for at in np.ndindex(*values.shape)
    )
    return _csv([*coords, "input", "quantity", *next(iter(slopes.values()))], rows)
