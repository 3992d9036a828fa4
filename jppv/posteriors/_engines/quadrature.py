"""NumPyro models with few latent coordinates, by deterministic quadrature."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jppv._execute import jacobian
from jppv.posteriors._numpyro import Point, Role, Target, candidates, compiled, places
from jppv_kernels.modes import find_modes
from jppv_kernels.product_rule import MAX_DIMENSION, integrate
from jppv_kernels.ratios import average
from .engine import DeclinedError, Engine, Problem
from .points import Points
from .solution import Solution, Values

_METHOD = "adaptive quadrature"
_STARTS = 16
_CHUNK = 16


class Quadrature(Engine):
    """A product rule for each subset, about the posterior's modes."""

    def declines(self, problem: Problem) -> str | None:
        program = problem.target.program
        if problem.mcmc is not None:
            return "`mcmc` is given"
        if discrete := [site.name for site in program.latent if site.kind == "discrete"]:
            return f"the site {discrete[0]!r} is discrete"
        if drawn := [site.name for site in program.latent if site.kind == "drawn"]:
            return f"the site {drawn[0]!r} is drawn, and not integrated"
        if not 0 < program.dimension() <= MAX_DIMENSION:
            return f"it has {program.dimension()} latent coordinates, and the limit is {MAX_DIMENSION}"
        for site in (site for subset in program.lattice.subsets for site in program.held(subset)):
            if site.kind == "deterministic" or not site.anchored:
                return f"the variable {site.name!r} is no coordinate of its own, so it cannot be held fixed"
        return None

    def fit(self, problem: Problem, points: Points) -> str:
        size, dimension, found = min(_CHUNK, points.count), problem.target.program.dimension(), []
        # Four coordinates make a finer grid too costly for digits that nobody asked for.
        enough = min(problem.tolerance / 10, 1e-5 if dimension < 4 and points.dtype == np.float64 else 1)
        # In two coordinates, only a jump keeps a grid from that, and its derivative would be missed.
        needed = enough if problem.wrt and dimension <= 2 else problem.tolerance / 10
        for index in np.split(np.arange(points.count), range(size, points.count, size)):
            for fine in (False, True):
                changes, static = points.at(index) if size > 1 else {}, (problem.evidence, problem.wrt, fine)
                solution = points.map(_at_point, problem.target, changes, size, *static)
                error, finite = solution.measures["error"], np.isfinite(solution.values.summaries).all()
                if error.max() <= enough or not finite:
                    break
            if not (good := np.all(error <= needed, axis=-1)).all():
                points.check(failed := int(index[good.argmin()]))
                raise DeclinedError(
                    f"{points.where(failed)}The quadrature did not converge. The posterior may be improper, have "
                    'several modes or a funnel, or the predictive variance may be infinite. Use method="auto" to '
                    "sample instead."
                )
            found.append(solution)
        points.fill(np.arange(points.count), jax.tree.map(lambda *x: np.concatenate(x), *found))
        return _METHOD

    def trace(self, problem: Problem) -> tuple[Solution, Any, str]:
        solution = _compiled(problem.target, problem.evidence)
        return solution, jnp.all(solution.measures["error"] <= problem.tolerance / 10), _METHOD


def _at_point(
    target: Target, changes: dict[str, Array], _: np.dtype, evidence: bool, wrt: tuple[str, ...], fine: bool
) -> tuple[bool, Solution]:
    def solved(steps: dict[str, Array]) -> tuple[Values, Solution]:
        solution = _solve(target.substitute(changes | steps), evidence, fine)
        return solution.values, solution

    solution, derivatives = jacobian(solved, target.substitute(changes).at(wrt))[1:] if wrt else (solved({})[1], {})
    return True, solution._replace(derivatives=derivatives)


def _solve(target: Target, evidence: bool, fine: bool = False) -> Solution:
    """Traceable, and differentiable to any order with the grids held fixed."""
    program, fixed = target.program, stop_gradient(target)
    axes = places({site.name: site.size for site in program.continuous()})
    subsets = [[i for site in program.held(subset) for i in axes[site.name]] for subset in program.lattice.subsets]

    def at(position: Array) -> tuple[Array, Array, Array]:
        trace = target.trace(Point(position, {}))
        return trace.log_density, trace.mean, trace.variance

    starts = candidates(fixed, jax.random.key(0), _STARTS, Role.AVERAGED)[2].point.position
    modes = find_modes(lambda position: fixed.log_density(Point(position, {})), starts)
    found = integrate(at, modes, subsets, program.lanes, fine)
    summaries = found.rows[..., None]
    explained = stop_gradient(jax.vmap(program.lattice.explained)(summaries))
    # Terms that are nothing beside Var m need not be known to more digits than it has.
    scale = jnp.maximum(explained, 1e-3 * stop_gradient(found.rows[:, 1]))
    error = jnp.maximum(average(found.error, scale), found.mass_error)
    error = jnp.where(jnp.isfinite(found.rows).all(axis=1), error, jnp.inf)
    data = jnp.sort(fixed.trace(Point(starts[0], {})).data) if evidence else None
    return Solution(Values(summaries, found.log_mass[None]), {}, {"error": error}, data)


_compiled = compiled(_solve, static=("evidence",))
