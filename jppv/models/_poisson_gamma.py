"""A Poisson rate with a gamma prior."""

import jax.numpy as jnp
from jax import Array

from jppv._protocol.domains import NON_NEGATIVE, POSITIVE
from jppv.extend import Captions, Context, Dense, Evidence, Input, Outcome, input_field
from jppv_kernels import evidence, future
from jppv_kernels.poisson_gamma import thinned_poisson
from ._summaries import Summarised

_CAPTIONS = Captions.of(("rate", "not knowing the rate"), residual="Poisson noise in a new count")


class PoissonGamma(Summarised):
    """Y ~ Poisson(rate) with rate ~ Gamma(prior_shape, prior_rate), after n counts with mean ybar.

    With a = prior_shape + n ybar and b = prior_rate + n, T(rate) = a / b^2 and the residual is a / b.

    >>> import jppv
    >>> print(jppv.decompose(PoissonGamma.from_data([2, 4, 1], prior_shape=1, prior_rate=1)).term("rate"))
    0.5
    """

    variables = ("rate",)
    prior_shape: Input = input_field(POSITIVE)
    prior_rate: Input = input_field(POSITIVE)
    n: Input = input_field(NON_NEGATIVE)
    ybar: Input = input_field(NON_NEGATIVE)

    def evidence(self) -> Evidence:
        log = evidence.poisson_sum(self.prior_shape, self.prior_rate, self.n, self.n * self.ybar)
        return Evidence(log, "Poisson counts", (self.n, self.ybar))

    def future_data(self, key: Array, n: Array) -> dict[str, Array]:
        known = (self.prior_shape, self.prior_rate, self.n, self.ybar)
        return {"ybar": future.thinned_poisson(key, *known, jnp.ones_like(n), n - self.n)}

    def point(self, context: Context) -> Outcome:
        mean, term = thinned_poisson(self.prior_shape, self.prior_rate, self.n, self.ybar, jnp.ones_like(self.n))
        return self.result(Dense(1), _CAPTIONS, mean, mean + term, mean, term), True
