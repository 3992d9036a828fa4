"""Whether draws can be trusted: agreement between chains, autocorrelation, and the weight of their tails."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri
from jaxtyping import Float

from .ratios import average

# Past these, draws are refused.
_R_HAT = 1.1
INFINITE_TAIL = 0.95  # the Pareto k of a quantity that is averaged: at 1 it has no mean
UNRELIABLE_WEIGHTS = 0.7  # that of importance weights (Vehtari et al., 2024)


def r_hat(means: Float[Array, "chains ..."], variances: Float[Array, "chains ..."]) -> Array:
    """The potential scale reduction, from each chain's mean and variance."""
    between, within = jnp.var(means - means[:1], axis=0, ddof=1), variances.mean(axis=0)
    return jnp.where(between > 0, jnp.sqrt(1 + between / within), 1)


def r_hat_limit(chains: int, length: int) -> float:
    """The R-hat past which draws are refused. In short chains, independent draws reach the usual one by chance."""
    freedom = 2 * chains - 1
    return max(_R_HAT, (1 + (6 * (2 / freedom) ** 0.5 + 18 / freedom) / (length // 2)) ** 0.5)


def split_r_hat(draws: Float[Array, "chains n"]) -> Array:
    """That of Vehtari et al. (2021): the greater of the halved chains' normal scores, and of their folded ones."""
    half = draws.shape[1] // 2
    halves = jnp.concatenate([draws[:, :half], draws[:, -half:]])
    ranked = jnp.sort(halves.ravel())

    def of_scores(x: Array, ranked: Array) -> Array:
        ranks = (jnp.searchsorted(ranked, x) + jnp.searchsorted(ranked, x, "right") + 1).astype(x.dtype) / 2
        scores = ndtri((ranks - 3 / 8) / (x.size + 1 / 4))
        ratio = r_hat(scores.mean(axis=1), scores.var(axis=1, ddof=1))
        return jnp.where(ranked[-1] > ranked[0], jnp.sqrt(ratio**2 - 1 / half), 1)

    folded = abs(halves - (ranked[halves.size // 2 - 1] + ranked[halves.size // 2]) / 2)
    return jnp.maximum(of_scores(halves, ranked), of_scores(folded, jnp.sort(folded.ravel())))


def autocorrelation_times(draws: Float[Array, "chains n"], block: int) -> tuple[Array, Array]:
    """The draws per effective draw, and as much of that as shows in the means of blocks of this length.

    The sum of autocorrelations stops where Geyer's (1992) initial positive sequence does.
    """
    n = draws.shape[1] // 2 * 2
    centred = draws - draws[0, 0]
    spectrum = jnp.fft.rfft(centred - centred.mean(), 2 * n)
    covariance = jnp.fft.irfft(spectrum.real**2 + spectrum.imag**2)[:, :n].mean(axis=0)
    correlation = average(covariance, covariance[0]).at[0].set(1)
    positive = jnp.repeat(jnp.cumsum(correlation.reshape(-1, 2).sum(axis=1) <= 0) == 0, 2)
    kept = jnp.where(positive, correlation, 0)
    seen = kept * jnp.maximum(1 - jnp.arange(n, dtype=draws.dtype) / block, 0)
    return jnp.maximum(2 * kept.sum() - 1, 0.25), jnp.maximum(2 * seen.sum() - 1, 0.25)


def greatest(values: Float[Array, "n"], count: int | None = None) -> Array:
    """The greatest of some non-negative values, falling: by default, the tail that Vehtari et al. (2024) advise."""
    count = count or max(min(len(values) // 5, int(3 * len(values) ** 0.5)), 5) + 1
    # XLA has a fast selection for float32 only, and a tail's shape needs no more digits.
    scaled = average(values, values.max()).astype(jnp.float32)
    return jax.lax.top_k(scaled, count)[0].astype(values.dtype) * values.max()


def pareto_k(top: Float[Array, "tail"]) -> Array:
    """The shape k of an upper tail, given as by `greatest`. Moments exist below the order 1 / k.

    A generalised Pareto distribution is fitted as by Zhang and Stephens (2009). A bounded series with many ties defeats
    that fit, so the result is capped by Hill's estimate from the few greatest values.
    """
    size, top = len(top) - 1, average(top, top[0])
    excess, grid = top[:-1] - top[-1], jnp.arange(0.5, 40, dtype=top.dtype)
    quartile = jnp.maximum(excess[3 * size // 4], 1e-12)
    rates = 1 / jnp.maximum(excess[0], 1e-12) + (1 - jnp.sqrt(len(grid) / grid)) / (3 * quartile)
    shapes = jnp.log1p(-rates[:, None] * excess[None]).mean(axis=1)
    rate = jnp.sum(rates * jax.nn.softmax(size * (jnp.log(-rates / shapes) - shapes - 1)))
    few = min(size // 2, 20)
    hill = jnp.log(top[:few] / top[few]).mean()
    k = jnp.fmin(jnp.log1p(-rate * excess).mean(), 2 * hill)
    return jnp.where((top[few] > top[-1] * 1.001) & (top[0] > top[few] * 1.001), k, 0)
