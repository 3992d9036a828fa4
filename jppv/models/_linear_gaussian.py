"""Linear predictions from one Gaussian posterior over weights."""

from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jppv._base.labels import by_rows, in_order
from jppv._base.names import distinct_names
from jppv._protocol.domains import NON_NEGATIVE, REAL
from jppv.extend import Captions, Context, Dense, Input, Model, Outcome, input_field
from jppv_kernels.arrays import matmul
from jppv_kernels.gaussian_block import bases, block_terms, from_covariance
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


class LinearGaussian(Model):
    """Y = features . weights + N(0, noise_sd^2), for weights with posterior mean `mean` and covariance `covariance`.

    The variables are consecutive blocks of the weights, with lengths `sizes`. In place of the covariance, `scale_tril`
    may give a factor L of it, with covariance L L'. Each row of `features` is one prediction, and the posterior is
    factorised once for all of them. Labelled inputs are matched by their labels.

    >>> import jppv
    >>> model = LinearGaussian(
    ...     features=[[1, 0], [1, 2]], covariance=[[1, 0], [0, 4]], noise_sd=1, variables=("intercept", "slope")
    ... )
    >>> print(jppv.decompose(model).term("slope"))
    [ 0. 16.]
    """

    noise: ClassVar[str] = "noise_sd"
    features: Input = input_field(REAL, 1, kw_only=False)
    covariance: Input | None = input_field(REAL, 2, kw_only=False, default=None)
    noise_sd: Input = input_field(NON_NEGATIVE, kw_only=False, default=0)
    variables: tuple[str, ...] = eqx.field(static=True, default=())
    sizes: Any = eqx.field(static=True, default=None)
    mean: Input = input_field(REAL, 1, kw_only=False, default=0)
    scale_tril: Input | None = input_field(REAL, 2, default=None)
    slack: float = eqx.field(static=True, default=0.0, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        self.variables = distinct_names("variables", self.variables)
        self.sizes, self.slack = block_sizes(self.variables, self.sizes), max(self.slack, slack(self.covariance))
        # A factor's rows are the weights. Its columns stand for nothing.
        given: Any = self.scale_tril
        factor = given.T if hasattr(self.scale_tril, "columns") else None
        labelled = {"covariance": self.covariance, "scale_tril": factor, "features": self.features, "mean": self.mean}
        order = labelled_order(self.variables, self.sizes, labelled)
        for name, axes in {"covariance": (-1, -2), "scale_tril": (-2,), "features": (-1,), "mean": (-1,)}.items():
            setattr(self, name, in_order(name, getattr(self, name), axes, *order))
        self.scale_tril = self.scale_tril if factor is None else np.asarray(self.scale_tril)
        self.features = by_rows(self.features)
        super().__post_init__()

    def conditions(self) -> None:
        if (self.covariance is None) == (self.scale_tril is None):
            raise ValueError("Give exactly one of `covariance` and `scale_tril`.")
        length = sum(self.sizes)
        if self.features.shape[-1:] != (length,):
            raise ValueError(
                f"`features` has shape {self.features.shape}, but `sizes` adds up to {length} weights. "
                "Give the length of each variable in `sizes`."
            )
        if self.mean.shape[-1:] not in ((), (length,)):
            raise ValueError(f"`mean` is that of the {length} weights; got shape {self.mean.shape}.")
        if self.covariance is None:
            check_square("scale_tril", self.scale_tril, length, "one for each weight")
        else:
            check_square("covariance", self.covariance, length, "one for each weight")
            check_covariance(self.covariance, self.slack)
        require_room(self.sizes)

    def explain_failure(self) -> str:
        return ILL_CONDITIONED

    def point(self, context: Context) -> Outcome:
        valid: Any = True
        if self.covariance is None:
            factor: Any = self.scale_tril
            # A triangle with a full diagonal has no rank to guess, so no direction is lost however narrow it is.
            definite = jnp.all(jnp.diagonal(factor) != 0) & jnp.all(jnp.triu(factor, 1) == 0)
            found = jax.lax.cond(
                definite, *(partial(bases, sizes=self.sizes, definite=x) for x in (True, False)), factor
            )
            terms, error = block_terms(found, loading := matmul(self.features, factor)), jnp.zeros((), factor.dtype)
        else:
            covariance, allowed = (self.covariance + self.covariance.T) / 2, max(self.slack, slack(self.covariance))
            loading, terms, error = from_covariance(
                covariance, self.sizes, allowed**2, lambda factor, _: matmul(self.features, factor)
            )
            valid = is_covariance(self.covariance, allowed) & (error <= MOST_ROUNDING)
        mean = matmul(self.features, jnp.broadcast_to(self.mean, self.features.shape))
        values = (mean, jnp.sum(loading**2), jnp.zeros_like(self.noise_sd), *terms)
        captions = Captions.plain(self.variables)
        return self.result(Dense(len(self.sizes)), captions, *values, method="Gaussian algebra", error=error), valid
