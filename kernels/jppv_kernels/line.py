"""Adaptive quadrature over the real line, in a form that can be batched and differentiated.

The rule is the trapezoid rule in t, for u = centre + width sinh(t). It converges exponentially for smooth integrands,
and the sinh reaches far tails in a few nodes. `locate` finds where the integrands live, and `refine` adds nodes until
the even ones agree with the odd ones. Nodes come in blocks from a loop, so one compiled program serves any number.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .lanes import add_up, greatest

_SCAN = 32  # nodes in one pass of the search
_PASSES = 40
_GROUP = 12  # blocks
_STEP = 0.085  # the spacing in t that usually suffices
_WIDTH = 2.5  # the widest that the map's linear core gets


class Span(NamedTuple):
    """The stretch of the line from `low` to `high`, with its nodes densest within `width` of `centre`."""

    centre: Array
    width: Array
    low: Array
    high: Array

    def ends(self) -> tuple[Array, Array]:
        """The range of t."""
        return jnp.arcsinh((self.low - self.centre) / self.width), jnp.arcsinh((self.high - self.centre) / self.width)

    def resolving(self, places: Array, widths: Array) -> tuple["Span", Array]:
        """This span, grown to hold peaks of these widths at these places, and the nodes that it takes to see them."""
        narrow = widths < 1
        low, high = (jnp.where(narrow, places + sign * 7 * widths, self.centre) for sign in (-1, 1))
        grown = self._replace(low=jnp.minimum(self.low, low.min()), high=jnp.maximum(self.high, high.max()))
        first, last = grown.ends()
        return grown, (last - first) * jnp.where(narrow, jnp.hypot(self.width, places - self.centre) / widths, 0).max()

    def rule(self, count: Any) -> "Rule":
        """The rule with `count` nodes."""
        first, last = self.ends()
        return Rule(self.centre, self.width, first, (last - first) / jnp.asarray(count - 1, first.dtype))


class Rule(NamedTuple):
    """Evenly spaced nodes in t."""

    centre: Array
    width: Array
    first: Array
    step: Array

    def nodes(self, size: int, block: Any = 0) -> tuple[Array, Array]:
        """The positions and weights of one block of `size` nodes."""
        index = block * size + jnp.arange(size, dtype=jnp.int32)
        grown = jnp.exp(self.first + self.step * index.astype(self.step.dtype))
        return self.centre + self.width / 2 * (grown - 1 / grown), self.step * self.width / 2 * (grown + 1 / grown)


def cutoff(dtype: Any) -> float:
    """How far below its peak, in logarithms, an integrand stops mattering."""
    return 24.0 if jnp.finfo(dtype).bits == 64 else 16.0


class Survey(NamedTuple):
    """What `locate` found. The arrays describe its last pass, which resolves the integrands coarsely."""

    span: Span
    found: Array
    logs: Float[Array, "integrands nodes"]  # each node's term of each sum, as a logarithm
    extra: Any


def locate(profile: Callable[[Array], tuple[Array, Any]], start: Array, sharpness: Array) -> Survey:
    """Bracket everything that matters in several positive integrands, by zooming in or out from around `start`.

    `profile(u)` gives their logarithms, shaped (integrands, nodes), and anything else that the caller wants back.
    `sharpness` bounds their curvature away from the highest peak, and so how much a second peak can hide between nodes.
    """
    index = jnp.arange(_SCAN)

    def look(span: Span) -> tuple[Survey, Array]:
        u, weight = span.rule(_SCAN).nodes(_SCAN)
        density, extra = profile(u)
        density = jnp.where(jnp.isnan(density), -jnp.inf, density)
        logs = density + jnp.log(weight)[None]

        gaps = jnp.diff(u)[None]
        bend = abs(jnp.diff(jnp.diff(density) / gaps)) / weight[None, 1:-1]
        hidden = jnp.where(bend < sharpness, bend, sharpness) * jnp.minimum(weight[None, 1:-1], 4) ** 2 / 4
        reach = logs + jnp.pad(hidden, ((0, 0), (1, 1)))
        matters = jnp.any(reach >= logs.max(axis=1, keepdims=True) - cutoff(u.dtype), axis=0)
        first, last = jnp.where(matters, index, _SCAN).min(), jnp.where(matters, index, -1).max()

        def at(position: Array) -> Array:
            return jnp.sum(jnp.where(index == position, u, 0))

        extent = span.high - span.low
        low = jnp.where(first == 0, span.low - 3 * extent, at(first - 1))
        high = jnp.where(last == _SCAN - 1, span.high + 3 * extent, at(last + 1))
        peaks = jnp.where(density == density.max(axis=1, keepdims=True), u[None], -jnp.inf).max(axis=1)
        centre = jnp.clip(peaks.mean(), low, high)
        found = (first > 0) & (last < _SCAN - 1) & (last - first >= _SCAN // 2)
        span = Span(centre, jnp.minimum((high - low) / 4, _WIDTH), low, high)
        return Survey(span, found, logs, extra), ~found & jnp.isfinite(logs.max() + high - low)

    def step(state: tuple[Array, Survey, Array]) -> tuple[Array, Survey, Array]:
        survey, again = look(state[1].span)
        return state[0] + 1, survey, greatest(again)

    span = Span(start, jnp.full_like(start, _WIDTH), start - 40, start + 25)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(look, span)[0])
    state = (jnp.array(0), blank._replace(span=span), jnp.array(True))
    return jax.lax.while_loop(lambda state: state[2] & (state[0] < _PASSES), step, state)[1]


def start_blocks(span: Span, block: int) -> Array:
    """How many blocks of this size usually suffice."""
    first, last = span.ends()
    return jnp.maximum((last - first) / _STEP, 48) / block


def tolerance_at(peak: Array) -> Array:
    """The error to aim for: 1e-6, unless a log density this large cannot be computed that closely."""
    return jnp.maximum(1e-6, float(jnp.finfo(peak.dtype).eps) * (400 + 8 * abs(peak)))


def is_converged(survey: Survey, error: Array, tolerance: Array) -> Array:
    """Whether a result may be handed back. A kink in a density slows convergence, and its error is then reported."""
    return survey.found & (error < jnp.minimum(100 * tolerance, 0.01))


Total = Callable[[Callable[[Array], Any], int], Any]


def _total(blocks: Array, limits: tuple[int, ...], reversible: bool, term: Callable[[Array], Any], axis: int) -> Any:
    """The sum of `term(block)` over the blocks of one axis."""
    term = jax.jit(term)  # traced once, for its shape and for the loop
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, blocks[axis]))

    if not reversible:
        return jax.lax.fori_loop(0 * blocks[axis], blocks[axis], lambda i, x: jax.tree.map(jnp.add, x, term(i)), zero)

    # Reverse mode needs a fixed length. Each step past the count still costs a branch, so they are skipped in groups.
    def over(part: Callable[[Array], Any], starts: Array) -> Any:
        def step(sums: Any, start: Array) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, sums, part(start)), None

        return jax.lax.scan(step, zero, starts)[0]

    def wanted(part: Callable[[Array], Any]) -> Callable[[Array], Any]:
        return lambda start: jax.lax.cond(start < blocks[axis], part, lambda _: zero, start)

    group = jnp.arange(_GROUP, dtype=blocks.dtype)
    starts = jnp.arange(0, limits[axis], _GROUP, dtype=blocks.dtype)
    return over(wanted(lambda start: over(jax.checkpoint(wanted(term)), start + group)), starts)


def refine(
    integrate: Callable[[Any, Array, Total], tuple[Any, Array]],
    limits: tuple[int, ...],
    problem: Any,
    start: Float[Array, "axes"],
    tolerance: Array,
) -> tuple[Any, Array]:
    """The result of `integrate` and its greatest error, with as many blocks on each axis as `tolerance` takes.

    `integrate(problem, blocks, total)` returns a result and an error for each axis; `total(term, axis)` sums over
    that axis's blocks. A batch shares its numbers of blocks. Derivatives hold those numbers fixed.
    """
    return _search(integrate, limits, problem, start, tolerance)[1]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _search(
    integrate: Callable[..., Any], limits: tuple[int, ...], problem: Any, start: Array, tolerance: Array
) -> tuple[Int[Array, "axes"], tuple[Any, Array]]:
    most = jnp.array(limits, jnp.int32)

    @jax.jit
    def attempt(blocks: Array) -> Any:
        return integrate(problem, blocks, partial(_total, blocks, limits, False))

    def step(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        blocks = state[1]
        result, errors = attempt(blocks)
        more = jnp.minimum((3 * blocks + 1) // 2, most)
        return blocks, jnp.where(greatest(errors > tolerance), more, blocks), (result, errors.max())

    blocks = jnp.clip(greatest(jnp.nan_to_num(jnp.ceil(start)).astype(jnp.int32)), 1, most)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, blocks)[0]), jnp.zeros_like(tolerance)
    blocks, _, out = jax.lax.while_loop(lambda s: jnp.any(s[0] != s[1]), step, (0 * blocks, blocks, blank))
    return blocks, out


@_search.defjvp
def _search_jvp(integrate: Callable[..., Any], limits: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    # The value must come from the function itself: JAX assumes that both put a mapped axis in the same place.
    blocks, (_, error) = found = _search(integrate, limits, *primals)
    total = partial(_total, blocks, limits, True)
    change = jax.jvp(lambda problem: integrate(problem, blocks, total)[0], primals[:1], tangents[:1])[1]
    return found, (np.zeros(blocks.shape, jax.dtypes.float0), (change, jnp.zeros_like(error)))


def halves(values: Float[Array, "nodes ..."]) -> Float[Array, "2 ..."]:
    """The sums over the even nodes and over the odd ones. Their difference is the error of the half-size rule."""
    return add_up(values.reshape(-1, 2, *values.shape[1:]))
