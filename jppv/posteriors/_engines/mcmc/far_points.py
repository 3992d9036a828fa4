"""Weights see no mode that the draws did not visit. So the far points of an anchor's reach are sampled afresh."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.stats import rankdata

from jppv.posteriors._engines.points import Points
from jppv.posteriors._numpyro import Target, Trace, compiled
from . import nuts, run
from .reweighting import Draws, traces, weigh

_MOST_WATCHED = 256  # series, which are spread evenly over all there are
_ERRORS = 6
_SHIFT = 0.2  # in the mean of a series' quantile levels, which is 0.7 standard deviations for a normal


def _far(points: Points, reached: np.ndarray, anchor: int) -> list[int]:
    """The corners of the reach, by the inputs' ranks; past three inputs, each one's two ends and two corners."""
    columns = [x.reshape(len(reached), -1).mean(axis=1) for x in points.at(reached).values() if np.ndim(x) and x.size]
    ranks = np.array([rankdata(x) / len(x) for x in columns if np.ptp(x) > 0] or [np.arange(len(reached))])
    corners = product((-1, 1), repeat=len(ranks))
    axes = np.concatenate([np.eye(len(ranks)), np.ones((1, len(ranks)))])
    directions = np.array(list(corners)) if len(ranks) <= 3 else np.concatenate([axes, -axes])
    return sorted(set(reached[(directions @ ranks).argmax(axis=1)].tolist()) - {anchor})


def _watched(trace: Trace) -> Array:
    series = jnp.concatenate([trace.mean, trace.variance, *trace.variables], axis=-1)
    kept = np.unique(np.linspace(0, series.shape[-1] - 1, _MOST_WATCHED).astype(int))
    return jnp.concatenate([series[..., kept], trace.log_density[..., None]], axis=-1)


@compiled
def _both(target: Target, carried: Draws, fresh: Trace) -> tuple[Array, Array, Array]:
    trace = traces(target, carried)
    return weigh(carried, trace)[0], _watched(trace), _watched(fresh)


def _disagree(weights: np.ndarray, carried: np.ndarray, fresh: np.ndarray) -> bool:
    """Whether a fresh chain lies beyond all the carried draws, or the chains' quantile levels among them are off."""
    order = np.argsort(carried, axis=None)
    ranked, below = carried.ravel()[order], np.concatenate([[0], np.cumsum(weights.ravel()[order])])
    own, found = (
        (below[ranked.searchsorted(x)] + below[ranked.searchsorted(x, "right")]) / 2 for x in (carried, fresh)
    )
    margin = (ranked[-1] - ranked[0]) / 20 + 1e-6 * abs(ranked).max()
    beyond = (fresh < ranked[0] - margin) | (fresh > ranked[-1] + margin)
    variance = found.mean(axis=1).var(ddof=1) / len(found) + np.sum(np.sum(weights * (own - 0.5), axis=1) ** 2)
    shifted = abs(found.mean() - 0.5) > max(_SHIFT, _ERRORS * variance**0.5) and margin > 2e-6 * abs(ranked).max()
    return bool(shifted or (beyond.mean(axis=1) > 0.9).any())


def require_same_modes(
    base: Target, draws: Draws, points: Points, reached: np.ndarray, anchor: int, key: Array
) -> None:
    """Raise unless new chains, from new starts, find there what the anchor's draws do under their weights."""
    for index in _far(points, reached, anchor):
        target = base.substitute(points.at(index))
        fresh = run.draw(target, nuts.warm_up(target, jax.random.fold_in(key, index)))[2]
        weights, carried, found = map(np.asarray, _both(target, draws, fresh))
        if any(_disagree(weights, carried[..., i], found[..., i]) for i in range(found.shape[-1])):
            points.fail(
                index,
                f"New chains find a part of the posterior that the fit at {points.where(anchor)[3:-2]} never "
                "visited. It has modes whose weights change over the grid, and between these points both may matter. "
                "Identify the parameters, or sweep a range in which one mode holds the mass.",
            )
