"""The terms of every order, and their summaries."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import wraps
from itertools import accumulate, pairwise
from math import factorial, prod
from statistics import NormalDist
from types import ModuleType
from typing import Any, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jppv._base.labels import Labels
from jppv._base.limits import TooLargeError, require_listable, require_memory
from jppv._base.names import Names, as_names, as_steps, position, positions
from jppv._base.precision import computing_in, in_transform, is_traced
from .layout import ZERO, Layout, edges
from .values import Captions, Evidence, Expansion, Interval, Orderings, Range, Term, Values

MAX_ORDERED = 10  # variables, for `orderings`


def _precise[Member: Callable[..., Any]](member: Member) -> Member:
    """Keep float64 device arrays float64, which JAX would round at their next operation in its default mode."""

    @wraps(member)
    def wrapped(d: "Terms", *args: Any, **kwargs: Any) -> Any:
        if isinstance(d.total, jax.Array) and d.total.dtype == np.float64 and not in_transform():
            with computing_in(d.total.dtype):
                return member(d, *args, **kwargs)
        return member(d, *args, **kwargs)

    return cast(Member, wrapped)


class Terms(eqx.Module):
    """A `Decomposition`'s numbers, and all that is computed from them. Its text and table forms are built on this."""

    variables: tuple[str, ...] = eqx.field(static=True)
    mean: Values
    total: Values
    residual: Values
    parts: tuple[Values, ...]  # joined along their last axis, the columns of `layout`
    layout: Layout = eqx.field(static=True)
    captions: Captions = eqx.field(static=True)
    method: str = eqx.field(static=True)
    measures: dict[str, Values] = eqx.field(default_factory=dict)
    evidence: Evidence | None = None  # only while a model average is being formed
    labels: Labels = eqx.field(static=True, default=Labels())
    # Of an estimate: independent ways in which it may be off, shaped (..., ways, 3 + columns). Each row moves the mean,
    # the total, the residual and the columns together, and the root of the rows' summed squares is the standard error.
    deviations: Values | None = None

    __getattribute__ = object.__getattribute__  # as in `Model`

    @property
    def diagnostics(self) -> dict[str, Any]:
        """How the result was got: its `method`, and what that method measured of its own error."""
        return {"method": self.method, **self.measures}

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the batch axes."""
        return self.labels.fit(np.shape(self.total)).dims

    @property
    def coords(self) -> dict[str, np.ndarray]:
        """The coordinates along the batch axes."""
        return {name: values for name, (_, values) in self.labels.fit(np.shape(self.total)).coords.items()}

    @_precise
    def term(self, name: str, given: Names = ()) -> Values:
        """T(`name` | `given`)."""
        *known, variable = positions(self.variables, (*as_names(given), name))
        return self._edge(variable, sum(1 << i for i in known))

    @_precise
    def share(self, name: str, given: Names = ()) -> Values:
        """T(`name` | `given`) over the total; 0 where the total is."""
        with np.errstate(invalid="ignore"):
            return self.term(name, given) / self._xp.where(self.total == 0, 1, self.total)

    @_precise
    def explained(self, variables: Names | None = None) -> Values:
        """v(S) = Var E[Y | V_S], the variance that knowing these variables would remove. By default, all of them."""
        return self._steps([self.captions.order if variables is None else variables])[0][0]

    @_precise
    def expansion(self, order: str | Iterable[Names] | None = None) -> Expansion:
        """The terms of one order, outermost first; by default the model's own.

        A tuple within `order` is a block, taken in one step. Variables left out are latent and add to the residual.
        """
        steps = as_steps(self.captions.order if order is None else order)
        terms, latent = self._steps(steps)
        return Expansion(steps, self._xp.stack([*terms, latent], axis=-1)[..., :-1], self.residual + latent)

    @_precise
    def orderings(self) -> Orderings:
        """The terms of all K! orders, as `itertools.permutations(variables)` lists them."""
        k = len(self.variables)
        mend = "Use shapley() and term_range() for a summary, or expansion(order) for one order."
        if k > MAX_ORDERED:
            raise TooLargeError(f"{k} variables have {factorial(k):,} orderings; the limit is {MAX_ORDERED}. {mend}")
        require_memory((prod(np.shape(self.total)) + 2) * factorial(k) * k * 8, "orderings()", mend)
        orders = np.zeros((1, 0), np.int32)
        for size in range(1, k + 1):
            first = np.repeat(np.arange(size, dtype=np.int32), len(orders))[:, None]
            orders = np.tile(orders, (size, 1))
            orders = np.hstack([first, orders + (orders >= first)])
        given = np.cumsum(1 << orders, axis=1, dtype=np.int32) - (1 << orders)
        return Orderings(self.variables, self.take(self.layout.column(orders, given)), self.residual)

    @_precise
    def shapley(self) -> Values:
        """Each variable's mean term over all orders, shaped (..., K). These sum to `explained()`."""
        columns, shares = self.layout.by_variable(self._xp)
        terms = self.take(columns)
        shares = self._xp.asarray(shares, terms.dtype).reshape((1,) * (terms.ndim - 2) + shares.shape)
        return (self._xp.where(shares > 0, terms, 0) * shares).sum(axis=-1)

    @_precise
    def term_range(self) -> Range:
        """Each variable's least and greatest term over all orders."""
        terms = self.take(self.layout.by_variable(self._xp)[0])
        return Range(terms.min(axis=-1), terms.max(axis=-1))

    @_precise
    def interval(self, level: float = 0.95, order: str | Iterable[Names] | None = None) -> Interval:
        """The normal-theory prediction interval, with the width that each term of `order` accounts for."""
        if not 0 < level < 1:
            raise ValueError(f"`level` must lie strictly between 0 and 1, such as 0.95; got {level}.")
        xp, z, expansion = self._xp, NormalDist().inv_cdf((1 + level) / 2), self.expansion(order)
        parts = xp.concatenate([expansion.terms, expansion.residual[..., None]], axis=-1)
        left = xp.cumsum(parts[..., ::-1], axis=-1)[..., ::-1]
        sd = xp.where(left == 0, 0, xp.sqrt(xp.where(left == 0, 1, left)))
        both = sd[..., :-1] + sd[..., 1:]
        with np.errstate(invalid="ignore"):
            lost = expansion.terms / xp.where(both == 0, 1, both)  # sqrt(a + t) - sqrt(a), without cancelling
        lost = xp.where(xp.isinf(expansion.terms), xp.inf, lost)
        half = z * sd[..., 0]
        lower, upper = self.mean - half, self.mean + half
        return Interval(level, expansion.order, lower, upper, 2 * half, 2 * z * lost, 2 * z * sd[..., -1])

    @_precise
    def negligible(self, share: float) -> tuple[Term, ...]:
        """The terms that are surely below this share of the total, at every point of a batch.

        An estimated share must be below it by two standard errors.
        """
        if not 0 < share <= 1:
            raise ValueError(f"`share` is a fraction of the total in (0, 1], such as 0.01; got {share}.")
        if is_traced(self.total):
            raise ValueError("negligible() lists names, so it cannot be traced. Compare share(name, given) instead.")
        k = len(self.variables)
        require_listable(k, "Use term_range() instead.")
        variable, given = (x.ravel() for x in np.broadcast_arrays(*edges(k)))
        columns = self.layout.column(variable, given)
        terms, total = np.asarray(self.take(columns)), np.asarray(self.total)[..., None]
        error = np.asarray(self.measures["error"] * self.explained()) if "error" in self.measures else np.zeros(())
        error = error[..., None] + 2 * np.asarray(self.stderr(lambda d: d.take(columns) - share * d.total[..., None]))
        certain = (terms == 0) & (np.asarray(self.stderr(lambda d: d.take(columns))) == 0)
        below = certain | (terms + error < share * total)
        small = ((variable[e], given[e]) for e in np.flatnonzero(below.reshape(-1, len(given)).all(axis=0)))
        names = self.variables
        return tuple(Term(names[i], tuple(v for j, v in enumerate(names) if mask >> j & 1)) for i, mask in small)

    @_precise
    def stderr(self, fn: Callable[[Self], Any]) -> Any:
        """The Monte Carlo standard error of `fn(self)`, which may be any pytree. Zero from exact engines."""
        return self.stderr_of(lambda way: fn(self if way is None else self.moved(way)))

    def stderr_of(self, fn: Callable[[Any], Any]) -> Any:
        """The same for a function of the number of a deviation, which is None for the value itself."""
        xp, value = self._xp, fn(None)
        if self.deviations is None:
            return jax.tree.map(lambda x: xp.zeros_like(x)[()], value)
        ways = range(self.deviations.shape[-2])
        if is_traced(self.deviations):
            moved = jax.vmap(fn)(jnp.array(ways))
        else:
            moved = jax.tree.map(lambda *values: xp.stack(values), *map(fn, ways))
        return jax.tree.map(lambda x, others: xp.sqrt(((others - xp.asarray(x)[None]) ** 2).sum(0))[()], value, moved)

    def moved(self, way: Any) -> Self:
        """An estimate, moved by one of its deviations."""
        assert self.deviations is not None
        step = self.deviations[..., way, :]
        parts = (part + step[..., 3 + start : 3 + end] for part, (start, end) in zip(self.parts, self.spans()))
        mean, total, residual = (x + step[..., i] for i, x in enumerate((self.mean, self.total, self.residual)))
        return dataclasses.replace(self, mean=mean, total=total, residual=residual, parts=tuple(parts))

    def with_labels(self, labels: Labels) -> Self:
        """The same numbers under other labels."""
        return self if self.labels is labels else dataclasses.replace(self, labels=labels)

    def spans(self) -> list[tuple[int, int]]:
        """The columns that each of the parts holds."""
        return list(pairwise(accumulate((part.shape[-1] for part in self.parts), initial=0)))

    def take(self, columns: Any) -> Values:
        """These columns of the layout, after the batch axes."""
        xp = self._xp
        sparse = not isinstance(columns, np.ndarray) or columns.min(initial=0) == ZERO
        parts = (*self.parts, self._zero()[..., None]) if sparse else self.parts
        return (parts[0] if len(parts) == 1 else xp.concatenate(parts, axis=-1))[..., columns]

    @property
    def _xp(self) -> ModuleType:
        return jnp if isinstance(self.total, jax.Array) else np

    def _zero(self) -> Values:
        # Where the inputs were invalid, not even a proven zero may look like an answer.
        return self._xp.where(self._xp.isnan(self.total), self.total, 0)

    def _edge(self, variable: int, given: int) -> Values:
        column = int(self.layout.column(variable, given))
        if column != ZERO:
            for part in self.parts:
                if column < part.shape[-1]:
                    return part[..., column][()]
                column -= part.shape[-1]
        return self._zero()[()]

    def _steps(self, steps: Iterable[Names]) -> tuple[list[Values], Values]:
        """The term of each step along a path through the lattice, and that of the variables it leaves out."""
        blocks = [as_names(step) for step in steps]
        used = positions(self.variables, [name for block in blocks for name in block])
        latent = tuple(name for name in self.captions.order if position(self.variables, name) not in used)
        given, terms = 0, []
        for block in (*blocks, latent):
            found = []
            for variable in positions(self.variables, block):
                found.append(self._edge(variable, given))
                given |= 1 << variable
            terms.append(sum(found[1:], found[0]) if found else self._zero()[()])
        return terms[:-1], terms[-1]
