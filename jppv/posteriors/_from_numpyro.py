"""Any NumPyro model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jppv._base.names import distinct_names, unknown
from jppv._base.precision import eager_dtype, is_float, is_key, unshared
from jppv._base.progress import fitting
from jppv._protocol import (
    ONE_POINT,
    Inputs,
    KeywordInputs,
    KeywordModel,
    Varying,
    as_input,
    nested,
    position_name,
    substitute,
)
from jppv._protocol.inputs import validate
from jppv.extend import Conditions, Context, Graph, Model, Outcome
from jppv.posteriors._numpyro import (
    FIT,
    NEW,
    Program,
    Request,
    Target,
    agreeing,
    is_suitable,
    matched,
    prediction_labels,
    read_program,
    require_suitable,
    settle,
    stored,
)
from ._engines import METHODS
from ._engines.engine import DeclinedError, Engine, Problem
from ._engines.points import Points
from ._engines.solution import Fitted, as_decomposition
from ._engines.supplied import Supplied, read
from ._estimates.lattice import read_groups


class _WithCount(KeywordInputs):
    """The function's own inputs and, unless it has one, `n`: how many of the observations count."""

    def roots(self) -> dict[str, Any]:
        return {"n": self.model.n, **self.model.arguments}

    def changed_fields(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        arguments = {name: nested.change(name, value, changes) for name, value in self.model.arguments.items()}
        return {"arguments": arguments, "n": None if "n" in arguments else changes.get("n", self.model.n)}

    def convert(self, name: str, value: Any) -> Any:
        if NEW in self.model.request.calls:
            if name == "new":
                return stored(value, None, self.model.concrete)
            name = name.removeprefix("new.")
        return as_input(name, value, concrete=name.partition(".")[0] in self.model.concrete)

    def listed(self, only: str | None = None) -> dict[str, Any]:
        found = super().listed()
        if self.model.n is None and "n" not in self.model.arguments:
            del found["n"]
            if only in (None, "n") and (length := self.model.program.observations) is not None:
                found["n"] = np.float64(length)
        return found

    def most_observations(self) -> float:
        return np.inf if "n" in self.model.arguments else self.model.program.observations or 0


def _first_fit(engines: Iterator[Engine], problem: Problem, points: Points) -> str:
    """The method of the first engine that serves, or else the last one's refusal."""
    for engine in engines:
        try:
            return engine.fit(problem, points)
        except DeclinedError as error:
            refusal = error
    raise refusal


class NumPyroModel(KeywordModel):
    """See `from_numpyro`."""

    _inputs: ClassVar[type[Inputs]] = _WithCount
    fn: Callable[..., Any] = eqx.field(static=True)
    request: Request = eqx.field(static=True)
    concrete: frozenset[str] = eqx.field(static=True)  # the inputs that the function cannot take traced
    method: str = eqx.field(static=True)
    tolerance: float = eqx.field(static=True)
    supplied: Supplied | None = None
    n: Any = None

    @property
    def variables(self) -> tuple[str, ...]:
        """Their names."""
        return tuple(name for name, _ in self.request.groups)

    @property
    def program(self) -> Program:
        """Its sites and their dependence."""
        return read_program(self.fn, self.request, self.arguments)

    def pinned(self, dtype: np.dtype) -> Self:
        return substitute(self, {}, fn=self.program.fn)

    def graph(self) -> Graph:
        return self.program.graph

    def conditions(self) -> Conditions:
        if self.n is not None:
            length = self.program.observations
            message = f"`n` takes the first n of the {length} observations, so it must be from 0 to {length}."
            yield (self.n >= 0) & (self.n <= length), message

    def _problem(self, context: Context, wrt: tuple[str, ...] = ()) -> tuple[Problem, Iterator[Engine]]:
        """What is asked, and the engines that may serve it."""
        target = Target(self.program, self.arguments, self.n)
        if context.evidence and (improper := [site.name for site in target.program.latent if not site.family.proper]):
            raise ValueError(f"The site {improper[0]!r} is improper, so there is no evidence. Give `weights`.")
        key = jax.random.key(0) if context.key is None else context.key
        problem = Problem(target, key, self.supplied, self.tolerance, context.dtype, context.evidence, wrt)
        engines, reason = METHODS[self.method], None
        for number, engine in enumerate(engines):  # the later ones are asked only if they come to be needed
            if not (reason := engine.declines(problem)):
                return problem, chain(
                    [engine], (other for other in engines[number + 1 :] if not other.declines(problem))
                )
        raise ValueError(f'With method="{self.method}", no engine can serve this model: {reason}.')

    def _at(self, changes: dict[str, Any], dtype: np.dtype) -> Self:
        """With JAX arrays for inputs, those within a distribution too."""
        model = unshared(substitute(self, changes))
        return jax.tree.map(
            lambda x: x if is_key(x) else jnp.asarray(x, dtype if is_float(np.asarray(x)) else None), model
        )

    def _validate_at(self, dtype: np.dtype, changes: dict[str, Any]) -> tuple[Target, dict[str, np.ndarray]]:
        validate(substitute(self, changes))
        model = self._at(changes, dtype)
        return (target := Target(model.program, model.arguments, model.n)), require_suitable(target)

    def needs_fit(self) -> bool:
        return True

    def fit(self, context: Context, varying: Varying, wrt: tuple[str, ...]) -> Model:
        points = Points(varying, context.dtype, partial(self._validate_at, context.dtype))
        ends = [points.check(index) for index in sorted({0, points.count - 1})]
        for index in points.telling():
            points.check(index)
        model = self._at(points.at(0), context.dtype)
        problem, engines = model._problem(context, wrt)
        with fitting(), agreeing(ends):
            method = _first_fit(engines, problem, points)
        inputs = problem.target.at(wrt) | {position_name(axis): np.zeros((), int) for axis in points.axes}
        return Fitted(inputs, problem.target.program, method, points.axes, points.table(), labels=self.labels)

    def explain_failure(self) -> str:
        self.pinned(eager_dtype()).fit(Context(None, eager_dtype()), ONE_POINT, ())
        return 'The quadrature did not converge, and here it cannot give way to sampling. Use method="resampling".'

    def point(self, context: Context) -> Outcome:
        problem, engines = self._problem(context)
        solution, trusted, method = next(engines).trace(problem)
        d = as_decomposition(problem.target.program, solution, method, self.labels)
        return d, jnp.broadcast_to(trusted & is_suitable(problem.target), d.total.shape)


def from_numpyro(
    fn: Callable[..., Any],
    *,
    predict: str,
    variables: Any,
    inputs: Mapping[str, Any] | None = None,
    new: Mapping[str, Any] | None = None,
    fresh: str | Sequence[str] = (),
    method: str = "auto",
    tolerance: float = 0.01,
    mcmc: Any = None,
) -> Model:
    """A model from any NumPyro function.

    Args:
        fn: the model, as it is given to `MCMC` and `Predictive`. The fit is `fn(**inputs)`.
        predict: the site to predict, sampled or deterministic. A vector site gives a batch from one fit.
        variables: sites. A tuple of sites is one variable, and `{"name": sites}` names such a group. The other latent
            sites add to the residual.
        inputs: data and hyperparameters. A further input `n` keeps only the first n observations, unless `fn` has an
            `n` of its own.
        new: the inputs that differ in the prediction, which is `fn(**(inputs | new))` with None for the input that
            observes `predict`. `{}` predicts a replicate of each observation. A latent site keeps its fitted values,
            and where it has grown longer the rest is drawn. The verbs know these inputs as "new.x".
        fresh: latent sites to draw anew as a whole in the prediction, as for a new study or subject.
        method: "quadrature", "collapsed", "resampling" or "regression". "auto" tries the first three in turn.
        tolerance: the standard error to reach in every term, as a share of the explained variance.
        mcmc: a run of this model with these inputs, in any form that `from_draws` takes, to use in place of a new one.
            Its draws come back with the errors that they allow.

    >>> import jppv, numpy as np, numpyro, numpyro.distributions as dist
    >>> def model(x, y=None):
    ...     slope = numpyro.sample("slope", dist.Normal(0, 1))
    ...     numpyro.sample("y", dist.Normal(slope * x, 2), obs=y)
    >>> data = {"x": np.ones(4), "y": np.ones(4)}
    >>> d = jppv.decompose(from_numpyro(model, predict="y", variables="slope", inputs=data, new={"x": 3.0}))
    >>> print(d.term("slope").round(6), d.diagnostics["method"])
    4.5 adaptive quadrature
    """
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    if isinstance(tolerance, str) or not 0 < tolerance < 1:
        raise ValueError(f"`tolerance` is a share of the explained variance, such as 0.01; got {tolerance}.")
    if not isinstance(predict, str):
        raise ValueError(f"`predict` must be the name of one site; got {predict!r}. A vector site gives a batch.")
    inputs, fresh = {} if inputs is None else inputs, distinct_names("fresh", fresh) if fresh else ()
    new = {} if new is None and fresh else new
    for name, given in {"inputs": inputs, "new": {} if new is None else new}.items():
        if not isinstance(given, Mapping):
            raise TypeError(f"`{name}` must map the function's keywords to values; got {given!r:.80}.")
    if new is not None and "new" in (*inputs, *new):
        raise ValueError("With `new`, the function cannot take an input that is itself called `new`. Rename that.")
    inputs, new = matched(inputs), None if new is None else matched(new)
    request = Request(predict, read_groups(variables), (FIT,) if new is None else (FIT, NEW), fresh)
    request, concrete = settle(fn, request, inputs, new)
    model = NumPyroModel(stored(inputs, new, concrete), fn, request, concrete, method, float(tolerance))
    program = model.program
    if method != "auto":
        substitute(model, {}, supplied=mcmc)._problem(Context(None, eager_dtype()))
    if (labels := prediction_labels(program, inputs, new)).coords:
        model = substitute(model, {}, labels=labels)
    return model if mcmc is None else substitute(model, {}, supplied=read(program, mcmc, model.arguments))
