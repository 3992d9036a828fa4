"""A normal mean with known noise."""

from typing import Any, ClassVar

from jax import Array

from jppv_kernels import future
from jppv_kernels.normal_hierarchy import normal_hierarchy

from .._decomposition import Decomposition
from .._domains import NON_NEGATIVE, POSITIVE, REAL, SPREAD
from .._layout import Dense
from .._model import Context, Input, given
from .._results import Evidence, Story
from ._summaries import Summarised, normal_evidence

_STORY = Story.of(("mu", "not knowing the mean"), residual="noise in a new observation")


class Normal(Summarised):
    """Y ~ N(mu, noise_sd^2) with mu ~ N(prior_mean, prior_sd^2), after n observations with mean ybar.

    T(mu) = 1 / (n / noise_sd^2 + 1 / prior_sd^2), and the residual is noise_sd^2.

    >>> import jppv
    >>> print(jppv.decompose(Normal.from_data([0.5, 1.5, 1.0], prior_mean=0, prior_sd=1, noise_sd=1)).term("mu"))
    0.25
    """

    variables: ClassVar[tuple[str, ...]] = ("mu",)
    prior_mean: Input = given(REAL)
    prior_sd: Input = given(SPREAD)
    noise_sd: Input = given(POSITIVE)
    n: Input = given(NON_NEGATIVE)
    ybar: Input = given(REAL)
    yvar: Input | None = given(NON_NEGATIVE, default=None)  # only the evidence depends on it

    def evidence(self) -> Evidence:
        return normal_evidence(self, self.prior_sd**2)

    def future_data(self, key: Array, n: Array) -> dict[str, Array]:
        prior = (self.prior_mean, self.prior_sd**2)
        return {"ybar": future.normal(key, prior, self.noise_sd**2, self.n, self.ybar, n - self.n)[0]}

    def point(self, context: Context) -> tuple[Decomposition, Any]:
        *whole, terms = normal_hierarchy([self.prior_sd], self.prior_mean, self.noise_sd, self.n, self.ybar)
        return self.result(Dense(1), _STORY, *whole, *terms), True
