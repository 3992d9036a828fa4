"""Any Gaussian posterior, given as a covariance."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp

from jppv._base.labels import in_order
from jppv._base.names import distinct_names
from jppv._protocol.domains import REAL
from jppv._result import Halved, Layout
from jppv.extend import Captions, Context, Dense, Input, Model, Outcome, input_field
from jppv_kernels.arrays import matmul
from jppv_kernels.gaussian_block import from_covariance
from jppv_kernels.gaussian_scalar import scalar_terms
from jppv_kernels.semidefinite import is_covariance
from ._blocks import (
    ILL_CONDITIONED,
    MOST_ROUNDING,
    block_sizes,
    check_covariance,
    check_square,
    labelled_order,
    require_room,
    slack,
)


class Gaussian(Model):
    """Variables and Y that are jointly Gaussian given the data, with `covariance` ordered as (V_1, ..., V_K, Y).

    T(i | S) = Cov(Y, V_i | S) Var(V_i | S)^+ Cov(V_i, Y | S). The covariance may be singular: a variable that others
    determine explains nothing more. `sizes` gives the length of each variable, and `mean` is Y's. K is at most 20.

    >>> import jppv
    >>> d = jppv.decompose(Gaussian([[1, 1, 1], [1, 1, 1], [1, 1, 3]], ("a", "copy")))
    >>> print(d.expansion().terms, d.residual)
    [1. 0.] 2.0
    """

    covariance: Input = input_field(None, 2, kw_only=False)
    variables: tuple[str, ...] = eqx.field(static=True)  # type: ignore[misc]
    sizes: Any = eqx.field(static=True, default=None)
    mean: Input = input_field(REAL, kw_only=False, default=0)
    slack: float = eqx.field(static=True, default=0.0, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        self.variables = distinct_names("variables", self.variables)
        self.sizes, self.slack = block_sizes(self.variables, self.sizes), max(self.slack, slack(self.covariance))
        order = labelled_order(self.variables, self.sizes, {"covariance": self.covariance})
        self.covariance = in_order("covariance", self.covariance, (-1, -2), order[0], "its columns")
        super().__post_init__()

    def conditions(self) -> None:
        length = sum(self.sizes)
        check_square("covariance", self.covariance, length + 1, f"{length} for the variables, then one for Y")
        REAL.require("covariance", self.covariance)  # under a transform, `is_covariance` sees to this
        check_covariance(self.covariance, self.slack)
        if length > len(self.sizes):
            require_room(self.sizes)

    def explain_failure(self) -> str:
        return ILL_CONDITIONED

    def point(self, context: Context) -> Outcome:
        k, allowed = len(self.variables), max(self.slack, slack(self.covariance))
        measures = dict[str, Any]()
        if len(self.covariance) == k + 1:
            layout: Layout = Halved(k)
            valid, total, residual, terms = scalar_terms(self.covariance, allowed, MOST_ROUNDING)
        else:
            layout, valid = Dense(k), is_covariance(self.covariance, allowed)
            covariance = (self.covariance + self.covariance.T) / 2
            total, cross = covariance[-1, -1], covariance[:-1, -1]
            loading, terms, measures["error"] = from_covariance(
                covariance[:-1, :-1], self.sizes, allowed**2, lambda _, white: matmul(white, cross)
            )
            valid &= measures["error"] <= MOST_ROUNDING
            residual = jnp.maximum(total - jnp.sum(loading**2), 0)
        captions = Captions.plain(self.variables)
        values = (self.mean, total, residual, *terms)
        return self.result(layout, captions, *values, method="Gaussian algebra", **measures), valid
