"""The arguments of `from_draws`, as arrays that end in the axes (chain, draw)."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jppv._base.labels import Labels, from_series, is_labelled, labels_of
from jppv._base.names import unknown
from jppv._base.precision import is_traced
from jppv._protocol.domains import REAL, as_numbers
from jppv.posteriors._estimates.lattice import Groups
from .functions import applied, result_labels
from .source import Source

_CATEGORIES = range(7, 257)  # whole numbers with this many values may be labels, in no order that a curve could follow
_DISTINCT = 100  # with more values than this, a repeated draw is a copy and no coincidence


class PerDraw(NamedTuple):
    """Values with the axes of the predictions first."""

    values: Any
    labels: Labels | None = None
    reads: frozenset[str] | None = None  # the names that it is a function of, if that is known
    name: str | None = None  # the name that it is


def per_draw(source: Source, argument: str, given: Any) -> PerDraw:
    """From a name, a function of one draw, an array with a value for each draw, or a constant."""
    name, reads = None, None
    if isinstance(given, str):
        values, labels, reads, name = source[given], source.labels.get(given), frozenset([given]), given
        if given in source.text:
            raise ValueError(f"`{argument}` names {given!r}, which is text. Pass a function that makes it a number.")
    elif callable(given):
        values, reads = applied(source, given)
        values = source.adopt(argument, values)
        labels = result_labels(source, given, reads, values.shape[2:])
    elif source.has_each(given):
        values = source.adopt(argument, given)
        labels = source.labels.get(argument) if is_labelled(given) else None
    else:
        given = from_series(given, 0)
        values = as_numbers(argument, given)
        if values.ndim and (prod(source.shape) in values.shape or source.shape[1] in values.shape[:2]):
            raise ValueError(
                f"`{argument}` has the shape {values.shape}, but the draws are {source.shape[0]} chains of "
                f"{source.shape[1]}. Start it with (chain, draw), or for a constant return it from a function."
            )
        REAL.require(argument, values)
        labels, reads = labels_of(given, given.dims) if is_labelled(given) else None, frozenset()
        values = values.__array_namespace__().broadcast_to(values, source.shape + values.shape)
    values = as_numbers(argument, values)
    return PerDraw(values.transpose(*range(2, values.ndim), 0, 1), labels, reads, name)


def require_non_negative(argument: str, values: Any) -> None:
    """Raise for a concrete negative value."""
    if not is_traced(values) and (least := np.min(values, initial=0)) < 0:
        raise ValueError(f"`{argument}` must be zero or positive; got {least}.")


def own_elements(source: Source, groups: Groups, own: Mapping[str, Any]) -> dict[str, PerDraw]:
    """For each variable in `own`, the position of each prediction's element."""
    found = {}
    for name, given in own.items():
        if name not in (known := dict(groups)):
            raise unknown("variable in `own`:", name, known)
        site = known[name][0]
        if len(known[name]) > 1 or source[site].ndim != 3:
            raise ValueError(f"`own` picks an element of a vector, which {name!r} is not.")
        given, size = from_series(given, 0), source[site].shape[2]
        index = np.asarray(given)
        labels = source.labels.get(site, Labels())
        names = [values.tolist() for dim, (_, values) in labels.coords.items() if dim in labels.dims]
        places = {str(label): at for at, label in enumerate(names[0] if names else range(size))}
        asked = list(map(str, index.ravel().tolist()))
        if index.dtype.kind not in "iu" or places.keys() >= set(asked):
            for label in set(asked) - places.keys():
                raise unknown(f"element of {name!r} in `own`:", label, places)
            by_label = np.array([places[label] for label in asked], int).reshape(index.shape)
            if index.dtype.kind in "iu" and (by_label != index).any() and index.max() < size and not is_labelled(given):
                raise ValueError(f"`own` for {name!r} could hold positions or labels. Give the labels, as text.")
            index = by_label
        if index.size and not 0 <= index.min() <= index.max() < size:
            raise ValueError(
                f"`own` must hold indices of {name!r} from 0 to {size - 1}; got {index.min()} to {index.max()}."
            )
        found[name] = PerDraw(index, labels_of(given, given.dims) if is_labelled(given) else None)
    return found


def in_one_order(*given: PerDraw) -> list[PerDraw]:
    """Where the predictions lie along one axis, with the same labels on it in the first one's order."""

    def along(x: PerDraw) -> list[Any]:
        labels = x.labels or Labels()
        return (
            labels.coords[labels.dims[0]][1].tolist()
            if len(labels.dims) == 1 and labels.dims[0] in labels.coords
            else []
        )

    first = next((x for x in given if along(x)), given[0])

    def moved(x: PerDraw) -> PerDraw:
        places = {label: place for place, label in enumerate(along(x))}
        alike = places and len(places) == len(along(x)) == len(along(first)) and places.keys() == set(along(first))
        if not alike or len({dim for y in (x, first) if y.labels for dim in y.labels.dims} - {"index"}) > 1:
            return x
        return x._replace(values=x.values[np.array([places[label] for label in along(first)])], labels=first.labels)

    return list(map(moved, given))


def predictions(mean: PerDraw, spread: PerDraw, own: Mapping[str, PerDraw]) -> tuple[tuple[int, ...], Labels | None]:
    """The shape and labels of the batch of predictions."""
    shapes = {"`mean`": mean.values.shape[:-2], "the spread": spread.values.shape[:-2]}
    shapes |= {f"`own` for {name!r}": index.values.shape for name, index in own.items()}
    try:
        shape = np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"The predictions' shapes do not match: {listed}.") from None
    labels = [column.labels for column in (mean, spread, *own.values()) if column.labels and column.labels.dims]
    longest = max(labels, key=lambda own: len(own.dims), default=None)
    for other in labels:
        assert longest is not None
        shared = other.coords.keys() & longest.coords.keys()
        clash = any(not np.array_equal(other.coords[name][1], longest.coords[name][1]) for name in shared)
        if clash or other.dims != longest.dims[-len(other.dims) :]:
            raise ValueError(
                f"The predictions are labelled in two ways, along {longest.dims} and {other.dims}. Give `mean`, the "
                "spread and `own` the same dimensions and coordinates, in the same order."
            )
    return shape, longest


def elements(source: Source, sites: Sequence[str], whole: bool) -> Any:
    """A variable's elements, shaped (elements, chain, draw). A `whole` categorical one gains a row per value."""
    found = []
    for site in sites:
        x = source[site].reshape(*source.shape, -1).transpose(2, 0, 1)
        found.append(as_numbers(site, x))
        if whole and len(x) == 1 and not is_traced(x) and not (found[-1] % 1).any():
            values = np.unique(x)
            if len(values) in _CATEGORIES and len(values) <= x.size // 40:
                found.append(np.equal.outer(values, x[0]).astype(float))
    return (jnp if any(map(is_traced, found)) else np).concatenate(found)


def fixed_by(
    mean: PerDraw, groups: Groups, own: Mapping[str, PerDraw], shape: tuple[int, ...]
) -> tuple[str, ...] | None:
    """The variables of which the mean is a function, if it is one of variables alone."""
    if mean.reads is None or not mean.reads <= {site for _, sites in groups for site in sites}:
        return None
    needs = tuple(name for name, sites in groups if mean.reads & set(sites))
    for name in set(needs) & own.keys():
        if mean.name is None or len(shape) != 1 or not np.array_equal(own[name].values, np.arange(len(mean.values))):
            return None
    return needs


def draw_weights(source: Source, weights: Any, columns: Sequence[Any], mean: Any) -> Any:
    """A weight for each draw. Copies of a draw pool theirs, so that none is held out against itself."""
    given = np.ones(source.shape) if weights is None else source[weights] if isinstance(weights, str) else weights
    values = as_numbers("weights", source.adopt("weights", given))
    if values.shape != source.shape:
        raise ValueError(f"`weights` must be shaped (chain, draw), {source.shape}; got {values.shape}.")
    require_non_negative("weights", values)
    if any(map(is_traced, (values, mean, *columns))):
        return values.ravel()
    if not values.any():
        raise ValueError("`weights` must be positive for some draw.")
    rows = np.concatenate([*columns, mean.reshape(-1, *source.shape)[:8]], dtype=float).reshape(-1, values.size)
    # Copies of a draw are equal in a random projection, and nothing else is.
    random = np.random.default_rng(0)
    shuffled, scales = random.permutation(values.size), random.uniform(1, 2, len(rows)) / (rows.std(axis=1) + 1e-300)
    keys: Any = sum(scale * (row - row[0]) for scale, row in zip(scales, rows))
    _, kept, copies = np.unique(keys[shuffled], return_index=True, return_inverse=True)
    if len(kept) == values.size or len(kept) <= _DISTINCT or not _is_continuous(rows[:, shuffled[kept]]):
        return values.ravel()
    return np.bincount(shuffled[kept][copies], values.ravel(), values.size)


def _is_continuous(distinct: np.ndarray) -> bool:
    """Whether some fractional element tells most of these draws apart."""
    return any((row % 1).any() and len(np.unique(row)) > len(row) / 2 for row in distinct[:-1][:64])
