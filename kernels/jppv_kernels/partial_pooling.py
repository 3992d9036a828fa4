"""Partial pooling: y_j ~ N(theta_j, se_j^2 / n), theta_j ~ N(mu, tau^2), a normal or flat mu, any prior on tau.

Given tau everything is normal: mu has mean M(tau) and variance V(tau), and the predicted group's effect has mean
y + B (mu - y) and variance B tau^2, where B = se^2 / (se^2 + n tau^2). A new group has B = 1. Hence

    T(tau) = Var[y + B (M - y)]      T(mu | tau) = E[B^2 V]      T(theta | mu, tau) = E[B tau^2]

are integrals over tau alone. For a current group, T(mu) and T(tau | mu) = E[(mu - y)^2 Var(B | mu)] take a second
integral, over mu. Every mean is centred on a first rough estimate before it is squared.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from .lanes import add_up
from .line import Span, Survey, Total, cutoff, halves, is_converged, locate, refine, start_blocks, tolerance_at
from .scale_prior import ScalePrior, Tails

_TAU_BLOCK, _MU_BLOCK = 16, 48
_LIMITS = (128, 96)  # blocks of tau and of mu


class Pooled(NamedTuple):
    """The predictive mean, the distinct terms, and how the quadrature fared."""

    mean: Array
    mu: Array
    tau: Array
    mu_given_tau: Array
    tau_given_mu: Array
    theta_given_both: Array
    log_evidence: Array  # up to a term that depends on the data alone
    error: Array  # the gap to the rule with half the nodes, as a share of the explained variance
    converged: Array


class _Data(NamedTuple):
    """The problem, about the data's weighted mean and in units of their least standard error."""

    y: Float[Array, "groups"]
    precision: Float[Array, "groups"]  # of one observation
    n: Array
    prior_mean: Array
    prior_precision: Array
    own: tuple[Array, Array] | None  # a current group's y and precision
    prior: ScalePrior
    tails: Tails
    infinite: Array  # whether tau^2 has an infinite mean that the prediction feels


class _Given(NamedTuple):
    """The posterior at some values of tau."""

    log_density: Array
    mean: Array  # M
    variance: Array  # V
    pooled: Array  # B
    unpooled: Array  # 1 - B
    spread: Array  # B tau^2
    stretch: Array  # the logarithm of what the cap on tau took off whatever grows as tau^2


class _Problem(NamedTuple):
    data: _Data
    tau: Span
    mu: Span
    peak: Array
    rough: _Given  # rough posterior means, to centre on


def _decay(data: _Data) -> Array:
    """The power of 1 / tau at which the likelihood falls off."""
    return jnp.where(data.n > 0, len(data.y) - (data.prior_precision == 0).astype(data.n.dtype), 0)


def _unbounded(data: _Data) -> Array:
    """Whether the predicted group has no data of its own, so that its variance grows with tau."""
    return jnp.array(True) if data.own is None else data.n == 0


def _given(data: _Data, u: Array) -> _Given:
    tau, capped = data.prior.scale(u)
    y, precision = data.y[:, None], data.precision[:, None]
    inflation = 1 + data.n * precision * (tau**2)[None]
    weights = precision / inflation
    weight, first, second = (add_up(weights * y**power) for power in range(3))
    average = first / weight
    variance = 1 / (data.n * weight + data.prior_precision)
    learnt, kept = data.n * weight * variance, data.prior_precision * variance
    misfit = data.n * (second - first * average + weight * kept * (average - data.prior_mean) ** 2)
    log_likelihood = (jnp.log(variance) - add_up(jnp.log(inflation)) - misfit) / 2 - _decay(data) * capped
    odds = jnp.zeros_like(tau) if data.own is None else data.n * data.own[1] * tau**2
    return _Given(
        log_density=data.prior.log_density(u, data.tails) + log_likelihood,
        mean=learnt * average + kept * data.prior_mean,
        variance=variance,
        pooled=1 / (1 + odds),
        unpooled=odds / (1 + odds),
        spread=jnp.where(data.infinite, 0, tau**2 / (1 + odds)),
        stretch=jnp.where(_unbounded(data) & ~data.infinite, 2 * capped, 0),
    )


def _place(data: _Data) -> tuple[Survey, Span, _Given]:
    """Where tau and mu live, and rough posterior means."""

    def profile(u: Array) -> tuple[Array, _Given]:
        given = _given(data, u)
        size = jnp.where(data.infinite, 0, jnp.log(given.spread) + given.stretch)
        return jnp.stack([given.log_density, given.log_density + size]), given

    zero = jnp.zeros_like(data.n)
    survey = locate(profile, zero, zero + 4 * (len(data.y) + 1))
    given, levels = survey.extra, survey.logs - survey.logs.max(axis=1, keepdims=True)
    weights = jnp.exp(levels[0])
    precise = weights / given.variance
    sums = jnp.stack([weights, precise, *(x * weights for x in (given.pooled, given.unpooled)), given.mean * precise])
    mass, precision, pooled, unpooled, located = sums.sum(axis=1)
    mean, variance = located / precision, mass / precision
    rough = _Given(zero, mean, variance, pooled / mass, unpooled / mass, zero, zero)

    # Each normal in mu's mixture is followed out to where it falls below the cutoff.
    depth = cutoff(zero.dtype) + levels.max(axis=0)
    extent = jnp.sqrt(2 * jnp.maximum(depth, 1) * given.variance)
    low, high = (jnp.where(depth > 0, sign * (given.mean - mean) + extent, 0).max() for sign in (-1, 1))
    return survey, Span(zero, 3 * jnp.sqrt(variance), -1.1 * low, 1.1 * high), rough


def _integrate(problem: _Problem, blocks: Array, total: Total) -> tuple[tuple[Array, ...], Array]:
    data, rough = problem.data, problem.rough
    tau_rule, mu_rule = problem.tau.rule(blocks[0] * _TAU_BLOCK), problem.mu.rule(blocks[1] * _MU_BLOCK)
    gap = rough.mean if data.own is None else rough.mean - data.own[0]
    flat = data.prior_precision == 0

    def over_tau(block: Array, mu: Array | None) -> tuple[Array, Array | None]:
        u, du = tau_rule.nodes(_TAU_BLOCK, block)
        given = _given(data, u)
        weight, stretched = (jnp.exp(given.log_density - problem.peak + x) * du for x in (0, given.stretch))
        shift = given.mean - rough.mean
        excess = rough.unpooled * given.pooled - rough.pooled * given.unpooled  # B less its rough mean
        moved = excess * gap + given.pooled * shift
        left = jnp.where(flat, jnp.where(data.infinite, 0, stretched), weight) * given.pooled**2 * given.variance
        sums = halves(jnp.stack([weight, weight * moved, weight * moved**2, left, stretched * given.spread], axis=1))
        if mu is None:
            return sums, None
        density = jnp.exp((mu[None] - shift[:, None]) ** 2 * (-0.5 / given.variance)[:, None])
        height = weight * jax.lax.rsqrt(2 * jnp.pi * given.variance)
        moments = jnp.stack([height, height * excess, height * excess**2], axis=1)
        return sums, halves(moments[:, :, None] * density[:, None])

    def over_mu(block: Array) -> tuple[Array, Array]:
        mu, dmu = mu_rule.nodes(_MU_BLOCK, block)
        sums, moments = total(lambda block: over_tau(block, mu), 0)
        # Once with every node of tau, and once with every other one.
        mass, first, second = jnp.stack([moments[0] + moments[1], 2 * moments[0]], axis=1)
        excess = first / jnp.where(mass > float(jnp.finfo(mass.dtype).tiny) ** 0.5, mass, jnp.inf)
        distance = (mu + gap)[None]
        moved = excess * distance + rough.pooled * mu[None]
        parts = jnp.stack([mass, mass * moved * moved, (second - first * excess) * distance * distance])
        return jnp.where(block == 0, sums, 0), (parts * dmu[None, None]).reshape(3, 2, -1, 2).sum(axis=2)

    sums, by_mu = total(lambda block: over_tau(block, None), 0) if data.own is None else total(over_mu, 1)
    mass = sums[0, 0] + sums[1, 0]
    _, moved, square, left, spread = (sums[0] + sums[1]) / mass
    tau = jnp.maximum(square - moved**2, 0)
    explained = tau + left + spread + jnp.where(data.infinite, rough.variance, 0)
    one = jnp.ones_like(mass)
    sizes = jnp.stack([one, jnp.sqrt(explained), explained, explained, explained])
    tau_error = jnp.max(abs(sums[0] - sums[1]) / sizes) / mass
    mean = rough.mean - rough.unpooled * gap + moved
    if by_mu is None:
        return (mass, mean, tau + left, tau, left, 0 * one, spread), jnp.stack([tau_error, 0 * one])

    by_mu = by_mu / mass
    (whole, _), (between, _), (within, coarse) = by_mu.sum(axis=2)
    uneven = abs(by_mu[:, 0, 0] - by_mu[:, 0, 1]) / jnp.stack([one, explained, explained])
    lost = jnp.maximum(abs(whole - 1), abs(between + within - square - left) / explained)
    errors = jnp.stack([jnp.maximum(tau_error, abs(within - coarse) / explained), jnp.maximum(uneven.max(), lost)])
    # Both routes to v({mu, tau}) must agree exactly, and the one over tau alone is the more accurate.
    between, within = jnp.maximum(between - moved**2, 0), jnp.maximum(within, 0)
    agree = (tau + left) / jnp.where(between + within > 0, between + within, 1)
    return (mass, mean, between * agree, tau, left, within * agree, spread), errors


def partial_pooling(
    y: Float[Array, "groups"],
    se: Float[Array, "groups"],
    n: Array,
    prior_mean: Array,
    prior_sd: Array,
    log_prior: Callable[[Array], Array],
    support: tuple[Array, Array | None],
    group: Array | None,
    components: tuple[Array, Array] | None = None,
) -> Pooled:
    """The terms for the effect of group `group`, or of a new one. `log_prior` is a `jax.tree_util.Partial`.

    `components` holds the means and variances of a mixture prior's parts, which may be too narrow for a search to find.
    """
    least, many = stop_gradient((se.min(), jnp.maximum(n, 1)))
    precision, unit = (least / se) ** 2, least * jax.lax.rsqrt(many)
    centre = stop_gradient(jnp.sum(precision * y) / jnp.sum(precision))
    y = (y - centre) / unit
    own = None if group is None else (y[group], precision[group])
    prior = ScalePrior(log_prior, *support, unit)
    knots = stop_gradient(prior).knots()
    tails = stop_gradient(prior).tails(knots)
    data = _Data(y, precision, n / many, (prior_mean - centre) / unit, (unit / prior_sd) ** 2, own, prior, tails, n > 0)
    data = data._replace(infinite=_unbounded(data) & prior.diverges(tails, 2 - _decay(data)))

    survey, mu_span, rough = _place(stop_gradient(data))
    blocks = start_blocks(survey.span, _TAU_BLOCK)
    if components is not None:
        span, nodes = survey.span.resolving(*stop_gradient(prior.features(*components)))
        blocks = jnp.maximum(start_blocks(span, _TAU_BLOCK), nodes / _TAU_BLOCK)
        survey = survey._replace(span=span, found=survey.found & (blocks <= _LIMITS[0]))
    # Far outside the posterior a prior's derivative may overflow, so the knots come in to where the nodes end.
    data = data._replace(tails=prior.tails(jnp.clip(jnp.stack([survey.span.low, survey.span.high]), *knots)))
    peak = survey.logs[0].max()
    tolerance, start = tolerance_at(peak), jnp.stack([blocks, jnp.ones_like(peak)])
    problem = _Problem(data, survey.span, mu_span, peak, rough)
    (mass, mean, *terms), error = refine(_integrate, _LIMITS, problem, start, tolerance)

    flat = data.infinite & (data.prior_precision == 0)
    infinite: tuple[Array | bool, ...] = (flat, False, flat, False, data.infinite)
    terms = [jnp.where(endless, jnp.inf, term * unit**2) for term, endless in zip(terms, infinite)]
    converged = is_converged(survey, error, tolerance)
    log_evidence = peak + jnp.log(mass * unit**2 / prior_sd)
    return Pooled(centre + unit * mean, *terms, log_evidence, error, converged)  # type: ignore[call-arg]
