"""Whether draws can be trusted: agreement between chains, autocorrelation, and the weight of their tails.

R-hat and the effective size are those of Vehtari et al. (2021), and Pareto k that of Vehtari et al. (2024). They run on
a batch of series at once, in NumPy or JAX.
"""

from functools import lru_cache
from math import log10
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .arrays import held, namespace, running, top, unsorted
from .ratios import average

# Past these, draws are refused.
_R_HAT = 1.1
INFINITE_TAIL = 0.95  # the Pareto k of a quantity that is averaged: at 1 it has no mean


class Mixing(NamedTuple):
    """For each series of a run that is already made."""

    r_hat: Any
    ess: Any  # of the bulk
    inflation: Any  # by which errors from blocks fall short, since neighbouring blocks are correlated

    def worst(self) -> "Mixing":
        """Over the first axis."""
        return Mixing(self.r_hat.max(0, initial=1), self.ess.min(0, initial=np.inf), self.inflation.max(0, initial=1))


def r_hat(means: Float[Any, "chains ..."], variances: Float[Any, "chains ..."]) -> Any:
    """The potential scale reduction, from each chain's mean and variance."""
    xp = namespace(means)
    between, within = xp.var(means - means[:1], axis=0, ddof=1), variances.mean(axis=0)
    return xp.where(between > 0, xp.sqrt(1 + between / within), 1)


def r_hat_limit(chains: int, length: int) -> float:
    """The R-hat past which draws are refused. In short chains, independent draws reach the usual one by chance."""
    freedom = 2 * chains - 1
    return max(_R_HAT, (1 + (6 * (2 / freedom) ** 0.5 + 18 / freedom) / (length // 2)) ** 0.5)


def pareto_k_limit(draws: int) -> float:
    """The k past which so many importance weights are unreliable."""
    return min(1 - 1 / log10(draws), 0.7)


@lru_cache(maxsize=4)
def _normal_scores(count: int) -> np.ndarray:
    """For the ranks 1, 1.5, 2 and so on."""
    return np.vectorize(NormalDist().inv_cdf)((np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4))


def _scores(values: Float[Any, "... n"]) -> tuple[Any, Any]:
    """The normal scores, with ties at their mean rank; and the values in order."""
    xp, count = namespace(values), values.shape[-1]
    order = xp.argsort(values, axis=-1, stable=False)
    ranked, table = xp.take_along_axis(values, order, -1), xp.asarray(_normal_scores(count), values.dtype)
    if xp is np and (ranked[..., 1:] > ranked[..., :-1]).all():
        return unsorted(np.broadcast_to(table[::2], values.shape), order), ranked
    rises, place = ranked[..., 1:] > ranked[..., :-1], xp.broadcast_to(xp.arange(count, dtype="int32"), values.shape)
    first, last = (
        running("maximum", place * xp.concatenate([x[..., :1], x], -1).astype("int32"))
        for x in (rises, rises[..., ::-1])
    )
    return unsorted(table[first + (count - 1 - last[..., ::-1])], order), ranked


def mixing(draws: Float[Any, "... chains n"], block: int) -> Mixing:
    """From the normal scores of the halved chains. Errors come from blocks of `block` draws."""
    xp, half = namespace(draws), draws.shape[-1] // 2
    halves = held(xp.concatenate([draws[..., :half], draws[..., -half:]], axis=-2))
    flat = halves.reshape(*halves.shape[:-2], size := halves.shape[-2] * half)
    scores, ranked = _scores(flat)
    folded = _scores(abs(flat - (ranked[..., size // 2 - 1, None] + ranked[..., size // 2, None]) / 2))[0]

    def agreement(x: Any) -> Any:
        x = xp.moveaxis(x.reshape(halves.shape), -2, 0)
        return xp.where(abs(x).max(axis=(0, -1)) > 0, xp.sqrt(r_hat(x.mean(-1), x.var(-1, ddof=1)) ** 2 - 1 / half), 1)

    time, inflation = _autocorrelation_time(scores.reshape(halves.shape), block)
    ess = xp.where(ranked[..., -1] > ranked[..., 0], size / xp.maximum(time, 1 / log10(size)), size)
    return Mixing(xp.maximum(agreement(scores), agreement(folded)), ess, inflation)


def _autocorrelation_time(draws: Float[Any, "... chains n"], block: int) -> tuple[Any, Any]:
    """The draws per effective draw, by Geyer's (1992) initial monotone sequence; and `Mixing.inflation`."""
    xp, n, means = namespace(draws), draws.shape[-1], draws.mean(axis=-1, keepdims=True)
    spectrum, pairs = xp.fft.rfft(draws - means, size := 1 << (2 * n - 1).bit_length()), (n - 1) // 2
    covariance = xp.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=-2), size)[..., : 2 * pairs] / n
    pooled = covariance[..., :1] + means.var(axis=-2, ddof=1)
    lag = xp.arange(2 * pairs, dtype=draws.dtype)[(None,) * (draws.ndim - 2)]
    correlation = xp.where(lag > 0, 1 - average(covariance[..., :1] * n / (n - 1) - covariance, pooled), 1)
    even, sums = correlation[..., ::2], correlation[..., ::2] + correlation[..., 1::2]
    least = running("minimum", sums)
    kept = (least > 0) & (lag[..., ::2] < 2 * pairs - 2) & (pooled > 0)
    ends = lag[..., ::2] == 2 * kept.sum(axis=-1, keepdims=True).astype(draws.dtype)
    time = xp.sum(xp.where(kept, 2 * least, xp.where(ends & ((even > 0) | (sums >= 0)), even, 0)), axis=-1) - 1
    counted = xp.where(xp.repeat(kept, 2, axis=-1), correlation, 0)
    whole, seen = (xp.maximum(2 * x.sum(-1) - 1, 0.25) for x in (counted, counted * xp.maximum(1 - lag / block, 0)))
    return time, xp.sqrt(xp.maximum(whole / seen, 1))


def greatest(values: Float[Any, "... n"], count: int | None = None) -> Any:
    """The greatest of some non-negative values, falling: by default, the tail and the value just below it."""
    return top(values, count or max(min(values.shape[-1] // 5, int(3 * values.shape[-1] ** 0.5)), 5) + 1)


def _fitted(tail: Float[Any, "... tail"]) -> tuple[Any, Any, Any]:
    """Zhang and Stephens' (2009) shape of a generalised Pareto distribution, Hill's estimate from the few greatest
    values, and whether the tail is clear of ties, which defeat both."""
    xp, size, tail = namespace(tail), tail.shape[-1] - 1, average(tail, tail[..., :1])
    excess, count, few = tail[..., :-1] - tail[..., -1:], 30 + int(size**0.5), min(size // 2, 20)
    greatest, quartile = (xp.maximum(excess[..., at, None], 1e-12) for at in (0, size - int(size / 4 + 0.5)))
    steps = xp.asarray(1 - np.sqrt(count / np.arange(0.5, count)), tail.dtype)[(None,) * (tail.ndim - 1)]
    rates = 1 / greatest + steps / (3 * quartile)
    shapes = xp.log(1 - rates[..., None] * excess[..., None, :]).mean(axis=-1)
    logs = size * (xp.log(-rates / shapes) - shapes - 1)
    chances = xp.exp(logs - logs.max(axis=-1, keepdims=True))
    rate = xp.sum(rates * chances, axis=-1) / chances.sum(axis=-1)
    hill = xp.log(tail[..., :few] / tail[..., few, None]).mean(axis=-1)
    clear = (tail[..., few] > tail[..., -1] * 1.001) & (tail[..., 0] > tail[..., few] * 1.001)
    return xp.log1p(-rate[..., None] * excess).mean(axis=-1), hill, clear


def pareto_k(weights: Float[Any, "n"]) -> Any:
    """That of importance weights, or 0 where their tail is flat."""
    k, _, clear = _fitted(tail := greatest(held(weights)))
    return namespace(weights).where(clear, ((len(tail) - 1) * k + 5) / (len(tail) + 9), 0)


def tail_shape(tail: Float[Any, "... tail"]) -> Any:
    """The shape k of an upper tail, given as by `greatest`. Moments exist below the order 1 / k.

    A bounded series with some ties can look heavy to the fit, so the result is capped by twice Hill's estimate.
    """
    k, hill, clear = _fitted(tail)
    return namespace(tail).where(clear, namespace(tail).fmin(k, 2 * hill), 0)
