"""Each prediction's summary from weighted draws, whichever sampler made them.

NumPy arrays are summarised at once, and JAX's can be traced. The predictions are on the first axis, which has length 1
where they all share a series.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from threadpoolctl import ThreadpoolController

from jppv._base import interrupts
from jppv._base.limits import cores
from jppv_kernels import diagnostics
from jppv_kernels.arrays import held, namespace
from jppv_kernels.diagnostics import INFINITE_TAIL, Mixing, greatest, tail_shape
from jppv_kernels.estimate import BLOCKS, DEVIATIONS, allow, mean_and_variance, mean_of
from jppv_kernels.pointwise import map_points
from jppv_kernels.regression import Fit, Regression
from .lattice import NOISE, SPREAD

_CHUNK = 2**19  # numbers of a series that NumPy takes at a time
_MANY_DRAWS = 2**14  # from which one prediction's matrix products gain from several threads
_libraries = cache(ThreadpoolController)
_limiting = threading.RLock()  # the limit is the whole process's, and two threads would each restore the other's


@contextmanager
def _in_numpy(threads: int | None) -> Iterator[None]:
    """Without NumPy's warnings, since results are checked; and with so many threads for a matrix product."""
    with np.errstate(all="ignore"), _limiting, _libraries().limit(limits=threads, user_api="blas"):
        yield


def in_blocks(x: Any) -> Any:
    """The last axis cut into blocks. Padding repeats the first draws, and `block_weights` gives it no weight."""
    if padding := -x.shape[-1] % BLOCKS:
        x = namespace(x).concatenate([x, x[..., :padding]], axis=-1)
    return x.reshape(*x.shape[:-1], BLOCKS, x.shape[-1] // BLOCKS)


def block_weights(weights: Any) -> Any:
    """Weights that sum to 1, in blocks."""
    return namespace(weights).pad(weights / weights.sum(), (0, -len(weights) % BLOCKS)).reshape(BLOCKS, -1)


def _by_prediction(fn: Callable[..., Any], *series: Any, alone: bool = False) -> Any:
    """`fn`, which takes and returns batches, on a few predictions at a time, or on each `alone`."""
    count = max(map(len, series))
    if namespace(series) is jnp:
        axes = [(0,) if len(x) > 1 else () for x in series]
        mapped = [x if along else x[0] for x, along in zip(series, axes)]
        found = map_points(lambda _, *one: fn(*(x[None] for x in one)), (), mapped, axes, (count,))
        return jax.tree.map(lambda x: x[:, 0], found)
    size = 1 if alone else max(min(_CHUNK // series[0][0].size, -(-count // cores())), 1)

    def chunk(start: int) -> Any:
        interrupts.check()
        with np.errstate(all="ignore"):
            return fn(*(np.ascontiguousarray(x[start : start + size] if len(x) > 1 else x) for x in series))

    if count <= 4:
        found = list(map(chunk, range(0, count, size)))
    else:  # most of the work is elementwise, which only threads of our own can share
        with _in_numpy(1), interrupts.thread_pool(cores()) as pool:
            found = list(pool.map(chunk, range(0, count, size)))
    return jax.tree.map(lambda *x: np.concatenate(x), *found)


def _broadcast(*arrays: Any) -> list[Any]:
    return [namespace(x).broadcast_to(x, (max(map(len, arrays)), *x.shape[1:])) for x in arrays]


def summarise(
    subsets: tuple[int, ...],
    variables: Sequence[Any],
    means: Any,
    variances: Any,
    weights: Any,
    *,
    rich: bool = True,
    keep: Any = slice(0),
    own: Mapping[int, Any] | None = None,
) -> tuple[Any, Fit]:
    """The summaries by regression, with no allowance for bias, and the fits. Every series is in blocks.

    Residuals are kept at the places `keep` in each block. `own` holds, by a variable's position, the one element of it
    that each prediction conditions on.
    """
    xp, own = namespace(variables, means, weights), own or {}

    def of_means(means: Any, *picks: Any) -> tuple[Any, Any, Fit]:
        chosen = dict(zip(own, picks))
        elements = [x[chosen[i]] if i in chosen else x for i, x in enumerate(variables)]
        if subsets:
            fit = (shared or Regression(elements, weights, subsets, rich)).fit(means, keep)
        else:
            shapes = [(1 + DEVIATIONS,), (), (), (1 + DEVIATIONS,), weights[:, keep].shape]
            fit = Fit(*(xp.zeros((len(means), 0, *shape), means.dtype) for shape in shapes))
        centre, spread = mean_and_variance(weights, means)
        rows = xp.stack([centre, spread], axis=1), spread[:, None] - fit.unexplained
        return *rows, fit

    with _in_numpy(1 if weights.size < _MANY_DRAWS else None) if xp is np else nullcontext():
        shared = Regression(variables, weights, subsets, rich) if subsets and not own else None
        moments, explained, fit = _by_prediction(of_means, means, *own.values(), alone=bool(own))
    noise = _by_prediction(lambda x: mean_of(weights, x)[:, None], variances)
    summaries = xp.concatenate(_broadcast(moments, noise, explained), axis=1)
    return summaries, jax.tree.map(lambda x: _broadcast(x, summaries)[0], fit)


class Tails(NamedTuple):
    """What each of the most extreme draws adds to the mean of m's squares, and to that of Y's variance."""

    squares: Any
    variances: Any

    def _stacked(self, fn: Callable[[Any], Any]) -> Any:
        return namespace(self).stack(_broadcast(*map(fn, self)), axis=-1)

    @property
    def extremes(self) -> Any:
        """The greatest of each, shaped (prediction, 2)."""
        return self._stacked(lambda top: top[:, 0])

    @property
    def k(self) -> Any:
        """Their Pareto shapes, likewise."""
        return self._stacked(partial(_by_prediction, tail_shape))

    def joined(self, other: "Tails") -> "Tails":
        """Of two sets of draws together. It keeps its length, so it looks ever further out."""
        return Tails(*(greatest(jnp.concatenate(pair, axis=-1), pair[0].shape[-1]) for pair in zip(self, other)))


def tails(means: Any, variances: Any, weights: Any) -> Tails:
    """From series in blocks."""
    weights = held(weights).reshape(1, -1)

    def top(centred: bool, x: Any) -> Any:
        x = held(x).reshape(len(x), -1)
        return greatest(((x - (weights * x).sum(axis=1, keepdims=True)) ** 2 if centred else x) * weights)

    return Tails(_by_prediction(partial(top, True), means), _by_prediction(partial(top, False), variances))


def with_tails(summary: Array, extreme: Array, k: Array) -> Array:
    """Beyond k = 1/2 the draws that matter most are those not yet seen, which no spread between blocks shows."""
    k = jnp.clip(k, 0.5, INFINITE_TAIL)
    unseen = extreme * (k - 0.5) / (1 - k) * 2
    scaled = allow(summary, summary[:, 0].at[:SPREAD].set(0) * unseen[0] / jnp.maximum(summary[SPREAD, 0], 1e-30))
    return scaled.at[NOISE].set(allow(summary[NOISE], unseen[1], True))


def widened(summary: Array, mixed: Mixing) -> Array:
    """With errors that allow for all the autocorrelation."""
    return summary.at[..., 1 : 1 + BLOCKS].multiply(mixed.inflation)


def mixing(series: Any) -> Mixing:
    """For each of several series, shaped (series, chain, draw)."""
    return _by_prediction(lambda x: diagnostics.mixing(x, -(-x[0].size // BLOCKS)), held(series))
