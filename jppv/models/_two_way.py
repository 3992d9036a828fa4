"""Crossed random effects in a balanced layout."""

from typing import Any, ClassVar, Self

import numpy as np
from jax import Array

from jppv_kernels.two_way import two_way

from .._decomposition import Decomposition
from .._domains import NON_NEGATIVE, POSITIVE, REAL, Domain
from .._layout import Dense
from .._model import Context, Input, Model, given
from .._results import Story
from ._summaries import observations

_STORY = Story.of(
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

    variables: ClassVar[tuple[str, ...]] = ("row", "column")
    rows: Input = given(_COUNT)
    columns: Input = given(_COUNT)
    n: Input = given(NON_NEGATIVE)
    noise_sd: Input = given(POSITIVE)
    row_sd: Input = given(NON_NEGATIVE)
    column_sd: Input = given(NON_NEGATIVE)
    ybar: Input = given(REAL, default=0)
    row_mean: Input | None = given(REAL, default=None)
    column_mean: Input | None = given(REAL, default=None)

    @classmethod
    def from_data(cls, y: Input, cell: tuple[int, int] = (0, 0), **inputs: Any) -> Self:
        """The model for observations shaped (rows, columns, n), predicting in the cell with these indices."""
        data = observations("y", y, REAL)
        if (
            data.ndim != 3
            or np.shape(cell) != (2,)
            or not all(0 <= index < size for index, size in zip(cell, data.shape))
            or not data.size
        ):
            raise ValueError(f"`y` must be shaped (rows, columns, n) and hold the cell {cell}; got {data.shape}.")
        means = {"ybar": data.mean(), "row_mean": data[cell[0]].mean(), "column_mean": data[:, cell[1]].mean()}
        return cls(rows=data.shape[0], columns=data.shape[1], n=data.shape[2], **means, **inputs)

    def future_data(self, key: Array, n: Array) -> dict[str, Array]:
        return {}  # no variance depends on the data

    def point(self, context: Context) -> tuple[Decomposition, Any]:
        residual = self.noise_sd**2
        in_row, in_column = (self.ybar if x is None else x for x in (self.row_mean, self.column_mean))
        means = (self.ybar, in_row, in_column)
        mean, explained, *terms = two_way(
            self.rows, self.columns, self.n / residual, self.row_sd, self.column_sd, means
        )
        return self.result(Dense(2), _STORY, mean, residual + explained, residual, *terms), True
