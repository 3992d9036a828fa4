"""Any one-parameter exponential family with its conjugate prior."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv_kernels.closures import hoisted
from jppv_kernels.exponential_family import exponential_family

from .._decomposition import Decomposition
from .._domains import NON_NEGATIVE, REAL
from .._layout import Dense
from .._model import Context, Input, given
from .._results import Evidence, Story
from ._summaries import Summarised

_STORY = Story.of(("theta", "not knowing the natural parameter"), residual="noise in a new observation")


def _bounds(support: Any) -> tuple[float, float]:
    """A support as two numbers, from a pair in which None is no bound, or from a NumPyro constraint."""
    if support is None or hasattr(support, "is_discrete"):
        support = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
    try:
        low, high = (float(sign * np.inf if end is None else end) for sign, end in zip((-1, 1), support, strict=True))
    except (TypeError, ValueError):
        low = high = 0
    if not low < high:
        raise ValueError(f"`support` must be a pair (low, high) with low < high, such as (-inf, 0); got {support!r}.")
    return low, high


class ExponentialFamily(Summarised):
    """Y has density proportional to exp(theta Y - phi(theta)), for a JAX function phi = `log_partition`.

    The prior on theta, over `support`, is proportional to exp(prior_sum theta - prior_count phi(theta)), and n
    observations of Y have mean ybar. T(theta) = Var phi'(theta) and the residual is E phi''(theta), both by adaptive
    quadrature.

    >>> import jax.numpy as jnp, jppv
    >>> poisson = ExponentialFamily(log_partition=jnp.exp, prior_sum=1, prior_count=1, n=3, ybar=5)
    >>> print(jppv.decompose(poisson).term("theta").round(8))
    1.0
    """

    variables: ClassVar[tuple[str, ...]] = ("theta",)
    log_partition: Callable[[Array], Array] = eqx.field(static=True, kw_only=True)
    prior_sum: Input = given(REAL)
    prior_count: Input = given(NON_NEGATIVE)
    n: Input = given(NON_NEGATIVE)
    ybar: Input = given(REAL)
    support: Any = eqx.field(static=True, kw_only=True, default=(-np.inf, np.inf))

    def __post_init__(self) -> None:
        if not callable(self.log_partition):
            raise ValueError(f"`log_partition` must be a JAX function of theta; got {self.log_partition!r:.80}.")
        self.support = _bounds(self.support)
        super().__post_init__()

    def explain_failure(self) -> str:
        return (
            "The posterior of theta cannot be normalised. (prior_sum + n ybar) / (prior_count + n) must lie strictly "
            "inside the range of Y's mean, and `log_partition` must be convex and finite throughout `support`."
        )

    def point(self, context: Context) -> tuple[Decomposition, Any]:
        # The function may close over traced values, which the kernel must see in order to differentiate.
        try:
            phi = hoisted(lambda theta: self.log_partition(theta), jnp.zeros_like(self.n))
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise ValueError("`log_partition` must be written with jax.numpy, not with numpy, math or `if`.") from error
        found = exponential_family(phi, self.prior_sum + self.n * self.ybar, self.prior_count + self.n, self.support)
        values = (found.mean, found.extras[0] + found.variance, found.extras[0], found.variance)
        d = self.result(Dense(1), _STORY, *values, method="adaptive quadrature", error=found.error)
        if context.evidence:
            prior = exponential_family(phi, self.prior_sum, self.prior_count, self.support)
            log = jnp.where(prior.converged, found.log_mass - prior.log_mass, -jnp.inf)
            d = dataclasses.replace(d, evidence=Evidence(log, self.log_partition, (self.n, self.ybar)))
        return d, found.converged
