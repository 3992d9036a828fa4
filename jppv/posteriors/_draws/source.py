"""Draws as samplers hand them over."""

import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jppv._base.labels import Labels, is_labelled, labels_of
from jppv._base.names import unknown
from jppv._base.precision import is_traced
from jppv._protocol.domains import as_numbers

_AXES = ("chain", "draw")
_LEAST = 100  # draws


def _groups(draws: Any) -> tuple[Any, Any]:
    """The posterior as a mapping of arrays, and the sampler's statistics."""
    if isinstance(draws, str | os.PathLike):
        import xarray as xr

        path = Path(draws)
        path.stat()
        try:
            with xr.open_datatree(path, engine="h5netcdf") as tree:
                found = [tree[name].to_dataset().load() for name in ("posterior", "sample_stats") if name in tree]
                return (found[0] if "posterior" in tree else tree.to_dataset().load()), found[-1] if found else {}
        except OSError:
            raise ValueError(f"{path} is not a NetCDF file. Save the draws with ArviZ's to_netcdf.") from None
    if "numpyro" in sys.modules and isinstance(draws, sys.modules["numpyro"].infer.MCMC):
        if draws.last_state is None:
            raise ValueError("This MCMC object has no draws yet. Call its `run` first.")
        return draws.get_samples(group_by_chain=True), draws.get_extra_fields(group_by_chain=True)
    if hasattr(draws, "groups") and hasattr(draws, "posterior"):
        return draws.posterior, getattr(draws, "sample_stats", {})
    if not isinstance(draws, Mapping):
        raise TypeError(
            "`draws` must be a dict of arrays shaped (chain, draw, ...), NumPyro's MCMC object, ArviZ's result or "
            f"the path of its NetCDF file; got {draws!r:.80}."
        )
    return draws, {}


def _finite(name: str, values: Any) -> Any:
    if not is_traced(values) and not (good := np.isfinite(values)).all():
        chain, draw, *_ = at = np.unravel_index(good.argmin(), good.shape)
        kind = "NaN" if np.isnan(values[at]) else "infinite"
        raise ValueError(f"`{name}` is {kind} in {(~good).sum():,} places, the first in chain {chain}, draw {draw}.")
    return values


def _is_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "US" or (values.dtype == object and all(isinstance(x, str) for x in values.flat))


class Source(Mapping[str, Any]):
    """Arrays shaped (chain, draw, ...). Each is checked when it is first asked for."""

    def __init__(self, draws: Any, first: str | None = None) -> None:
        self._arrays, statistics = _groups(draws)
        self.divergences = float(np.sum(np.asarray(statistics["diverging"]))) if "diverging" in statistics else 0.0
        self._read: dict[str, Any] = {}
        self.labels: dict[str, Labels] = {}
        self.text: dict[str, np.ndarray] = {}  # of the arrays that are read as codes
        self.shape: tuple[int, ...] = ()
        self._first = first or next(iter(self))
        self.shape = self[self._first].shape[:2]

    def __iter__(self) -> Iterator[str]:
        return map(str, getattr(self._arrays, "data_vars", self._arrays))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __contains__(self, name: object) -> bool:
        return name in list(iter(self))

    def __getitem__(self, name: str) -> Any:
        if name not in self._read:
            if name not in self:
                raise unknown("name in the draws:", name, self)
            self._read[name] = self.adopt(name, self._arrays[name])
        return self._read[name]

    def require_enough(self) -> None:
        """Raise if there are too few draws, or the chains are too short to judge."""
        if self.shape[0] * self.shape[1] < _LEAST or self.shape[1] < 12:
            raise ValueError(
                f"`{self._first}` has {self.shape[0]} chains of {self.shape[1]} draws; at least {_LEAST} draws are "
                "needed, and 12 in each chain. Arrays must be shaped (chain, draw, ...)."
            )

    def adopt(self, name: str, values: Any) -> Any:
        """One value for each draw, checked against the others, with its labels noted."""
        if is_labelled(values):
            if not set(_AXES) <= set(values.dims):
                raise ValueError(f"`{name}` must have the dimensions chain and draw, apart; got {values.dims}.")
            values = values.transpose(*_AXES, ...)
            self.labels[name] = labels_of(values, values.dims[2:])
        if not is_traced(values) and _is_text(np.asarray(values)):
            self.text[name] = np.asarray(values, str)
            values = np.unique(self.text[name], return_inverse=True)[1].reshape(np.shape(values))
        values = as_numbers(name, values, integers=True)
        if values.ndim < 2:
            raise ValueError(
                f"`{name}` must be shaped (chain, draw, ...); got {values.shape}. For one chain add an axis, as in "
                "x[None]; from NumPyro use get_samples(group_by_chain=True)."
            )
        if self.shape and values.shape[:2] != self.shape:
            raise ValueError(
                f"`{name}` has the shape {values.shape}, but `{self._first}` has {self.shape[0]} chains of "
                f"{self.shape[1]} draws. Every array must start with (chain, draw)."
            )
        return _finite(name, values)
