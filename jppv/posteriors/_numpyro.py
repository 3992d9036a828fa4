"""Any NumPyro model."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jppv_kernels.pointwise import map_points

from .._decomposition import Decomposition
from .._graph import Graph
from .._jacobian import along, jacobian
from .._keywords import KeywordModel, traces
from .._model import ONE_POINT, Condition, Context, Model, Request
from .._names import unknown
from .._precision import eager_dtype, in_transform, is_float, unshared
from . import _anchors, _quadrature, _sampling, _supplied
from ._checks import require_suitable
from ._density import Target
from ._flow import compiled
from ._outline import Outline, Role, outline
from ._points import Points
from ._round import Plan
from ._solution import Solution, Solved, as_decomposition
from ._supplied import Supplied
from ._variables import Groups, read_groups
from ._verdict import Status, Verdict, explain

_METHODS = ("auto", "quadrature", "resampling", "regression")
_CHUNK = 16


class NumPyroModel(KeywordModel):
    """See `from_numpyro`."""

    fn: Callable[..., Any] = eqx.field(static=True)
    predict: str = eqx.field(static=True)
    groups: Groups = eqx.field(static=True)
    method: str = eqx.field(static=True)
    tolerance: float = eqx.field(static=True)
    supplied: Supplied | None = None
    n: Any = None  # how many observations count, unless the function has an `n` of its own

    @property
    def variables(self) -> tuple[str, ...]:
        """Their names."""
        return tuple(name for name, _ in self.groups)

    @property
    def fits(self) -> bool:
        return True

    @property
    def outline(self) -> Outline:
        """Its sites and their dependencies."""
        return outline(self.fn, self.predict, self.groups, self.arguments)

    def graph(self) -> Graph:
        return self.outline.graph

    def roots(self) -> dict[str, Any]:
        return {"n": self.n, **self.arguments}

    def store(self, roots: dict[str, Any]) -> None:
        if "n" not in self.arguments:
            object.__setattr__(self, "n", roots.pop("n"))
        super().store(roots)

    def inputs(self) -> dict[str, Any]:
        found = super().inputs()
        if found["n"] is None and "n" not in self.arguments:
            del found["n"]
            found |= {} if self.outline.observations is None else {"n": np.float64(self.outline.observations)}
        return found

    def most_observations(self) -> float:
        return np.inf if "n" in self.arguments else self.outline.observations or 0

    def conditions(self) -> Iterator[Condition]:
        if self.n is not None:
            length = self.outline.observations
            yield (
                (self.n >= 0) & (self.n <= length),
                f"`n` takes the first n of the {length} observations, so it must be from 0 to {length}.",
            )

    def validate(self) -> None:
        super().validate()
        if not in_transform():
            require_suitable(self._target())

    def takes(self, name: str, value: Any) -> bool:
        return traces(lambda: self.replace({name: value}).outline)

    def _target(self) -> Target:
        return Target(self.outline, self.arguments, self.n)

    def _plan(self, evidence: bool, wrt: tuple[str, ...] = ()) -> Plan:
        for site in self.outline.latent if evidence else ():
            if not site.proper or (site.kind == "discrete" and site.role == Role.INFERRED):
                why = "is discrete" if site.proper else "has an improper prior"
                raise ValueError(f"The site {site.name!r} {why}, so its model supplies no evidence. Give `weights`.")
        return Plan(self.method != "regression", evidence, wrt)

    def _integrates(self) -> bool:
        return self.method in _METHODS[:2] and self.supplied is None and not _quadrature.obstacle(self.outline)

    def _sample(self, target: Target, plan: Plan, key: Array) -> Verdict:
        if self.supplied is None:
            return _sampling.solve(target, plan, key, self.tolerance)
        return _supplied.solve(target, plan, key, self.supplied)

    def _sampled_method(self, plan: Plan) -> str:
        return plan.method(self.outline, "NUTS" if self.supplied is None else _supplied.SOURCE)

    def solved(self, request: Request) -> Model:
        (key, dtype, evidence), wrt = request.context, request.wrt
        points = Points(request.varying, dtype)
        for index in (0, points.count - 1)[: points.count]:
            self._check_at(points, index)
        model = self.replace(points.at(0))
        model = jax.tree.map(lambda x: jnp.asarray(x, dtype if is_float(x) else None), unshared(model))
        target = model._target()
        plan, key = model._plan(evidence, wrt), jax.random.key(0) if key is None else key
        fail = partial(self._fail_at, points)
        method = _quadrature.METHOD
        if not (model._integrates() and model._integrate(target, plan, points, fail)):
            if points.count == 1:
                verdict = model._sample(target, plan, key)
                if verdict.status != Status.DONE:
                    fail(0, explain(verdict, self.tolerance))
                points.fill(np.zeros(1, int), jax.tree.map(lambda x: np.asarray(x)[None], verdict.solution))
                method = model._sampled_method(plan)
            else:
                _anchors.sweep(target, plan, key, self.tolerance, points, fail)
                method = f"{plan.method(target.outline)} at anchors, reweighted between them"
        return Solved.of(target.outline, method, points.axes, points.table(), target.at(wrt))

    def _check_at(self, points: Points, index: int) -> None:
        try:
            self.replace(points.at(index)).validate()
        except ValueError as error:
            raise ValueError(points.where(index) + str(error)) from None

    def _fail_at(self, points: Points, index: int, message: str) -> NoReturn:
        self._check_at(points, index)
        raise ValueError(points.where(index) + message)

    def _integrate(self, target: Target, plan: Plan, points: Points, fail: Callable[[int, str], NoReturn]) -> bool:
        """Fill in every point by quadrature, unless it falls short at some."""
        size, found = min(_CHUNK, points.count), []
        # Four coordinates make a finer grid too costly for digits that nobody asked for.
        cheap = target.outline.dimension() < 4 and jnp.result_type(float) == np.float64
        enough = min(self.tolerance / 10, 1e-5 if cheap else 1)
        # In two coordinates, only a jump keeps a grid from that, and its derivative would be missed.
        needed = enough if plan.wrt and target.outline.dimension() <= 2 else self.tolerance / 10
        for start in range(0, points.count, size):
            changes = points.at(np.minimum(np.arange(start, start + size), points.count - 1))
            attempt = partial(_integrated, target, changes if size > 1 else {}, plan)
            found.append(jax.tree.map(np.asarray, attempt(False)))
            if not found[-1].measures["error"].max() <= enough and np.isfinite(found[-1].values.summaries).all():
                found[-1] = jax.tree.map(np.asarray, attempt(True))
            if not (good := np.all(found[-1].measures["error"] <= needed, axis=-1)).all():
                if self.method == "auto":
                    return False
                fail(
                    start + int(good.argmin()),
                    "The quadrature did not converge. The posterior may be improper, have several modes or a funnel, "
                    'or the predictive variance may be infinite. Use method="auto" to sample instead.',
                )
        points.fill(np.arange(points.count), jax.tree.map(lambda *x: np.concatenate(x)[: points.count], *found))
        return True

    def explain_failure(self) -> str:
        self.solved(Request(Context(None, eager_dtype()), ONE_POINT, ()))
        return 'The quadrature did not converge, and here it cannot give way to sampling. Use method="resampling".'

    def point(self, context: Context) -> tuple[Decomposition, Any]:
        target, plan = self._target(), self._plan(context.evidence)
        if self._integrates():
            solution = compiled_quadrature(target, context.evidence)
            accurate = jnp.all(solution.measures["error"] <= self.tolerance / 10)
            d = as_decomposition(target.outline, solution, _quadrature.METHOD)
            return d, jnp.broadcast_to(accurate, d.total.shape)
        key = jax.random.key(0) if context.key is None else context.key
        solution, done = _sampled(self, key, plan)
        d = as_decomposition(target.outline, solution, self._sampled_method(plan))
        return d, jnp.broadcast_to(done > 0, d.total.shape)


compiled_quadrature = compiled(_quadrature.solve, static=("evidence",))


@compiled(static=("plan", "fine"))
def _integrated(target: Target, changes: dict[str, Array], plan: Plan, fine: bool) -> Solution:
    """By quadrature, with derivatives, at several points or at the target's own."""

    def point(target: Target, *values: Array) -> Solution:
        target = target.replace(dict(zip(changes, values)))

        def solved(changes: dict[str, Array]) -> tuple[Any, Solution]:
            solution = _quadrature.solve(target.replace(changes), plan.evidence, fine)
            return solution.values, solution

        _, solution, slopes = jacobian(solved, target.at(plan.wrt)) if plan.wrt else (*solved({}), {})
        return solution._replace(slopes=slopes)

    count = len(next(iter(changes.values()))) if changes else 1
    return map_points(point, target, list(changes.values()), [(0,)] * len(changes), (count,))


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _sampled(model: NumPyroModel, key: Array, plan: Plan) -> tuple[Solution, Array]:
    """A traced run. Its derivative is that of the importance weights, and never goes through the sampler."""
    verdict = model._sample(model._target(), plan, key)
    return verdict.solution, (verdict.status == int(Status.DONE)).astype(float)


@jax.custom_jvp
def _once(model: NumPyroModel) -> NumPyroModel:
    return model


@_once.defjvp
def _refuse(primals: Any, tangents: Any) -> NoReturn:
    raise ValueError("A sampled model has first derivatives only. Quadrature and the exact models have them all.")


def _sampled_jvp(plan: Plan, primals: tuple[NumPyroModel, Array], tangents: tuple[NumPyroModel, Any]) -> Any:
    model, key = primals
    steps = {name: x for name, x in tangents[0].arrays().items() if not isinstance(x, SymbolicZero)}
    steps = {name: x for name, x in steps.items() if x.dtype != jax.dtypes.float0}
    solution, done = _sampled(_once(model), key, plan._replace(wrt=tuple(steps)))
    result = solution._replace(slopes={}), done
    still = jax.tree.map(jnp.zeros_like, result)
    return result, (still[0]._replace(values=along(solution.slopes, steps)) if steps else still[0], still[1])


_sampled.defjvp(_sampled_jvp, symbolic_zeros=True)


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
    if method not in _METHODS:
        raise unknown("method", method, _METHODS)
    if isinstance(tolerance, str) or not 0 < tolerance < 1:
        raise ValueError(f"`tolerance` is a share of the explained variance, such as 0.01; got {tolerance}.")
    if not isinstance(predict, str):
        raise ValueError(f"`predict` must be the name of one site; got {predict!r}. A vector site gives a batch.")
    model = NumPyroModel(
        {} if inputs is None else inputs, fn, predict, read_groups(variables), method, float(tolerance)
    )
    obstacle = "`mcmc` is given" if mcmc is not None else _quadrature.obstacle(model.outline)
    if method == "quadrature" and obstacle:
        raise ValueError(f'Quadrature cannot serve this model: {obstacle}. Use method="auto".')
    return model if mcmc is None else model.replace({}, supplied=_supplied.read(model.outline, mcmc, model.arguments))
