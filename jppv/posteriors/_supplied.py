"""NumPyro models with an MCMC run that the user has made. Its draws come back with the errors that they allow."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from numpyro.distributions import biject_to

from jppv_kernels.diagnostics import greatest, pareto_k
from jppv_kernels.ratios import average

from .._precision import call_unshared
from . import _nuts, _round
from ._density import Point, Target, Visit, join
from ._flow import compiled, repeat
from ._outline import Outline, Role, placeholder, trace
from ._reweighting import Draws, visits, weigh
from ._round import Plan, Round
from ._solution import Solution
from ._sources import Source
from ._summary import INFINITE_TAIL, MIN_DRAWS, R_HAT, UNRELIABLE_WEIGHTS, block_weights, in_blocks, mixing
from ._verdict import Status, Verdict

SOURCE = "the given MCMC run"
_STARTS = 32


class Supplied(NamedTuple):
    """The latent sites that the data bear on, shaped (chain, draw, ...), and the inputs that they were drawn under."""

    values: dict[str, Any]
    divergences: Any
    inputs: dict[str, Any]


def read(outline: Outline, mcmc: Any, inputs: dict[str, Any]) -> Supplied:
    """From anything that `from_draws` takes."""
    sites = [site for site in outline.latent if site.role == Role.INFERRED]
    if not sites:
        raise ValueError("This model has no data for `mcmc` to have been fitted to. Pass them in `inputs`.")
    source = Source(mcmc, sites[0].name)
    source.require(MIN_DRAWS)
    for site in sites:
        if (shape := source[site.name].shape[2:]) != site.shape:
            raise ValueError(f"The site {site.name!r} has the shape {site.shape} in the model, but {shape} in `mcmc`.")
    return Supplied({site.name: source[site.name] for site in sites}, np.asarray(source.divergences), inputs)


def _as_point(target: Target, values: dict[str, Array]) -> Point:
    def value_of(site: Any) -> Any:
        return values[site["name"]] if site["name"] in values else placeholder(site)

    found, sites = trace(target.outline.fn, target.inputs, value_of, jax.random.key(0)), target.outline.by_name
    position = [
        biject_to(found[s.name]["fn"].support).inv(values[s.name]) for s in target.outline.continuous(Role.INFERRED)
    ]
    return Point(join(position), {name: x.astype(int) for name, x in values.items() if sites[name].kind == "discrete"})


@compiled
def _prepare(target: Target, supplied: Supplied, key: Array) -> tuple[_nuts.Chains, Point, Visit, Draws, Array]:
    """The draws in blocks with their weights, and how far their mean gradient is from 0, in standard deviations."""
    fitted = stop_gradient(Target(target.outline, supplied.inputs, None))
    values = {
        name: x.reshape(-1, *x.shape[2:]).astype(float if x.dtype.kind == "f" else int)
        for name, x in supplied.values.items()
    }
    points = fitted.each(lambda values: call_unshared(lambda x: _as_point(*x), (fitted, values)), values)
    count = len(points.position)
    chains, points, slopes = _nuts.adopt(fitted, points, key)
    points = jax.tree.map(lambda x: x[in_blocks(jnp.arange(count))], points)
    drawn = _round.complete(fitted, points, chains.centring, key)
    draws = Draws(drawn.point, drawn.log_density, block_weights(jnp.ones(count)), key)
    visit = visits(target, draws)
    drift = average(abs(slopes.mean(axis=0)), slopes.std(axis=0)).max(initial=0)
    return chains, points, visit, Draws(visit.point, visit.log_density, weigh(draws, visit)[0], key), drift


@compiled(static=("outline", "plan"))
def _judge(
    outline: Outline, plan: Plan, supplied: Supplied, found: Round, visit: Visit, weights: Array, drift: Array
) -> Verdict:
    chains, length = next(iter(supplied.values.values())).shape[:2]
    watched = jnp.concatenate([visit.mean, *visit.variables], axis=-1).reshape(weights.size, -1)[: chains * length]
    mixed = mixing(watched.T.reshape(-1, chains, length)).worst()
    values, _, measures = _round.conclude(outline, plan, found)
    values = jax.tree.map(mixed.widened, values)
    shared = {
        "draws": chains * length,
        "r_hat": mixed.r_hat,
        "ess": mixed.ess / (chains * length * jnp.sum(weights**2)),
        "divergences": supplied.divergences,
        "pareto_k": pareto_k(greatest(weights.ravel())),
    }
    measures |= {name: jnp.broadcast_to(x, measures["lack_of_fit"].shape).astype(float) for name, x in shared.items()}
    cases = {
        Status.UNMIXED: mixed.r_hat > R_HAT,
        Status.FOREIGN: ~(drift < 0.4 + 5 / jnp.sqrt(mixed.ess)) | (shared["pareto_k"] > UNRELIABLE_WEIGHTS),
        Status.NOT_FINITE: ~jnp.isfinite(values.summaries).all(),
        Status.INFINITE: found.tails.k.max() > INFINITE_TAIL,
    }
    status = jnp.select(list(cases.values()), list(map(int, cases)), int(Status.DONE))
    error = jax.vmap(outline.lattice.error)(values.summaries).max()
    return Verdict(Solution(values, found.slopes, measures, None), status, error, found.tails.k.max())


def solve(target: Target, plan: Plan, key: Array, supplied: Supplied) -> Verdict:
    """One round, of the user's draws. If the inputs have changed since, the draws are reweighted."""
    chains, points, visit, draws, drift = _prepare(target, supplied, key)

    def attempt(leaps: Array) -> tuple[Array, Round]:
        return leaps, _round.measure(target, plan, chains, leaps, points, visit, draws, _STARTS)

    _, found = repeat(
        lambda state: (_round.retuned_leaps(state[1], state[0]) > state[0]).any() & (state[0].max(initial=0) < 80),
        lambda state: attempt(_round.retuned_leaps(state[1], state[0])),
        attempt(_round.first_leaps(target.outline, plan)),
    )
    verdict = _judge(target.outline, plan, supplied, found, visit, draws.weights, drift)
    return _round.with_data(target, plan, verdict, draws)
