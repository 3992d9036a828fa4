"""A check of jppv's reading of a model against NumPyro's own: the log density, and the draws of the prediction."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.infer.util import compute_log_probs

from jppv._base.interrupts import thread_pool
from jppv._execute import call_staged
from .calls import keywords
from .density import Target
from .flow import compiled
from .program import FIT, Program, Role, Site
from .visitor import Point, join

_ERRORS = 8  # standard errors, and
_GAP = 0.1  # a share of the standard deviation or of the variance, by both of which a moment must be out
_GREATEST_COUNT = 1e4  # past which JAX's samplers, which work in float32, are no longer a reference


def _substituted(target: Target, call: int, values: dict[str, Array], key: Array) -> Any:
    data = {
        site.statement: values[site.name] for site in target.program.sites if site.call == call and site.name in values
    }
    return handlers.substitute(handlers.seed(target.program.fn, key), data)


def _densities(target: Target, point: Point) -> dict[str, Array]:
    """Ours and NumPyro's, for each site that the fit counts."""
    program, trace = target.program, target.trace(point)
    sites = {site.statement: site for site in program.sites if site.fitted or site.kind == "observed"}
    sites = {name: site for name, site in sites.items() if site.name in trace.log_probs}
    model = _substituted(target, FIT, trace.values, jax.random.key(0))
    model = handlers.block(model, lambda message: message["type"] == "sample" and message["name"] not in sites)
    theirs = compute_log_probs(model, (), keywords(program.request, target.inputs, FIT), {}, sum_log_prob=False)[0]
    theirs = {name: x[: sites[name].whole[0]] if sites[name].stepwise else x for name, x in theirs.items()}
    return {name: join([trace.log_probs[site.name].sum(), jnp.sum(theirs[name])]) for name, site in sites.items()}


def _is_drawn(program: Program, site: Site) -> bool:
    """Whether NumPyro is to draw it for itself. It cannot continue a fitted site."""
    return site.name in program.needed and site.role != Role.INFERRED and site.source is None


def _moments(target: Target, point: Point) -> Array:
    """Where the draws disagree most: whether they do; then our mean and theirs, and our variance and theirs."""
    program, site = target.program, target.program.predicted

    def both(key: Array) -> tuple[Array, Array, Array]:
        keys = jax.random.split(key)
        trace = target.trace(point, key=keys[0])
        kept = {name: x for name, x in trace.values.items() if not _is_drawn(program, program.by_name[name])}
        model = handlers.mask(_substituted(target, site.call, kept, keys[1]), False)  # as `Predictive` runs it
        found = handlers.trace(model).get_trace(**keywords(program.request, target.inputs, site.call))[site.statement]
        value = jnp.asarray(found["value"], float)
        if site.kind == "continuous" and site.family.plain and not site.stepwise:  # far in a tail, a sampler may fail
            value = jnp.where(found["fn"].support(value).all(), value, jnp.nan)
        return trace.mean, trace.variance, value.ravel()

    widest = max(prod(other.whole) for other in program.sites if other.name in program.needed)
    count = min(max(2**18 // max(widest, 1), 64), 2048)
    mean, variance, draws = target.each(both, jax.random.split(jax.random.key(0), count))
    centre, gaps = mean.mean(axis=0), draws - mean
    ours, theirs = variance + (mean - centre) ** 2, (draws - centre) ** 2
    spread, excess = ours.mean(axis=0) + (1e-6 * centre) ** 2, (theirs - ours).mean(axis=0)
    wrong = abs(gaps.mean(axis=0)) > jnp.sqrt(jnp.maximum(gaps.var(axis=0), spread)) * max(_ERRORS / count**0.5, _GAP)
    bound = jnp.maximum(_ERRORS * (theirs - ours).std(axis=0) / count**0.5, _GAP * spread)
    wrong |= excess > bound
    if site.family.own:
        # Draws fall short of a variance that rests on rare values. That is told from a mistake only in light tails.
        wrong |= (excess < -bound) & ((theirs**2).mean(axis=0) < 6 * theirs.mean(axis=0) ** 2) & (draws.std(axis=0) > 0)
    if any(other.family.discrete for other in (site, *program.latent)):
        wrong &= (abs(mean) < _GREATEST_COUNT).all(axis=0)
    if site.lead is not None and site.source is None:  # the leading steps are data
        wrong &= np.broadcast_to(site.own.reshape(site.batch + (1,) * len(site.family.event)), site.whole).ravel()
    return jnp.stack([wrong, centre, draws.mean(axis=0), ours.mean(axis=0), draws.var(axis=0)])[:, wrong.argmax()]


@compiled
def _compare(target: Target, values: dict[str, Array]) -> tuple[dict[str, Array], Array | None]:
    def compare(target: Target, values: dict[str, Array]) -> tuple[dict[str, Array], Array | None]:
        point, site = target.as_point(values), target.program.predicted
        drawn = site.kind != "given" and site.family.drawable and prod(site.whole) > 0
        return _densities(target, point), _moments(target, point) if drawn else None

    return call_staged(compare, Target(target.program, target.inputs, None), values)


@contextmanager
def agreeing(checked: Sequence[tuple[Target, dict[str, np.ndarray]]]) -> Iterator[None]:
    """Raise at the end if they differ, at targets of one program. Each one's values have a first axis of two points.

    The check compiles in a thread of its own meanwhile, so a first call hardly waits for it.
    """
    calls = [[(target, {name: x[i] for name, x in values.items()}) for i in range(2)] for target, values in checked]
    with thread_pool(1) as pool:
        ready = pool.submit(_compare.lower(*calls[0][0]).compile)
        failure = None
        try:
            yield
        except ValueError as error:  # which a misreading may have caused
            failure = error
        for points in calls:
            _require_agreement(checked[0][0], [jax.tree.map(np.asarray, ready.result()(*point)) for point in points])
        if failure:
            raise failure


def _require_agreement(target: Target, results: list[Any]) -> None:
    densities, moments = zip(*results)
    for name, (ours, theirs) in (pair for found in densities for pair in found.items()):
        if np.isfinite(theirs) and not np.isclose(ours, theirs, *[np.finfo(ours.dtype).eps ** 0.4] * 2):
            raise ValueError(
                f"jppv and NumPyro's `log_density` disagree on the site {name!r}: {ours:g} and {theirs:g} at the same "
                "point. The function may differ from call to call, or hide a site from NumPyro's handlers."
            )
    # An arbitrary point may be one at which a sampler loses its digits, so one alone does not decide.
    if all(found is not None and found[0] for found in moments):
        _, mean, drawn_mean, variance, drawn_variance = moments[0]
        raise ValueError(
            f"At one point jppv gives {target.program.predicted.statement!r} the mean {mean:.4g} and the variance "
            f"{variance:.4g}, but NumPyro's draws have {drawn_mean:.4g} and {drawn_variance:.4g}. Its distribution's "
            "`mean` and `variance` may not be those of its `sample`. If so, predict a deterministic copy of it."
        )
