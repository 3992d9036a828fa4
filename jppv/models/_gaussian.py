"""Any Gaussian posterior, given as a covariance."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp

from jppv_kernels.gaussian_block import bases, block_terms, whitener
from jppv_kernels.gaussian_scalar import scalar_terms, tail_length
from jppv_kernels.semidefinite import is_covariance
from jppv_kernels.whiten import matmul

from .._decomposition import Decomposition
from .._domains import REAL
from .._layout import Dense
from .._model import Context, Input, Model, given
from .._names import distinct_names
from .._results import Story
from ._blocks import block_sizes, check_covariance, check_square, require_room, slack


class Gaussian(Model):
    """Variables and Y that are jointly Gaussian given the data, with `covariance` ordered as (V_1, ..., V_K, Y).

    T(i | S) = Cov(Y, V_i | S) Var(V_i | S)^+ Cov(V_i, Y | S). The covariance may be singular: a variable that others
    determine explains nothing more. `sizes` gives the length of each variable, and `mean` is Y's. K is at most 20.

    >>> import jppv
    >>> d = jppv.decompose(Gaussian([[1, 1, 1], [1, 1, 1], [1, 1, 3]], ("a", "copy")))
    >>> print(d.expansion().terms, d.residual)
    [1. 0.] 2.0
    """

    covariance: Input = given(None, 2, kw_only=False)
    variables: tuple[str, ...] = eqx.field(static=True)
    sizes: Any = eqx.field(static=True, default=None)
    mean: Input = given(REAL, kw_only=False, default=0)
    slack: float = eqx.field(static=True, init=False, repr=False)

    def __post_init__(self) -> None:
        self.variables = distinct_names("variables", self.variables)
        self.sizes, self.slack = block_sizes(self.variables, self.sizes), slack(self.covariance)
        super().__post_init__()

    def check(self) -> None:
        length = sum(self.sizes)
        check_square("covariance", self.covariance, length + 1, f"{length} for the variables, then one for Y")
        REAL.require("covariance", self.covariance)  # under a transform, `is_covariance` sees to this
        check_covariance(self.covariance, self.slack)
        if length > len(self.sizes):
            require_room(self.sizes)

    def point(self, context: Context) -> tuple[Decomposition, Any]:
        k, covariance = len(self.variables), (self.covariance + self.covariance.T) / 2
        if len(covariance) == k + 1:
            layout, terms = Dense(k, tail_length(k)), scalar_terms(covariance)
        else:
            white = whitener(covariance[:-1, :-1])
            found = bases(matmul(covariance[:-1, :-1], white.T), self.sizes)
            layout, terms = Dense(k), block_terms(found, matmul(white, covariance[:-1, -1]))
        total = covariance[-1, -1]
        d = self.result(layout, Story.plain(self.variables), self.mean, total, total, *terms, method="Gaussian algebra")
        left = total - d.explained()
        d = dataclasses.replace(d, residual=jnp.where(left < 0, 0, left))
        return d, is_covariance(self.covariance, max(self.slack, slack(covariance)))
