"""Axes that are too long to hold, whose values are worked out a chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jppv._base.limits import require_memory

Positions = range | np.ndarray


def as_array(positions: Positions) -> np.ndarray:
    """Positions as 64-bit integers."""
    return np.arange(positions.start, positions.stop, dtype=np.int64) if isinstance(positions, range) else positions


@dataclass(frozen=True)
class LazyAxis:
    """A vector given by a formula. A slice of it is another, and anything else that is taken from it is NumPy's."""

    formula: Callable[[Positions], np.ndarray]
    positions: range
    dtype: np.dtype
    ends: tuple[Any, Any]  # between which all values lie
    about: str  # which identifies the formula

    ndim = 1

    @property
    def shape(self) -> tuple[int]:
        """As for an array."""
        return (len(self.positions),)

    def __len__(self) -> int:
        return len(self.positions)

    def astype(self, dtype: Any) -> "LazyAxis":
        """As for an array."""
        return replace(self, dtype=np.dtype(dtype))

    def __getitem__(self, index: Any) -> Any:
        (index,) = index if isinstance(index, tuple) else (index,)
        if isinstance(index, slice):
            return replace(self, positions=self.positions[index])
        index = np.asarray(index, np.int64)
        return self.formula(self.positions.start + index.ravel()).astype(self.dtype).reshape(index.shape)[()]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        require_memory(24 * len(self), f"An axis of {len(self):,} values", "Use fewer points, `reduce` or `store`.")
        return self.formula(self.positions).astype(self.dtype, copy=False).astype(dtype or self.dtype, copy=False)


def of_range(values: range) -> LazyAxis:
    """Python's range, in 64-bit integers."""
    ends, positions = (values[0], values[-1]), range(len(values))
    return LazyAxis(lambda at: values.start + values.step * as_array(at), positions, np.dtype("i8"), ends, repr(values))
