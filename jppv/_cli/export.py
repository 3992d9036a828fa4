"""Results as JSON and CSV."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jppv._base.precision import is_float
from jppv._protocol import Model, inputs_of
from jppv._result import Decomposition, Derivative, Sensitivities, all_columns, term_labels

_WHOLE = ("mean", "total", "residual")
_FORMULA = tuple("=+-@\t\r")


def _quantities(d: Decomposition) -> dict[str, np.ndarray]:
    terms = zip(term_labels(d.variables), np.moveaxis(d.take(all_columns(d.layout)), -1, 0))
    return {name: getattr(d, name) for name in _WHOLE} | dict(terms)


def _jsonable(values: Any) -> Any:
    """JSON has no infinity, so an infinite variance is the text "inf". What is undefined is null."""
    spelt = np.where(np.isinf(values), values.astype(str), values.astype(object))
    return np.where(np.isnan(values), np.array(None), spelt).tolist()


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


def _rows(d: Decomposition, columns: dict[str, dict[str, np.ndarray]], name: str = "") -> Iterator[list[Any]]:
    """For each quantity at each point of the batch; with an input's `name`, for each of its elements too."""
    coords, rank = d.labels.over(d.total.shape), d.total.ndim
    for quantity, values in next(iter(columns.values())).items():
        for at in np.ndindex(*values.shape):
            place = [x[at[:rank]] for x in coords.values()] + [f"{name}{list(at[rank:]) or ''}"] * bool(name)
            yield [*place, quantity, *(float(column[quantity][at]) for column in columns.values())]


def as_csv(d: Decomposition) -> str:
    """A row for the mean, the total, the residual and each term, at each point of a batch."""
    columns = {"value": _quantities(d)} | ({} if d.deviations is None else {"stderr": _errors(d, _quantities)})
    return _csv([*d.labels.over(d.total.shape), "quantity", *columns], _rows(d, columns))


def single_numbers(model: Model) -> list[str]:
    """The inputs that have a derivative and no axes of their own."""
    arrays = (inputs := inputs_of(model)).arrays()

    def is_number(name: str, value: Any) -> bool:
        if name in arrays:
            return is_float(arrays[name]) and not inputs.is_index(name) and not any(inputs.sources(name).values())
        return type(whole := getattr(value, "value", None)) is int and inputs.accepts(name, np.array(float(whole)))

    return [name for name, value in model.inputs().items() if is_number(name, value)]


def _derivatives(derivative: Derivative) -> dict[str, dict[str, np.ndarray]]:
    def quantities(x: Derivative) -> dict[str, np.ndarray]:
        values, derivatives = _quantities(x.value), _quantities(x.tangent)
        return {name: x.shown(derivatives[name], value) for name, value in values.items()}

    found = {"derivative": quantities(derivative), "elasticity": quantities(derivative.elasticity)}
    return found | ({} if derivative.value.deviations is None else {"stderr": _errors(derivative, quantities)})


def derivatives_as_json(found: Sensitivities) -> str:
    """For each input, `derivative` and `elasticity`, and an estimate's `stderr`, laid out as in `as_json`."""
    inputs = {name: {kind: _nested(x) for kind, x in _derivatives(own).items()} for name, own in found.items()}
    return _json({"inputs": inputs}, found.value)


def derivatives_as_csv(found: Sensitivities) -> str:
    """A row for each element of each input and each quantity, at each point of a batch."""
    d, tables = found.value, {name: _derivatives(derivative) for name, derivative in found.items()}
    rows = (row for name, columns in tables.items() for row in _rows(d, columns, name))
    return _csv([*d.labels.over(d.total.shape), "input", "quantity", *next(iter(tables.values()))], rows)
