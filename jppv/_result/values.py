"""The small values that a `Decomposition` hands out."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Any, NamedTuple

import equinox as eqx

Values = Any  # a NumPy array outside JAX transforms, and a JAX array inside them
Step = str | tuple[str, ...]


@dataclass(frozen=True)
class Captions:
    """How a model reads its terms: its own order, and in plain words each of that order's terms and the residual."""

    order: tuple[str, ...]
    phrases: tuple[str, ...]
    residual: str

    @staticmethod
    def of(*steps: tuple[str, str], residual: str) -> "Captions":
        """From (variable, phrase) pairs, outermost first."""
        order, phrases = zip(*steps)
        return Captions(order, phrases, residual)

    @staticmethod
    def plain(order: tuple[str, ...], residual: str = "noise that remains with every variable known") -> "Captions":
        """For variables about which nothing is known but their names."""
        rest = (f"not knowing {name}, with those above known" for name in order[1:])
        return Captions(order, (f"not knowing {order[0]}", *rest), residual)


class Term(NamedTuple):
    """The name of T(`name` | `given`). `d.term(*term)` is its value, and `str(term)` its label in a Dataset."""

    name: str
    given: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name}|{','.join(self.given)}"


class Evidence(eqx.Module):
    """A log marginal likelihood. It can be compared with others of the same `kind`, for the same `data`."""

    log: Values
    kind: Hashable = eqx.field(static=True)
    data: tuple[Values, ...]
    deviations: Values | None = None  # of an estimate, as on a `Decomposition`


class Expansion(eqx.Module):
    """One order's terms, shaped (..., len(order)) with the outermost first. With `residual` they sum to the total."""

    order: tuple[Step, ...] = eqx.field(static=True)
    terms: Values
    residual: Values


class Orderings(eqx.Module):
    """Every order's terms, shaped (..., K!, K), and the residual that they share."""

    variables: tuple[str, ...] = eqx.field(static=True)
    terms: Values
    residual: Values

    @property
    def order(self) -> tuple[tuple[str, ...], ...]:
        """The K! orders, as `itertools.permutations` lists them."""
        return tuple(permutations(self.variables))


class Range(NamedTuple):
    """Each variable's least and greatest term over all orders, each shaped (..., K)."""

    least: Values
    greatest: Values


class Interval(eqx.Module):
    """A normal-theory prediction interval: the mean plus or minus z standard deviations. Unpacks to (lower, upper).

    `widths` holds the width that the interval would lose as each step of `order` became known in turn, and
    `residual_width` what would be left. Together they sum to `width`.
    """

    level: float = eqx.field(static=True)
    order: tuple[Step, ...] = eqx.field(static=True)
    lower: Values
    upper: Values
    width: Values
    widths: Values
    residual_width: Values
    method = "normal theory"

    def __iter__(self) -> Iterator[Values]:
        return iter((self.lower, self.upper))
