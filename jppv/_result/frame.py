"""A `Decomposition` as a tidy DataFrame."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import pandas as pd

from jppv._base.limits import require_memory
from jppv._base.names import Names, as_names
from .layout import all_columns, term_labels
from .terms import Terms

_COLUMNS = ("variable", "given", "variance", "share", "stderr")


def to_frame(d: Terms, order: str | Iterable[Names] | None) -> pd.DataFrame:
    """See `Decomposition.to_dataframe`."""
    d = jax.tree.map(np.asarray, d)
    if order is None:
        columns, count = all_columns(d.layout), 2 ** (len(d.variables) - 1)
        names = [name for name in d.variables for _ in range(count)]
        givens = [label[len(name) + 1 :] for name, label in zip(names, term_labels(d.variables))]
    else:
        order = d.expansion(order).order
        names = [",".join(as_names(step)) for step in order]
        givens = [",".join(names[:i]) for i in range(len(names))]
    coords, rows = d.labels.over(d.total.shape), len(names) + 1
    coords = {f"{name} (axis)" if name in _COLUMNS else name: x for name, x in coords.items()}
    require_memory(8 * d.total.size * rows * (len(coords) + 8), "This DataFrame", "Convert a smaller batch.")

    def variances(d: Terms) -> np.ndarray:
        terms, residual = (d.take(columns), d.residual) if order is None else jax.tree.leaves(d.expansion(order))
        return np.concatenate([terms, np.asarray(residual)[..., None]], axis=-1)

    def repeated(texts: list[Any]) -> pd.Categorical:
        codes, categories = pd.factorize(np.array(texts, object))
        return pd.Categorical.from_codes(np.tile(codes, d.total.size), categories)

    values = variances(d)
    with np.errstate(invalid="ignore"):
        shares = values / np.where(d.total == 0, 1, d.total)[..., None]
    numbers = (x.ravel() for x in (values, shares, d.stderr(variances)))
    table = zip(_COLUMNS, (repeated([*names, "residual"]), repeated([*givens, None]), *numbers))
    return pd.DataFrame({name: x.repeat(rows) for name, x in coords.items()} | dict(table))
