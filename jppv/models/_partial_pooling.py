"""The normal hierarchical model for groups with known standard errors."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv._base.labels import index_of, positions_of
from jppv._base.precision import is_traced
from jppv._execute import pin
from jppv._protocol import priors, substitute
from jppv._protocol.domains import INDEX, NON_NEGATIVE, POSITIVE, POSITIVE_SPREAD, PRIOR, REAL
from jppv._protocol.graph import DATA, Graph, Y, arrows
from jppv._result import Term
from jppv.extend import ZERO, Captions, Conditions, Context, Evidence, Input, Listed, Model, Outcome, input_field
from jppv_kernels import future
from jppv_kernels.partial_pooling import partial_pooling
from jppv_kernels.ratios import posterior_mean, posterior_variance

_SHARED = (("mu", "not knowing the population's mean"), ("tau", "not knowing how much groups differ"))
_NOISE = "sampling error of the new measurement"
_CURRENT = Captions.of(*_SHARED, ("theta", "this group's own effect, as far as its data leave it"), residual=_NOISE)
_NEW = Captions.of(*_SHARED, ("theta", "the spread between groups"), residual=_NOISE)
# theta fixes the predictive mean, and so does mu for a new group as far as tau is concerned.
_CURRENT_LAYOUT = Listed(3, (0, 1, ZERO, ZERO, 2, 7, ZERO, ZERO, 3, 4, 5, 6))
_NEW_LAYOUT = Listed(3, (0, 1, ZERO, ZERO, 2, ZERO, ZERO, ZERO, 3, 4, 5, 6))


def _log_prob(prior: Any, tau: Array) -> Array:
    # The kernel stays inside the support, up to rounding, so NumPyro's own checks could only do harm.
    with priors.lenient():
        return prior.log_prob(tau)


def _prior_methods(_: Any, prior: Any, tau: Array) -> Any:
    return _log_prob(prior, tau), priors.support(prior), priors.components(prior)


class PartialPooling(Model):
    """y_j ~ N(theta_j, se_j^2 / n), theta_j ~ N(mu, tau^2), mu ~ N(prior_mean, prior_sd^2), tau ~ `tau_prior`.

    Y ~ N(theta, se_new^2) is a new measurement of the `group` with that position or label, or if None of a new one.
    `prior_sd` may be inf, for a flat prior. `tau_prior` is any NumPyro distribution on positive numbers, and its
    parameters are inputs: "tau_prior.scale". The integrals are taken by adaptive quadrature, to 1e-6 of the explained
    variance; `diagnostics["error"]` is the estimate.

    >>> import jppv
    >>> from numpyro.distributions import HalfCauchy
    >>> schools = PartialPooling(
    ...     y=[28, 8, -3, 7, -1, 1, 18, 12], se=[15, 10, 16, 11, 9, 11, 10, 18],
    ...     prior_mean=0, prior_sd=5, tau_prior=HalfCauchy(5),
    ... )
    >>> print(jppv.decompose(schools).expansion().terms.round(2))
    [11.01  0.   23.31]
    """

    variables = ("mu", "tau", "theta")
    noise: ClassVar[str] = "se_new"
    y: Input = input_field(REAL, 1)
    se: Input = input_field(POSITIVE, 1)
    prior_mean: Input = input_field(REAL)
    prior_sd: Input = input_field(POSITIVE_SPREAD)
    tau_prior: Any = input_field(PRIOR)
    group: Input | None = input_field(INDEX, default=None)
    se_new: Input = input_field(NON_NEGATIVE, default=0)
    n: Input = input_field(NON_NEGATIVE, default=1)

    def __post_init__(self) -> None:
        if self.group is not None and not is_traced(self.group) and np.asarray(self.group).dtype.kind in "UOM":
            if (index := next((i for x in (self.y, self.se) if (i := index_of(x, -1)) is not None), None)) is None:
                raise ValueError("`group` is a label, so `y` must have labels: pass a pandas Series or a DataArray.")
            places = positions_of("group", self.group, index)
            if np.ndim(places) == 1 and not hasattr(self.group, "dims"):
                import pandas as pd

                places = pd.Series(places, pd.Index(self.group, name="group"))
            self.group = self.group.copy(data=places) if hasattr(self.group, "dims") else places
        super().__post_init__()

    def conditions(self) -> Conditions:
        prior = self.tau_prior
        if not priors.is_distribution(prior) or prior.event_shape or prior.support.is_discrete:
            raise ValueError(
                "`tau_prior` must be a continuous NumPyro distribution for one number, such as "
                f'numpyro.distributions.HalfCauchy(5.0), or in a config {{ family = "HalfCauchy", scale = 5 }}; '
                f"got {prior!r:.80}."
            )
        if reason := priors.lacks_density(prior):
            raise ValueError(f"`tau_prior`, a {type(prior).__name__}, {reason}.")
        if prior.batch_shape and not priors.parameters(prior):
            raise ValueError(f"`tau_prior` cannot be a batch of {type(prior).__name__}. Use a labelled axis of a grid.")
        if self.y.shape[-1:] in ((), (0,)):
            raise ValueError(f"`y` must have one or more groups along its last axis; got shape {self.y.shape}.")
        if self.se.shape[-1:] not in ((), (1,), self.y.shape[-1:]):
            raise ValueError(f"`y` has {self.y.shape[-1]} groups but `se` has {self.se.shape[-1]}. Give one for each.")
        low, high = priors.support(self.tau_prior)
        yield low >= 0, "`tau_prior` must have no mass below zero. Use a half-, folded or truncated distribution."
        yield high is None or high > low, "`tau_prior`'s upper bound must be above its lower bound."
        yield (self.n > 0) | (self.prior_sd < np.inf), "With `n` = 0 and `prior_sd` = inf the posterior is improper."
        if self.group is not None:
            groups = self.y.shape[-1]
            whole = (self.group % 1 == 0) & (self.group < groups)
            yield whole, f"`group` must be an index from 0 to {groups - 1}, or None for a new group."

    def explain_failure(self) -> str:
        return (
            "The quadrature over tau did not converge. The posterior may be improper (a flat `tau_prior` with too few "
            "groups), or `tau_prior` has jumps or spikes. Use a proper, smooth `tau_prior`."
        )

    def pinned(self, dtype: np.dtype) -> Self:
        if priors.is_standard(prior := self.tau_prior):
            return self
        return substitute(self, {}, _behaviour=pin(self._behaviour, _prior_methods, prior, np.ones((), dtype)))

    def graph(self) -> Graph:
        edges = (*arrows(("mu", "tau"), "theta", DATA), ("theta", Y))
        if self.group is None:
            return Graph(edges, facts=((Term("tau", ("mu",)), "a new group's effect has mean mu whatever tau is"),))
        return Graph((*edges, ("theta", DATA)))

    def future_data(self, key: Array, n: Array) -> dict[str, Array]:
        keys, noise = jax.random.split(key, 3), jnp.broadcast_to(self.se, self.y.shape) ** 2
        low, high = priors.support(self.tau_prior)

        def about_mu(tau: Array) -> tuple[Array, Array, Array]:
            weights = 1 / (noise + self.n * tau**2)
            return weights, jnp.sum(weights * self.y) / weights.sum(), self.n * weights.sum()

        def log_density(log_tau: Array) -> Array:
            tau = jnp.exp(log_tau)
            weights, centre, precision = about_mu(tau)
            shrunk = posterior_variance(self.prior_sd**2, precision)
            misfit = self.n * jnp.sum(weights * (self.y - centre) ** 2)
            misfit += (centre - self.prior_mean) ** 2 / (self.prior_sd**2 + 1 / precision)
            log = _log_prob(self.tau_prior, tau) + log_tau + (jnp.log(weights).sum() + jnp.log(shrunk) - misfit) / 2
            return jnp.where((tau > low) & (high is None or tau < high), log, -jnp.inf)

        tau = future.from_log_scale(keys[0], log_density, jnp.sqrt(noise.mean()))
        _, centre, precision = about_mu(tau)
        mu = posterior_mean(self.prior_mean, self.prior_sd**2, centre, precision)
        mu += jnp.sqrt(posterior_variance(self.prior_sd**2, precision)) * jax.random.normal(keys[1], (), tau.dtype)
        return {"y": future.normal(keys[2], (mu, tau**2), noise, self.n, self.y, n - self.n)[0]}

    def point(self, context: Context) -> Outcome:
        new = self.group is None
        found = partial_pooling(
            self.y,
            jnp.broadcast_to(self.se, self.y.shape),
            self.n,
            self.prior_mean,
            self.prior_sd,
            jax.tree_util.Partial(_log_prob, self.tau_prior),
            jax.tree.map(lambda bound: jnp.asarray(bound, self.y.dtype), priors.support(self.tau_prior)),
            None if self.group is None else self.group.astype(jnp.int32),
            jax.tree.map(lambda x: jnp.asarray(x, self.y.dtype), priors.components(self.tau_prior)),
        )
        both = found.theta_given_both
        given_mu, given_tau = both + found.tau_given_mu, both + found.mu_given_tau
        theta, residual = given_tau + found.tau, jnp.zeros_like(both)
        terms = [found.mu, found.mu_given_tau, found.tau, theta, given_mu, given_tau, both]
        layout, captions = (_NEW_LAYOUT, _NEW) if new else (_CURRENT_LAYOUT, _CURRENT)
        values = (found.mean, theta, residual, jnp.stack(terms if new else [*terms, found.tau_given_mu]))
        evidence = Evidence(found.log_evidence, "group means", (self.y, self.se, self.n))
        d = self.result(layout, captions, *values, method="adaptive quadrature", evidence=evidence, error=found.error)
        return d, found.converged
