"""An average of models, arranged by one or more factors."""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import combinations
from operator import is_
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv._base.labels import Labels
from jppv._base.limits import TooLargeError
from jppv._base.names import distinct_names
from jppv._execute import evaluate, pinned
from jppv._protocol import Inputs, Varying, future_data, inputs_of, needs_fit, substitute, validate
from jppv._protocol.domains import NON_NEGATIVE
from jppv._protocol.graph import DATA, Graph, Y, arrows
from jppv._result import Decomposition, Term, edges
from jppv._verbs.decompose import decompose
from jppv.extend import ZERO, Captions, Conditions, Context, Dense, Input, Listed, Model, Outcome, input_field
from jppv_kernels.model_average import model_average
from jppv_kernels.pointwise import map_points, on_axes
from ._average_inputs import TABLES, AverageInputs, cells, joined, routes_to
from ._table import require_table

PARAMETERS = "parameters"
_MAX_FACTORS = 10


class ModelAverage(Model):
    """A mixture of models, weighted by their evidence and `prior`, or by the given `weights` (as from stacking).

    `models` is a grid with one level of nesting for each of `variables`: lists, or mappings from labels, with None or
    nothing in an empty cell. `prior` and `weights` are nested in the same way, or are arrays, which are
    read by their labels if they have any. The average adds the
    variable "parameters": everything that a member itself conditions on, which identifies that member.

    A member's input is named like "models.0.prior_sd" or "models.logit.small.n". An input's bare name, such as "n",
    stands for that input in every member that has it.

    >>> import jppv
    >>> data = dict(noise_sd=1, n=4, ybar=1, prior_sd=0.5)
    >>> members = [jppv.models.Normal(prior_mean=centre, **data) for centre in (0, 2)]
    >>> print(jppv.decompose(ModelAverage(members, "prior")).expansion().terms)
    [0.25  0.125]
    """

    _inputs: ClassVar[type[Inputs]] = AverageInputs
    models: Any = input_field(None, None, kw_only=False)
    variables: tuple[str, ...] = eqx.field(static=True)  # type: ignore[misc]
    prior: Input | None = input_field(NON_NEGATIVE, None, default=None)
    weights: Input | None = input_field(NON_NEGATIVE, None, default=None)
    # Worked out from `models`: each member's name and place, and the number of levels of each factor.
    cells: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True, kw_only=True, default=(), repr=False)
    levels: tuple[int, ...] = eqx.field(static=True, kw_only=True, default=(), repr=False)

    def __post_init__(self) -> None:
        self.variables = (*distinct_names("variables", self.variables), PARAMETERS)
        if PARAMETERS in self.factors:
            raise ValueError(f"`variables` names only the factors; {PARAMETERS!r} is added to them.")
        if len(self.factors) > _MAX_FACTORS:
            raise TooLargeError(f"An average has at most {_MAX_FACTORS} factors. Merge some into one.")
        entries = list(cells("models", self.models, len(self.factors)))
        members = {at: member for at, member in entries if member is not None}
        if not members or not all(isinstance(member, Model) for member in members.values()):
            raise ValueError("`models` must hold one or more jppv models, and nothing else but None for an empty cell.")
        # Empty cells count too, so that an array of weights lines up with the grid as it was written.
        labels = [list(dict.fromkeys(at[i] for at, _ in entries if i < len(at))) for i in range(len(self.factors))]
        self.models = {joined(at): member for at, member in members.items()}
        if len(self.models) < len(members):
            raise ValueError("Two cells of `models` have labels that read the same once joined by dots. Rename one.")
        places = (tuple(column.index(label) for column, label in zip(labels, at)) for at in members)
        self.cells, self.levels = tuple(zip(self.models, places)), tuple(map(len, labels))
        self.prior, self.weights = (inputs_of(self).convert(name, getattr(self, name)) for name in TABLES)
        self.labels = next((m.labels for m in members.values() if m.labels.dims), Labels())
        validate(self)

    @property
    def factors(self) -> tuple[str, ...]:
        """The variables by which the models are arranged."""
        return self.variables[:-1]

    def future_data(self, key: Array, n: Array) -> dict[str, Array]:
        keys, weighed = jax.random.split(key), self.weights is None
        members = [self.models[label] for label, _ in self.cells]
        logs = [evaluate(member, key, n.dtype, True)[0].evidence.log if weighed else 0 * n for member in members]  # type: ignore[union-attr]
        pick = jax.random.categorical(keys[0], jnp.stack(logs) + jnp.log(self._prior(n.dtype)))
        drawn = [future_data(member, keys[1], n) for member in members]
        if len({tuple(data) for data in drawn}) > 1:
            raise ValueError("The members summarise their data in different ways. Pass a function as `future`.")
        return jax.tree.map(lambda *each: jnp.stack(each)[pick], *drawn)

    def _prior(self, dtype: np.dtype) -> Array:
        """Each member's weight before any evidence."""
        table = self.prior if self.weights is None else self.weights
        return jnp.broadcast_to(jnp.asarray(1 if table is None else table, dtype), self.levels)[self._places()]

    def conditions(self) -> Conditions:
        require_table(self.levels)
        if self.prior is not None and self.weights is not None:
            raise ValueError("Give `prior`, to be updated by the evidence, or final `weights`, but not both.")
        for name in TABLES:
            if (table := getattr(self, name)) is None:
                continue
            if table.shape not in ((), self.levels):
                raise ValueError(f"`{name}` must have the shape of `models`, {self.levels}; got {table.shape}.")
            used = table[self._places()] if table.ndim else table
            yield used.sum() > 0, f"`{name}` must be positive for some model."

    def _places(self) -> tuple[np.ndarray, ...]:
        return tuple(np.transpose([place for _, place in self.cells]))

    def graph(self) -> Graph:
        places, facts = [place for _, place in self.cells], []
        for i, name in enumerate(self.factors):
            for size in range(len(self.factors)):
                for known in combinations((j for j in range(len(self.factors)) if j != i), size):
                    if len({on_axes(known, at) for at in places}) == len({on_axes((*known, i), at) for at in places}):
                        facts.append((Term(name, on_axes(known, self.factors)), f"the grid then leaves one {name}"))
        return Graph((*arrows(self.factors, DATA, PARAMETERS), *arrows([PARAMETERS], DATA, Y)), facts=tuple(facts))

    def pinned(self, dtype: np.dtype) -> Self:
        members = {label: pinned(member, dtype) for label, member in self.models.items()}
        return self if all(map(is_, members.values(), self.models.values())) else substitute(self, {}, models=members)

    def needs_fit(self) -> bool:
        return any(map(needs_fit, self.models.values()))

    def fit(self, context: Context, varying: Varying, wrt: tuple[str, ...]) -> Self:
        key, members = jax.random.key(0) if context.key is None else context.key, dict(self.models)
        for number, (label, member) in enumerate(self.models.items()):
            if needs_fit(member):
                routes = routes_to(label, member, varying.names)
                picks = tuple(map(varying.names.index, routes))
                arrays, axes = on_axes(picks, varying.arrays), on_axes(picks, varying.axes)
                own = Varying(tuple(routes.values()), arrays, axes, varying.shape)
                inner = Context(jax.random.fold_in(key, number), context.dtype, self.weights is None)
                try:
                    members[label] = member.fit(inner, own, tuple(routes_to(label, member, wrt).values()))
                except ValueError as error:
                    raise ValueError(f"In the member {label}: {error}") from None
        return substitute(self, {}, models=members)

    def explain_failure(self) -> str:
        for label, member in self.models.items():
            try:
                decompose(member)
            except ValueError as error:
                return f"In the member {label}: {error}"
        return (
            "The members' evidence cannot be compared: they must have the same data, and proper priors under which "
            "those data are possible. Otherwise give `weights`."
        )

    def point(self, context: Context) -> Outcome:
        weighed = self.weights is None
        if context.evidence and not weighed:
            raise ValueError("An average with given `weights` supplies no evidence. Give the outer one `weights` too.")
        members, valids = zip(*(evaluate(self.models[label], *context[:2], weighed) for label, _ in self.cells))
        batch = _common_batch(members)
        log_evidence = [d.evidence.log if weighed else jnp.zeros_like(d.total) for d in members]
        stacked = _stacked([(log, d.mean, d.residual, d.explained()) for log, d in zip(log_evidence, members)], batch)
        ways = max((d.deviations.shape[-2] for d in members if d.deviations is not None), default=0)
        deviations = _stacked([_deviations(d, ways) for d in members], (*batch, ways))

        def average(prior: Array, summary: Array, deviations: Array) -> tuple[Decomposition, Array, Array | None]:
            def combine(summary: Array) -> tuple[Array, ...]:
                return model_average(self.levels, self._places(), prior, *summary)

            log, *values = combine(summary)
            d = self.result(self._layout(), self._captions(), *values, method="a weighted average of models")
            if not ways:
                return d, log, None
            log_moved, *moved = jax.vmap(lambda step: jax.jvp(combine, (summary,), (step,))[1])(deviations)
            return dataclasses.replace(d, deviations=jnp.column_stack(moved)), log, log_moved

        axes = [tuple(range(len(batch)))] * 2
        d, log, log_moved = map_points(average, self._prior(context.dtype), [stacked, deviations], axes, batch)
        valid = jnp.isfinite(log) & jnp.all(jnp.isfinite(stacked[..., 0, :]), axis=-1)
        for member in (*valids, *(_same_data(members) if weighed else ())):
            valid &= jnp.broadcast_to(member, batch)
        d = dataclasses.replace(d, measures=_worst(members, batch))
        if context.evidence:
            d = dataclasses.replace(d, evidence=dataclasses.replace(members[0].evidence, log=log, deviations=log_moved))
        return d.with_labels(next((m.labels for m in members if m.labels.dims), d.labels)), valid

    def _layout(self) -> Listed:
        k = len(self.factors)
        variable, known = np.broadcast_arrays(*edges(k + 1))
        # Each factor's terms, then those of the parameters; given the parameters, the factors add nothing.
        columns = np.where(variable == k, (k << (k - 1)) + known, Dense(k).column(variable, known))
        return Listed(k + 1, tuple(np.where(known >> k, ZERO, columns).ravel().tolist()))

    def _captions(self) -> Captions:
        steps = ((name, f"not knowing which {name} is right") for name in self.factors)
        last = (PARAMETERS, "not knowing a model's own parameters")
        return Captions.of(*steps, last, residual="noise within the models")


def _stacked(rows: Sequence[Sequence[Array]], shape: tuple[int, ...]) -> Array:
    """Shaped (..., quantity, member)."""
    return jnp.stack([jnp.stack([jnp.broadcast_to(x, shape) for x in row], axis=-1) for row in rows], axis=-1)


def _deviations(d: Decomposition, ways: int) -> tuple[Array, ...]:
    """Those of a member's log evidence, mean, residual and explained variance."""
    none = jnp.zeros(ways, d.total.dtype)
    if d.deviations is None:
        return (none,) * 4
    mean, total, residual = (d.deviations[..., i] for i in range(3))
    log = None if d.evidence is None else d.evidence.deviations
    return none if log is None else log, mean, residual, total - residual


def _worst(members: Sequence[Decomposition], batch: tuple[int, ...]) -> dict[str, Array]:
    """What the members measured of their own errors."""
    combine: dict[str, Any] = {"ess": jnp.min, "draws": jnp.sum, "divergences": jnp.sum}
    names = sorted({name for d in members for name in d.measures} - {"anchor"})
    each = {name: [jnp.broadcast_to(d.measures[name], batch) for d in members if name in d.measures] for name in names}
    return {name: combine.get(name, jnp.max)(jnp.stack(values), axis=0) for name, values in each.items()}


def _common_batch(members: Sequence[Decomposition]) -> tuple[int, ...]:
    shapes = {d.total.shape for d in members} - {()}
    if len(shapes) > 1 or len({d.labels for d in members if d.labels.dims}) > 1:
        raise ValueError(f"The members' batches must have the same shape and labels; got the shapes {shapes}.")
    return shapes.pop() if shapes else ()


def _same_data(members: Sequence[Decomposition]) -> Iterator[Array]:
    """Whether each member's evidence is for the first one's data."""
    first, *others = evidence = [d.evidence for d in members if d.evidence is not None]
    if len(kinds := {e.kind for e in evidence}) > 1:
        listed = " and for ".join(sorted(map(str, kinds)))
        raise ValueError(
            f"Evidence for {listed} cannot be compared. Give the members the same data, or give `weights`."
        )
    rank = members[0].total.ndim
    for other, d in zip(others, members[1:]):
        for ours, theirs in zip(first.data, other.data):
            core = ours.shape[rank:]
            if core != theirs.shape[d.total.ndim :]:
                raise ValueError("The members have data of different lengths. Give them the same, or give `weights`.")
            ours, theirs = (jnp.broadcast_to(x, np.broadcast_shapes(ours.shape, theirs.shape)) for x in (ours, theirs))
            yield jnp.all(jnp.isclose(ours, theirs, rtol=1e-6, atol=0), axis=tuple(range(-len(core), 0)))
