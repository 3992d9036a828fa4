"""A sampled model over many points: fitted at a few of them, and reweighted to the rest."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv._base.interrupts import thread_pool
from jppv._base.precision import computing_in
from jppv.posteriors._engines.points import Points
from jppv.posteriors._engines.solution import Solution, Values
from jppv.posteriors._estimates.lattice import SPREAD, SUBSETS
from jppv.posteriors._numpyro import Program, Target
from jppv_kernels.diagnostics import pareto_k
from jppv_kernels.estimate import stderr
from . import far_points, run
from .reweighting import Draws, at_target, traces, weigh
from .rounds import Options, with_data
from .verdict import Status, explain

_LEAST_SHARE = 0.05  # of the draws that must stay effective for a point to be within an anchor's reach
_PARETO_K = 0.5  # up to which the weights have a variance, and so the estimates a standard error
_PATIENCE = 2.5  # an anchor runs on for its points, up to this many times as long as for itself
_LAST_ROUNDS = 128  # or this long for a last few, whose own tails may be heavier than they are from here
_CHUNK = 32


def _reach(fixed: tuple[Target, Draws], changes: dict[str, Array], _: np.dtype) -> tuple[bool, dict[str, Array]]:
    """At a point: the share of the draws that stays effective, the weights' tail, and what else has changed."""
    anchor, draws = fixed
    trace = traces(anchor.substitute(changes), draws)
    weights = weigh(draws, trace)[0].ravel()
    same = jax.tree.map(lambda x, y: jnp.isclose(x, y, rtol=1e-6, atol=0).all(), trace, traces(anchor, draws))
    return True, {
        "share": jnp.where(same.limits, jnp.nan_to_num(1 / jnp.sum(weights**2) / len(weights)), 0),
        "pareto_k": pareto_k(weights),
        "moved": ~(same.mean & jnp.stack(same.variables).all()),
    }


def _carry(fixed: tuple[Target, Draws], changes: dict[str, Array], _: np.dtype, *options: Any) -> tuple[bool, Any]:
    return True, at_target(fixed[0].substitute(changes), fixed[1], *options)


def _corrected(own: tuple[Values, Values], point: dict[str, Array], _: np.dtype, program: Program) -> tuple[bool, Any]:
    """A point's values, with what the anchor's own run showed the regression to miss there, and their error."""

    def one(summary: Array, bias: Array, plain: Array, full: Array) -> Array:
        gap = (full - plain) * jnp.where(full[SPREAD, 0] > 0, summary[SPREAD, 0] / full[SPREAD, 0], 0)
        # Within its noise the gap is no more than noise. Beyond, it may differ at the point by about its own size.
        seen = jnp.maximum(abs(gap[SUBSETS, 0]) - 2 * stderr(gap[SUBSETS]), 0)
        summary = summary.at[SUBSETS, 0].add(jnp.sign(gap[SUBSETS, 0]) * seen).at[:, -2:].add(gap[:, -2:])
        return program.lattice.with_bias(summary, bias + seen)

    plain, full = own
    summaries = jax.vmap(one)(point["summaries"], point["bias"], plain.summaries, full.summaries)
    error = jax.vmap(program.lattice.error)(summaries).max()
    return True, (Values(summaries, full.log_evidence + point["log_evidence"]), error)


def _rows(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


class _Anchor:
    """One fit, and the points that it is still working for."""

    def __init__(
        self, base: Target, options: Options, key: Array, tolerance: float, points: Points, index: int
    ) -> None:
        self.target, self.options, self.tolerance = base.substitute(points.at(index)), options, tolerance
        self.points, self.index = points, index
        self.progress = run.begin(self.target, options, jax.random.fold_in(key, index))
        waiting, draws = points.waiting(), self.progress.draws
        self.reach = reach = points.map(_reach, (self.target, draws), points.at(waiting), _CHUNK)
        near = (reach["share"] >= _LEAST_SHARE) & (reach["pareto_k"] <= _PARETO_K) | (waiting == index)
        self.active, self.about = waiting[near], _rows(reach, near)
        far_points.require_same_modes(base, draws, points, self.active, index, jax.random.fold_in(key, index))
        self.rich = bool(self.about["moved"].any()) or not self._is_plain_enough()
        self.totals: Any = None
        self.rounds = np.zeros(len(self.active), int)

    def _carried(self, draws: Draws, index: np.ndarray, wrt: tuple[str, ...], rich: bool) -> Any:
        return self.points.map(_carry, (self.target, draws), self.points.at(index), _CHUNK, wrt, rich)

    def _is_plain_enough(self) -> bool:
        """Whether the small dictionary finds what the rich one does, at the anchor."""
        plain = self._carried(self.progress.draws, np.array([self.index]), self.options.wrt, False)[0].summaries[0]
        gap = np.asarray(self.progress.totals.values.summaries)[:, SUBSETS] - plain[:, SUBSETS]
        sure = gap[..., 0] - 2 * np.linalg.norm(gap[..., 1:], axis=-1)
        return bool(np.all(sure <= self.tolerance / 4 * plain[:, SPREAD, :1]))

    def _add(self, draws: Draws, which: Any = slice(None)) -> None:
        found = self._carried(draws, self.active[which], self.options.wrt, self.rich)
        if self.totals is None:
            self.totals = jax.tree.map(np.zeros_like, found)
        for total, new in zip(jax.tree.leaves(self.totals), jax.tree.leaves(found)):
            total[which] += new
        self.rounds[which] += 1

    def _keep(self, which: np.ndarray) -> None:
        state = (self.active, self.totals, self.about, self.rounds)
        self.active, self.totals, self.about, self.rounds = _rows(state, which)

    def _means(self) -> Any:
        return jax.tree.map(lambda x: (x.T / self.rounds).T.astype(x.dtype), self.totals)

    def _assess(self, plain: Values, full: Values) -> tuple[Values, np.ndarray]:
        """Each point's values, and its error over the tolerance."""
        values, bias, _ = self._means()
        columns = values._asdict() | {"bias": bias}
        values, error = self.points.map(_corrected, (plain, full), columns, _CHUNK, self.target.program)
        evidence = np.linalg.norm(values.log_evidence[:, 1:], axis=1) * self.options.evidence
        return values, np.maximum(error, evidence) / self.tolerance

    def _soon(self, pool: Executor, fn: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """A call in the pool's thread. The sampler is a chain of small steps, so it keeps only one core busy."""

        def call() -> Any:
            with computing_in(self.points.dtype):
                return jax.block_until_ready(fn(self.target, *arguments))

        return pool.submit(call)

    def _unfinished(self) -> Any:
        """The points that need more draws, as far as can be told before the anchor's own run has ended."""
        if self.rounds.max() < 2:
            return slice(None)
        own = _rows(self._means()[0], self.active.searchsorted(self.index))
        return ~(self._assess(own, own)[1] < 0.95) | (self.active == self.index)

    def _fill(self, own: Solution, which: np.ndarray, values: Values, derivatives: Any) -> None:
        about, draws = _rows(self.about, which), self.rounds[which, None] * run.ROUND
        measures: dict[str, Any] = {**own.measures, "anchor": self.index, "draws": draws}
        measures["pareto_k"] = about["pareto_k"][:, None]
        measures["ess"] = own.measures["ess"] * draws / own.measures["draws"] * about["share"][:, None]
        measures = {name: np.broadcast_to(x, values.summaries.shape[:2]).astype(float) for name, x in measures.items()}
        data = None if own.data is None else np.broadcast_to(own.data, (which.sum(), len(own.data)))
        self.points.fill(self.active[which], Solution(values, derivatives, measures, data))

    def solve(self, pool: Executor) -> Solution:
        """Run until the anchor itself meets the tolerance. Each round is drawn while the last is being carried."""
        target, options = self.target, self.options
        while run.is_running(verdict := run.judge(target.program, options, self.progress, self.tolerance)):
            coming = self._soon(pool, run.step, options, self.progress)
            self._add(self.progress.draws, self._unfinished())
            self.progress = coming.result()
        if verdict.status != Status.DONE:
            self.points.fail(self.index, explain(verdict, self.tolerance))
        self._add(self.progress.draws, self._unfinished())
        return jax.tree.map(np.asarray, with_data(target, options, verdict, self.progress.draws).solution)

    def serve(self, pool: Executor, own: Solution) -> None:
        """Fill in the anchor, and run on for the points that will meet the tolerance soon enough."""
        mine, limit, chains = self.active == self.index, _PATIENCE * self.rounds.max(), self.progress.chains
        plain, coming = _rows(self._means()[0], mine.argmax()), None
        self._fill(own, mine, _rows(own.values, None), _rows(own.derivatives, None))
        self._keep(~mine)
        while len(self.active):
            values, error = self._assess(plain, own.values)
            self._fill(own, met := error <= 1, _rows(values, met), _rows(self._means()[2], met))
            needed = np.where(met, np.inf, self.rounds * error**2)
            self._keep(needed <= (limit if np.sum(needed <= _LAST_ROUNDS) > _CHUNK else max(limit, _LAST_ROUNDS)))
            if len(self.active):
                chains, _, _, draws = (coming or self._soon(pool, run.draw, chains)).result()
                coming = self._soon(pool, run.draw, chains)
                self._add(draws)


def sweep(base: Target, options: Options, key: Array, tolerance: float, points: Points) -> None:
    """Fill in every point. The first anchor is the middle one, and each next lies well out among those not reached."""
    best, index = np.zeros(points.count), points.middle
    while len(waiting := points.waiting()):
        if index not in waiting:
            index = int(waiting[np.argsort(best[waiting], kind="stable")[len(waiting) // 4]])
        anchor = _Anchor(base, options, key, tolerance, points, index)
        with thread_pool(1) as pool:
            anchor.serve(pool, anchor.solve(pool))
        reached = anchor.reach["share"] * np.where(anchor.reach["pareto_k"] > _PARETO_K, 0.5, 1)
        best[waiting] = np.maximum(best[waiting], reached)
