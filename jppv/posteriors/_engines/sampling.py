"""NumPyro models by NUTS, with a regression for each subset that conditional resampling may correct."""

import dataclasses
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jppv._execute import along
from jppv.posteriors._numpyro import Role
from .engine import Engine, Problem
from .mcmc import anchors, run
from .mcmc.rounds import Options
from .mcmc.verdict import Status, Verdict, explain
from .points import Points
from .solution import Solution


@dataclasses.dataclass(frozen=True)
class Sampling(Engine):
    """One run for one point; for several, runs at anchors that are reweighted to the rest."""

    resamples: bool
    source = "NUTS"

    def declines(self, problem: Problem) -> str | None:
        for site in problem.target.program.latent if problem.evidence else ():
            if site.kind == "discrete" and site.role == Role.INFERRED:
                return f"the site {site.name!r} is discrete, so it supplies no evidence. Give `weights`"
        return None

    def sample(self, problem: Problem) -> Verdict:
        """A whole run at the target's own inputs. It can be traced."""
        return run.solve(problem.target, self._options(problem), problem.key, problem.tolerance)

    def _options(self, problem: Problem) -> Options:
        return Options(self.resamples, problem.evidence, problem.wrt)

    def _method(self, problem: Problem) -> str:
        return self._options(problem).method(problem.target.program, self.source)

    def fit(self, problem: Problem, points: Points) -> str:
        if points.count > 1:
            anchors.sweep(problem.target, self._options(problem), problem.key, problem.tolerance, points)
            return f"{self._method(problem)} at anchors, reweighted between them"
        if (verdict := self.sample(problem)).status != Status.DONE:
            points.fail(0, explain(verdict, problem.tolerance))
        points.fill(np.zeros(1, int), jax.tree.map(lambda x: np.asarray(x)[None], verdict.solution))
        return self._method(problem)

    def trace(self, problem: Problem) -> tuple[Solution, Any, str]:
        solution, done = _sampled(self, problem)
        return solution, done > 0, self._method(problem)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sampled(engine: Sampling, problem: Problem) -> tuple[Solution, Array]:
    """A traced run. Its derivative is that of the importance weights, and never goes through the sampler."""
    verdict = engine.sample(problem)
    return verdict.solution, (verdict.status == int(Status.DONE)).astype(float)


@jax.custom_jvp
def _once(problem: Problem) -> Problem:
    return problem


@_once.defjvp
def _refuse(primals: Any, tangents: Any) -> NoReturn:
    raise ValueError("A sampled model has first derivatives only. Quadrature and the exact models have them all.")


@partial(_sampled.defjvp, symbolic_zeros=True)
def _sampled_jvp(engine: Sampling, primals: tuple[Problem], tangents: tuple[Problem]) -> Any:
    steps = {name: x for name, x in tangents[0].target.arrays().items() if not isinstance(x, SymbolicZero)}
    steps = {name: x for name, x in steps.items() if x.dtype != jax.dtypes.float0}
    solution, done = _sampled(engine, dataclasses.replace(_once(*primals), wrt=tuple(steps)))
    result = solution._replace(derivatives={}), done
    still = jax.tree.map(jnp.zeros_like, result)
    return result, (still[0]._replace(values=along(solution.derivatives, steps)) if steps else still[0], still[1])
