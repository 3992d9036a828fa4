"""Poisson events, of which only some are seen."""

from jax import Array

from jppv._protocol.domains import FRACTION, NON_NEGATIVE, POSITIVE
from jppv._protocol.graph import DATA, Graph, Y
from jppv.extend import ZERO, Captions, Context, Evidence, Input, Listed, Outcome, input_field
from jppv_kernels import evidence, future
from jppv_kernels.poisson_gamma import thinned_poisson
from ._summaries import Summarised

_CAPTIONS = Captions.of(
    ("rate", "not knowing the rate of events"),
    ("count", "Poisson noise in the number of events"),
    residual="binomial noise in which events are seen",
)
_LAYOUT = Listed(2, (0, ZERO, 1, 2))  # the count fixes the predictive mean


class BinomialPoissonGamma(Summarised):
    """Y ~ Binomial(count, p), count ~ Poisson(rate), rate ~ Gamma(prior_shape, prior_rate).

    The n observations of Y have mean ybar, and each has a count of its own. With m the predictive mean,
    T(rate) = m p / (prior_rate + p n), T(count | rate) = m p, and the residual is m (1 - p).

    >>> import jppv
    >>> model = BinomialPoissonGamma.from_data([1, 2], p=0.5, prior_shape=1, prior_rate=1)
    >>> print(jppv.decompose(model).expansion().terms)
    [0.25 0.5 ]
    """

    variables = ("rate", "count")
    p: Input = input_field(FRACTION)
    prior_shape: Input = input_field(POSITIVE)
    prior_rate: Input = input_field(POSITIVE)
    n: Input = input_field(NON_NEGATIVE)
    ybar: Input = input_field(NON_NEGATIVE)

    def evidence(self) -> Evidence:
        log = evidence.poisson_sum(self.prior_shape, self.prior_rate, self.p * self.n, self.n * self.ybar)
        return Evidence(log, "Poisson counts", (self.n, self.ybar))

    def graph(self) -> Graph:
        return Graph((("rate", DATA), ("rate", "count"), ("count", Y)))

    def future_data(self, key: Array, n: Array) -> dict[str, Array]:
        known = (self.prior_shape, self.prior_rate, self.n, self.ybar)
        return {"ybar": future.thinned_poisson(key, *known, self.p, n - self.n)}

    def point(self, context: Context) -> Outcome:
        mean, rate = thinned_poisson(self.prior_shape, self.prior_rate, self.n, self.ybar, self.p)
        count = self.p * mean
        return self.result(_LAYOUT, _CAPTIONS, mean, mean + rate, (1 - self.p) * mean, rate, rate + count, count), True
