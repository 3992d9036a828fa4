"""NumPyro models with an MCMC run that the user has made. Its draws come back with the errors that they allow."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jppv._execute import call_staged
from jppv.posteriors._draws.source import Source
from jppv.posteriors._estimates.summary import block_weights, in_blocks, mixing, widened
from jppv.posteriors._numpyro import NEW, Point, Program, Role, Target, Trace, compiled, repeat
from jppv_kernels.diagnostics import INFINITE_TAIL, pareto_k, pareto_k_limit, r_hat_limit
from jppv_kernels.ratios import average
from .engine import DeclinedError, Problem
from .mcmc import nuts, rounds
from .mcmc.reweighting import Draws, traces, weigh
from .mcmc.rounds import Options, Round
from .mcmc.verdict import Status, Verdict
from .points import Points
from .sampling import Sampling
from .solution import Solution

_STARTS = 32


class Supplied(NamedTuple):
    """The latent sites that the data bear on, shaped (chain, draw, ...), and the inputs that they were drawn under."""

    values: dict[str, Any]
    divergences: Any
    inputs: dict[str, Any]


def read(program: Program, mcmc: Any, inputs: dict[str, Any]) -> Supplied:
    """From anything that `from_draws` takes."""
    sites = [site for site in program.latent if site.role == Role.INFERRED]
    for site in (site for site in sites if site.call == NEW or site.lead is not None):
        raise ValueError(f"The site {site.statement!r} cannot be drawn after the fit, so leave `mcmc` out.")
    if not sites:
        raise ValueError("This model has no data for `mcmc` to have been fitted to. Pass them in `inputs`.")
    source = Source(mcmc, sites[0].name, rank=len(sites[0].shape))
    source.require_enough()
    for site in sites:
        if (shape := source[site.name].shape[2:]) != site.shape:
            raise ValueError(f"The site {site.name!r} has the shape {site.shape} in the model, but {shape} in `mcmc`.")
    return Supplied({site.name: source[site.name] for site in sites}, np.asarray(source.divergences), inputs)


@compiled
def _prepare(target: Target, supplied: Supplied, key: Array) -> tuple[nuts.Chains, Point, Trace, Draws, Array]:
    """The draws in blocks with their weights, and how far their mean gradient is from 0, in standard deviations."""
    fitted = stop_gradient(Target(target.program, supplied.inputs, None))
    values = {name: x.astype(float if x.dtype.kind == "f" else int) for name, x in supplied.values.items()}
    values = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), values)
    points = fitted.each(lambda values: call_staged(Target.as_point, fitted, values), values)
    count = len(points.position)
    chains, points, derivatives = nuts.adopt(fitted, points, key)
    points = jax.tree.map(lambda x: x[in_blocks(jnp.arange(count))], points)
    drawn = rounds.complete(fitted, points, chains.centring, key)
    draws = Draws(drawn.point, drawn.log_density, block_weights(jnp.ones(count)), key)
    trace = traces(target, draws)
    drift = average(abs(derivatives.mean(axis=0)), derivatives.std(axis=0)).max(initial=0)
    return chains, points, trace, Draws(trace.point, trace.log_density, weigh(draws, trace)[0], key), drift


@compiled(static=("program", "options"))
def _judge(
    program: Program, options: Options, supplied: Supplied, found: Round, trace: Trace, weights: Array, drift: Array
) -> Verdict:
    chains, length = next(iter(supplied.values.values())).shape[:2]
    watched = jnp.concatenate([trace.mean, *trace.variables], axis=-1).reshape(weights.size, -1)[: chains * length]
    mixed = mixing(watched.T.reshape(-1, chains, length)).worst()
    values, _, measures = rounds.conclude(program, options, found)
    values = jax.tree.map(lambda x: widened(x, mixed), values)
    shared = {
        "draws": chains * length,
        "r_hat": mixed.r_hat,
        "ess": mixed.ess / (chains * length * jnp.sum(weights**2)),
        "divergences": supplied.divergences,
        "pareto_k": pareto_k(weights.ravel()),
    }
    measures |= {name: jnp.broadcast_to(x, measures["lack_of_fit"].shape).astype(float) for name, x in shared.items()}
    unreliable = shared["pareto_k"] > pareto_k_limit(chains * length)
    cases = {
        Status.UNFINISHED: mixed.r_hat > r_hat_limit(chains, length),
        Status.FOREIGN: ~(drift < 0.4 + 5 / jnp.sqrt(mixed.ess)) | unreliable,
        Status.NOT_FINITE: ~jnp.isfinite(values.summaries).all(),
        Status.INFINITE: found.tails.k.max() > INFINITE_TAIL,
    }
    status = jnp.select(list(cases.values()), list(map(int, cases)), int(Status.DONE))
    error = jax.vmap(program.lattice.error)(values.summaries).max()
    return Verdict(Solution(values, found.derivatives, measures, None), status, error, found.tails.k.max())


class SuppliedRun(Sampling):
    """One round, of the user's draws. If the inputs have changed since, the draws are reweighted."""

    source = "the given MCMC run"

    def declines(self, problem: Problem) -> str | None:
        return "no `mcmc` is given" if problem.mcmc is None else super().declines(problem)

    def fit(self, problem: Problem, points: Points) -> str:
        if points.count > 1:
            raise DeclinedError("A given run serves one point only.")
        return super().fit(problem, points)

    def sample(self, problem: Problem) -> Verdict:
        target, options, key, supplied = problem.target, self._options(problem), problem.key, problem.mcmc
        chains, points, trace, draws, drift = _prepare(target, supplied, key)

        def attempt(leaps: Array) -> tuple[Array, Round]:
            return leaps, rounds.measure(target, options, chains, leaps, points, trace, draws, _STARTS)

        _, found = repeat(
            lambda state: (rounds.retuned_leaps(state[1], state[0]) > state[0]).any() & (state[0].max(initial=0) < 80),
            lambda state: attempt(rounds.retuned_leaps(state[1], state[0])),
            attempt(rounds.first_leaps(target.program, options)),
        )
        verdict = _judge(target.program, options, supplied, found, trace, draws.weights, drift)
        return rounds.with_data(target, options, verdict, draws)
