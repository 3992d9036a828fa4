"""Where to lay a product grid over a density of a few coordinates whose values are costly, and gradients more so."""

from collections.abc import Callable
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .arrays import matmul
from .line import Span
from .ratios import average

_STEPS = 80
_REACH = 0.3  # of the differences that measure slope and curvature, in standard deviations
_FIRST_REACH = 12  # of the first survey, likewise
_KNEE = 2.5  # and where the nodes' spacing starts to grow
_SURVEYS = 6
_SURVEYED = {1: 64, 2: 24, 3: 12, 4: 8}  # nodes on an axis, by dimension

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


def grid(span: Span, count: int) -> tuple[Float[Array, "d count"], Float[Array, "d count"], Array, Array]:
    """Each axis's nodes and steps; and the product grid's nodes and volumes."""
    axes, steps = jax.vmap(lambda span: span.rule(count).nodes(count))(span)
    nodes = jnp.stack(jnp.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
    return axes, steps, nodes, reduce(jnp.outer, steps).ravel()


def _surveyed(profile: Profile, span: Span, depth: float) -> tuple[Span, Array]:
    """The span that a coarse grid's margins call for, and whether it had to grow. Margins follow a ridge that bends."""
    size, count = len(span.centre), _SURVEYED[len(span.centre)]
    axes, _, nodes, volumes = grid(span, count)
    logs, means, variances = profile(nodes)
    usable = jnp.isfinite(logs + means + variances)
    weights = jax.nn.softmax(jnp.where(usable, logs + jnp.log(volumes), -jnp.inf))
    means, variances = (jnp.where(usable, x, 0) for x in (means, variances))
    carried = weights * ((means - matmul(weights, means)) ** 2 + variances)
    shares = jnp.maximum(weights, average(carried, carried.sum())).reshape((count,) * size)
    levels = depth + jnp.log(jnp.stack([jnp.moveaxis(shares, i, 0).reshape(count, -1).sum(1) for i in range(size)]))

    def end(nodes: Array, levels: Array, centre: Array) -> tuple[Array, Array]:
        """Past the last node that matters, where a line through its level and the next one's reaches the cutoff."""
        last = jnp.where(levels > 0, jnp.arange(count), 0).max()
        beyond = jnp.minimum(last + 1, count - 1)
        share = jnp.minimum(levels[last] / (levels[last] - levels[beyond]) + 0.3, 1)
        inside = nodes[last] + share * (nodes[beyond] - nodes[last])
        return jnp.where(last == beyond, 3 * nodes[-1] - 2 * centre, inside), last == beyond

    (low, lower), (high, higher) = (jax.vmap(end)(axes[:, ::way], levels[:, ::way], span.centre) for way in (-1, 1))
    # A skewed or flat-topped posterior is wider than its curvature at the mode suggests.
    centre = matmul(weights, nodes)
    width = _KNEE * jnp.sqrt(matmul(weights, (nodes - centre[None]) ** 2))
    width, grown = jnp.sqrt(span.width * jnp.maximum(width, span.width)), (lower | higher).any()
    # Nothing is trimmed until all is in view.
    low, high = jnp.where(grown & ~lower, span.low, low), jnp.where(grown & ~higher, span.high, high)
    return Span(span.centre, jnp.where(grown, span.width, width), low, high), grown


def place(profile: Profile, starts: Float[Array, "starts d"], depth: float) -> Placement:
    """Spans that reach until a margin's share of the mass, and of the variance, has fallen to exp(-`depth`)."""
    climbed = _climb(profile, starts)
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

    modes = jnp.where(matters[:, None], climbed.place, centre[None])
    widths = jax.lax.rsqrt(jnp.diagonal(precisions, axis1=1, axis2=2))
    widths = jnp.where((matters & climbed.settled)[:, None], widths, widths[top][None])
    # The first survey also takes in where the starts began and ended, since a low plateau may hold much mass.
    seen = jnp.concatenate([starts, climbed.place, centre[None] + _FIRST_REACH * jnp.stack([-sd, sd])])
    seen = jnp.where(jnp.isfinite(seen), seen.clip((centre - 100 * sd)[None], (centre + 100 * sd)[None]), centre[None])
    _, span, growing = jax.lax.while_loop(
        lambda state: state[2] & (state[0] < _SURVEYS),
        lambda state: (state[0] + 1, *_surveyed(profile, state[1], depth)),
        (0, Span(centre, _KNEE * sd, seen.min(axis=0), seen.max(axis=0)), jnp.array(True)),
    )
    low, high = jnp.minimum(span.low, (modes - 4 * widths).min(0)), jnp.maximum(span.high, (modes + 4 * widths).max(0))
    return Placement(span._replace(low=low, high=high), peak, modes, widths, found & ~growing)
