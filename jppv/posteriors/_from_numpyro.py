"""Any NumPyro model."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jppv._base.names import unknown
from jppv._base.precision import eager_dtype, is_float, unshared
from jppv._protocol import ONE_POINT, Inputs, KeywordInputs, KeywordModel, Varying, nested, position_name, substitute
from jppv._protocol.inputs import validate
from jppv.extend import Conditions, Context, Graph, Model, Outcome
from jppv.posteriors._numpyro import Program, Target, read_program, require_suitable
from ._engines import METHODS
from ._engines.engine import DeclinedError, Engine, Problem
from ._engines.points import Points
from ._engines.solution import Fitted, as_decomposition
from ._engines.supplied import Supplied, read
from ._estimates.lattice import Groups, read_groups


class _WithCount(KeywordInputs):
    """The function's own inputs and, unless it has one, `n`: how many of the observations count."""

    def roots(self) -> dict[str, Any]:
        return {"n": self.model.n, **self.model.arguments}

    def changed_fields(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        arguments = {name: nested.change(name, value, changes) for name, value in self.model.arguments.items()}
        return {"arguments": arguments, "n": None if "n" in arguments else changes.get("n", self.model.n)}

    def listed(self, only: str | None = None) -> dict[str, Any]:
        found = super().listed()
        if self.model.n is None and "n" not in self.model.arguments:
            del found["n"]
            if only in (None, "n") and (length := self.model.program.observations) is not None:
                found["n"] = np.float64(length)
        return found

    def most_observations(self) -> float:
        return np.inf if "n" in self.model.arguments else self.model.program.observations or 0


class NumPyroModel(KeywordModel):
    """See `from_numpyro`."""

    _inputs: ClassVar[type[Inputs]] = _WithCount
    fn: Callable[..., Any] = eqx.field(static=True)
    predict: str = eqx.field(static=True)
    groups: Groups = eqx.field(static=True)
    method: str = eqx.field(static=True)
    tolerance: float = eqx.field(static=True)
    supplied: Supplied | None = None
    n: Any = None

    @property
    def variables(self) -> tuple[str, ...]:
        """Their names."""
        return tuple(name for name, _ in self.groups)

    @property
    def program(self) -> Program:
        """Its sites and their dependence."""
        return read_program(self.fn, self.predict, self.groups, self.arguments)

    def pinned(self, dtype: np.dtype) -> Self:
        return substitute(self, {}, fn=self.program.fn)

    def graph(self) -> Graph:
        return self.program.graph

    def conditions(self) -> Conditions:
        if self.n is not None:
            length = self.program.observations
            message = f"`n` takes the first n of the {length} observations, so it must be from 0 to {length}."
            yield (self.n >= 0) & (self.n <= length), message

    def _problem(self, context: Context, wrt: tuple[str, ...] = ()) -> tuple[Problem, list[Engine]]:
        """What is asked, and the engines that may serve it."""
        target = Target(self.program, self.arguments, self.n)
        if context.evidence and (improper := [site.name for site in target.program.latent if not site.proper]):
            raise ValueError(f"The site {improper[0]!r} is improper, so there is no evidence. Give `weights`.")
        key = jax.random.key(0) if context.key is None else context.key
        problem = Problem(target, key, self.supplied, self.tolerance, context.evidence, wrt)
        reasons = [engine.declines(problem) for engine in METHODS[self.method]]
        if all(reasons):
            raise ValueError(f'With method="{self.method}", no engine can serve this model: {reasons[-1]}.')
        return problem, [engine for engine, reason in zip(METHODS[self.method], reasons) if not reason]

    def _validate_at(self, changes: dict[str, Any]) -> None:
        validate(model := substitute(self, changes))
        require_suitable(Target(model.program, model.arguments, model.n))

    def needs_fit(self) -> bool:
        return True

    def fit(self, context: Context, varying: Varying, wrt: tuple[str, ...]) -> Model:
        points = Points(varying, context.dtype, self._validate_at)
        for index in (0, points.count - 1)[: points.count]:
            points.check(index)
        model = unshared(substitute(self, points.at(0)))
        model = jax.tree.map(lambda x: jnp.asarray(x, context.dtype if is_float(x) else None), model)
        problem, (*preferred, last) = model._problem(context, wrt)
        for engine in preferred:
            with suppress(DeclinedError):
                method = engine.fit(problem, points)
                break
        else:
            method = last.fit(problem, points)
        inputs = problem.target.at(wrt) | {position_name(axis): np.zeros((), int) for axis in points.axes}
        return Fitted(inputs, problem.target.program, method, points.axes, points.table())

    def explain_failure(self) -> str:
        self.pinned(eager_dtype()).fit(Context(None, eager_dtype()), ONE_POINT, ())
        return 'The quadrature did not converge, and here it cannot give way to sampling. Use method="resampling".'

    def point(self, context: Context) -> Outcome:
        problem, engines = self._problem(context)
        solution, trusted, method = engines[0].trace(problem)
        d = as_decomposition(problem.target.program, solution, method)
        return d, jnp.broadcast_to(trusted, d.total.shape)


def from_numpyro(
    fn: Callable[..., Any],
    *,
    predict: str,
    variables: Any,
    inputs: Mapping[str, Any] | None = None,
    method: str = "auto",
    tolerance: float = 0.01,
    mcmc: Any = None,
) -> Model:
    """A model from any NumPyro function.

    Args:
        fn: the model, called as `fn(**inputs)`.
        predict: an unobserved or deterministic site. A vector site gives a batch of decompositions from one fit.
        variables: sites. A tuple of sites is one variable, and `{"name": sites}` names such a group. The other latent
            sites add to the residual.
        inputs: data and hyperparameters, which reach `fn` as they do in `from_function`. A further input `n` keeps
            only the first n observations, unless `fn` has an `n` of its own.
        method: "quadrature", "resampling" or "regression". "auto" tries the first two in turn.
        tolerance: the standard error to reach in every term, as a share of the explained variance.
        mcmc: a run of this model with these inputs, in any form that `from_draws` takes, to use in place of a new one.
            Its draws come back with the errors that they allow.

    >>> import jppv, numpy as np, numpyro, numpyro.distributions as dist
    >>> def model(y):
    ...     mu = numpyro.sample("mu", dist.Normal(0, 1))
    ...     numpyro.sample("y", dist.Normal(mu, 2), obs=y)
    ...     numpyro.sample("y_new", dist.Normal(mu, 2))
    >>> d = jppv.decompose(from_numpyro(model, predict="y_new", variables="mu", inputs={"y": np.ones(4)}))
    >>> print(d.term("mu").round(6), d.diagnostics["method"])
    0.5 adaptive quadrature
    """
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    if isinstance(tolerance, str) or not 0 < tolerance < 1:
        raise ValueError(f"`tolerance` is a share of the explained variance, such as 0.01; got {tolerance}.")
    if not isinstance(predict, str):
        raise ValueError(f"`predict` must be the name of one site; got {predict!r}. A vector site gives a batch.")
    inputs, groups = {} if inputs is None else inputs, read_groups(variables)
    model = NumPyroModel(inputs, fn, predict, groups, method, float(tolerance))
    program = substitute(model, {}, supplied=mcmc)._problem(Context(None, eager_dtype()))[0].target.program
    return model if mcmc is None else substitute(model, {}, supplied=read(program, mcmc, model.arguments))
