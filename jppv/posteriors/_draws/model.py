"""The decomposition of draws from any sampler."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jppv._base.labels import Labels
from jppv._base.limits import TooLargeError
from jppv._base.precision import eager_dtype, is_float, unshared
from jppv._execute import call_staged, pin
from jppv._protocol import Context, KeywordModel, Model, Outcome, as_keywords, inputs_of, priors, substitute
from jppv._protocol.graph import DATA, Graph, Node, Y, arrows
from jppv._result import Decomposition
from jppv.posteriors._estimates.lattice import NOISE, SPREAD, lattice, read_groups
from jppv.posteriors._estimates.summary import Mixing, block_weights, in_blocks, mixing, summarise, tails
from jppv_kernels.diagnostics import INFINITE_TAIL, UNRELIABLE_WEIGHTS, greatest, pareto_k, r_hat_limit
from jppv_kernels.jumps import nan_if_jumps
from jppv_kernels.pointwise import map_points
from jppv_kernels.ratios import average
from . import arguments as _columns
from .source import Source

MAX_ELEMENTS = 4000


@priors.lenient()
def _log_prior(fn: Callable[..., Any], draw: Any, arguments: Any) -> Array:
    return jnp.sum(fn(draw, **as_keywords(arguments)))


class DrawsModel(KeywordModel):
    """See `from_draws`. Its arrays end in the axes (chain, draw), after one for the predictions if they have one."""

    variables: tuple[str, ...] = eqx.field(static=True)  # type: ignore[misc]
    columns: tuple[Any, ...]  # for each variable, (elements, chain, draw)
    own: tuple[Any, ...]  # for each variable, None, or the element that each prediction conditions on
    mean: Any
    variance: Any
    weights: Any
    divergences: Any
    shape: tuple[int, ...] = eqx.field(static=True)  # of the predictions
    needs: tuple[str, ...] | None = eqx.field(static=True)  # the variables that fix the mean, if some are known to
    log_prior: Any = eqx.field(static=True)
    prior_draws: Any  # the draws that `log_prior` reads
    fitted: Any  # the inputs under which the draws were made

    def graph(self) -> Graph:
        latent = (*self.variables, Node("the rest"))
        return Graph(arrows(latent, DATA, Y), mean=self.needs)

    def pinned(self, dtype: np.dtype) -> Self:
        def at_one_draw(fn: Any, draws: Any, *arguments: Any) -> list[Array]:
            return [_log_prior(fn, jax.tree.map(lambda x: x[0], draws), own) for own in arguments]

        if self.log_prior is None:
            return self
        examples = unshared((self.prior_draws, self.arguments, self.fitted))
        return substitute(self, {}, log_prior=pin(self.log_prior, at_one_draw, *examples))

    def _log_weights(self) -> Array:
        def at(arguments: Any) -> Array:
            one = partial(call_staged, partial(_log_prior, self.log_prior))
            return jax.vmap(one, (0, None))(self.prior_draws, arguments)

        def excluded(name: str, value: Array) -> Array:
            moved = substitute(stop_gradient(self), {name: value})
            return jnp.isneginf(at(moved.arguments))[:, None].astype(value.dtype)

        with priors.lenient():
            floats = {name: jnp.asarray(x) for name, x in inputs_of(self).arrays().items() if is_float(x)}
            jumps = sum(nan_if_jumps(partial(excluded, name), x) for name, x in floats.items())
            return at(self.arguments) - at(stop_gradient(self.fitted)) + jumps

    def _assessed(self, dtype: np.dtype) -> tuple[Decomposition, dict[str, Array]]:
        """The result, and for each prediction what could make it invalid."""
        weights, shared = jnp.asarray(self.weights, dtype), {"divergences": self.divergences}
        if self.log_prior is not None:
            ratios = jax.nn.softmax(self._log_weights().astype(dtype))
            weights, shared["pareto_k"] = weights * ratios, pareto_k(greatest(stop_gradient(ratios)))
        weights, columns = block_weights(weights), [jnp.asarray(x, dtype) for x in self.columns]
        sizes = [len(x) if own is None else 1 for x, own in zip(columns, self.own)]
        classes = lattice(self.variables, self.graph(), lambda s: sum(n for i, n in enumerate(sizes) if s >> i & 1))
        chains = jax.tree.map(lambda *x: jnp.concatenate(x), *map(mixing, columns))

        def one(fixed: Any, mean: Array, variance: Array, *own: Array) -> tuple[Decomposition, dict[str, Array]]:
            columns, weights, chains, shared = fixed
            picks = iter(own)
            chosen = [x if index is None else x[next(picks)][None] for x, index in zip(columns, self.own)]
            both = mixing(jnp.stack([mean, variance]))
            mixed = Mixing(*map(jnp.append, both, chains)).worst()
            mean, variance, *chosen = (in_blocks(x.reshape(*x.shape[:-2], -1)) for x in (mean, variance, *chosen))
            summary, fit = summarise(classes.subsets, chosen, mean, variance, weights)
            tail = tails(mean, variance, weights)
            summary = tail.allowed(classes.with_bias(mixed.widened(summary), fit.bias))
            draws = len(self.weights)
            measures = {
                "draws": draws,
                "own_variance": stop_gradient(summary[NOISE, 0]),
                "r_hat": mixed.r_hat,
                "ess": mixed.ess / jnp.maximum(draws * jnp.sum(stop_gradient(weights) ** 2), 1),
                "lack_of_fit": stop_gradient(average((fit.misfit + fit.bias).max(initial=0), summary[SPREAD, 0])),
            }
            return classes.decomposition(summary, "regression", measures | shared), {"tails": tail.k}

        mapped = [jnp.asarray(x, dtype) for x in (self.mean, self.variance)] + [x for x in self.own if x is not None]
        axes = [(0,) if len(x) > 1 else () for x in mapped]
        mapped = [x if along else x[0] for x, along in zip(mapped, axes)]
        found = map_points(one, (columns, weights, chains.worst(), shared), mapped, axes, (prod(self.shape),))
        return jax.tree.map(lambda x: x.reshape(self.shape + x.shape[1:]), found)

    def point(self, context: Context) -> Outcome:
        d, checks = self._assessed(context.dtype)
        valid = (
            (d.measures["r_hat"] <= r_hat_limit(*self.mean.shape[-2:]))
            & (checks["tails"] <= INFINITE_TAIL).all(-1)
            & jnp.isfinite(d.total)
        )
        valid &= jnp.all(self.variance >= 0) & jnp.all(self.weights >= 0) & jnp.isfinite(d.parts[0]).all(-1)
        return d.with_labels(self.labels), valid & (d.measures.get("pareto_k", 0) <= UNRELIABLE_WEIGHTS)

    def explain_failure(self) -> str:
        d, checks = _assessed(unshared(self.pinned(eager_dtype())), eager_dtype())
        if (r_hat := np.max(d.measures["r_hat"])) > (limit := r_hat_limit(*self.mean.shape[-2:])):
            names = [*self.variables, "Y's mean", "Y's variance"]
            each = [mixing(jnp.asarray(x, float)).r_hat.max() for x in (*self.columns, self.mean, self.variance)]
            return (
                f"The chains have not converged: R-hat is {r_hat:.2f} for {names[int(np.argmax(each))]}, and the limit "
                f"is {limit:.3g}. Sample for longer. Draws that are not from chains must not be sorted."
            )
        if (k := np.max(d.measures.get("pareto_k", 0))) > UNRELIABLE_WEIGHTS:
            return (
                f"These inputs are out of the draws' reach: the importance weights have a Pareto k of {k:.2f}, above "
                f"{UNRELIABLE_WEIGHTS}. Sample again under a prior nearer to this one, or a wider one."
            )
        k = np.reshape(checks["tails"], (-1, 2)).max(axis=0)
        if k.max() > INFINITE_TAIL:
            return (
                f"The predictive variance is infinite or undefined, as far as the draws can tell: Y's "
                f"{('squared mean', 'variance')[k.argmax()]} has a tail with a Pareto k of {k.max():.2f}. Predict on "
                "another scale, or use priors with lighter tails."
            )
        return "The result is not a number: `log_prior` is not finite at these inputs, or the draws overflow."


_assessed = jax.jit(DrawsModel._assessed, static_argnums=1)


def from_draws(
    draws: Any,
    *,
    variables: Any,
    mean: Any,
    sd: Any = None,
    variance: Any = None,
    weights: Any = None,
    own: Mapping[str, Any] | None = None,
    log_prior: Callable[..., Any] | None = None,
    inputs: Mapping[str, Any] | None = None,
    chains: int | None = None,
) -> Model:
    """A model made of posterior draws from any sampler. Its terms are estimated by regression, with standard errors.

    Args:
        draws: a dict of arrays shaped (chain, draw, ...) or (draw, ...), NumPyro's `MCMC`, or ArviZ's result, its
            NetCDF file or its Zarr store.
        variables: names in the draws. A tuple of names is one variable, and `{"name": names}` names such a group.
        mean: Y's mean given a draw: a name, a number, an array, or a function of one draw (a dict). An array that
            starts with (chain, draw) has a value for each draw. Further axes are a batch of predictions.
        sd: Y's spread given a draw, in the same forms. It may be 0.
        variance: in place of `sd`.
        weights: of the draws, as a name or an array. They need not sum to 1.
        own: maps a vector variable to the element that each prediction conditions on: indices, or labels.
        log_prior: `log_prior(draw, **inputs)`, with which the draws are reweighted for derivatives and sweeps.
        inputs: the values under which the draws were made.
        chains: how many there are. Flat draws hold them end to end, and by default count as one.

    >>> import jppv, numpy as np
    >>> a, b = np.random.default_rng(0).normal(size=(2, 4, 1000))
    >>> model = from_draws({"a": a, "b": b}, variables=("a", "b"), mean=lambda x: x["a"] + 2 * x["b"], sd=1)
    >>> print(jppv.decompose(model).expansion().terms.round())
    [1. 4.]
    """
    groups = read_groups(variables)
    if (sd is None) == (variance is None):
        raise ValueError("Give exactly one of `sd` and `variance`: Y's spread given a draw. It may be 0.")
    if (log_prior is None) != (not inputs):
        raise ValueError("`log_prior` and `inputs` go together: `log_prior(draw, **inputs)` is the log density.")
    source, names = Source(draws, groups[0][1][0], chains), tuple(name for name, _ in groups)
    count = prod(source.shape)
    source.require_enough()
    read = partial(_columns.per_draw, source)
    centre, spread = read("mean", mean), read("sd", sd) if variance is None else read("variance", variance)
    _columns.require_non_negative("sd" if variance is None else "variance", spread.values)
    indices = _columns.own_elements(source, groups, own or {})
    shape, labels = _columns.predictions(centre, spread, indices)
    columns = tuple(_columns.elements(source, sites, indices.get(name) is None) for name, sites in groups)
    elements = sum(1 if name in indices else len(x) for name, x in zip(names, columns))

    def flat(x: Any, core: tuple[int, ...] = source.shape) -> Any:
        alike = x.size == prod(core)
        return (x if alike else x.__array_namespace__().broadcast_to(x, shape + core)).reshape(-1, *core)

    model = DrawsModel(
        arguments=inputs or {},
        variables=names,
        columns=columns,
        own=tuple(flat(indices[name].values, ()) if name in indices else None for name in names),
        mean=flat(centre.values),
        variance=flat(spread.values ** (2 if variance is None else 1)),
        weights=_columns.draw_weights(source, weights, columns, centre.values),
        divergences=np.asarray(source.divergences),
        shape=shape,
        needs=_columns.fixed_by(centre, groups, indices, shape),
        log_prior=log_prior,
        prior_draws=None if log_prior is None else _columns.read_by(source, partial(log_prior, **(inputs or {}))),
        fitted=None,
        labels=labels or Labels(),
    )
    if elements > min(count // 4, MAX_ELEMENTS):
        raise TooLargeError(
            f"The variables have {elements:,} elements in all. The limit is a quarter of the {count:,} draws, and "
            f"{MAX_ELEMENTS:,} at most. Leave the longest out, condition on one element with `own`, or draw more."
        )
    return substitute(model, {}, fitted=model.arguments)
