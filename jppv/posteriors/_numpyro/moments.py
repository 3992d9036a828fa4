"""The mean and variance of a NumPyro distribution's draws, which its own `mean` and `variance` are not always."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import ndtr

from jppv._protocol import priors
from jppv_kernels import truncated
from .families import MIXTURES, UNAVAILABLE, unwrapped

Moments = tuple[Array, Array]
_TRUNCATED = (dist.LeftTruncatedDistribution, dist.RightTruncatedDistribution, dist.TwoSidedTruncatedDistribution)
_SYMMETRIC = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic, dist.SoftLaplace)
# Their `mean` is a direction, or the Cholesky factor of another distribution's mean.
_OTHER_MEANS = (dist.ProjectedNormal, dist.SineBivariateVonMises, dist.SineSkewed, dist.InverseWishartCholesky)


def known(fn: Any) -> bool:
    """Whether `moments` can find them. If not, draws stand in for them."""
    try:
        jax.eval_shape(lambda: moments(fn))
    except UNAVAILABLE:
        return False
    return True


def moments(fn: Any) -> Moments:
    """Elementwise."""
    mean, variance = (jnp.broadcast_to(jnp.asarray(x, float), fn.shape()) for x in _moments(unwrapped(fn)))
    return mean, variance


def _moments(fn: Any) -> Moments:
    def depth(name: str) -> int:
        return next(i for i, parent in enumerate(type(fn).__mro__) if name in vars(parent))

    if any(not getattr(type(fn), name).__module__.startswith("numpyro.") for name in ("sample", "log_prob")):
        if max(depth("mean"), depth("variance")) > min(depth("sample"), depth("log_prob")):
            raise NotImplementedError  # what it inherits belongs to another distribution
        return fn.mean, fn.variance
    if isinstance(fn, dist.CategoricalProbs | dist.CategoricalLogits):
        return _of_mixture(fn.probs, jnp.arange(fn.probs.shape[-1]), 0, -1)
    if isinstance(fn, MIXTURES):
        return _of_components(fn)
    if priors.is_a(fn, "ZeroInflatedProbs", "HurdleProbs"):
        return _with_zeros(fn)
    if priors.is_censored(fn) and not fn.event_shape:  # censoring changes the density, and not the draws
        return moments(fn.base_dist)
    if isinstance(fn, _TRUNCATED):
        return truncated.moments(*_within(fn.base_dist, getattr(fn, "low", -np.inf), getattr(fn, "high", np.inf)))
    if priors.is_a(fn, "LeftTruncatedGamma", "RightTruncatedGamma", "TwoSidedTruncatedGamma"):
        return _of_truncated_gamma(fn.base_dist, getattr(fn, "low", 0.0), getattr(fn, "high", np.inf))
    if isinstance(fn, dist.FoldedDistribution):
        nodes, weights = truncated.joined(_within(fn.base_dist, -np.inf, 0), _within(fn.base_dist, 0, np.inf))
        return truncated.moments(abs(nodes), weights)
    if isinstance(fn, dist.VonMises):
        return _of_angle(fn)
    if isinstance(fn, _OTHER_MEANS):
        raise NotImplementedError
    try:
        return fn.mean, fn.variance
    except NotImplementedError:
        return _from_quantiles(fn)


def _of_mixture(chances: Array, means: Any, variances: Any, axis: int) -> Moments:
    mean = jnp.sum(chances * means, axis, keepdims=True)
    return mean.squeeze(axis), jnp.sum(chances * (variances + (means - mean) ** 2), axis)


def _of_components(fn: Any) -> Moments:
    chances, axis = fn.mixing_distribution.probs, fn.mixture_dim
    if isinstance(fn, dist.MixtureSameFamily):
        means, variances = moments(fn.component_distribution)
    else:
        each = [moments(part.expand(fn.batch_shape)) for part in fn.component_distributions]
        means, variances = (jnp.stack(x, axis) for x in zip(*each))
    return _of_mixture(chances.reshape(chances.shape + (1,) * fn.event_dim), means, variances, axis)


def _with_zeros(fn: Any) -> Moments:
    (mean, variance), weight = moments(fn.base_dist), 1 - fn.gate
    if priors.is_a(fn, "HurdleProbs") and fn.support.is_discrete:
        weight /= -jnp.expm1(fn.base_dist.log_prob(jnp.zeros((), int)))
    return weight * mean, weight * (variance + (1 - weight) * mean**2)


def _within(fn: Any, low: Any, high: Any) -> truncated.Rule:
    if type(base := unwrapped(fn)) not in _SYMMETRIC:
        raise NotImplementedError
    standard = copy.copy(base)
    standard.loc, standard.scale = 0.0, 1.0
    # Dividing an infinite bound by the scale would spoil the derivatives.
    low, high = (
        jnp.where(jnp.isinf(x), x, (jnp.where(jnp.isinf(x), 0, x) - base.loc) / base.scale) for x in (low, high)
    )
    peak = jnp.clip(jnp.zeros(base.batch_shape), low, high)
    # The density's own scale there: in a tail that is short for a normal, and long for a power law.
    slope = jax.jvp(standard.log_prob, (peak + jnp.where(peak < 0, -1, 1),), (jnp.ones_like(peak),))[1]
    nodes, weights = truncated.rule(standard.log_prob, peak, 1 / abs(slope), low, high)
    return base.loc + base.scale * nodes, weights


def _of_truncated_gamma(base: Any, low: Any, high: Any) -> Moments:
    """Below the mean it is taken in logarithms, since the density may be infinite at 0."""
    shape, rate = base.concentration, base.rate
    peak = jnp.clip(jnp.maximum(shape, 1) / rate, low, high)
    scale = 1 / (jnp.sqrt(rate * peak) + abs(shape - rate * peak))  # relative to the peak
    floor = jnp.where(low > 0, jnp.log(jnp.where(low > 0, low, 1)), -np.inf)
    logs, weights = truncated.side(lambda x: shape * x - rate * jnp.exp(x), jnp.log(peak), scale, floor, -1)
    upper = truncated.side(lambda x: (shape - 1) * jnp.log(x) - rate * x, peak, scale * peak, high, 1)
    return truncated.moments(*truncated.joined((jnp.exp(logs), weights), upper))


def _of_angle(fn: Any) -> Moments:
    """Draws lie between -pi and pi, so the part of the peak that passes one end comes back at the other."""
    centre, scale = (fn.loc + np.pi) % (2 * np.pi) - np.pi, jnp.minimum(fn.concentration**-0.5, 1)

    def part(turn: Any) -> truncated.Rule:
        low, high = (jnp.clip(end + turn - centre, -np.pi, np.pi) for end in (-np.pi, np.pi))
        nodes, weights = truncated.rule(lambda x: -2 * fn.concentration * jnp.sin(x / 2) ** 2, 0, scale, low, high)
        return centre + nodes - turn, weights

    return truncated.moments(*truncated.joined(part(0), part(jnp.where(centre < 0, -2 * np.pi, 2 * np.pi))))


def _variate(fn: Any, score: Array) -> Array:
    """From a standard normal one. It need not be monotone."""
    if type(fn := unwrapped(fn)) is dist.Normal:
        return fn.loc + fn.scale * score
    if not isinstance(fn, dist.TransformedDistribution):
        return fn.icdf(ndtr(score))
    value = _variate(fn.base_dist, score)
    for transform in fn.transforms:
        value = transform(value)
    return value


def _from_quantiles(fn: Any) -> Moments:
    """The trapezoid rule in the normal score of the quantile."""
    if fn.event_shape or any(part.support is None or part.support.is_discrete for part in priors.parts(fn)):
        raise NotImplementedError
    reach = 7 if jnp.result_type(float) == np.float64 else 4.8
    normal = all(isinstance(unwrapped(part), dist.Normal | dist.TransformedDistribution) for part in priors.parts(fn))
    scores = jnp.linspace(-1, 1, 201) * (12 if normal else reach)
    values = jax.vmap(lambda score: jnp.broadcast_to(_variate(fn, score), fn.shape()), out_axes=-1)(scores)
    chances = jax.nn.softmax(-(scores**2) / 2)
    mean, variance = _of_mixture(chances, values, 0, -1)
    ends = chances[0] * ((values[..., 0] - mean) ** 2 + (values[..., -1] - mean) ** 2)
    return mean, jnp.where(ends > 1e-3 * variance, jnp.inf, variance)
