"""A normal mean with known noise."""

from jppv._protocol.domains import NON_NEGATIVE, POSITIVE, REAL, SPREAD
from jppv.extend import Captions, Context, Dense, Input, Outcome, input_field
from jppv_kernels.normal_hierarchy import normal_hierarchy
from ._summaries import KnownNoise

_CAPTIONS = Captions.of(("mu", "not knowing the mean"), residual="noise in a new observation")


class Normal(KnownNoise):
    """Y ~ N(mu, noise_sd^2) with mu ~ N(prior_mean, prior_sd^2), after n observations with mean ybar.

    T(mu) = 1 / (n / noise_sd^2 + 1 / prior_sd^2), and the residual is noise_sd^2.

    >>> import jppv
    >>> print(jppv.decompose(Normal.from_data([0.5, 1.5, 1.0], prior_mean=0, prior_sd=1, noise_sd=1)).term("mu"))
    0.25
    """

    variables = ("mu",)
    prior_mean: Input = input_field(REAL)
    prior_sd: Input = input_field(SPREAD)
    noise_sd: Input = input_field(POSITIVE)
    n: Input = input_field(NON_NEGATIVE)
    ybar: Input = input_field(REAL)
    yvar: Input | None = input_field(NON_NEGATIVE, default=None)  # only the evidence depends on it

    def _prior_variance(self) -> Input:
        return self.prior_sd**2

    def point(self, context: Context) -> Outcome:
        *whole, terms = normal_hierarchy([self.prior_sd], self.prior_mean, self.noise_sd, self.n, self.ybar)
        return self.result(Dense(1), _CAPTIONS, *whole, *terms), True
