"""The arguments of `from_draws`, as arrays that end in the axes (chain, draw)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jppv._base.labels import Labels, from_series, is_labelled, labels_of
from jppv._base.names import unknown
from jppv._base.precision import computing_in, eager_dtype, in_transform, is_traced, unshared
from jppv._protocol import priors
from jppv._protocol.domains import REAL, as_numbers
from jppv.posteriors._estimates.lattice import Groups
from .source import Source

_CATEGORIES = range(7, 257)  # whole numbers with this many values may be labels, in no order that a curve could follow
_TRIES = 32  # calls at one draw, to see whether a function is random
_DISTINCT = 100  # with more values than this, a repeated draw is a copy and no coincidence


class PerDraw(NamedTuple):
    """Values with the axes of the predictions first."""

    values: Any
    labels: Labels | None = None
    reads: frozenset[str] | None = None  # the names that it is a function of, if that is known
    name: str | None = None  # the name that it is


class _Draw(Mapping[str, Any]):
    """One draw, as a user's function sees it. It notes which names are read."""

    def __init__(self, source: Source, pick: Callable[[str], Any]) -> None:
        self.source, self.pick, self.reads = source, pick, dict[str, None]()

    def __getitem__(self, name: str) -> Any:
        self.reads[name] = None
        return self.pick(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __contains__(self, name: object) -> bool:
        return name in self.source

    def __iter__(self) -> Iterator[str]:
        return iter(self.source)

    def __len__(self) -> int:
        return len(self.source)


def _flat(source: Source, name: str, draws: Any = ...) -> Any:
    x = source[name]
    x = source.text.get(name, x)[draws]
    x = x.astype(np.float64) if x.dtype == np.float32 and not in_transform() else x
    return x.reshape(-1, *x.shape[2:])


def _mode() -> Any:
    return nullcontext() if in_transform() else computing_in(eager_dtype())


def read_by(source: Source, fn: Callable[..., Any]) -> dict[str, Any]:
    """The draws that a JAX function of one draw reads."""
    draw = _Draw(source, lambda name: jnp.asarray(unshared(_flat(source, name)[0])))
    with _mode(), priors.lenient():
        jax.eval_shape(lambda: fn(draw))
    return {name: _flat(source, name) for name in draw.reads}


def _at_first(source: Source, fn: Callable[..., Any], factor: Any = 1) -> Any:
    """A function at the first draw, in NumPy, which unlike JAX refuses an index out of range. None if it needs JAX.

    `factor` scales the labelled arrays that have its shape.
    """

    def pick(name: str) -> Any:
        x = _flat(source, name, np.s_[:1, :1])[0]
        return x * factor if np.ndim(factor) and name in source.labels and x.shape == factor.shape else x

    with _mode(), priors.lenient(), np.errstate(all="ignore"), suppress(TypeError, AttributeError):
        return None if in_transform() else fn(_Draw(source, pick))
    return None


def _tried(source: Source, fn: Callable[..., Any], factor: Any = 1) -> np.ndarray | None:
    return None if (value := _at_first(source, fn, factor)) is None else np.asarray(value, float)


def _applied(source: Source, fn: Callable[..., Any]) -> tuple[Any, frozenset[str] | None]:
    """A function at every draw, and the names that fix it. One that is random or not JAX's goes draw by draw."""
    flat = cache(lambda name: _flat(source, name))
    reads = set[str]()

    def at(index: Any) -> Any:
        read = (lambda name: jnp.asarray(unshared(flat(name)))) if is_traced(index) else flat
        draw = _Draw(source, lambda name: read(name)[index])
        value = fn(draw)
        reads.update(draw.reads)
        return jnp.asarray(value) if is_traced(index) else np.asarray(value)

    tries = [_tried(source, fn) for _ in range(_TRIES)]
    random, values = tries[0] is not None and len({x.tobytes() for x in tries if x is not None}) > 1, None
    labelled = is_labelled(from_series(_at_first(source, fn), 0))
    with _mode(), priors.lenient():
        with suppress(TypeError, IndexError):
            values = None if random or labelled else jax.vmap(at)(jnp.arange(prod(source.shape)))
        if values is None:
            values = np.stack([at(index) for index in range(prod(source.shape))])
        values = values if is_traced(values) else np.asarray(values)
    return values.reshape(*source.shape, *values.shape[1:]), None if random else frozenset(reads)


def _keeps_order(source: Source, fn: Callable[..., Any], shape: tuple[int, ...]) -> bool:
    """Whether each element of a function's result follows the same element of what it reads, and so has its label."""
    before, places = _tried(source, fn), np.arange(prod(shape)).reshape(shape)
    for bit in range(0 if before is None else int(places.max(initial=0)).bit_length()):
        scaled = places >> bit & 1
        moved = np.asarray(_tried(source, fn, 1 + scaled / 64) != before)
        if (moved & (scaled == 0)).any() and not moved.all():
            return False
    return True


def _result_labels(source: Source, fn: Callable[..., Any], reads: Any, shape: tuple[int, ...]) -> Labels | None:
    """Those that a function's result has, as from a DataFrame of new rows; or else those of what it reads."""
    alike = {source.labels[n] for n in reads or () if n in source.labels and source[n].shape[2:] == shape}
    read = alike.pop() if len(alike) == 1 and _keeps_order(source, fn, shape) else None
    if not is_labelled(result := from_series(_at_first(source, fn), 0)):
        return read
    own = labels_of(result, result.dims)
    for (_, theirs), (_, ours) in zip(read.coords.values() if read else (), own.coords.values()):
        if set(ours.flat) == set(theirs.flat) and not np.array_equal(ours, theirs):
            raise ValueError(
                f"A function combines draws by position with values whose labels along {own.dims} are in another "
                "order. Put those values in the order of the draws."
            )
    return own


def per_draw(source: Source, argument: str, given: Any) -> PerDraw:
    """From a name, a function of one draw, an array with a value for each draw, or a constant."""
    name, reads = None, None
    if isinstance(given, str):
        values, labels, reads, name = source[given], source.labels.get(given), frozenset([given]), given
        if given in source.text:
            raise ValueError(f"`{argument}` names {given!r}, which is text. Pass a function that makes it a number.")
    elif callable(given):
        values, reads = _applied(source, given)
        values = source.adopt(argument, values)
        labels = _result_labels(source, given, reads, values.shape[2:])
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
