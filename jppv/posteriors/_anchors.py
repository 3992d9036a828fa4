"""A sampled model over many points: fitted at a few of them, and reweighted to the rest."""

from collections.abc import Callable
from functools import partial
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
_PATIENCE = 2.5  # an anchor runs on for its points, up to this many times as long as for itself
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


class _Anchor:
    """One fit, and the points that it is still working for."""

    def __init__(self, base: Target, plan: Plan, key: Array, tolerance: float, points: Points, index: int) -> None:
        self.target, self.plan, self.tolerance = base.replace(points.at(index)), plan, tolerance
        self.points, self.index = points, index
        self.progress = _sampling.begin(self.target, plan, jax.random.fold_in(key, index))
        waiting, draws = points.waiting(), self.progress.draws
        self.reach = reach = points.over(lambda changes: _reach(self.target, changes, draws), waiting, _CHUNK)
        near = (reach["share"] >= _LEAST_SHARE) & (reach["pareto_k"] <= _PARETO_K) | (waiting == index)
        self.active, self.about = waiting[near], _rows(reach, near)
        self.rich = bool(self.about["moved"].any()) or not self._is_plain_enough()
        self.totals: Any = None
        self.rounds = np.zeros(len(self.active), int)

    def _carried(self, draws: Draws, index: np.ndarray, wrt: tuple[str, ...], rich: bool) -> Any:
        return self.points.over(lambda changes: _carry(self.target, changes, draws, wrt, rich), index, _CHUNK)

    def _is_plain_enough(self) -> bool:
        """Whether the small dictionary finds what the rich one does, at the anchor."""
        plain = self._carried(self.progress.draws, np.array([self.index]), self.plan.wrt, False)[0].summaries[0]
        gap = np.asarray(self.progress.totals.values.summaries)[:, SUBSETS] - plain[:, SUBSETS]
        return bool(
            np.all(gap[..., 0] - 2 * np.linalg.norm(gap[..., 1:], axis=-1) <= self.tolerance / 4 * plain[:, SPREAD, :1])
        )

    def _add(self, draws: Draws, which: Any = slice(None)) -> None:
        found = self._carried(draws, self.active[which], self.plan.wrt, self.rich)
        if self.totals is None:
            self.totals = jax.tree.map(np.zeros_like, found)
        for total, new in zip(jax.tree.leaves(self.totals), jax.tree.leaves(found)):
            total[which] += new
        self.rounds[which] += 1

    def _keep(self, which: np.ndarray) -> None:
        self.active, self.totals, self.about, self.rounds = _rows(
            (self.active, self.totals, self.about, self.rounds), which
        )

    def _means(self) -> Any:
        return jax.tree.map(lambda x: (x.T / self.rounds).T.astype(x.dtype), self.totals)

    def _assess(self, plain: Values, full: Values) -> tuple[Values, np.ndarray]:
        """Each point's values, and its error over the tolerance."""
        correct = partial(_corrected, self.target.outline, plain=plain, full=full)
        values, error = self.points.chunked(correct, self._means()[:2], _CHUNK)
        return values, np.maximum(
            error, np.linalg.norm(values.log_evidence[:, 1:], axis=1) * self.plan.evidence
        ) / self.tolerance

    def _unfinished(self) -> Any:
        """The points that need more draws, as far as can be told before the anchor's own run has ended."""
        if self.rounds.max() < 2:
            return slice(None)
        own = _rows(self._means()[0], self.active.searchsorted(self.index))
        return ~(self._assess(own, own)[1] < 0.95) | (self.active == self.index)

    def _fill(self, own: Solution, which: np.ndarray, values: Values, slopes: Any) -> None:
        about, draws = _rows(self.about, which), self.rounds[which, None] * _sampling.ROUND
        measures: dict[str, Any] = {**own.measures, "anchor": self.index, "draws": draws}
        measures["pareto_k"] = about["pareto_k"][:, None]
        measures["ess"] = own.measures["ess"] * draws / own.measures["draws"] * about["share"][:, None]
        measures = {name: np.broadcast_to(x, values.summaries.shape[:2]).astype(float) for name, x in measures.items()}
        data = None if own.data is None else np.broadcast_to(own.data, (which.sum(), len(own.data)))
        self.points.fill(self.active[which], Solution(values, slopes, measures, data))

    def solve(self, fail: Fail) -> Solution:
        """Run until the anchor itself meets the tolerance. Each round is drawn while the last is being carried."""
        target, plan = self.target, self.plan
        while (
            verdict := _sampling.judge(target.outline, plan, self.progress, self.tolerance)
        ).status == Status.RUNNING:
            coming = self.points.soon(_sampling.step, target, plan, self.progress)
            self._add(self.progress.draws, self._unfinished())
            self.progress = coming.result()
        if verdict.status != Status.DONE:
            fail(self.index, explain(verdict, self.tolerance))
        self._add(self.progress.draws, self._unfinished())
        return jax.tree.map(np.asarray, with_data(target, plan, verdict, self.progress.draws).solution)

    def serve(self, own: Solution) -> None:
        """Fill in the anchor, and run on for the points that will meet the tolerance soon enough."""
        mine, limit, chains = self.active == self.index, _PATIENCE * self.rounds.max(), self.progress.chains
        plain, coming = _rows(self._means()[0], mine.argmax()), None
        self._fill(own, mine, _rows(own.values, None), _rows(own.slopes, None))
        self._keep(~mine)
        while len(self.active):
            values, error = self._assess(plain, own.values)
            self._fill(own, met := error <= 1, _rows(values, met), _rows(self._means()[2], met))
            needed = np.where(met, np.inf, self.rounds * error**2)
            self._keep(needed <= (limit if np.sum(needed <= _LAST_ROUNDS) > _CHUNK else max(limit, _LAST_ROUNDS)))
            if len(self.active):
                chains, _, _, draws = (coming or self.points.soon(_sampling.draw, self.target, chains)).result()
                coming = self.points.soon(_sampling.draw, self.target, chains)
                self._add(draws)


def sweep(base: Target, plan: Plan, key: Array, tolerance: float, points: Points, fail: Fail) -> None:
    """Fill in every point. The first anchor is the middle one, and each next lies well out among those not reached."""
    best, index = np.zeros(points.count), points.middle
    while len(waiting := points.waiting()):
        if index not in waiting:
            index = int(waiting[np.argsort(best[waiting], kind="stable")[len(waiting) // 4]])
        anchor = _Anchor(base, plan, key, tolerance, points, index)
        anchor.serve(anchor.solve(fail))
        reached = anchor.reach["share"] * np.where(anchor.reach["pareto_k"] > _PARETO_K, 0.5, 1)
        best[waiting] = np.maximum(best[waiting], reached)
