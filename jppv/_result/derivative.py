"""What `sensitivity` returns."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jppv._base.names import Names
from .decomposition import Decomposition
from .describe import describe_derivatives
from .report import Section, as_html, as_text
from .values import Expansion, Values


def elasticity(derivative: Values, value: Values, at: Values, rank: int) -> Values:
    """`derivative * at / value`, and 0 where the derivative is. The input's own `rank` axes come last in it."""
    xp = derivative.__array_namespace__()
    own, batch = at.shape[at.ndim - rank :], at.shape[: at.ndim - rank]
    if batch and derivative.shape[: len(batch)] != batch:
        return xp.full_like(derivative, np.nan)  # a sum over the batch has no one value of the input
    at = at.reshape(batch + (1,) * (derivative.ndim - at.ndim) + own)
    with np.errstate(invalid="ignore", divide="ignore"):
        return xp.where(derivative == 0, 0, derivative * at / value.reshape(value.shape + (1,) * rank))[()]


class Derivative(eqx.Module):
    """The derivatives of a `Decomposition`'s members in one input. A vector input's axes come last."""

    value: Decomposition
    tangent: Decomposition  # with the input's axes at the end of its batch
    at: Values  # the input, over the batch
    relative: bool = eqx.field(static=True, default=False)

    @property
    def elasticity(self) -> "Derivative":
        """The same members as elasticities: the relative change in each for a relative change in the input."""
        return dataclasses.replace(self, relative=True)

    @property
    def mean(self) -> Values:
        """Of the predictive mean."""
        return self._linear(lambda d: d.mean)

    @property
    def total(self) -> Values:
        """Of the predictive variance."""
        return self._linear(lambda d: d.total)

    @property
    def residual(self) -> Values:
        """Of T_0."""
        return self._linear(lambda d: d.residual)

    def term(self, name: str, given: Names = ()) -> Values:
        """Of T(`name` | `given`)."""
        return self._linear(lambda d: d.term(name, given))

    def explained(self, variables: Names | None = None) -> Values:
        """Of v(S)."""
        return self._linear(lambda d: d.explained(variables))

    def shapley(self) -> Values:
        """Of the Shapley effects."""
        return self._linear(Decomposition.shapley)

    def share(self, name: str, given: Names = ()) -> Values:
        """Of T(`name` | `given`) over the total."""
        share, total = (x[(..., *(None,) * self._rank)] for x in (self.value.share(name, given), self.value.total))
        change = self.tangent.term(name, given) - share * self.tangent.total
        return self.shown(change / (total + (total == 0).astype(total.dtype)), self.value.share(name, given))

    def expansion(self, order: str | Iterable[Names] | None = None) -> Expansion:
        """Of one order's terms."""
        value, tangent = self.value.expansion(order), self.tangent.expansion(order)
        return jax.tree.map(self.shown, tangent, value)

    def stderr(self, fn: Callable[["Derivative"], Any]) -> Any:
        """The Monte Carlo standard error of `fn(self)`. Zero from exact engines."""
        return self.value.stderr_of(lambda way: fn(self if way is None else self._moved(way)))

    def _moved(self, way: Any) -> "Derivative":
        return dataclasses.replace(self, value=self.value.moved(way), tangent=self.tangent.moved(way))

    @property
    def _rank(self) -> int:
        return self.tangent.total.ndim - self.value.total.ndim

    def _linear(self, member: Callable[[Decomposition], Values]) -> Values:
        return self.shown(member(self.tangent), member(self.value))

    def shown(self, tangent: Values, value: Values) -> Values:
        """A member of `tangent`, with the input's axes last and if need be relative to the same member of `value`."""
        start, end = self.value.total.ndim, self.tangent.total.ndim
        tangent = tangent.transpose((*range(start), *range(end, tangent.ndim), *range(start, end)))
        return elasticity(tangent, value, self.at, self._rank) if self.relative else tangent[()]


@jax.tree_util.register_pytree_node_class
class Sensitivities(dict[str, Any]):
    """Each input's derivative by its name, in the order asked for.

    `value` is what was differentiated, and `elasticity` maps the same names to elasticities. With `of`, `stderr` maps
    them to standard errors; without it, each entry is a `Derivative`, which has a method for those.
    """

    def __init__(
        self, derivatives: dict[str, Any], value: Any, elasticity: dict[str, Any], stderr: dict[str, Any] | None
    ) -> None:
        super().__init__(derivatives)
        self.value, self.elasticity, self.stderr = value, elasticity, stderr

    def tree_flatten(self) -> tuple[Any, Any]:
        """For JAX, which would otherwise sort the names."""
        return (list(self.values()), self.value, self.elasticity, self.stderr), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], children: Any) -> "Sensitivities":
        """The inverse of `tree_flatten`."""
        return cls(dict(zip(names, children[0])), *children[1:])

    def __repr__(self) -> str:
        return as_text(report) if (report := self._report()) else super().__repr__()

    def _repr_html_(self) -> str | None:
        return as_html(report) if (report := self._report()) else None

    def _report(self) -> list[Section] | None:
        printable = isinstance(self.value, Decomposition) and isinstance(self.value.total, np.generic)
        return describe_derivatives(self) if printable else None
