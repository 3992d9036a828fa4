"""A Poisson rate with a gamma prior."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jppv_kernels import evidence, future
from jppv_kernels.poisson_gamma import thinned_poisson

from .._decomposition import Decomposition
from .._domains import NON_NEGATIVE, POSITIVE
from .._layout import Dense
from .._model import Context, Input, given
from .._results import Evidence, Story
from ._summaries import Summarised

_STORY = Story.of(("rate", "not knowing the rate"), residual="Poisson noise in a new count")


class PoissonGamma(Summarised):
    """Y ~ Poisson(rate) with rate ~ Gamma(prior_shape, prior_rate), after n counts with mean ybar.

    With a = prior_shape + n ybar and b = prior_rate + n, T(rate) = a / b^2 and the residual is a / b.

    >>> import jppv
    >>> print(jppv.decompose(PoissonGamma.from_data([2, 4, 1], prior_shape=1, prior_rate=1)).term("rate"))
    0.5
    """

    variables: ClassVar[tuple[str, ...]] = ("rate",)
    prior_shape: Input = given(POSITIVE)
    prior_rate: Input = given(POSITIVE)
    n: Input = given(NON_NEGATIVE)
    ybar: Input = given(NON_NEGATIVE)

    def evidence(self) -> Evidence:
        log = evidence.poisson_sum(self.prior_shape, self.prior_rate, self.n, self.n * self.ybar)
        return Evidence(log, "Poisson counts", (self.n, self.ybar))

    def future_data(self, key: Array, n: Array) -> dict[str, Array]:
        known = (self.prior_shape, self.prior_rate, self.n, self.ybar)
        return {"ybar": future.thinned_poisson(key, *known, jnp.ones_like(n), n - self.n)}

    def point(self, context: Context) -> tuple[Decomposition, Any]:
        mean, term = thinned_poisson(self.prior_shape, self.prior_rate, self.n, self.ybar, jnp.ones_like(self.n))
        return self.result(Dense(1), _STORY, mean, mean + term, mean, term), True
