"""The posterior predictive variance, split in every order at once."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from math import prod
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from jppv._base.labels import labels_of
from jppv._base.names import Names
from jppv._base.precision import computing_in, in_transform, is_traced
from .describe import describe
from .report import Section, as_html, as_text
from .terms import Terms

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class Decomposition(Terms):
    """The terms T(i | S) = E[(E[Y | V_S, V_i] - E[Y | V_S])^2] of a model, for each variable i and subset S.

    T(i | S) is the variance that learning V_i would remove once V_S is known. Along any order the terms and the
    residual sum to the total. This is a pytree with batch axes first, made by `jppv.decompose`; print it for a table.

    >>> import jppv
    >>> d = jppv.decompose(jppv.Gaussian([[1, 0.5, 1], [0.5, 1, 1], [1, 1, 2]], ("a", "b")))
    >>> print(d.term("a"), d.term("a", given="b").round(4), d.residual.round(4))
    1.0 0.3333 0.6667
    """

    def to_xarray(self) -> "xr.Dataset":
        """A Dataset laid out as a default sweep's: `ds["mu|nu"]` is T(mu | nu)."""
        from .dataset import to_dataset

        return to_dataset(self)

    def to_dataframe(self, order: str | Iterable[Names] | None = None) -> "pd.DataFrame":
        """A row for each distinct term, or each of `order`'s, and for the residual, at each point of the batch.

        After the batch's coordinates, the columns are `variable`, `given` (names joined by commas, and missing for the
        residual), `variance`, `share` and `stderr`.
        """
        from .frame import to_frame

        return to_frame(self, order)

    def sel(self, indexers: Mapping[str, Any] | None = None, /, **options: Any) -> Self:
        """Part of the batch, by label, with the arguments of xarray's `sel`: `d.sel(year=2050)`."""
        return self._picked(self._places().sel(indexers, **options))

    def isel(self, indexers: Mapping[str, Any] | None = None, /, **options: Any) -> Self:
        """The same by position."""
        return self._picked(self._places().isel(indexers, **options))

    def _places(self) -> "xr.DataArray":
        import xarray as xr

        labels = self.labels.fit(shape := np.shape(self.total))
        return xr.DataArray(np.arange(prod(shape)).reshape(shape), dict(labels.coords), labels.dims)

    def _picked(self, places: "xr.DataArray") -> Self:
        index = np.unravel_index(places.values, shape) if (shape := np.shape(self.total)) else ()
        with computing_in(self.total.dtype) if not in_transform() else nullcontext():
            found = jax.tree.map(lambda x: x[index], self)
        return found.with_labels(labels_of(places, tuple(map(str, places.dims))))

    @staticmethod
    def from_xarray(ds: "xr.Dataset") -> "Decomposition":
        """The inverse of `to_xarray`. It also reads a default sweep, or a selection from one."""
        from .dataset import from_dataset

        return from_dataset(Decomposition, ds)

    def __repr__(self) -> str:
        report = self._report()
        return as_text(report) if report else f"Decomposition(variables={self.variables}, total={self.total!r})"

    def _repr_html_(self) -> str | None:
        return as_html(report) if (report := self._report()) else None

    def _report(self) -> list[Section] | None:
        concrete = isinstance(self.total, np.ndarray | np.generic | jax.Array) and not is_traced(self.total)
        return describe(jax.tree.map(np.asarray, self)) if concrete else None
