"""The points of a grid that concern one model, and the table of its solutions there."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from math import prod
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jppv_kernels.pointwise import window

from .._devices import one_device
from .._limits import require_memory
from .._model import Varying
from .._precision import computing_in
from ._solution import Solution

_THREADS = 8


class Points:
    """They are numbered in the grid's order, over only the axes that `varying` uses."""

    def __init__(self, varying: Varying, dtype: np.dtype) -> None:
        self.axes = tuple(sorted({axis for along in varying.axes for axis in along}))
        self.shape, self._varying, self._dtype = window(self.axes, varying.shape), varying, dtype
        self.count = prod(self.shape)
        self.middle = int(np.ravel_multi_index([size // 2 for size in self.shape], self.shape)) if self.shape else 0
        self._done = np.zeros(self.count, bool)
        self._table: Any = None
        self._pool = ThreadPoolExecutor(min(one_device().threads(), _THREADS))

    def at(self, index: Any) -> dict[str, np.ndarray]:
        """The swept inputs at one point, or at an array of them."""
        places = dict(zip(self.axes, np.unravel_index(index, self.shape) if self.shape else ()))
        found = self._varying.at(tuple(places.get(axis, 0) for axis in range(len(self._varying.shape))))
        return {name: np.asarray(x, self._dtype if x.dtype.kind == "f" else None) for name, x in found.items()}

    def where(self, index: int) -> str:
        """The start of an error message."""
        listed = ", ".join(f"{name} = {x:g}" if x.ndim == 0 else f"{name} = {x}" for name, x in self.at(index).items())
        return f"At {listed}: " if listed else ""

    def soon(self, fn: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """A call in another thread. These programs are chains of small steps, so each keeps about one core busy."""

        def call() -> Any:
            with computing_in(self._dtype):
                return jax.block_until_ready(fn(*arguments))

        return self._pool.submit(call)

    def chunked(self, fn: Callable[[Any], Any], rows: Any, size: int) -> Any:
        """`fn` of a pytree's rows, always `size` at a time so that it is compiled once."""
        count = len(jax.tree.leaves(rows)[0])
        chunks = (itemgetter(np.minimum(np.arange(start, start + size), count - 1)) for start in range(0, count, size))
        futures = [self.soon(fn, jax.tree.map(chunk, rows)) for chunk in chunks]
        try:
            return jax.tree.map(lambda *found: np.concatenate(found)[:count], *(future.result() for future in futures))
        finally:
            for future in futures:
                future.cancel()

    def over(self, fn: Callable[[dict[str, np.ndarray]], Any], index: np.ndarray, size: int) -> Any:
        """`fn` of the swept inputs, at these points."""
        return self.chunked(lambda chunk: fn(self.at(chunk)), index, size)

    def waiting(self) -> np.ndarray:
        """The points with no solution yet."""
        return np.flatnonzero(~self._done)

    def fill(self, index: np.ndarray, solutions: Solution) -> None:
        """Record these points' solutions."""
        if self._table is None:
            size = self.count * sum(x[0].nbytes for x in jax.tree.leaves(solutions))
            require_memory(4 * size, f"A NumPyro model at {self.count:,} points", "Use fewer points.")
            self._table = jax.tree.map(lambda x: np.empty((self.count, *x.shape[1:]), self._dtype), solutions)
        for table, rows in zip(jax.tree.leaves(self._table), jax.tree.leaves(solutions)):
            table[index] = rows
        self._done[index] = True

    def table(self) -> Solution:
        """The solutions, with the grid's axes in front."""
        return jax.tree.map(lambda x: x.reshape(self.shape + x.shape[1:]), self._table)
