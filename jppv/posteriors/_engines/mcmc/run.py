"""A run of the sampler, in rounds of one shape, until the errors are small enough.

Every round gives a whole estimate, and the result is their average. A block is a chain, which lasts between rounds,
so the errors allow for any autocorrelation.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv._base.precision import in_transform
from jppv._base.progress import report
from jppv.posteriors._engines.solution import Solution
from jppv.posteriors._numpyro import Program, Target, Trace, compiled, repeat
from jppv_kernels.diagnostics import INFINITE_TAIL, r_hat
from jppv_kernels.estimate import stderr
from . import nuts
from .reweighting import Draws
from .rounds import Options, Round, complete, conclude, first_leaps, measure, retuned_leaps, round_keys, with_data
from .verdict import Status, Verdict

ROUND = nuts.CHAINS * nuts.LENGTH
DIVERGENT = 0.005  # the share of transitions past which a run is refused
_RETUNES = 4
_APART = 1.3  # the R-hat that, if it does not fall, shows chains to be in different regions
_MIXED = 1.02  # the R-hat to reach,
_MOST_TO_MIX = 512  # within so many rounds
_MARGIN = 0.88  # 32 chains give the error to an eighth, so a run that stopped as it first dipped would stop too soon


class Progress(NamedTuple):
    """A run so far."""

    chains: nuts.Chains
    leaps: Array
    rounds: Array
    totals: Round
    origin: Array  # of the series that R-hat watches
    moments: Array  # their sums and sums of squares, for each chain
    r_hats: Array  # after the latest round whose number had each bit length
    divergences: Array
    draws: Draws  # the latest


def round_limit(tolerance: Any) -> Array:
    """The most rounds that a run may take: enough for a kurtosis of a few hundred."""
    return jnp.maximum(1000 / tolerance**2 / ROUND, 256)


def _bit_length(count: Array) -> Array:
    return jnp.frexp(count)[1]


@compiled(static=("program", "options"))
def judge(program: Program, options: Options, progress: Progress, tolerance: Array) -> Verdict:
    """Whether to go on."""
    count, draws = progress.rounds, progress.rounds * ROUND
    found = jax.tree.map(lambda x: x / count, progress.totals)
    values, bias, measures = conclude(program, options, found)
    agreement, earlier = (progress.r_hats[jnp.maximum(_bit_length(count) - back, 0)] for back in (0, 3))
    # Where chains mix, however slowly, R-hat^2 - 1 falls as one over their length.
    excess, falling = agreement**2 - 1, agreement**2 - 1 < 0.6 * (earlier**2 - 1)
    ess = jnp.minimum(nuts.CHAINS / excess, draws)
    shared = {"draws": draws, "r_hat": agreement, "ess": ess, "divergences": progress.divergences}
    measures |= {name: jnp.broadcast_to(x, measures["lack_of_fit"].shape) for name, x in shared.items()}
    error = jnp.maximum(jax.vmap(program.lattice.error)(values.summaries).max(), stderr(values.log_evidence))
    limit, tail = round_limit(tolerance), found.tails.k.max()
    cases = {
        Status.NOT_FINITE: ~jnp.isfinite(values.summaries).all(),
        Status.RUNNING: count < 2,
        Status.DIVERGING: progress.divergences > DIVERGENT * draws,
        Status.DONE: (error <= tolerance) & (agreement <= _MIXED) & (tail <= INFINITE_TAIL),
        Status.APART: (count >= 8) & (agreement > _APART) & ~falling,
        Status.UNMIXED: (count >= 8) & (excess * count > _MOST_TO_MIX * (_MIXED**2 - 1)),
        Status.INFINITE: (count >= 24) & (tail > INFINITE_TAIL),
        Status.MISFIT: (count >= 8) & (bias > tolerance) & (bias > error / 2),
        Status.SLOW: (count >= limit) | ((count >= 32) & (count * (error / tolerance) ** 2 > 4 * limit)),
    }
    status = jnp.select(list(cases.values()), list(map(int, cases)), int(Status.RUNNING))
    return Verdict(Solution(values, found.derivatives, measures, None), status, error, tail)


@compiled
def _record(progress: Progress, found: Round, trace: Trace, run: nuts.Run) -> Progress:
    watched = jnp.concatenate(
        [trace.mean, jnp.log1p(trace.variance), *trace.variables, run.log_density[..., None]], axis=-1
    )
    first = progress.totals is None
    origin = watched[0, 0] if first else progress.origin
    moments = jnp.stack([((watched - origin) ** power).mean(axis=1) for power in (1, 2)])
    new = (jnp.ones(()), found, moments, run.diverged.sum(dtype=float))
    old = (progress.rounds, progress.totals, progress.moments, progress.divergences)
    count, totals, moments, divergences = new if first else jax.tree.map(jnp.add, old, new)
    totals = totals if first else totals._replace(tails=progress.totals.tails.joined(found.tails))
    means, squares = moments / count
    agreement = r_hat(means, jnp.maximum(squares - means**2, 0)).max()
    r_hats = (jnp.full(32, agreement) if first else progress.r_hats).at[_bit_length(count)].set(agreement)
    return Progress(
        progress.chains, progress.leaps, count, totals, origin, moments, r_hats, divergences, progress.draws
    )


def draw(target: Target, chains: nuts.Chains) -> tuple[nuts.Chains, nuts.Run, Trace, Draws]:
    """A round's draws."""
    chains, run = nuts.sample(target, chains)
    key = round_keys(chains.key)[2]
    trace = complete(target, run.points, chains.centring, key)
    weights = np.full(trace.log_density.shape, 1 / ROUND, trace.log_density.dtype)
    return chains, run, trace, Draws(trace.point, trace.log_density, jnp.asarray(weights), key)


def step(target: Target, options: Options, progress: Progress) -> Progress:
    """One more round."""
    chains, run, trace, draws = draw(target, progress.chains)
    count = 8 if len(progress.leaps) <= 4 else 4
    found = measure(target, options, chains, progress.leaps, run.points, trace, draws, count)
    return _record(progress._replace(chains=chains, draws=draws), found, trace, run)


@compiled
def _retuned(progress: Progress) -> tuple[nuts.Chains, Array, Array]:
    diverging = progress.divergences > DIVERGENT * ROUND / 3
    leaps = retuned_leaps(progress.totals, progress.leaps)
    chains = progress.chains._replace(log_step=progress.chains.log_step - jnp.where(diverging, 0.5, 0))
    return chains, leaps, diverging | (leaps > progress.leaps).any()


def begin(target: Target, options: Options, key: Array) -> Progress:
    """Warm up, and make the first round that calls for no shorter step and no longer inner chains."""

    def attempt(chains: nuts.Chains, leaps: Array) -> Progress:
        return step(target, options, Progress(chains, leaps, *[None] * 7))  # type: ignore[arg-type]

    def again(state: tuple[Any, Progress]) -> tuple[Any, Progress]:
        return state[0] + 1, attempt(*_retuned(state[1])[:2])

    first = attempt(nuts.warm_up(target, key), first_leaps(target.program, options))
    return repeat(lambda state: (state[0] < _RETUNES) & _retuned(state[1])[2], again, (0, first))[1]


def is_running(verdict: Verdict) -> Any:
    """Whether to go on. On the host it reports the error so far."""
    if not in_transform():
        draws = np.max(np.asarray(verdict.solution.measures["draws"]), initial=0)
        report(f"{draws:,.0f} draws; the error is {float(verdict.error):.2%} of the explained variance")
    return verdict.status == int(Status.RUNNING)


def solve(target: Target, options: Options, key: Array, tolerance: Any) -> Verdict:
    """A whole run."""
    program, tolerance = target.program, _MARGIN * tolerance
    progress = repeat(
        lambda progress: is_running(judge(program, options, progress, tolerance)),
        lambda progress: step(target, options, progress),
        begin(target, options, key),
    )
    return with_data(target, options, judge(program, options, progress, tolerance), progress.draws)
