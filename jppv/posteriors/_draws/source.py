"""Draws as samplers hand them over."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from jppv._base.labels import Labels, in_order, index_of, is_labelled, labels_of
from jppv._base.names import unknown
from jppv._base.precision import is_traced
from jppv._protocol.domains import as_numbers
from .fits import read_fit

_AXES = ("chain", "draw")
_LEAST = 100  # draws
_SHORTEST = 12  # draws in a chain


def _apart(values: Any) -> Any:
    """With ArviZ's stacked dimension "sample" as chain and draw. A selection from it counts as one chain."""
    if "sample" not in values.dims or set(_AXES) <= set(values.dims):
        return values
    index = values.indexes.get("sample")
    if getattr(index, "names", None) == list(_AXES) and index.is_unique and len(index) == prod(index.levshape):
        return values.unstack("sample")
    values = values.drop_vars(["sample", *_AXES], errors="ignore").rename(sample="draw").expand_dims("chain")
    return values if index is None else values.assign_coords(draw=list(map(str, index)))


def _is_flat(shapes: list[tuple[int, ...]], name: str, chains: int | None) -> bool:
    """Whether arrays with these shapes, the first of them `name`'s, have one axis for all the draws."""
    first = shapes[0]
    if len(first) < 2:
        return True
    if chains is not None:
        return first[0] != chains
    if first[0] < _LEAST:
        return False
    if first[1] < _SHORTEST or any(shape[:1] == first[:1] and shape[1:2] != first[1:2] for shape in shapes):
        return True
    raise ValueError(
        f"`{name}` has the shape {first}: that could be {first[0]:,} draws, or as many chains of {first[1]:,}. Give "
        f"the number of chains, as chains=1 or chains={first[0]}."
    )


def _finite(name: str, values: Any) -> Any:
    if not is_traced(values) and not (good := np.isfinite(values)).all():
        chain, draw, *_ = at = np.unravel_index(good.argmin(), good.shape)
        kind = "NaN" if np.isnan(values[at]) else "infinite"
        raise ValueError(f"`{name}` is {kind} in {(~good).sum():,} places, the first in chain {chain}, draw {draw}.")
    return values


def _is_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "US" or (values.dtype == object and all(isinstance(x, str) for x in values.flat))


class Source(Mapping[str, Any]):
    """Arrays shaped (chain, draw, ...). Each is checked when it is first asked for.

    They may come flat, with the `chains` end to end. `rank` is that of the first one's value in a draw, if it is known.
    """

    def __init__(self, draws: Any, first: str, chains: int | None = None, rank: int | None = None) -> None:
        if chains is not None and (not isinstance(chains, int | np.integer) or chains < 1):
            raise ValueError(f"`chains` must be a positive whole number; got {chains!r}.")
        self._arrays, statistics = read_fit(draws)
        self.divergences = float(np.sum(np.asarray(statistics["diverging"]))) if "diverging" in statistics else 0.0
        self._read: dict[str, Any] = {}
        self.labels: dict[str, Labels] = {}
        self.text: dict[str, np.ndarray] = {}  # of the arrays that are read as codes
        self._indexes: dict[int, Any] = {}  # of the chains and of the draws, in the first labelled array
        self.shape: tuple[int, ...] = ()
        self._first, self._chains, self.flat = first, chains or 1, False
        plain = isinstance(draws, Mapping) or hasattr(draws, "columns")
        if plain and first in self and not is_labelled(self._arrays[first]):
            shapes = [np.shape(self._arrays[first]), *(getattr(x, "shape", ()) for x in self._arrays.values())]
            self.flat = _is_flat(shapes, first, chains) if rank is None else len(shapes[0]) == rank + 1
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
        if prod(self.shape) < _LEAST or self.shape[1] < _SHORTEST:
            raise ValueError(
                f"`{self._first}` has {self.shape[0]} chains of {self.shape[1]} draws; at least {_LEAST} draws are "
                f"needed, and {_SHORTEST} in each chain. For the few members of an ensemble, use jppv.Table, with "
                "the member as a variable."
            )

    def has_each(self, values: Any) -> bool:
        """Whether an array has a value for each draw."""
        if {"draw", "sample"} & set(getattr(values, "dims", ())):
            return True
        return np.shape(values)[:2] == self.shape or (self.flat and np.shape(values)[:1] == (prod(self.shape),))

    def adopt(self, name: str, values: Any) -> Any:
        """One value for each draw, checked against the others, with its labels noted."""
        flat = self.flat and not is_labelled(values) and (not self.shape or np.shape(values)[:2] != self.shape)
        if is_labelled(values):
            values = _apart(values)
            if not set(_AXES) <= set(values.dims):
                raise ValueError(f"`{name}` must have the dimensions chain and draw, apart; got {values.dims}.")
            values = values.transpose(*_AXES, ...)
            for axis in (0, 1):
                if self._indexes.setdefault(axis, index_of(values, axis)) is not None:
                    values = in_order(name, values, (axis,), self._indexes[axis], f"the {_AXES[axis]}s of the others")
            self.labels[name] = labels_of(values, values.dims[2:])
        if flat and np.ndim(values):
            if (count := len(values)) % self._chains:
                raise ValueError(f"`{name}` has {count:,} draws, which {self._chains} chains cannot share equally.")
            values = values if is_traced(values) else np.asarray(values)
            values = values.reshape(self._chains, count // self._chains, *values.shape[1:])
        if not is_traced(values) and _is_text(np.asarray(values)):
            self.text[name] = np.asarray(values, str)
            values = np.unique(self.text[name], return_inverse=True)[1].reshape(np.shape(values))
        values = as_numbers(name, values, integers=True)
        if values.ndim < 2:
            raise ValueError(f"`{name}` must start with the axes of the draws; got the shape {values.shape}.")
        if self.shape and values.shape[:2] != self.shape:
            raise ValueError(
                f"`{name}` has the shape {values.shape}, but `{self._first}` has {self.shape[0]} chains of "
                f"{self.shape[1]} draws. Every array must start with the same axes, such as (chain, draw)."
            )
        return _finite(name, values)
