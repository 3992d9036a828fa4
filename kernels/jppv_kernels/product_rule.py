"""v(S) over a posterior of up to four coordinates, by the trapezoid rule on product grids.

Each subset has a grid of its own, whitened by the Cholesky factor that takes the subset's coordinates first. Those then
depend on the grid's outer axes alone, so that m_S is a sum over the inner ones, however correlated the posterior is.
Each grid is laid twice, half a step apart. The two rules err in opposite directions, and their gap is the error.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from .arrays import matmul
from .guards import guarded
from .modes import Modes
from .pointwise import divisor
from .ratios import average

# By dimension: the nodes on an axis, and in standard deviations their reach and where their spacing starts to grow.
_RULES = {1: (1024, 400, 2), 2: (112, 50, 2), 3: (44, 20, 2.5), 4: (20, 11, 2.5)}
_FINE_RULES = {1: (16384, 4000, 2), 2: (720, 400, 2), 3: (104, 60, 2.5), 4: (32, 20, 2.5)}
MAX_DIMENSION = max(_RULES)

# The log density, and Y's mean and variance for each prediction.
Integrand = Callable[[Array], tuple[Array, Array, Array]]


class Integrals(NamedTuple):
    """For each prediction."""

    log_mass: Array
    rows: Float[Array, "predictions 3+subsets"]  # Y's mean, Var m, the mean of Y's variance, and each v(S)
    error: Float[Array, "predictions"]  # in units of a variance
    mass_error: Array


def _axis(count: int, reach: float, knee: float) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and weights of the two rules."""
    step = 2 * np.arcsinh(reach / knee) / count
    t = (np.arange(count) - (count - 1) / 2 + np.array([[-0.25], [0.25]])) * step
    return knee * np.sinh(t), knee * np.cosh(t) * step


def integrate(at: Integrand, modes: Modes, subsets: Sequence[Sequence[int]], lanes: int, fine: bool) -> Integrals:
    """`subsets` lists each one's coordinates. About `lanes` nodes are taken at a time."""
    modes = stop_gradient(modes)
    (size,), dtype = modes.places.shape[1:], modes.places.dtype
    count, reach, knee = (_FINE_RULES if fine else _RULES)[size]
    nodes, steps = (jnp.asarray(x, dtype) for x in _axis(count, reach, knee))
    top = modes.places[jnp.argmax(modes.shares)]
    base, weighted = stop_gradient(at(top)[1]), guarded(at, modes.peak, top)
    rim = (np.arange(count) == 0) | (np.arange(count) == count - 1)
    outer = np.indices((count,) * (size - 1)).reshape(size - 1, count ** (size - 1)).T

    def rule(frame: tuple[Array, Array], task: tuple[Array, ...]) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        (centre, covariance), (order, held, shift, survey) = frame, task
        root = jnp.linalg.cholesky(covariance[order][:, order])[jnp.argsort(order)]

        @jax.checkpoint
        def line(index: Array) -> tuple[Array, ...]:
            z = jnp.concatenate([jnp.broadcast_to(nodes[shift, index], (count, size - 1)), nodes[shift, :, None]], 1)
            density, mean, variance = jax.vmap(weighted)(centre[None] + matmul(z, root.T))
            w, moved = density * steps[shift] * steps[shift, index].prod(), mean - base[None]
            at_rim = jnp.where(rim | jnp.asarray(rim)[index].any(), w, 0)
            sums = (jnp.sum(w[:, None] * x, axis=0) for x in (moved, moved**2, variance))
            lost = (at_rim.sum(), jnp.sum(at_rim[:, None] * (moved**2 + abs(variance)), axis=0))
            return w.sum(), *sums, *lost, matmul(w, z), matmul(z.T * w[None], z)

        lines = jax.lax.map(line, outer, batch_size=divisor(len(outer), lanes // count))
        mass = lines[0].sum()
        first, second, noise, rim_mass, rim_variance, z, zz = (x.sum(0) / mass for x in lines[1:])
        margins, moments, explained = lines[0], lines[1] - lines[0][:, None] * first[None], [second - first**2]
        for _ in range(size - 1):
            explained.append(jnp.sum(moments * average(moments, margins[:, None]), axis=0) / mass)
            margins, moments = margins.reshape(-1, count).sum(1), moments.reshape(-1, count, len(base)).sum(1)
        rows = jnp.stack([first, explained[0], noise, jnp.stack(explained)[size - held]], axis=1)

        # A survey replaces the normal approximation by the moments that it measured.
        measured = (centre + matmul(root, z), matmul(matmul(root, zz - jnp.outer(z, z)), root.T))
        frame = jax.tree.map(lambda new, old: jnp.where(survey, stop_gradient(new), old), measured, frame)
        return frame, (jnp.log(mass) + jnp.log(jnp.diagonal(root[order])).sum(), rows, rim_mass, rim_variance)

    grids = [list(subset) for subset in subsets] or [list(range(size))]
    orders = [([*grid, *(i for i in range(size) if i not in grid)], len(grid)) for grid in grids]
    tasks = [(order, outer, shift, False) for order, outer in orders for shift in (0, 1)]
    columns: Any = tuple(np.array(column) for column in zip((*tasks[0][:3], True), *tasks))
    frame, found = jax.lax.scan(rule, modes.moments(), columns)
    log_mass, rows, rim_mass, rim_variance = (x[1:] for x in found)

    shared, each = rows[..., :3].mean(0), rows[..., 3].reshape(len(grids), 2, -1)
    gaps = abs(rows[..., :3] - shared[None]).max(0)
    # An error in the mean, or in Y's own variance, counts at its own scale.
    sizes = jnp.stack([jnp.sqrt(shared[:, 1]), shared[:, 1], shared[:, 2]], axis=1)
    relative = jnp.maximum(average(gaps, sizes).max(1), average(rim_variance.max(0), shared[:, 1] + shared[:, 2]))
    relative = jnp.maximum(relative, rim_mass.max() * reach**2)
    error = jnp.maximum(relative * shared[:, 1], abs(each[:, 0] - each[:, 1]).max(0) / 2)
    mass_error = jnp.maximum(abs(log_mass - log_mass.mean()).max(), rim_mass.max())
    mass_error = jnp.where(_resolves(modes, *frame, nodes[0]), jnp.maximum(mass_error, relative.max() / 10), jnp.inf)
    rows = jnp.concatenate([shared.at[:, 0].add(base), each.mean(1).T[:, : len(subsets)]], axis=1)
    return Integrals(modes.peak + log_mass.mean(), rows, stop_gradient(error), stop_gradient(mass_error))


def _resolves(modes: Modes, centre: Array, covariance: Array, nodes: Array) -> Array:
    """Whether every mode that matters lies within the grids, and is too wide to slip between their nodes."""
    root = jnp.linalg.cholesky(covariance)
    distance = jnp.linalg.norm(solve_triangular(root, (modes.places - centre[None]).T, lower=True), axis=0)
    white = jax.vmap(lambda own: solve_triangular(root, own, lower=True))(modes.roots)
    narrowest = jnp.sqrt(jnp.linalg.eigvalsh(matmul(white, white.mT))[:, 0])
    spacing = jnp.interp(distance, nodes[1:], jnp.diff(nodes))
    return jnp.all((modes.shares < 1e-7) | ((distance < nodes[-1] / 2) & (narrowest > spacing / 3)))
