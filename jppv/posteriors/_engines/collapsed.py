"""NumPyro models that are Gaussian given a few coordinates: those by quadrature, and the rest exactly."""

from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jppv._base import interrupts
from jppv._base.progress import report
from jppv._execute import jacobian
from jppv.posteriors._numpyro import Collapse, Point, Target, collapse_of, collapsed, compiled, join, places, split
from jppv_kernels.collapse import NODES, Subset, integrate
from jppv_kernels.estimate import BLOCKS
from .engine import DeclinedError, Engine, Problem
from .points import Points
from .solution import Solution, Values

_METHOD = "Gaussian algebra, with quadrature over the rest"
_STARTS = {0: 1, 1: 24, 2: 12, 3: 8, 4: 8}  # by the number of coordinates that are not Gaussian
_FIXED_ROUNDS = 16  # of the sampled parts, under a transform
# Past these, sampling is the better way.
_MOST_WORK = 2**36  # operations at one point
_MOST_SWEPT = 2**39  # and over a sweep
_MOST_STORED = 2**26  # numbers
_MOST_ROUNDS = 400


def _subsets(target: Target, collapse: Collapse) -> list[Subset]:
    program = target.program
    axes = places({site.name: site.size for site in collapse.rest})
    elements = places({name: prod(program.by_name[name].shape) for name in collapse.linear})
    held = ([site.name for site in program.held(subset)] for subset in program.lattice.subsets)
    return [Subset(*(tuple(i for name in own for i in x.get(name, ())) for x in (axes, elements))) for own in held]


def _work(target: Target, fine: bool) -> float:
    """About how many operations one point takes, or inf if it takes too much memory."""
    collapse, predictions = collapse_of(target), prod(target.program.predicted.whole)
    size, dimension = collapse.size, collapse.dimension
    nodes, known = NODES[dimension][fine] ** dimension, [len(subset.elements) for subset in _subsets(target, collapse)]
    stored = nodes * (3 * predictions + sum(count * (2 * count + predictions) for count in known))
    searched = _STARTS[dimension] * 8 * (dimension + 1) * (dimension + 2) + nodes  # about
    each = size * (size**2 * (1 + collapse.factorises) + 40 * collapse.width)
    return (nodes + searched) * each if max(stored, size * collapse.width) <= _MOST_STORED else np.inf


class Collapsed(Engine):
    """It serves linear mixed models, meta-regressions, Gaussian processes and linear state-space models."""

    def declines(self, problem: Problem) -> str | None:
        program = problem.target.program
        if problem.mcmc is not None:
            return "`mcmc` is given"
        if problem.dtype != np.float64:
            return "it needs float64"
        for site in program.latent:
            if site.kind != "continuous" or site.family.mixture or site.family.own:
                return f"the site {site.name!r} is discrete, a mixture, or of a class that jppv does not know"
        collapse = collapse_of(problem.target)
        if not collapse.gaussian:
            return "no site is Gaussian given the others and the data, with Y's mean and the variables linear in it"
        if (dimension := collapse.dimension) > max(NODES):
            names = ", ".join(repr(site.name) for site in collapse.rest)
            return f"the sites that are not Gaussian ({names}) have {dimension} coordinates, of at most {max(NODES)}"
        if "many" in collapse.kinks:
            return "it has kinks or jumps in the sites that are not Gaussian, which a grid cannot follow"
        for site in (site for subset in program.lattice.subsets for site in program.held(subset)):
            if site.name not in collapse.linear and not (site in collapse.rest and site.anchored):
                return f"the variable {site.name!r} is no coordinate of its own, so it cannot be held fixed"
        return "it has too many Gaussian coordinates" if _work(problem.target, False) > _MOST_WORK else None

    def fit(self, problem: Problem, points: Points) -> str:
        if _work(problem.target, False) * points.count > _MOST_SWEPT:
            raise DeclinedError('This sweep is too long for method="collapsed". Use method="auto".')
        found = []
        for index in range(points.count):
            interrupts.check()
            solution, error = _refined(problem, problem.target.substitute(points.at(index)))
            if not error <= problem.tolerance:
                points.check(index)
                raise DeclinedError(
                    f"{points.where(index)}The quadrature did not reach `tolerance`. The grid may be too coarse for "
                    'the posterior, or the predictive variance may be infinite. Use method="auto" to sample.'
                )
            found.append(solution)
            report(f"{len(found):,} of {points.count:,} points")
        points.fill(np.arange(points.count), jax.tree.map(lambda *x: np.stack(x), *found))
        return _METHOD

    def trace(self, problem: Problem) -> tuple[Solution, Any, str]:
        fine = _work(problem.target, True) <= _MOST_WORK
        solution, error = _compiled(problem.target, problem.key, 0, _FIXED_ROUNDS, problem.evidence, (), fine)
        return solution, error[0] <= problem.tolerance, _METHOD


def _refined(problem: Problem, target: Target) -> tuple[Solution, float]:
    """A solution and its error. More rounds need no new program, but the fine rule does."""

    def attempt(rounds: int, fine: bool) -> Any:
        static = (rounds if problem.wrt else 0, problem.evidence, problem.wrt, fine)
        return jax.tree.map(np.asarray, _compiled(target, problem.key, rounds, *static))

    goal, rounds = problem.tolerance / 10, _FIXED_ROUNDS if problem.wrt else 1
    solution, (error, of_grid) = attempt(rounds, fine := False)
    if of_grid > problem.tolerance / 2 and _work(target, True) <= _MOST_WORK:
        solution, (error, of_grid) = attempt(rounds, fine := True)
    # A few more rounds buy a tenth of the tolerance where they can. Many are spent only to come within it.
    while error > 2 * max(goal, of_grid) or (error > 0.9 * problem.tolerance > 1.1 * of_grid):
        wanted = max(min((error / goal) ** 2, _FIXED_ROUNDS / rounds), (error / problem.tolerance / 0.7) ** 2)
        if not (wanted > 1.5 and rounds * wanted <= _MOST_ROUNDS):
            break
        solution, (error, of_grid) = attempt(rounds := int(rounds * wanted) + 1, fine)
    return solution, error


def _starts(target: Target, collapse: Collapse) -> tuple[Array, Array]:
    """For the coordinates that are not Gaussian, spread as their priors' locations and scales are; and the data."""
    sites, size = target.program.continuous(), target.program.dimension()

    def start(position: Array) -> tuple[Array, Array]:
        trace = target.trace(Point(position, {}), jnp.zeros(size))
        own = split(sites, trace.point.position)
        return join([own[site.name] for site in collapse.rest]), trace.data

    # Every coordinate takes each of the values once.
    values = np.linspace(-2.5, 2.5, _STARTS[collapse.dimension])
    values = np.random.default_rng(0).permuted(np.tile(values, (size, 1)), axis=1)
    starts, data = jax.lax.map(start, jnp.asarray(values.T))
    return starts, data[0]


def _solve(target: Target, key: Array, rounds: Any, evidence: bool, fine: bool) -> tuple[Solution, Array]:
    """With the greatest error, as `tolerance` measures it; and the same without the sampled parts' noise."""
    collapse, lattice = collapse_of(target), target.program.lattice
    size, (starts, data) = collapse.size, _starts(stop_gradient(target), collapse)
    # Batches of factorisations can wait on each other for ever, as `cholesky` explains.
    lanes = 1 if collapse.factorises else max(2**15 // (size * max(collapse.width, size)), 1)
    model, subsets = partial(collapsed, target, collapse), _subsets(target, collapse)
    found = integrate(model, size, starts, subsets, key, lanes, fine, rounds, smooth=not collapse.kinks)
    summaries = jax.vmap(lattice.with_bias)(found.rows, found.bias)
    rows = stop_gradient(jnp.stack([summaries, summaries.at[..., 1 : 1 + BLOCKS].set(0)]))
    error = jnp.maximum(jax.vmap(jax.vmap(lattice.error))(rows), found.error).max(axis=1, initial=0)
    error = jnp.where(jnp.isfinite(rows).all(), error, jnp.inf)
    return Solution(Values(summaries, found.log_mass), {}, {}, jnp.sort(data) if evidence else None), error


@compiled(static=("fixed", "evidence", "wrt", "fine"))
def _compiled(
    target: Target, key: Array, rounds: Any, fixed: int, evidence: bool, wrt: tuple[str, ...], fine: bool
) -> tuple[Solution, Array]:
    """`fixed`, unless it is 0, is the number of rounds, in the form that reverse mode needs."""

    def solved(steps: dict[str, Array]) -> tuple[Values, Any]:
        found = _solve(target.substitute(steps), key, fixed or rounds, evidence, fine)
        return found[0].values, found

    if not wrt:
        return solved({})[1]
    _, (solution, error), derivatives = jacobian(solved, target.at(wrt))
    return solution._replace(derivatives=derivatives), error
