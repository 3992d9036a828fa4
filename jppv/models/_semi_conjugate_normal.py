"""A normal mean and precision with independent priors."""

import jax
import jax.numpy as jnp
from jax import Array

from jppv._protocol.domains import NON_NEGATIVE, POSITIVE, REAL
from jppv._protocol.graph import DATA, Graph, Y, arrows
from jppv.extend import ZERO, Captions, Context, Evidence, Input, Listed, Outcome, input_field
from jppv_kernels import future
from jppv_kernels.semi_conjugate import semi_conjugate
from ._summaries import NORMAL_DATA, Summarised

_CAPTIONS = Captions.of(
    ("precision", "not knowing how far to trust the data against the prior"),
    ("mu", "not knowing the mean"),
    residual="noise in a new observation",
)
_LAYOUT = Listed(2, (0, 1, 2, ZERO))  # mu fixes the predictive mean


class SemiConjugateNormal(Summarised):
    """Y ~ N(mu, 1 / precision), with mu ~ N(prior_mean, prior_sd^2) and precision ~ Gamma(prior_shape, prior_rate).

    The n observations have mean ybar and variance yvar, which divides by n. Unlike under the conjugate prior,
    T(precision) is positive: the precision decides how far mu moves from its prior. The residual is infinite unless
    prior_shape + n / 2 > 1. The integral over the precision is by adaptive quadrature.

    >>> import jppv
    >>> model = SemiConjugateNormal(prior_mean=0, prior_sd=1, prior_shape=3, prior_rate=2, n=6, ybar=2.5, yvar=1.2)
    >>> print(jppv.decompose(model).expansion().terms.round(4))
    [0.0332 0.1776]
    """

    variables = ("mu", "precision")
    prior_mean: Input = input_field(REAL)
    prior_sd: Input = input_field(POSITIVE)
    prior_shape: Input = input_field(POSITIVE)
    prior_rate: Input = input_field(POSITIVE)
    n: Input = input_field(NON_NEGATIVE)
    ybar: Input = input_field(REAL)
    yvar: Input = input_field(NON_NEGATIVE)

    def graph(self) -> Graph:
        return Graph(arrows(self.variables, DATA, Y), mean=("mu",))

    def explain_failure(self) -> str:
        return "The quadrature over the precision did not converge. Check that the prior is in the data's units."

    def future_data(self, key: Array, n: Array) -> dict[str, Array]:
        keys, prior = jax.random.split(key), (self.prior_mean, self.prior_sd**2)
        shape, rate = self.prior_shape + self.n / 2, self.prior_rate + self.n * self.yvar / 2

        def log_density(log: Array) -> Array:
            data = self.n * jnp.exp(log)
            misfit = jnp.log1p(data * prior[1]) + (self.ybar - prior[0]) ** 2 / (prior[1] + 1 / data)
            return shape * log - rate * jnp.exp(log) - misfit / 2

        noise = 1 / future.from_log_scale(keys[0], log_density, shape / rate)
        return future.normal_with_spread(keys[1], prior, noise, self.n, self.ybar, self.yvar, n - self.n)

    def point(self, context: Context) -> Outcome:
        data = (self.n, self.ybar, self.yvar)
        found = semi_conjugate(self.prior_mean, self.prior_sd, self.prior_shape, self.prior_rate, *data)
        given_precision, residual = found.extras
        mu = found.variance + given_precision
        values = (found.mean, residual + mu, residual, mu, given_precision, found.variance)
        evidence = Evidence(found.log_mass, NORMAL_DATA, data)
        d = self.result(_LAYOUT, _CAPTIONS, *values, method="adaptive quadrature", evidence=evidence, error=found.error)
        return d, found.converged
