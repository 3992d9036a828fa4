"""Where a `Decomposition` keeps each term.

A term is an edge of the lattice of subsets: a variable, and a bit mask of those given. Engines store each distinct
number once, in the order that suits them, and store no proven zero. A layout maps edges to the stored columns.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import comb
from types import ModuleType
from typing import Any

import numpy as np

from jppv._base.limits import require_listable
from jppv_kernels.subsets import spread, squeeze

ZERO = -1  # the column of a term that is proven zero


def edges(k: int, xp: ModuleType = np) -> tuple[Any, Any]:
    """Every edge, as a variable and a mask that broadcast to (k, 2^(k-1)). This is the order of a Dataset's terms."""
    variable = xp.arange(k, dtype="int32")[:, None]
    return variable, spread(xp.arange(2 ** (k - 1), dtype="int32")[None], variable)


@dataclass(frozen=True)
class Layout(ABC):
    """A map from edges to columns, for `k` variables."""

    k: int

    @abstractmethod
    def column(self, variable: Any, given: Any, xp: ModuleType = np) -> Any:
        """The column of each edge, or `ZERO`. Takes integers, or arrays of the namespace `xp` of equal rank."""

    def by_variable(self, xp: ModuleType) -> tuple[Any, Any]:
        """The columns that each variable's term can come from, and the share of all orderings in which it does."""
        by_size = xp.asarray([1 / (self.k * comb(self.k - 1, size)) for size in range(self.k)])
        return self.column(*edges(self.k, xp), xp), by_size[xp.bitwise_count(xp.arange(2 ** (self.k - 1)))][None]


class Dense(Layout):
    """Every term, by variable and then by subset."""

    def column(self, variable: Any, given: Any, xp: ModuleType = np) -> Any:
        return (variable << (self.k - 1)) + squeeze(given, variable)


class Halved(Layout):
    """Every term, in the order of `gaussian_scalar.scalar_terms`."""

    def column(self, variable: Any, given: Any, xp: ModuleType = np) -> Any:
        last = self.k - 1
        earlier = (((given >> last) * last + variable) << max(last - 1, 0)) + squeeze(given & (2**last - 1), variable)
        return xp.where(variable < last, earlier, (last << last) + given)


@dataclass(frozen=True)
class Listed(Layout):
    """A column, or `ZERO`, for each edge in the order of `edges`."""

    columns: tuple[int, ...]

    def column(self, variable: Any, given: Any, xp: ModuleType = np) -> Any:
        return xp.asarray(self.columns)[Dense(self.k).column(variable, given)]


class Chain(Layout):
    """Variables in a chain that leads away from Y, so that only the nearest one given matters. Any length is fine."""

    def column(self, variable: Any, given: Any, xp: ModuleType = np) -> Any:
        below = ((given & -given) - 1) & (2**self.k - 1)
        nearest = below.bit_count() if isinstance(below, int) else xp.bitwise_count(below).astype("int32")
        return self._pair(variable, nearest, xp)

    def by_variable(self, xp: ModuleType) -> tuple[Any, Any]:
        # Level j is the nearest before level i when j comes first of the levels up to j, and i second.
        variable, nearest = np.arange(self.k)[:, None], np.arange(self.k + 1)[None]
        shares = np.where(nearest == self.k, 1 / self.k, 1 / np.maximum(nearest * (nearest + 1), 1))
        # The slots that stand for no ordering repeat one that does, so that they leave the extremes alone.
        unused = nearest <= variable
        shares = np.where(unused, 0, shares)
        columns = self._pair(variable, np.where(unused & (variable == 0), self.k, nearest), np)
        return columns, shares

    @staticmethod
    def _pair(variable: Any, nearest: Any, xp: ModuleType) -> Any:
        return xp.where(variable < nearest, nearest * (nearest - 1) // 2 + variable, ZERO)


def all_columns(layout: Layout) -> np.ndarray:
    """The column of every edge, in the order of `edges`."""
    require_listable(layout.k, "Use shapley() or expansion(), and in a sweep pass them as `output`.")
    return layout.column(*edges(layout.k)).ravel()


def term_labels(variables: tuple[str, ...]) -> list[str]:
    """A label such as "mu|nu,tau" for every edge, in the order of `edges`."""
    labels = []
    for name in variables:
        subsets = [f"{name}|"]
        for other in (v for v in variables if v != name):
            subsets += [subsets[0] + other, *(f"{subset},{other}" for subset in subsets[1:])]
        labels += subsets
    if any("," in name or "|" in name for name in variables) and len(set(labels)) < len(labels):
        raise ValueError(f"The ',' or '|' in the names {variables} give two terms one label. Rename a variable.")
    return labels
