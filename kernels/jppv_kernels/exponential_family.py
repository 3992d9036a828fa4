"""A one-parameter exponential family under its conjugate prior, from the log-partition function phi alone.

The posterior is proportional to exp(total theta - count phi(theta)), the term is Var phi'(theta), and the residual is
E phi''(theta). The support is mapped onto the line, and the line is centred on the mode and scaled to its width.

Two things would otherwise spoil the integrals. With much data the log density is a small difference of large numbers,
so near the mode it is taken as an integral of phi''. And a tail may reach beyond the range over which phi can be
evaluated, so past a knot on each side the logarithms are continued as straight lines, which also reveals an infinite
variance.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from .lanes import add_up
from .moments import Integrand, Moments, Scaled, moments

Function = Callable[[Array], Array]
Bounds = tuple[float, float]
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_PROBES = 2.0 ** np.arange(-1, 39)  # distances from the mode at which a knot may lie
_FAR = 100  # an integrand this far below its value at the mode, in logarithms, needs no continuing


class _Posterior(NamedTuple):
    phi: Function  # a `jax.tree_util.Partial`
    total: Array
    size: Array  # the count
    mode: Array
    width: Array


def _parameter(bounds: Bounds, u: Array) -> tuple[Array, Array]:
    """theta, and the logarithm of its derivative."""
    low, high = bounds
    if np.isinf(low) and np.isinf(high):
        return u, jnp.zeros_like(u)
    if np.isinf(low) or np.isinf(high):
        return (high - jnp.exp(-u), -u) if np.isinf(low) else (low + jnp.exp(u), u)
    theta = jnp.where(u < 0, low + (high - low) * jax.nn.sigmoid(u), high - (high - low) * jax.nn.sigmoid(-u))
    return theta, jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u) + float(np.log(high - low))


def _derivatives(phi: Function, theta: Array) -> tuple[Array, ...]:
    """phi and its first two derivatives, elementwise."""

    def first(theta: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda theta: jnp.asarray(phi(theta), theta.dtype), (theta,), (jnp.ones_like(theta),))

    def both(theta: Array) -> tuple[Array, ...]:
        (value, slope), (_, bend) = jax.jvp(first, (theta,), (jnp.ones_like(theta),))
        return value, slope, bend

    return tuple(x.reshape(theta.shape) for x in jax.vmap(both)(theta.ravel()))


def _mode(bounds: Bounds, phi: Function, total: Array, count: Array) -> tuple[Array, Array]:
    """The mode of u, by bisection, and the density's width there."""

    def slope(u: Array) -> Array:
        (theta, _), (dtheta, dlog) = jax.jvp(partial(_parameter, bounds), (u,), (jnp.ones_like(u),))
        return (total - count * _derivatives(phi, theta)[1]) * dtheta + dlog

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        rising = slope(jnp.sinh(middle))
        # Where phi overflows, the mode lies back toward 0.
        right = jnp.where(jnp.isnan(rising), middle < 0, rising > 0)
        return jnp.where(right, middle, ends[0]), jnp.where(right, ends[1], middle)

    far = jnp.full_like(total, 40)
    mode = jnp.sinh(jax.lax.fori_loop(0, jnp.finfo(total.dtype).bits + 8, halve, (-far, far))[0])
    return mode, jax.lax.rsqrt(-jax.jvp(slope, (mode,), (jnp.ones_like(mode),))[1])


def _inside(bounds: Bounds, posterior: _Posterior, x: Array) -> tuple[Array, ...]:
    """The log density and phi', both less their values at the mode; phi''; and the log density's rounding error."""
    phi, total, count, mode, width = posterior
    (theta, log_jacobian), (centre, _) = _parameter(bounds, mode + width * x), _parameter(bounds, mode)
    (value, slope, bend), (value0, slope0, _) = _derivatives(phi, theta), _derivatives(phi, centre)
    step = width * x if bounds == (-np.inf, np.inf) else theta - centre
    direct = total * step - count * (value - value0)
    eps = float(jnp.finfo(x.dtype).eps)
    noise = stop_gradient(eps * (abs(total * theta) + count * (abs(value) + abs(value0))))

    along, weights = (jnp.asarray(a[:, None] / 2, x.dtype) for a in (_NODES + 1, _WEIGHTS))
    bends = weights * _derivatives(phi, centre + along * step[None])[2]
    local = (total - count * slope0) * step - count * step**2 * add_up((1 - along) * bends)
    better = (noise > 100 * eps) & (abs(local - direct) <= 4 * noise)
    moved = jnp.where(better, step * add_up(bends), slope - slope0)
    return jnp.where(better, local, direct) + log_jacobian, moved, bend, jnp.where(better, 0, noise)


def _logs(values: tuple[Array, ...]) -> Array:
    """The logarithms of the density, of |phi' - phi'(mode)| and of phi''."""
    log_density, moved, bend, _ = values
    tiny = float(jnp.finfo(moved.dtype).tiny) ** 0.5
    return jnp.stack([log_density, *(jnp.log(jnp.where(abs(x) < tiny, tiny, abs(x))) for x in (moved, bend))])


def _knots(bounds: Bounds, posterior: _Posterior) -> Array:
    """On each side, the first probe past which nothing matters, or else the last that can be evaluated."""
    probes = jnp.asarray(np.outer([-1, 1], _PROBES), posterior.mode.dtype)
    logs = _logs(_inside(bounds, posterior, probes.ravel())).reshape(3, *probes.shape)
    theta, _ = _parameter(bounds, posterior.mode + posterior.width * probes)
    limits = jnp.finfo(theta.dtype)
    sound = jnp.all(jnp.isfinite(logs), axis=0) & jnp.all(logs[1:] < np.log(float(limits.max)).item() / 4, axis=0)
    for bound in filter(np.isfinite, bounds):
        sound &= abs(theta - bound) > abs(bound) * float(limits.eps) ** 0.75 + float(limits.tiny) ** 0.25
    integrands = jnp.stack([logs[0], logs[0] + 2 * logs[1], logs[0] + logs[2]])
    spent = jnp.all(integrands < integrands[..., :1] - _FAR, axis=0)
    usable = sound & ~jnp.pad(spent[:, :-1], ((0, 0), (1, 0)))
    count = jnp.cumprod(usable.astype(jnp.int32), axis=1).sum(axis=1, dtype=jnp.int32)
    return probes[:, 0] * jnp.exp2(jnp.maximum(count - 1, 0).astype(theta.dtype))


def _at(bounds: Bounds, posterior: _Posterior, knots: Array, slopes: Array, infinite: Array, x: Array) -> Integrand:
    inner = jnp.clip(x, knots[0], knots[1])
    log_density, moved, bend, _ = _inside(bounds, posterior, inner)
    grown = jnp.where((x < inner)[None], slopes[:, :1], slopes[:, 1:]) * abs(x - inner)[None]
    # A mean that only decays past a knot is near its limit already.
    mean = Scaled(jnp.where(infinite, 0, moved), jnp.where(infinite, 0, jnp.maximum(grown[1], 0)))
    noise = Scaled(jnp.where(infinite, 0, bend), jnp.where(infinite, 0, grown[2]))
    return Integrand(log_density + grown[0], mean, (noise,))


def exponential_family(phi: Function, total: Array, count: Array, bounds: Bounds) -> Moments:
    """The log normaliser, the predictive mean and T(theta), with the residual as the one extra."""
    posterior = _Posterior(phi, total, count, *_mode(bounds, *stop_gradient((phi, total, count))))
    knots = _knots(bounds, stop_gradient(posterior))
    edge = _inside(bounds, posterior, jnp.concatenate([knots, 0.875 * knots]))
    logs = _logs(edge)
    slopes = (logs[:, :2] - logs[:, 2:]) / (0.125 * abs(knots))[None]
    centre, _ = _parameter(bounds, posterior.mode)
    value, slope, bend = _derivatives(phi, centre)
    # Where phi'' has decayed to rounding error, its slope is noise, and must not pass for growth.
    slopes = slopes.at[2].set(jnp.where((edge[2][:2] < bend) & (slopes[2] > 0), 0, slopes[2]))
    slack = float(jnp.finfo(total.dtype).eps) ** 0.5 * abs(slopes[0])
    infinite = jnp.any(slopes[0] + jnp.maximum(2 * slopes[1], slopes[2]) >= -slack)

    at = jax.tree_util.Partial(partial(_at, bounds), posterior, knots, slopes, infinite)
    zero = jnp.zeros_like(total)
    found = moments(at, zero, zero[None], 8 * _inside(bounds, posterior, jnp.ones_like(knots))[3][0])
    return found._replace(
        log_mass=found.log_mass + total * centre - count * value + jnp.log(posterior.width),
        # Integration by parts gives the mean wherever the density vanishes at the bounds, as a heavy tail's does.
        mean=jnp.where(infinite, total / count, slope + found.mean),
        variance=jnp.where(infinite, jnp.inf, found.variance),
        extras=jnp.where(infinite, jnp.inf, found.extras),
        converged=found.converged & jnp.all(slopes[0] < 0) & jnp.isfinite(posterior.width),
    )
