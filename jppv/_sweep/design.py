"""Scattered designs: points that fill a box of inputs."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from jppv._base.names import Names, as_names, unknown
from jppv._execute import LazyAxis, Positions, as_array

if TYPE_CHECKING:
    import pandas as pd

_BITS = 32  # of a Sobol point
_RUN = 16  # bits of a position within a run of Sobol points


@dataclass(frozen=True, eq=False)
class Design:
    """Points scattered over a box, to pass to `sweep` or `over_grid` in place of a grid.

    They lie along one dimension, `point`, and are made a chunk at a time, so that their number costs no memory. More
    `points` with the same `seed` extend the same sequence.

    Args:
        bounds: maps each input to its (low, high).
        points: how many. Sobol points are best balanced at a power of two, and number at most 2^32.
        method: "sobol", for SciPy's scrambled Sobol sequence, or "random", for independent uniform points.
        log: the inputs to spread evenly in their logarithm.
        seed: of the scrambling or the random numbers.

    >>> import jppv
    >>> model = jppv.models.Normal(prior_mean=0, prior_sd=1, noise_sd=1, n=0, ybar=0)
    >>> ds = jppv.sweep(model, Design({"prior_sd": (0, 3), "ybar": (-1, 1)}, 4096), reduce="point")
    >>> print(ds["mu|"].sel(statistic="mean").values.round(4))
    3.0
    """

    bounds: Mapping[str, tuple[float, float]]
    points: int
    _: KW_ONLY
    method: str = "sobol"
    log: Names = ()
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method not in ("sobol", "random"):
            raise unknown("method", self.method, ("sobol", "random"))
        most = 2**_BITS if self.method == "sobol" else 2**53
        if not isinstance(self.points, Integral) or not 1 <= self.points <= most:
            raise ValueError(f"`points` must be a whole number from 1 to {most:,}; got {self.points!r}.")
        if not isinstance(self.seed, Integral) or self.seed < 0:
            raise ValueError(f"`seed` must be a whole number, zero or more; got {self.seed!r}.")
        if not isinstance(self.bounds, Mapping) or not self.bounds:
            raise ValueError(f"`bounds` must map one or more inputs to (low, high); got {self.bounds!r:.80}.")
        object.__setattr__(self, "log", as_names(self.log))
        for name in set(self.log) - self.bounds.keys():
            raise unknown("input in `log`:", name, self.bounds)
        object.__setattr__(self, "bounds", {name: self._checked(name, pair) for name, pair in self.bounds.items()})

    def _checked(self, name: str, pair: Any) -> tuple[float, float]:
        try:
            low, high = map(float, pair)
        except (TypeError, ValueError):
            low = high = np.nan
        if not 0 < high - low < np.inf:
            raise ValueError(f"The bounds of {name!r} must be finite numbers (low, high), in that order; got {pair!r}.")
        if name in self.log and low <= 0:
            raise ValueError(f"{name!r} is in `log`, so its bounds must be positive; got {pair!r}.")
        return low, high

    def to_frame(self) -> "pd.DataFrame":
        """All the points, as a table."""
        import pandas as pd

        return pd.DataFrame({name: np.asarray(column) for name, column in self.columns().items()})

    def columns(self) -> dict[str, LazyAxis]:
        """Each input's values."""
        found = {}
        for number, (name, (low, high)) in enumerate(self.bounds.items()):
            scale = "log" if name in self.log else "linear"
            about = f"{self.method}, seed {self.seed}, column {number} of {len(self.bounds)}, {scale} in {low, high}"
            ends = tuple(self._stretch(name, np.array([2.0**-53, 1 - 2.0**-53])))
            formula = partial(self._values, name, number)
            found[name] = LazyAxis(formula, range(self.points), np.dtype(float), ends, about)
        return found

    def _stretch(self, name: str, unit: np.ndarray) -> np.ndarray:
        low, high = self.bounds[name]
        spread = np.exp(np.log(low) + unit * (np.log(high) - np.log(low))) if name in self.log else None
        return np.clip(low + unit * (high - low) if spread is None else spread, low, high)

    def _values(self, name: str, number: int, positions: Positions) -> np.ndarray:
        if self.method == "random":
            runs = [positions] if isinstance(positions, range) else [range(at, at + 1) for at in positions]
            streams = (np.random.PCG64([self.seed, number]).advance(run.start) for run in runs)
            unit = np.concatenate([np.random.Generator(bits).random(len(run)) for bits, run in zip(streams, runs)])
        else:
            (within, firsts), at = self._sobol, as_array(positions)
            # The centre of the point's cell, which is never a bound itself.
            unit = ((within[number][at & (2**_RUN - 1)] ^ firsts[number][at >> _RUN]) + 0.5) / 2**_BITS
        return self._stretch(name, unit)

    @cached_property
    def _sobol(self) -> tuple[np.ndarray, np.ndarray]:
        """The first run less its first point, and each run's first point, as integers.

        The sequence is affine in the bits of a position, so any point is the XOR of one entry from each.
        """
        from scipy.stats import qmc

        engine = qmc.Sobol(len(self.bounds), bits=_BITS, rng=self.seed)
        within = engine.random(2**_RUN)
        firsts = [within[:1]]
        for start in range(2**_RUN, self.points, 2**_RUN):
            firsts.append(engine.fast_forward(start - engine.num_generated).random(1))
        within, starts = (np.ascontiguousarray(x.T * 2**_BITS, np.uint32) for x in (within, np.concatenate(firsts)))
        return within ^ starts[:, :1], starts
