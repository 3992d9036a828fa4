"""A sampled model over many points: fitted at a few of them, and reweighted to the rest."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv_kernels.diagnostics import greatest, pareto_k
from jppv_kernels.estimate import stderr
from jppv_kernels.pointwise import map_points

from . import _sampling
from ._density import Target
from ._flow import compiled
from ._lattice import SPREAD, SUBSETS
from ._outline import Outline
from ._points import Points
from ._reweighting import Draws, at_target, visits, weigh
from ._round import Plan, with_data
from ._solution import Solution, Values
from ._verdict import Status, explain

_LEAST_SHARE = 0.05  # of the draws that must stay effective for a point to be within an anchor's reach
_PARETO_K = 0.5  # up to which the weights have a variance, and so the estimates a standard error
_PATIENCE = 4  # an anchor runs on for its points, up to this many times as long as for itself
_LAST_ROUNDS = 128  # or this long for a last few, whose own tails may be heavier than they are from here
_CHUNK = 32

Fail = Callable[[int, str], NoReturn]


def _mapped(fn: Callable[[Target, Any], Any], target: Target, changes: dict[str, Array], fixed: Any) -> Any:
    """At several points, with whatever does not depend on the swept inputs done once."""

    def point(fixed: Any, *values: Array) -> Any:
        return fn(fixed[0].replace(dict(zip(changes, values))), fixed[1])

    return map_points(point, (target, fixed), list(changes.values()), [(0,)] * len(changes), (_CHUNK,))


@compiled
def _reach(target: Target, changes: dict[str, Array], draws: Draws) -> dict[str, Array]:
    """For each point: the share of the draws that stays effective, the weights' tail, and what else has changed."""

    def point(target: Target, fixed: Any) -> dict[str, Array]:
        draws, before = fixed
        visit = visits(target, draws)
        weights = weigh(draws, visit)[0].ravel()
        same = jax.tree.map(lambda x, y: jnp.isclose(x, y, rtol=1e-6, atol=0).all(), visit, before)
        return {
            "share": jnp.where(same.limits, jnp.nan_to_num(1 / jnp.sum(weights**2) / len(weights)), 0),
            "pareto_k": pareto_k(greatest(weights)),
            "moved": ~(same.mean & jnp.stack(same.variables).all()),
        }

    return _mapped(point, target, changes, (draws, visits(target, draws)))


@compiled(static=("wrt", "rich"))
def _carry(target: Target, changes: dict[str, Array], draws: Draws, wrt: tuple[str, ...], rich: bool) -> Any:
    return _mapped(lambda target, draws: at_target(target, draws, wrt, rich), target, changes, draws)


@compiled(static=("outline",))
def _corrected(outline: Outline, found: tuple[Values, Array], plain: Values, full: Values) -> tuple[Values, Array]:
    """Points' values, with what the anchor's own run showed the regression to miss there, and their errors."""

    def one(summary: Array, doubt: Array, plain: Array, full: Array) -> Array:
        gap = (full - plain) * jnp.where(full[SPREAD, 0] > 0, summary[SPREAD, 0] / full[SPREAD, 0], 0)
        # Within its noise the gap is no more than noise. Beyond, it may differ at the point by about its own size.
        seen = jnp.maximum(abs(gap[SUBSETS, 0]) - 2 * stderr(gap[SUBSETS]), 0)
        summary = summary.at[SUBSETS, 0].add(jnp.sign(gap[SUBSETS, 0]) * seen).at[:, -2:].add(gap[:, -2:])
        return outline.lattice.doubted(summary, doubt + seen)

    def point(values: Values, doubt: Array) -> tuple[Values, Array]:
        summaries = jax.vmap(one)(values.summaries, doubt, plain.summaries, full.summaries)
        error = jax.vmap(outline.lattice.error)(summaries).max()
        return Values(summaries, full.log_evidence + values.log_evidence), error

    return jax.vmap(point)(*found)


def _rows(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def _is_plain_enough(
    target: Target, points: Points, anchor: int, progress: _sampling.Progress, tolerance: float
) -> bool:
    """Whether the small dictionary finds what the rich one does, at the anchor."""
    plain = points.over(lambda changes: _carry(target, changes, progress.draws, (), False), np.array([anchor]), _CHUNK)
    gap = np.asarray(progress.totals.values.summaries) - plain[0].summaries[0]
    excess = gap[:, SUBSETS, 0] - 2 * np.sqrt(np.sum(gap[:, SUBSETS, 1:] ** 2, axis=-1))
    return bool(np.all(excess <= tolerance / 4 * plain[0].summaries[0, :, SPREAD, :1]))


def _serve(
    base: Target, plan: Plan, key: Array, tolerance: float, points: Points, anchor: int, waiting: np.ndarray, fail: Fail
) -> np.ndarray:
    """Fit one anchor, and fill in the waiting points that it can reach. Returns how well it reaches each."""
    target, outline = base.replace(points.at(anchor)), base.outline
    progress = _sampling.begin(target, plan, key)
    chains, draws = progress.chains, progress.draws
    reach = points.over(lambda changes: _reach(target, changes, draws), waiting, _CHUNK)
    near = (reach["share"] >= _LEAST_SHARE) & (reach["pareto_k"] <= _PARETO_K) | (waiting == anchor)
    active, about = waiting[near], _rows(reach, near)
    rich = bool(about["moved"].any()) or not _is_plain_enough(target, points, anchor, progress, tolerance)

    def carried(draws: Draws) -> Any:
        return points.over(lambda changes: _carry(target, changes, draws, plan.wrt, rich), active, _CHUNK)

    totals, count = carried(draws), 1
    while (verdict := _sampling.judge(outline, plan, progress, tolerance)).status == Status.RUNNING:
        progress = _sampling.step(target, plan, progress)
        chains, totals, count = progress.chains, jax.tree.map(np.add, totals, carried(progress.draws)), count + 1
    if verdict.status != Status.DONE:
        fail(anchor, explain(verdict, tolerance))
    own = jax.tree.map(np.asarray, with_data(target, plan, verdict, draws).solution)
    plain, limit = jax.tree.map(lambda x: x[active == anchor][0] / count, totals[0]), _PATIENCE * count

    def fill(index: np.ndarray, values: Values, slopes: Any, about: dict[str, np.ndarray]) -> None:
        measures = {name: x[None] for name, x in own.measures.items()} | {"anchor": np.full((1, 1), anchor)}
        measures["ess"] = measures["ess"] * about["share"][:, None] * count * _sampling.ROUND / measures["draws"]
        measures |= {"draws": np.full((1, 1), count * _sampling.ROUND), "pareto_k": about["pareto_k"][:, None]}
        measures = {name: np.broadcast_to(x, values.summaries.shape[:2]).astype(float) for name, x in measures.items()}
        data = None if own.data is None else np.broadcast_to(own.data, (len(index), len(own.data)))
        points.fill(index, Solution(values, slopes, measures, data))

    fill(np.array([anchor]), *_rows((own.values, own.slopes), None), _rows(about, active == anchor))
    keep = active != anchor
    while keep.any():
        active, totals, about = _rows((active, totals, about), keep)
        means = jax.tree.map(lambda x: x / count, totals)  # noqa: B023
        values, error = points.chunked(
            lambda rows: _corrected(outline, _rows(means[:2], rows), plain, own.values), len(active), _CHUNK
        )  # noqa: B023
        error = np.maximum(error, np.sqrt(np.sum(values.log_evidence[:, 1:] ** 2, axis=1)) * plan.evidence)
        met = error <= tolerance
        fill(*_rows((active, values, means[2], about), met))
        needed = np.where(met, np.inf, count * (error / tolerance) ** 2)
        keep = needed <= (limit if np.sum(needed <= _LAST_ROUNDS) > _CHUNK else max(limit, _LAST_ROUNDS))
        if keep.any():
            active, totals, about, keep = _rows((active, totals, about, keep), keep)
            chains, _, _, draws = _sampling.draw(target, chains)
            totals, count = jax.tree.map(np.add, totals, carried(draws)), count + 1
    return reach["share"] * np.where(reach["pareto_k"] > _PARETO_K, 0.5, 1)


def sweep(base: Target, plan: Plan, key: Array, tolerance: float, points: Points, fail: Fail) -> None:
    """Fill in every point. The first anchor is the middle one, and each next lies well out among those not reached."""
    best, anchor = np.zeros(points.count), points.middle
    while len(waiting := points.waiting()):
        anchor = (
            anchor if anchor in waiting else int(waiting[np.argsort(best[waiting], kind="stable")[len(waiting) // 4]])
        )
        shares = _serve(base, plan, jax.random.fold_in(key, anchor), tolerance, points, anchor, waiting, fail)
        best[waiting] = np.maximum(best[waiting], shares)
