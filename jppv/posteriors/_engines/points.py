"""The points of a grid that concern one model, and the table of its solutions there."""

from collections.abc import Callable
from math import prod
from typing import Any, NoReturn

import jax
import numpy as np

from jppv._base.limits import require_memory
from jppv._base.progress import report
from jppv._execute import collect, make_job, one_device
from jppv._protocol import Varying, rows
from jppv._protocol.priors import lenient
from jppv_kernels.pointwise import on_axes
from .solution import Solution


class Points:
    """They are numbered in the grid's order, over only the axes that `varying` uses.

    `validate` raises a `ValueError` if the swept inputs at a point do not suit the model.
    """

    def __init__(self, varying: Varying, dtype: np.dtype, validate: Callable[[dict[str, Any]], Any]) -> None:
        self.axes = tuple(sorted({axis for along in varying.axes for axis in along}))
        self.shape, self.dtype, self._validate = on_axes(self.axes, varying.shape), dtype, validate
        self.count = prod(self.shape)
        self._require_room(2**9)
        self._varying = varying._replace(arrays=tuple(map(np.asarray, varying.arrays)))
        self.middle = int(np.ravel_multi_index([size // 2 for size in self.shape], self.shape)) if self.shape else 0
        self._done = np.zeros(self.count, bool)
        self._table: Any = None

    def _require_room(self, each: int) -> None:
        require_memory(self.count * each, f"A NumPyro model at {self.count:,} points", "Use fewer points.")

    def at(self, index: Any) -> dict[str, np.ndarray]:
        """The swept inputs at one point, or at an array of them."""
        places = dict(zip(self.axes, np.unravel_index(index, self.shape) if self.shape else ()))
        found = self._varying.at(tuple(places.get(axis, 0) for axis in range(len(self._varying.shape))))
        return {name: np.asarray(x, self.dtype if x.dtype.kind == "f" else None) for name, x in found.items()}

    def where(self, index: int) -> str:
        """The start of an error message."""
        listed = ", ".join(f"{name} = {x:g}" if x.ndim == 0 else f"{name} = {x}" for name, x in self.at(index).items())
        return f"At {listed}: " if listed else ""

    def telling(self) -> list[int]:
        """The points besides the first and last at which an input could be at fault and yet give numbers: each value
        of an index, and the extremes of an input of the prediction alone."""
        found, varying = set[int](), self._varying
        for name, values, along in zip(varying.names, varying.arrays, varying.axes):
            rows = values.reshape(prod(own := on_axes(along, varying.shape)), -1)
            if values.dtype.kind != "f":
                places = np.unique(rows, axis=0, return_index=True)[1]
            elif name.startswith("new.") and rows.size:
                places = np.array([rows.min(axis=1).argmin(), rows.max(axis=1).argmax()])
            else:
                continue
            index = dict(zip(along, np.unravel_index(places, own) if own else ()))
            strides = {axis: prod(self.shape[i + 1 :]) for i, axis in enumerate(self.axes)}
            found.update(np.ravel(sum(place * strides[axis] for axis, place in index.items())).tolist())
        return sorted(found - {0, self.count - 1})

    def check(self, index: int) -> Any:
        """What `validate` returns at a point, whose error says where that is."""
        try:
            return self._validate(self.at(index))
        except ValueError as error:
            raise ValueError(self.where(index) + str(error)) from None

    def fail(self, index: int, message: str) -> NoReturn:
        """Raise the error for a point that has no solution."""
        self.check(index)
        raise ValueError(self.where(index) + message)

    @lenient()
    def map(self, fn: Callable[..., Any], fixed: Any, columns: dict[str, Any], size: int, *static: Any) -> Any:
        """A job's function at each row of these columns, always `size` at a time so that it is compiled once."""
        (count,) = rows(columns).shape
        padded = {name: x[np.minimum(np.arange(count + -count % size), count - 1)] for name, x in columns.items()}
        job = make_job(fn, fixed, rows(padded), self.dtype, static, one_device())
        return jax.tree.map(lambda x: x[:count], collect(job._replace(chunk=(size,)))[0])

    def waiting(self) -> np.ndarray:
        """The points with no solution yet."""
        return np.flatnonzero(~self._done)

    def fill(self, index: np.ndarray, solutions: Solution) -> None:
        """Record these points' solutions."""
        if self._table is None:
            self._require_room(4 * sum(x[0].nbytes for x in jax.tree.leaves(solutions)))
            self._table = jax.tree.map(lambda x: np.empty((self.count, *x.shape[1:]), self.dtype), solutions)
        for table, found in zip(jax.tree.leaves(self._table), jax.tree.leaves(solutions)):
            table[index] = found
        self._done[index] = True
        report(f"{np.count_nonzero(self._done):,} of {self.count:,} points")

    def table(self) -> Solution:
        """The solutions, with the grid's axes in front."""
        return jax.tree.map(lambda x: x.reshape(self.shape + x.shape[1:]), self._table)
