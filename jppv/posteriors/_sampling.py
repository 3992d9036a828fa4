"""NumPyro models by sampling, in rounds of one shape, until the errors are small enough.

Every round gives a whole estimate, and the result is their average. A block is a chain, which lasts between rounds,
so the errors allow for any autocorrelation.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv_kernels.diagnostics import r_hat
from jppv_kernels.estimate import stderr

from . import _nuts
from ._density import Target, Visit
from ._flow import compiled, repeat
from ._outline import Outline
from ._reweighting import Draws
from ._round import Plan, Round, complete, conclude, first_leaps, measure, retuned_leaps, round_keys, with_data
from ._solution import Solution
from ._summary import INFINITE_TAIL, R_HAT
from ._verdict import Status, Verdict

ROUND = _nuts.CHAINS * _nuts.LENGTH
DIVERGENT = 0.005  # the share of transitions past which a run is refused
_RETUNES = 4
_MARGIN = 0.88  # 32 chains give the error to an eighth, so a run that stopped as it first dipped would stop too soon


class Progress(NamedTuple):
    """A run so far."""

    chains: _nuts.Chains
    leaps: Array
    rounds: Array
    totals: Round
    origin: Array  # of the series that R-hat watches
    moments: Array  # their sums and sums of squares, for each chain
    divergences: Array
    draws: Draws  # the latest


def round_limit(tolerance: Any) -> Array:
    """The most rounds that a run may take: enough for a kurtosis of a few hundred."""
    return jnp.maximum(1000 / tolerance**2 / ROUND, 256)


@compiled(static=("outline", "plan"))
def judge(outline: Outline, plan: Plan, progress: Progress, tolerance: Array) -> Verdict:
    """Whether to go on."""
    count, draws = progress.rounds, progress.rounds * ROUND
    found = jax.tree.map(lambda x: x / count, progress.totals)
    values, doubt, measures = conclude(outline, plan, found)
    means, squares = progress.moments / count
    agreement = r_hat(means, jnp.maximum(squares - means**2, 0)).max()
    shared = {
        "draws": draws,
        "r_hat": agreement,
        "ess": jnp.minimum(_nuts.CHAINS / (agreement**2 - 1), draws),
        "divergences": progress.divergences,
    }
    measures |= {name: jnp.broadcast_to(x, measures["lack_of_fit"].shape) for name, x in shared.items()}
    error = jnp.maximum(jax.vmap(outline.lattice.error)(values.summaries).max(), stderr(values.log_evidence))
    limit, tail = round_limit(tolerance), found.tails.k.max()
    cases = {
        Status.NOT_FINITE: ~jnp.isfinite(values.summaries).all(),
        Status.RUNNING: count < 2,
        Status.DIVERGING: progress.divergences > DIVERGENT * draws,
        Status.DONE: (error <= tolerance) & (agreement <= 1.02) & (tail <= INFINITE_TAIL),
        Status.UNMIXED: (agreement**2 - 1) * count > (R_HAT**2 - 1) * 16 * jnp.where(count < 8, jnp.inf, 1),
        Status.INFINITE: (count >= 24) & (tail > INFINITE_TAIL),
        Status.MISFIT: (count >= 8) & (doubt > tolerance) & (doubt > error / 2),
        Status.SLOW: (count >= limit) | ((count >= 32) & (count * (error / tolerance) ** 2 > 4 * limit)),
    }
    status = jnp.select(list(cases.values()), list(map(int, cases)), int(Status.RUNNING))
    return Verdict(Solution(values, found.slopes, measures, None), status, error, tail)


@compiled
def _record(progress: Progress, found: Round, visit: Visit, run: _nuts.Run) -> Progress:
    watched = jnp.concatenate([visit.mean, *visit.variables, run.log_density[..., None]], axis=-1)
    first = progress.totals is None
    origin = watched[0, 0] if first else progress.origin
    moments = jnp.stack([((watched - origin) ** power).mean(axis=1) for power in (1, 2)])
    new = (jnp.ones(()), found, moments, run.diverged.sum(dtype=float))
    old = (progress.rounds, progress.totals, progress.moments, progress.divergences)
    count, totals, moments, divergences = new if first else jax.tree.map(jnp.add, old, new)
    totals = totals if first else totals._replace(tails=progress.totals.tails.joined(found.tails))
    return progress._replace(rounds=count, totals=totals, origin=origin, moments=moments, divergences=divergences)


def draw(target: Target, chains: _nuts.Chains) -> tuple[_nuts.Chains, _nuts.Run, Visit, Draws]:
    """A round's draws."""
    chains, run = _nuts.sample(target, chains)
    key = round_keys(chains.key)[2]
    visit = complete(target, run.points, chains.centring, key)
    weights = np.full(visit.log_density.shape, 1 / ROUND, visit.log_density.dtype)
    return chains, run, visit, Draws(visit.point, visit.log_density, jnp.asarray(weights), key)


def step(target: Target, plan: Plan, progress: Progress) -> Progress:
    """One more round."""
    chains, run, visit, draws = draw(target, progress.chains)
    count = 8 if len(progress.leaps) <= 4 else 4
    found = measure(target, plan, chains, progress.leaps, run.points, visit, draws, count)
    return _record(progress._replace(chains=chains, draws=draws), found, visit, run)


@compiled
def _retuned(progress: Progress) -> tuple[_nuts.Chains, Array, Array]:
    diverging = progress.divergences > DIVERGENT * ROUND / 3
    leaps = retuned_leaps(progress.totals, progress.leaps)
    chains = progress.chains._replace(log_step=progress.chains.log_step - jnp.where(diverging, 0.5, 0))
    return chains, leaps, diverging | (leaps > progress.leaps).any()


def begin(target: Target, plan: Plan, key: Array) -> Progress:
    """Warm up, and make the first round that calls for no shorter step and no longer inner chains."""

    def attempt(chains: _nuts.Chains, leaps: Array) -> Progress:
        return step(target, plan, Progress(chains, leaps, *[None] * 6))  # type: ignore[arg-type]

    def again(state: tuple[Any, Progress]) -> tuple[Any, Progress]:
        return state[0] + 1, attempt(*_retuned(state[1])[:2])

    first = attempt(_nuts.warm_up(target, key), first_leaps(target.outline, plan))
    return repeat(lambda state: (state[0] < _RETUNES) & _retuned(state[1])[2], again, (0, first))[1]


def solve(target: Target, plan: Plan, key: Array, tolerance: Any) -> Verdict:
    """A whole run."""
    outline, tolerance = target.outline, _MARGIN * tolerance
    progress = repeat(
        lambda progress: judge(outline, plan, progress, tolerance).status == int(Status.RUNNING),
        lambda progress: step(target, plan, progress),
        begin(target, plan, key),
    )
    return with_data(target, plan, judge(outline, plan, progress, tolerance), progress.draws)
