"""Where to lay a product grid over a density of a few coordinates whose values are costly, and gradients more so."""

from collections.abc import Callable
from itertools import combinations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .arrays import matmul
from .line import Span

_STEPS = 80
_REACH = 0.3  # of the differences that measure slope and curvature, in standard deviations
_DISTANCES = np.geomspace(3, 60, 12)  # at which the tails are tried, likewise
_KNEE = 2.5  # and where the nodes' spacing starts to grow

# At a batch of points: the log density, and Y's mean and variance, each summed over the predictions.
Profile = Callable[[Array], tuple[Array, Array, Array]]


class Placement(NamedTuple):
    """A span for each axis."""

    span: Span
    peak: Array
    modes: Float[Array, "starts d"]  # those that matter, and the highest in place of the others
    widths: Float[Array, "starts d"]  # of each along each axis, with the others held
    found: Array


class _Climber(NamedTuple):
    place: Array
    height: Array
    root: Array  # of the covariance there
    step: Array  # Newton's, in units of `root`
    length: Array  # the multiple of it to try
    settled: Array


def _stencil(size: int) -> np.ndarray:
    eye = np.eye(size)
    return _REACH * np.array([0 * eye[0], *eye, *-eye, *(eye[i] + eye[j] for i, j in combinations(range(size), 2))])


def _advanced(old: _Climber, trial: Array, heights: Array) -> _Climber:
    """After the stencil about a trial point has been evaluated."""
    size, centre = len(trial), heights[0]
    up, down, both = jnp.split(heights[1:] - centre, [size, 2 * size])
    rows, columns = np.triu_indices(size, 1)
    cross = jnp.zeros((size, size), trial.dtype).at[rows, columns].set(both - up[rows] - up[columns])
    finite = jnp.isfinite(heights).all()
    curvature = jnp.where(finite, -(cross + cross.T + jnp.diag(up + down)) / _REACH**2, 100 * jnp.eye(size))
    values, vectors = jnp.linalg.eigh(curvature)
    turn = vectors * jax.lax.rsqrt(jnp.clip(abs(values), 0.25, 1e4))[None]
    step = matmul(jnp.where(finite, up - down, 0) / (2 * _REACH), turn)
    # Down an exponential wall each step gains more than it promised, and longer ones are safe.
    promised = jnp.sum(old.step**2) * old.length * (1 - old.length / 2)
    length = jnp.where((centre - old.height > 1.15 * promised) & (promised != 0), 2 * old.length, 1)
    scaled = finite & (values.min() > 0.5) & (values.max() < 2)
    new = _Climber(trial, centre, matmul(old.root, turn), step, length, scaled & (jnp.sum(step**2) < 0.02))
    back = old._replace(length=old.length / 4, settled=jnp.isneginf(old.height))
    better = (centre >= old.height - 0.01) & jnp.isfinite(centre)
    return jax.tree.map(lambda *x: jnp.where(old.settled, x[0], jnp.where(better, x[1], x[2])), old, new, back)


def _climb(profile: Profile, starts: Float[Array, "starts d"]) -> _Climber:
    """Newton's method from each start, on differences at the density's own scale."""
    (count, size), stencil = starts.shape, jnp.asarray(_stencil(starts.shape[1]), starts.dtype)

    def step(state: tuple[Any, _Climber]) -> tuple[Any, _Climber]:
        number, old = state
        trials = old.place + old.length[:, None] * matmul(old.root, old.step[..., None])[..., 0]
        points = trials[:, None] + matmul(stencil[None], old.root.mT)
        heights = profile(points.reshape(-1, size))[0].reshape(count, -1)
        return number + 1, jax.vmap(_advanced)(old, trials, jnp.where(heights < jnp.inf, heights, -jnp.inf))

    def more(state: tuple[Any, _Climber]) -> Array:
        # A start that crawls along a plateau far below a mode is given up.
        number, found = state
        hopeless = (number > _STEPS // 3) & (found.height < jnp.where(found.settled, found.height, -jnp.inf).max() - 20)
        return (number < _STEPS) & ~(found.settled | hopeless).all()

    one, roots = jnp.ones(count, starts.dtype), jnp.tile(jnp.eye(size, dtype=starts.dtype) / 2, (count, 1, 1))
    return jax.lax.while_loop(more, step, (0, _Climber(starts, -jnp.inf * one, roots, 0 * starts, one, one < 0)))[1]


def place(profile: Profile, starts: Float[Array, "starts d"], depth: float) -> Placement:
    """Spans that reach until the density, and the variance that it carries, have fallen by the factor exp(`depth`)."""
    climbed, size = _climb(profile, starts), starts.shape[1]
    top, peak = jnp.argmax(climbed.height), climbed.height.max()
    centre, covariance = climbed.place[top], matmul(climbed.root[top], climbed.root[top].T)
    sd, matters = jnp.sqrt(jnp.diagonal(covariance)), climbed.height > peak - depth
    precisions = jax.lax.map(lambda root: jnp.linalg.inv(matmul(root, root.T)), climbed.root)
    gaps = climbed.place[:, None] - climbed.place[None]
    apart = jnp.einsum("abi,aij,abj->ab", gaps, precisions, gaps, precision="highest") > 2
    # Where a few starts find three modes, there may be many that none has found.
    distinct = climbed.settled & jnp.isfinite(climbed.height)
    distinct &= ~jnp.tril(~apart & distinct[None], -1).any(axis=1)
    found = climbed.settled[top] & jnp.isfinite(peak) & (distinct.sum() < 3)

    # The tails are followed along each axis, and along the ridge that the other coordinates make with it.
    lines = jnp.stack([jnp.diag(sd), covariance / sd[:, None]])
    distances = jnp.asarray(np.outer([-1, 1], _DISTANCES), centre.dtype)
    offsets = (distances[..., None, None, None] * lines[None, None]).reshape(-1, size)
    logs, means, variances = profile(centre[None] + jnp.concatenate([0 * offsets[:1], offsets]))
    carried = ((means - means[0]) ** 2 + variances) / jnp.maximum(variances[0], 1e-300)
    levels = (logs - peak + jnp.log(jnp.maximum(carried, 1)))[1:].reshape(2, len(_DISTANCES), 2, size)
    levels = jnp.nan_to_num(levels, nan=-1e3).clip(-1e3).max(axis=2)
    # Between the last distance above the cutoff and the next, the level is taken to fall in a line.
    levels, far = jnp.pad(levels + depth, [(0, 0), (1, 0), (0, 0)], constant_values=depth), np.append(0, _DISTANCES)
    share = jnp.clip(levels[:, :-1] / jnp.maximum(levels[:, :-1] - levels[:, 1:], 1e-9) + 0.2, 0, 1)
    reach = jnp.where(levels[:, :-1] > 0, far[None, :-1, None] + share * np.diff(far)[None, :, None], 0).max(axis=1)

    modes = jnp.where(matters[:, None], climbed.place, centre[None])
    widths = jax.lax.rsqrt(jnp.diagonal(precisions, axis1=1, axis2=2))
    widths = jnp.where((matters & climbed.settled)[:, None], widths, widths[top][None])
    low = jnp.minimum(centre - reach[0] * sd, (modes - 4 * widths).min(axis=0))
    high = jnp.maximum(centre + reach[1] * sd, (modes + 4 * widths).max(axis=0))
    return Placement(Span(centre, _KNEE * sd, low, high), peak, modes, widths, found)
