"""Any one-parameter exponential family with its conjugate prior."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv._execute import staged
from jppv._protocol import substitute
from jppv._protocol.domains import NON_NEGATIVE, REAL
from jppv.extend import Captions, Context, Dense, Evidence, Input, Outcome, input_field
from jppv_kernels.exponential_family import exponential_family
from ._summaries import Summarised

_CAPTIONS = Captions.of(("theta", "not knowing the natural parameter"), residual="noise in a new observation")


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

    variables = ("theta",)
    log_partition: Callable[[Array], Array] = eqx.field(static=True, kw_only=True)
    prior_sum: Input = input_field(REAL)
    prior_count: Input = input_field(NON_NEGATIVE)
    n: Input = input_field(NON_NEGATIVE)
    ybar: Input = input_field(REAL)
    support: Any = eqx.field(static=True, kw_only=True, default=(-np.inf, np.inf))
    _staged: Any = eqx.field(kw_only=True, default=None, repr=False)  # `log_partition`, during a verb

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

    def pinned(self, dtype: np.dtype) -> Self:
        if self._staged is not None:
            return self
        try:
            phi = staged("log_partition", self.log_partition, jax.ShapeDtypeStruct((), dtype))
        except TypeError as error:
            raise ValueError(str(error)) from error
        return substitute(self, {}, log_partition=None, _staged=phi)

    def point(self, context: Context) -> Outcome:
        phi, evidence = self._staged, None
        found = exponential_family(phi, self.prior_sum + self.n * self.ybar, self.prior_count + self.n, self.support)
        values = (found.mean, found.extras[0] + found.variance, found.extras[0], found.variance)
        if context.evidence:
            prior = exponential_family(phi, self.prior_sum, self.prior_count, self.support)
            log = jnp.where(prior.converged, found.log_mass - prior.log_mass, -jnp.inf)
            evidence = Evidence(log, phi.func, (self.n, self.ybar, *jax.tree.leaves(phi)))
        method = "adaptive quadrature"
        d = self.result(Dense(1), _CAPTIONS, *values, method=method, evidence=evidence, error=found.error)
        return d, found.converged
