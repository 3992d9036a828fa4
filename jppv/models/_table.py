"""Discrete variables, with Y's mean and variance in each cell."""

import dataclasses
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jppv._base.labels import is_labelled
from jppv._base.limits import TooLargeError, require_memory
from jppv._base.names import Names, distinct_names
from jppv._base.precision import is_traced
from jppv._protocol import Inputs, Spec, inputs_of
from jppv._protocol.domains import NON_NEGATIVE
from jppv._protocol.graph import DATA, Graph, Y, arrows
from jppv._result import edges
from jppv.extend import Captions, Context, Dense, Input, Model, Outcome, input_field
from jppv_kernels.ratios import average
from jppv_kernels.replicates import corrected, monotone
from jppv_kernels.table import table_terms

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

MAX_FACTORS = 14


def require_table(levels: tuple[int, ...]) -> None:
    """Raise if a table with these numbers of levels has too many margins."""
    if len(levels) > MAX_FACTORS:
        raise TooLargeError(f"A table has at most {MAX_FACTORS} variables; got {len(levels)}. Merge some into one.")
    margins = prod(size + 1 for size in levels)
    require_memory(48 * margins, f"A table of {levels} with its margins", "Merge some levels.")


class _Cells(Inputs):
    def spec(self, name: str) -> Spec:
        return Spec(None, len(self.model.variables))


class Table(Model):
    """Discrete variables on the last K axes: each cell's weight, and Y's mean and variance in it.

    Weights need not sum to 1, and the three tables broadcast. A cell without weight may hold anything, NaN included.
    `from_xarray` and `from_dataframe` read ensembles with gaps and replicates.

    >>> import jppv
    >>> xor = jppv.decompose(Table(weights=1, mean=[[0, 1], [1, 0]], variance=0, variables=("a", "b")))
    >>> print(xor.term("b"), xor.term("b", given="a"))
    0.0 0.25
    """

    _inputs: ClassVar[type[Inputs]] = _Cells
    weights: Input = input_field(None, kw_only=False)
    mean: Input = input_field(None, kw_only=False)
    variance: Input = input_field(None, kw_only=False)
    variables: tuple[str, ...] = eqx.field(static=True)  # type: ignore[misc]
    allow_empty: bool = eqx.field(static=True, kw_only=True, default=False)  # NaN, not an error, for no weight at all

    def __post_init__(self) -> None:
        self.variables = distinct_names("variables", self.variables)
        tables = {name: _as_labelled(table, self.variables) for name, table in inputs_of(self).roots().items()}
        tables = {name: table for name, table in tables.items() if is_labelled(table) and table.ndim}
        sizes = {dim: size for table in tables.values() for dim, size in table.sizes.items()}
        for name, table in tables.items():
            missing = {variable: sizes.get(variable, 1) for variable in self.variables if variable not in table.dims}
            setattr(self, name, table.expand_dims(missing).transpose(..., *self.variables))
        super().__post_init__()

    @classmethod
    def from_xarray(
        cls,
        data: "xr.Dataset | xr.DataArray",
        variables: Names,
        *,
        mean: Any = None,
        variance: Any = None,
        sd: Any = None,
        weights: Any = None,
        replicates: Names = (),
    ) -> "Table":
        """An ensemble, whose other dimensions (time, space) are the batch. Lazy data are read in chunks.

        Args:
            data: the ensemble. NaN marks a gap.
            variables: the dimensions to condition on.
            mean: the name of Y's values, unless `data` holds only them.
            variance: Y's variance about each value: a name, a number or a DataArray. By default 0.
            sd: in place of `variance`.
            weights: likewise, or a Series. By default, every cell that has a value weighs the same. Weights over some
                of the variables are their probabilities, which the cells beneath share.
            replicates: dimensions, such as "member", whose entries share their cell's weight, so that a model with 50
                members weighs no more than one with 1. They are a sample from the cell: the residual is their pooled
                variance, and the terms are corrected for the noise in the cells' means, with standard errors. If they
                are among the variables, they are the whole population.

        A point of the batch with no values at all, such as a masked one, gives NaN.
        """
        from ._ensembles import from_xarray

        names = distinct_names("variables", variables)
        weights, mean, variance, *sample = from_xarray(data, names, mean, variance, sd, weights, replicates)
        if not sample:
            return cls(weights, mean, variance, variables=names, allow_empty=True)
        return SampledTable(weights, mean, variance, names, counts=sample[0], scatter=sample[1], allow_empty=True)

    @classmethod
    def from_dataframe(
        cls,
        frame: "pd.DataFrame",
        variables: Names,
        *,
        mean: str,
        variance: Any = None,
        sd: Any = None,
        weights: Any = None,
        replicates: Names = (),
        batch: Names = (),
    ) -> "Table":
        """An ensemble in long form, a row for each value. The arguments name columns, and mean as in `from_xarray`.

        `batch` names the columns (time, place) for each of whose combinations a decomposition is wanted.
        """
        from ._ensembles import to_dataset

        ds, within = to_dataset(frame, variables, batch, replicates, (mean, variance, sd), weights)
        return cls.from_xarray(ds, variables, mean=mean, variance=variance, sd=sd, weights=weights, replicates=within)

    def _levels(self) -> tuple[int, ...]:
        k, shapes = len(self.variables), [table.shape for table in (self.weights, self.mean, self.variance)]
        try:
            levels = np.broadcast_shapes(*(shape[-k:] for shape in shapes))
        except ValueError:
            levels = ()
        if len(levels) < k or 0 in levels:
            raise ValueError(
                f"`weights`, `mean` and `variance` must broadcast, and end in an axis for each of {self.variables}; "
                f"got the shapes {', '.join(map(str, shapes))}."
            )
        return levels

    def conditions(self) -> None:
        require_table(self._levels())
        if any(map(is_traced, (self.weights, self.mean, self.variance))):
            return
        weights, mean, variance = (np.asarray(table) for table in (self.weights, self.mean, self.variance))
        if not all(table.size for table in (weights, mean, variance)):
            return
        # Tables can be large, so each gets one quick pass, and a closer look only if that finds something.
        with np.errstate(over="ignore", invalid="ignore"):
            if not np.isfinite(np.linalg.norm(mean)):
                _require(np.isfinite(mean) | (weights == 0), "`mean` is missing or infinite")
        if not variance.min() >= 0:
            _require((variance >= 0) | (weights == 0), "`variance` is missing or negative")
        if not weights.min() > 0:
            NON_NEGATIVE.require("weights", weights)
            cells = tuple(range(-min(weights.ndim, len(self.variables)), 0))
            if not self.allow_empty and not weights.any(axis=cells).all():
                raise ValueError("`weights` are all zero in a table. Give some cell a positive weight.")

    def explain_failure(self) -> str:
        return "`weights` must be finite, and neither they nor `mean` may be so large that their sums overflow."

    def graph(self) -> Graph:
        # A variable with one level is a constant.
        return Graph(arrows((name for name, size in zip(self.variables, self._levels()) if size > 1), DATA, Y))

    def point(self, context: Context) -> Outcome:
        levels = self._levels()
        variance = jnp.broadcast_to(self.variance, levels) if self.variance.size > 1 else self.variance.reshape(())
        weights, mean = (jnp.broadcast_to(x, levels) for x in (self.weights, self.mean))
        weight, *values = table_terms(weights, mean, variance)
        valid = (weight > 0) & jnp.isfinite(values[0]) & (values[2] >= 0)
        if self.allow_empty:
            valid, values = valid | (weight == 0), [jnp.where(weight == 0, jnp.nan, value) for value in values]
        captions = Captions.plain(self.variables, residual="spread within the cells")
        return self.result(Dense(len(levels)), captions, *values, method="exact sums"), valid


class SampledTable(Table):  # type: ignore[misc]
    """Each cell's `mean` is that of `counts` replicates, whose mean square about it is `scatter`."""

    counts: Input = input_field(None)
    scatter: Input = input_field(None)

    def point(self, context: Context) -> Outcome:
        k, levels = len(self.variables), self._levels()
        weights, *tables = (jnp.broadcast_to(x, levels) for x in (self.weights, self.mean, self.counts, self.scatter))
        chances = average(weights, weight := weights.sum())
        values, deviations = corrected(chances, *tables)
        values = values.at[2:].set(monotone(values[2:]))
        values = values.at[1].add(jnp.sum(jnp.where(weights > 0, chances * self.variance, 0)))
        # A variable with one level is a constant, and its terms are exactly 0.
        variable, given = edges(k)
        live = sum(1 << i for i, size in enumerate(levels) if size > 1)
        low, high = (2 + (mask & live).ravel() for mask in (given, given | 1 << variable))
        rows = jnp.concatenate([values[None], deviations])
        whole = jnp.stack([rows[:, 0], rows[:, 1] + rows[:, 2 + live], rows[:, 1]], axis=1)
        rows = jnp.concatenate([whole, rows[:, high] - rows[:, low]], axis=1)
        # With no second replicate in any cell, the noise cannot be told from the variables' effects.
        unknown = ~jnp.any((weights > 0) & (self.counts > 1))
        rows = jnp.where(unknown, jnp.nan, rows)
        captions = Captions.plain(self.variables, residual="spread within the cells")
        method = "sums, corrected for the noise in the cells' means"
        d = self.result(Dense(k), captions, *rows[0, :3], rows[0, 3:], method=method)
        valid = (jnp.isfinite(rows[0]).all() | unknown) & (weights >= 0).all() & (weight < np.inf) & ~(d.residual < 0)
        return dataclasses.replace(d, deviations=rows[1:]), valid


def _as_labelled(table: Any, variables: tuple[str, ...]) -> Any:
    """A DataFrame as a table of two variables, with its labels; anything else as it is."""
    if not hasattr(table, "columns") or len(variables) != 2:
        return table
    import xarray as xr

    return xr.DataArray(table.to_numpy(), dict(zip(variables, map(np.asarray, table.axes))), variables)


def _require(sound: np.ndarray, problem: str) -> None:
    if not sound.all():
        where = ", ".join(map(str, np.unravel_index(sound.argmin(), sound.shape)))
        raise ValueError(f"{problem} in a cell that has weight, at index {where}. Fill it, or set its weight to 0.")
