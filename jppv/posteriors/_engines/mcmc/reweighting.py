"""Carrying draws to other inputs by importance weights.

The draws stay fixed in unconstrained coordinates, so a bound that moves with an input takes them along. The
regression is made anew under the weights, since m_S moves too: weighting the outer draws alone can get the sign wrong.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jppv._execute import jacobian
from jppv.posteriors._engines.solution import Values
from jppv.posteriors._estimates.summary import summarise
from jppv.posteriors._numpyro import Point, Target, Trace, compiled
from jppv_kernels.estimate import weighted_mean
from jppv_kernels.jumps import nan_if_jumps


class Draws(NamedTuple):
    """Weighted draws in blocks, with their future sites, and the log density that they were drawn from."""

    points: Point
    log_density: Array
    weights: Array
    key: Array  # for the averaged sites


def traces(target: Target, draws: Draws) -> Trace:
    """At each draw."""
    keys = jax.random.split(draws.key, draws.points.position.shape[:2])
    return target.each(target.predict, draws.points, keys, axes=2)


def weigh(draws: Draws, trace: Trace) -> tuple[Array, Array]:
    """The weights that take the draws to the trace's model, and an estimate of the log ratio of the evidence."""
    change = jnp.where(draws.weights > 0, trace.log_density - draws.log_density, -jnp.inf)
    peak = stop_gradient(change.max())
    ratios = jnp.exp(change - peak)
    mean = weighted_mean(draws.weights, ratios)
    return draws.weights * ratios / mean[0], (mean / mean[0]).at[0].set(peak + jnp.log(mean[0]))


def by_prediction(trace: Trace) -> tuple[list[Any], Any, Any]:
    """The variables, the means and the variances, with the axes of the draws last."""
    *variables, mean, variance = (x.transpose(2, 0, 1) for x in (*trace.variables, trace.mean, trace.variance))
    return variables, mean, variance


@compiled(static=("wrt", "rich"))
def reweighted(
    target: Target, draws: Draws, wrt: tuple[str, ...], rich: bool
) -> tuple[Values, Array, dict[str, Values]]:
    """The regression's values at the target, with the evidence as a log ratio; its bias; and its derivatives."""
    return at_target(target, draws, wrt, rich)


def at_target(
    target: Target, draws: Draws, wrt: tuple[str, ...], rich: bool
) -> tuple[Values, Array, dict[str, Values]]:
    """`reweighted`, to trace."""

    def direct(name: str, value: Array) -> Array:
        trace = traces(target.substitute({name: value}), draws)
        return jnp.concatenate([trace.mean, trace.variance, *trace.variables], axis=-1).reshape(draws.weights.size, -1)

    def values(changes: dict[str, Array]) -> tuple[Values, Array]:
        trace = traces(target.substitute(changes), draws)
        jumps = sum(nan_if_jumps(partial(direct, name), x) for name, x in changes.items())
        weights, log_ratio = weigh(draws, trace._replace(log_density=trace.log_density + jumps))
        summaries, fit = summarise(target.program.lattice.subsets, *by_prediction(trace), weights, rich=rich)
        return Values(summaries, log_ratio), fit.bias

    return jacobian(values, target.at(wrt)) if wrt else (*values({}), {})
