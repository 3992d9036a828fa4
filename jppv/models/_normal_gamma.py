"""A normal mean and precision with their conjugate prior."""

import jax
from jax import Array

from jppv._protocol.domains import NON_NEGATIVE, POSITIVE, REAL
from jppv._protocol.graph import DATA, Graph, Y, arrows
from jppv._result import Term
from jppv.extend import ZERO, Captions, Context, Evidence, Input, Listed, Outcome, input_field
from jppv_kernels import evidence, future
from jppv_kernels.normal_gamma import normal_gamma
from ._summaries import NORMAL_DATA, Summarised

_CAPTIONS = Captions.of(
    ("precision", "not knowing the noise's precision (it does not move the mean)"),
    ("mu", "not knowing the mean"),
    residual="noise in a new observation",
)
_LAYOUT = Listed(2, (0, 0, ZERO, ZERO))  # the posterior mean of mu is free of the precision


class NormalGamma(Summarised):
    """Y ~ N(mu, 1 / precision) under the conjugate prior, after n observations with mean ybar and variance yvar.

    precision ~ Gamma(prior_shape, prior_rate) and mu ~ N(prior_mean, 1 / (prior_count precision)); yvar divides by n.
    The residual is E[1 / precision], and T(mu) is that over prior_count + n. Both are infinite unless
    prior_shape + n / 2 > 1.

    >>> import jppv
    >>> model = NormalGamma.from_data([-1, 1], prior_mean=0, prior_count=2, prior_shape=1, prior_rate=1)
    >>> print(jppv.decompose(model).expansion().terms)
    [0.  0.5]
    """

    variables = ("mu", "precision")
    prior_mean: Input = input_field(REAL)
    prior_count: Input = input_field(POSITIVE)
    prior_shape: Input = input_field(POSITIVE)
    prior_rate: Input = input_field(POSITIVE)
    n: Input = input_field(NON_NEGATIVE)
    ybar: Input = input_field(REAL)
    yvar: Input = input_field(NON_NEGATIVE)

    def evidence(self) -> Evidence:
        data = (self.n, self.ybar, self.yvar)
        prior = (self.prior_mean, self.prior_count, self.prior_shape, self.prior_rate)
        return Evidence(evidence.normal_gamma(*prior, *data), NORMAL_DATA, data)

    def graph(self) -> Graph:
        fact = Term("precision"), "the conjugate prior makes mu's posterior mean the same at every precision"
        return Graph((("precision", "mu"), *arrows(self.variables, DATA, Y)), mean=("mu",), facts=(fact,))

    def future_data(self, key: Array, n: Array) -> dict[str, Array]:
        keys, pull = jax.random.split(key), self.prior_count * self.n / (self.prior_count + self.n)
        rate = self.prior_rate + (self.n * self.yvar + pull * (self.ybar - self.prior_mean) ** 2) / 2
        noise = rate / jax.random.gamma(keys[0], self.prior_shape + self.n / 2)
        prior = (self.prior_mean, noise / self.prior_count)
        return future.normal_with_spread(keys[1], prior, noise, self.n, self.ybar, self.yvar, n - self.n)

    def point(self, context: Context) -> Outcome:
        prior = (self.prior_mean, self.prior_count, self.prior_shape, self.prior_rate)
        return self.result(_LAYOUT, _CAPTIONS, *normal_gamma(*prior, self.n, self.ybar, self.yvar)), True
