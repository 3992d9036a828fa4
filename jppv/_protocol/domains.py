"""The values that an input may take. One test serves concrete arrays, which raise, and traced ones, which give NaN."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jppv._base.precision import is_traced


class Domain(NamedTuple):
    """An interval, with the words that complete "`name` must be ...". No interval holds NaN."""

    words: str
    holds: Callable[[Any], Any]

    def require(self, name: str, value: Any) -> None:
        """Raise if a concrete value lies outside."""
        if is_traced(value) or (value := np.asarray(value)).size == 0:
            return
        if self.holds(value.min()) and self.holds(value.max()):
            return
        where = np.unravel_index(np.argmin(self.holds(value)), value.shape)
        at = f" at index {', '.join(map(str, where))}" if where else ""
        mend = " Remove or fill the missing value." if np.isnan(value[where]) else ""
        raise ValueError(f"`{name}` must be {self.words}; got {value[where]}{at}.{mend}")


REAL = Domain("a finite number", lambda x: abs(x) < np.inf)
POSITIVE = Domain("positive and finite", lambda x: (x > 0) & (x < np.inf))
NON_NEGATIVE = Domain("zero or positive, and finite", lambda x: (x >= 0) & (x < np.inf))
INDEX = Domain("an index from 0", NON_NEGATIVE.holds)
SPREAD = Domain("zero or positive (inf for a flat prior)", lambda x: x >= 0)
POSITIVE_SPREAD = Domain("positive (inf for a flat prior)", lambda x: x > 0)
FRACTION = Domain("between 0 and 1", lambda x: (x >= 0) & (x <= 1))
PRIOR = Domain("a distribution on positive numbers", POSITIVE.holds)
NUMBER = Domain("a number", lambda x: x == x)


def as_numbers(name: str, value: Any, *, integers: bool = False) -> Any:
    """A traced value as it is, and anything else as a NumPy array that has lost no precision."""
    if is_traced(value):
        return value
    if isinstance(value, list | tuple) and any(map(is_traced, jax.tree.leaves(value))):
        return jax.numpy.asarray(value)
    square = hasattr(value, "columns") and set(value.columns) == set(value.index)
    if square and list(value.columns) != list(value.index):
        raise ValueError(f"`{name}` has its rows and its columns in different orders. Put them in the same order.")
    try:
        array = np.asarray(np.ma.filled(value.astype(float), np.nan) if np.ma.is_masked(value) else value)
        if array.dtype.kind in "USMmc" or value is None or isinstance(value, bool):
            raise TypeError
        keep = array.dtype in (np.float32, np.float64) or (integers and array.dtype.kind in "iub")
        return array if keep else array.astype(np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"`{name}` must be a number or a rectangular array of numbers; got {value!r:.80}.") from None
