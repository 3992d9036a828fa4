"""The decomposition of draws from any sampler."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple, Self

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
from jppv._protocol import Context, KeywordModel, Model, Outcome, Varying, as_keywords, inputs_of, priors, substitute
from jppv._protocol.graph import DATA, Graph, Node, Y, arrows
from jppv._result import Decomposition
from jppv.posteriors._estimates.lattice import NOISE, SPREAD, Lattice, lattice, read_groups
from jppv.posteriors._estimates.summary import block_weights, in_blocks, mixing, summarise, tails, widened, with_tails
from jppv_kernels.arrays import held
from jppv_kernels.diagnostics import INFINITE_TAIL, Mixing, pareto_k, pareto_k_limit, r_hat_limit
from jppv_kernels.dictionary import FOLDS
from jppv_kernels.jumps import nan_if_jumps
from jppv_kernels.ratios import average
from . import arguments as _columns
from .functions import read_by
from .source import Source

MAX_ELEMENTS = 4000
_MOST_CROWDED = 0.9  # past which the other folds cannot predict that one


@priors.lenient()
def _log_prior(fn: Callable[..., Any], draw: Any, arguments: Any) -> Array:
    return jnp.sum(fn(draw, **as_keywords(arguments)))


class _Measured(NamedTuple):
    """All that a result needs of the draws. The first five fields have a row for each prediction."""

    summaries: Any
    bias: Any
    misfit: Any
    extreme: Any  # the greatest of each of the `Tails`
    tail_shapes: Any
    mixed: tuple[Mixing, ...]  # for each variable, and then for Y's means and its variances
    effective: Any  # the share of the draws that the weights leave
    pareto_k: Any  # of those from `log_prior`, or None
    sound: Any  # whether no weight or variance is negative
    crowding: Any  # the greatest share of the weight that lies in one fold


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
    layout: tuple[int, int] = eqx.field(static=True)  # (chain, draw)
    lengths: tuple[int, ...] = eqx.field(static=True)  # how many elements of each variable a prediction is given
    measured: _Measured | None = None  # once it is fitted, in place of the draws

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

    def _lattice(self) -> Lattice:
        return lattice(self.variables, self.graph(), lambda s: sum(n for i, n in enumerate(self.lengths) if s >> i & 1))

    @np.errstate(all="ignore")
    def _measure(self, xp: Any, dtype: np.dtype) -> _Measured:
        """In NumPy or in JAX."""
        given = (self.weights, self.mean, self.variance, *self.columns)
        weights, mean, variance, *columns = (xp.asarray(x, dtype) for x in given)
        sound, k = xp.all(variance >= 0) & xp.all(weights >= 0), None
        if self.log_prior is not None:
            logs = xp.asarray(_log_weights(unshared(self)), dtype)
            ratios = xp.exp(logs - held(logs.max()))
            weights, k = weights * ratios, pareto_k(ratios)
        mixed = (*(jax.tree.map(lambda x: x[None], mixing(x).worst()) for x in columns), mixing(mean), mixing(variance))
        weights, own = block_weights(weights), {i: xp.asarray(x) for i, x in enumerate(self.own) if x is not None}
        mean, variance, *columns = (in_blocks(x.reshape(len(x), -1)) for x in (mean, variance, *columns))
        summaries, fit = summarise(self._lattice().subsets, columns, mean, variance, weights, own=own)
        tail, effective = tails(mean, variance, weights), 1 / xp.maximum(prod(self.layout) * held(weights**2).sum(), 1)
        crowding = held(weights).reshape(FOLDS, -1).sum(axis=1).max()
        return _Measured(summaries, fit.bias, fit.misfit, tail.extremes, tail.k, mixed, effective, k, sound, crowding)

    def needs_fit(self) -> bool:
        return self.measured is None

    def fit(self, context: Context, varying: Varying, wrt: tuple[str, ...]) -> Model:
        if varying.names or wrt:
            return self
        measured = self._measure(np, context.dtype)
        draws = dict.fromkeys(("columns", "own", "mean", "variance", "weights", "log_prior", "prior_draws"))
        return substitute(self, {}, measured=measured, **draws)

    def point(self, context: Context) -> Outcome:
        found, classes = self.measured or self._measure(jnp, context.dtype), self._lattice()

        def one(row: _Measured, mixed: Mixing) -> tuple[Decomposition, Array]:
            summary = classes.with_bias(widened(row.summaries, mixed), row.bias)
            summary = with_tails(summary, row.extreme, row.tail_shapes)
            measures = {
                "draws": prod(self.layout),
                "own_variance": stop_gradient(summary[NOISE, 0]),
                "r_hat": mixed.r_hat,
                "ess": mixed.ess * found.effective,
                "lack_of_fit": stop_gradient(average((row.misfit + row.bias).max(initial=0), summary[SPREAD, 0])),
                "divergences": self.divergences,
            } | ({} if found.pareto_k is None else {"pareto_k": found.pareto_k})
            d = classes.decomposition(summary, "regression", measures)
            valid = (mixed.r_hat <= r_hat_limit(*self.layout)) & (row.tail_shapes <= INFINITE_TAIL).all()
            valid &= d.measures.get("pareto_k", 0) <= pareto_k_limit(prod(self.layout))
            valid &= found.sound & (found.crowding <= _MOST_CROWDED)
            return d, valid & jnp.isfinite(d.total) & jnp.isfinite(d.parts[0]).all()

        def for_each(x: Array) -> Array:
            return jnp.broadcast_to(x, (prod(self.shape), *x.shape[1:]))

        mixed = jax.tree.map(lambda *x: jnp.stack(list(map(for_each, x))), *found.mixed).worst()
        rows = _Measured(*map(for_each, found[:5]), *[None] * 5)  # type: ignore[arg-type, call-arg]
        d, valid = jax.tree.map(lambda x: x.reshape(self.shape + x.shape[1:]), jax.vmap(one)(rows, mixed))
        return d.with_labels(self.labels), valid

    def explain_failure(self) -> str:
        found = self.measured or self.pinned(eager_dtype())._measure(np, eager_dtype())
        r_hats = dict(zip([*self.variables, "Y's mean", "Y's variance"], (x.r_hat.max() for x in found.mixed)))
        if r_hats[worst := max(r_hats, key=r_hats.__getitem__)] > (limit := r_hat_limit(*self.layout)):
            return (
                f"The chains have not converged: R-hat is {r_hats[worst]:.2f} for {worst}, and the limit is "
                f"{limit:.3g}. Sample for longer. Draws that are not from chains must not be sorted."
            )
        if (k := found.pareto_k or 0) > (limit := pareto_k_limit(prod(self.layout))):
            return (
                f"These inputs are out of the draws' reach: the importance weights have a Pareto k of {k:.2f}, above "
                f"{limit:.2g}. Sample again under a prior nearer to this one, or a wider one."
            )
        if found.crowding > _MOST_CROWDED:
            return (
                f"One quarter of the draws has {found.crowding:.0%} of the weight, so the rest cannot check a fit to "
                "it. Leave out the chains or stretches that have no weight."
            )
        if (k := found.tail_shapes.max(axis=0)).max() > INFINITE_TAIL:
            return (
                f"The predictive variance is infinite or undefined, as far as the draws can tell: Y's "
                f"{('squared mean', 'variance')[k.argmax()]} has a tail with a Pareto k of {k.max():.2f}. Predict on "
                "another scale, or use priors with lighter tails."
            )
        return "The result is not a number: `log_prior` is not finite at these inputs, or the draws overflow."


_log_weights = jax.jit(DrawsModel._log_weights)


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
        draws: a dict of arrays shaped (chain, draw, ...) or (draw, ...); NumPyro's `MCMC`; ArviZ's result, its
            NetCDF file or its Zarr store; a CmdStanPy fit; or CmdStan's CSV files, as a list, a pattern or a folder.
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
    centre, spread, *picks = _columns.in_one_order(centre, spread, *indices.values())
    indices = dict(zip(indices, picks))
    shape, labels = _columns.predictions(centre, spread, indices)
    columns = tuple(_columns.elements(source, sites, indices.get(name) is None) for name, sites in groups)
    lengths = tuple(1 if name in indices else len(x) for name, x in zip(names, columns))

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
        prior_draws=None if log_prior is None else read_by(source, partial(log_prior, **(inputs or {}))),
        fitted=None,
        layout=(source.shape[0], source.shape[1]),
        lengths=lengths,
        labels=labels or Labels(),
    )
    if (elements := sum(lengths)) > min(count // 4, MAX_ELEMENTS):
        raise TooLargeError(
            f"The variables have {elements:,} elements in all. The limit is a quarter of the {count:,} draws, and "
            f"{MAX_ELEMENTS:,} at most. Leave the longest out, condition on one element with `own`, or draw more."
        )
    return substitute(model, {}, fitted=model.arguments)
