"""One prediction's summary from weighted draws, whichever sampler made them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jppv_kernels.diagnostics import INFINITE_TAIL, autocorrelation_times, greatest, pareto_k, split_r_hat
from jppv_kernels.estimate import BLOCKS, DEVIATIONS, allow, mean_and_variance, weighted_mean
from jppv_kernels.regression import Fit, regress
from .lattice import NOISE, SPREAD


def in_blocks(x: Array) -> Array:
    """The last axis cut into blocks. Padding repeats the first draws, and `block_weights` gives it no weight."""
    length = -(-x.shape[-1] // BLOCKS)
    return jnp.concatenate([x, x[..., : length * BLOCKS - x.shape[-1]]], axis=-1).reshape(*x.shape[:-1], BLOCKS, length)


def block_weights(weights: Array) -> Array:
    """Weights that sum to 1, in blocks."""
    return jnp.pad(weights / weights.sum(), (0, -len(weights) % BLOCKS)).reshape(BLOCKS, -1)


def summarise(
    subsets: tuple[int, ...],
    variables: Sequence[Array],
    mean: Array,
    variance: Array,
    weights: Array,
    rich: bool = True,
) -> tuple[Array, Fit]:
    """The summary by regression, with no allowance for bias, and the fit. Every array is in blocks."""
    if subsets:
        fit = regress(variables, mean, weights, subsets, rich)
    else:
        shapes = [(1 + DEVIATIONS,), (), (), (1 + DEVIATIONS,), mean.shape]
        fit = Fit(*(jnp.zeros((0, *shape), mean.dtype) for shape in shapes))
    noise = weighted_mean(weights, variance - variance[0, 0]).at[0].add(variance[0, 0])
    centre, spread = mean_and_variance(weights, mean)
    return jnp.concatenate([jnp.stack([centre, spread, noise]), spread[None] - fit.unexplained]), fit


class Tails(NamedTuple):
    """For the squares of m, and for Y's variance."""

    top: Array  # what each of the most extreme draws adds to their means

    @property
    def k(self) -> Array:
        """Their Pareto shapes."""
        return jnp.vectorize(pareto_k, signature="(n)->()")(self.top)

    def joined(self, other: "Tails") -> "Tails":
        """Of two sets of draws together. It keeps its length, so it looks ever further out."""
        merge = jnp.vectorize(lambda both: greatest(both, len(both) // 2), signature="(n)->(m)")
        return Tails(merge(jnp.concatenate([self.top, other.top], axis=-1)))

    def allowed(self, summary: Array) -> Array:
        """Beyond k = 1/2 the draws that matter most are those not yet seen, which no spread between blocks shows."""
        k = jnp.clip(self.k, 0.5, INFINITE_TAIL)
        unseen = self.top[:, 0] * (k - 0.5) / (1 - k) * 2
        scaled = allow(summary, summary[:, 0].at[:SPREAD].set(0) * unseen[0] / jnp.maximum(summary[SPREAD, 0], 1e-30))
        return scaled.at[NOISE].set(allow(summary[NOISE], unseen[1], True))


def tails(mean: Array, variance: Array, weights: Array) -> Tails:
    """From arrays in blocks."""
    mean, variance, weights = (stop_gradient(x.ravel()) for x in (mean, variance, weights))
    parts = jnp.stack([(mean - jnp.sum(weights * mean)) ** 2, variance]) * weights[None]
    return Tails(jax.vmap(greatest)(parts))


class Mixing(NamedTuple):
    """Of one series of a run that is already made."""

    r_hat: Array
    ess: Array
    inflation: Array  # by which errors from blocks fall short, since neighbouring blocks are correlated

    def worst(self) -> "Mixing":
        """Over several series."""
        return Mixing(self.r_hat.max(initial=1), self.ess.min(initial=np.inf), self.inflation.max(initial=1))

    def widened(self, summary: Array) -> Array:
        """With errors that allow for all the autocorrelation."""
        return summary.at[..., 1 : 1 + BLOCKS].multiply(self.inflation)


def mixing(series: Array) -> Mixing:
    """For each of several series, shaped (series, chain, draw)."""

    def one(draws: Array) -> Mixing:
        time, seen = autocorrelation_times(draws, -(-draws.size // BLOCKS))
        return Mixing(split_r_hat(draws), draws.size / time, jnp.sqrt(jnp.maximum(time / seen, 1)))

    return jax.lax.map(one, stop_gradient(series), batch_size=16)
