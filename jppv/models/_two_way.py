"""Crossed random effects in a balanced layout."""

from typing import Any, Self

import numpy as np
from jax import Array

from jppv._protocol.domains import NON_NEGATIVE, POSITIVE, REAL, Domain
from jppv.extend import Captions, Context, Dense, Input, Model, Outcome, input_field
from jppv_kernels.two_way import two_way
from ._summaries import observations

_CAPTIONS = Captions.of(
    ("row", "not knowing the rows' effects"),
    ("column", "not knowing the columns' effects"),
    residual="noise in a new observation",
)
_COUNT = Domain("at least 1, and finite", lambda x: (x >= 1) & (x < float("inf")))


class TwoWayRandomEffects(Model):
    """y = row effect + column effect + noise, all normal about 0, with n observations in each of rows x columns cells.

    Each variable is the whole vector of effects, and Y falls in an observed cell. The terms are in closed form and do
    not depend on the data. The mean does, through the data's means: `ybar` overall, and `row_mean` and `column_mean`
    in Y's own row and column, which default to `ybar`.

    >>> import jppv
    >>> model = TwoWayRandomEffects(rows=4, columns=3, n=2, noise_sd=1, row_sd=2, column_sd=0.5)
    >>> print(jppv.decompose(model).expansion().terms.round(4))
    [0.1323 0.0833]
    """

    variables = ("row", "column")
    rows: Input = input_field(_COUNT)
    columns: Input = input_field(_COUNT)
    n: Input = input_field(NON_NEGATIVE)
    noise_sd: Input = input_field(POSITIVE)
    row_sd: Input = input_field(NON_NEGATIVE)
    column_sd: Input = input_field(NON_NEGATIVE)
    ybar: Input = input_field(REAL, default=0)
    row_mean: Input | None = input_field(REAL, default=None)
    column_mean: Input | None = input_field(REAL, default=None)

    @classmethod
    def from_data(cls, y: Input, cell: tuple[int, int] = (0, 0), **inputs: Any) -> Self:
        """The model for observations shaped (rows, columns, n), predicting in the cell with these indices."""
        data = observations("y", y, REAL)
        shaped = data.ndim == 3 and data.size and np.shape(cell) == (2,)
        if not shaped or not all(0 <= index < size for index, size in zip(cell, data.shape)):
            raise ValueError(f"`y` must be shaped (rows, columns, n) and hold the cell {cell}; got {data.shape}.")
        means = {"ybar": data.mean(), "row_mean": data[cell[0]].mean(), "column_mean": data[:, cell[1]].mean()}
        return cls(rows=data.shape[0], columns=data.shape[1], n=data.shape[2], **means, **inputs)

    def future_data(self, key: Array, n: Array) -> dict[str, Array]:
        return {}  # no variance depends on the data

    def point(self, context: Context) -> Outcome:
        residual = self.noise_sd**2
        in_row, in_column = (self.ybar if x is None else x for x in (self.row_mean, self.column_mean))
        means = (self.ybar, in_row, in_column)
        spreads = (self.row_sd, self.column_sd)
        mean, explained, *terms = two_way(self.rows, self.columns, self.n / residual, *spreads, means)
        return self.result(Dense(2), _CAPTIONS, mean, residual + explained, residual, *terms), True
