"""A chance of success with a beta prior."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv._base.precision import is_traced
from jppv._protocol.domains import FRACTION, NON_NEGATIVE, POSITIVE
from jppv.extend import Captions, Context, Dense, Evidence, Input, Model, Outcome, input_field
from jppv_kernels import evidence, future
from jppv_kernels.beta_binomial import beta_binomial
from ._summaries import like, observations

_CAPTIONS = Captions.of(("p", "not knowing the chance of success"), residual="binomial noise in the new trials")


class BetaBinomial(Model):
    """Y ~ Binomial(trials, p) with p ~ Beta(alpha, beta), after n trials of which the fraction ybar succeeded.

    T(p) = trials^2 Var p, and the residual is trials E[p (1 - p)].

    >>> import jppv
    >>> print(jppv.decompose(BetaBinomial.from_data([1], alpha=1, beta=2, trials=10)).term("p"))
    5.0
    """

    variables = ("p",)
    alpha: Input = input_field(POSITIVE)
    beta: Input = input_field(POSITIVE)
    n: Input = input_field(NON_NEGATIVE)
    ybar: Input = input_field(FRACTION)
    trials: Input = input_field(NON_NEGATIVE, default=1)

    @classmethod
    def from_data(cls, y: Input, size: Input = 1, **inputs: Any) -> Self:
        """The model for counts of successes along the last axis of `y`, each out of `size` trials."""
        successes, size = observations("y", y, NON_NEGATIVE), observations("size", size, NON_NEGATIVE)
        xp = jnp if is_traced(successes) or is_traced(size) else np
        successes, size = xp.broadcast_arrays(successes, size)
        if xp is np and (successes > size).any():
            raise ValueError("`y` holds more successes than `size` has trials. Pass the trials behind each as `size`.")
        n = size.sum(axis=-1)
        ybar = xp.where(successes > size, xp.nan, successes).sum(axis=-1) / xp.where(n == 0, 1, n)
        return cls(n=like(y, n), ybar=like(y, ybar), **inputs)

    def evidence(self) -> Evidence:
        return Evidence(evidence.binomial_sum(self.alpha, self.beta, self.n, self.ybar), "trials", (self.n, self.ybar))

    def future_data(self, key: Array, n: Array) -> dict[str, Array]:
        keys, more = jax.random.split(key), n - self.n
        p = jax.random.beta(keys[0], self.alpha + self.n * self.ybar, self.beta + self.n * (1 - self.ybar))
        successes = jax.random.binomial(keys[1], jnp.floor(more), p, dtype=p.dtype) + more % 1 * p
        return {"ybar": jnp.minimum(future.pooled(self.n, self.ybar, more, successes), 1)}

    def point(self, context: Context) -> Outcome:
        values = beta_binomial(self.alpha, self.beta, self.n, self.ybar, self.trials)
        return self.result(Dense(1), _CAPTIONS, *values), True
