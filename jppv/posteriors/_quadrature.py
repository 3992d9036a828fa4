"""NumPyro models with few latent coordinates, by deterministic quadrature."""

from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jppv_kernels.modes import find_modes
from jppv_kernels.product_rule import MAX_DIMENSION, integrate
from jppv_kernels.ratios import average

from ._density import Point, Target
from ._nuts import candidates
from ._outline import Outline, Role
from ._solution import Solution, Values

METHOD = "adaptive quadrature"
_STARTS = 16


def obstacle(outline: Outline) -> str | None:
    """Why quadrature cannot serve this model, if it cannot."""
    if discrete := [site.name for site in outline.latent if site.kind == "discrete"]:
        return f"the site {discrete[0]!r} is discrete"
    if not 0 < outline.dimension() <= MAX_DIMENSION:
        return f"it has {outline.dimension()} latent coordinates, and the limit is {MAX_DIMENSION}"
    for subset in outline.lattice.subsets:
        for site in outline.held(subset):
            if site.kind == "deterministic" or not site.anchored:
                return f"the variable {site.name!r} is no coordinate of its own, so it cannot be held fixed"
    return None


def solve(target: Target, evidence: bool, fine: bool = False) -> Solution:
    """Traceable, and differentiable to any order with the grids held fixed."""
    outline, fixed = target.outline, stop_gradient(target)
    sites = outline.continuous()
    places = {site.name: range(end - site.size, end) for site, end in zip(sites, accumulate(s.size for s in sites))}
    subsets = [[i for site in outline.held(subset) for i in places[site.name]] for subset in outline.lattice.subsets]

    def at(position: Array) -> tuple[Array, Array, Array]:
        visit = target.visit(Point(position, {}))
        return visit.log_density, visit.mean, visit.variance

    starts = candidates(fixed, jax.random.key(0), _STARTS, Role.AVERAGED)[2].point.position
    modes = find_modes(lambda position: fixed.log_density(Point(position, {})), starts)
    found = integrate(at, modes, subsets, outline.lanes, fine)
    summaries = found.rows[..., None]
    explained = stop_gradient(jax.vmap(outline.lattice.explained)(summaries))
    # Terms that are nothing beside Var m need not be known to more digits than it has.
    error = jnp.maximum(
        average(found.error, jnp.maximum(explained, 1e-3 * stop_gradient(found.rows[:, 1]))), found.mass_error
    )
    error = jnp.where(jnp.isfinite(found.rows).all(axis=1), error, jnp.inf)
    data = jnp.sort(fixed.visit(Point(starts[0], {})).data) if evidence else None
    return Solution(Values(summaries, found.log_mass[None]), {}, {"error": error}, data)
