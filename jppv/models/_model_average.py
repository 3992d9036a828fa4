"""An average of models, arranged by one or more factors."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv_kernels.model_average import model_average
from jppv_kernels.pointwise import map_points, window

from .._decompose import decompose
from .._decomposition import Decomposition
from .._domains import NON_NEGATIVE, as_numbers
from .._evaluate import evaluate, with_labels
from .._graph import DATA, Graph, Y, arrows
from .._labels import Labels, is_labelled
from .._layout import ZERO, Dense, Listed, edges
from .._limits import TooLargeError
from .._model import Condition, Context, Input, Model, Request, Spec, Varying, given
from .._names import distinct_names
from .._results import Story, Term
from ._table import require_table

PARAMETERS = "parameters"
_MAX_FACTORS = 10


def _cells(name: str, grid: Any, depth: int, at: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The entries of nested sequences or mappings, each with its labels. A tuple as a key is several labels.

    An entry of None may stand for a whole level, and then has fewer labels.
    """
    nested = isinstance(grid, Mapping | list | tuple) or getattr(grid, "ndim", 0) > 0
    if grid is None or (len(at) == depth and not nested):
        yield at, grid
    elif len(at) >= depth or not nested:
        raise ValueError(f"`{name}` must be nested {depth} deep, one level for each of the variables.")
    else:
        for key, entry in grid.items() if isinstance(grid, Mapping) else enumerate(grid):
            yield from _cells(name, entry, depth, (*at, *key) if isinstance(key, tuple) else (*at, key))


def _joined(labels: tuple[Any, ...]) -> str:
    return ".".join(map(str, labels))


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

    models: Any = given(None, None, kw_only=False)
    variables: tuple[str, ...] = eqx.field(static=True)  # type: ignore[misc]
    prior: Input | None = given(NON_NEGATIVE, None, default=None)
    weights: Input | None = given(NON_NEGATIVE, None, default=None)
    # Worked out from `models`: each member's name and place, and the number of levels of each factor.
    cells: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True, kw_only=True, default=(), repr=False)
    levels: tuple[int, ...] = eqx.field(static=True, kw_only=True, default=(), repr=False)

    def __post_init__(self) -> None:
        self.variables = (*distinct_names("variables", self.variables), PARAMETERS)
        if PARAMETERS in self.factors:
            raise ValueError(f"`variables` names only the factors; {PARAMETERS!r} is added to them.")
        if len(self.factors) > _MAX_FACTORS:
            raise TooLargeError(f"An average has at most {_MAX_FACTORS} factors. Merge some into one.")
        entries = list(_cells("models", self.models, len(self.factors)))
        members = {at: member for at, member in entries if member is not None}
        if not members or not all(isinstance(member, Model) for member in members.values()):
            raise ValueError("`models` must hold one or more jppv models, and nothing else but None for an empty cell.")
        # Empty cells count too, so that an array of weights lines up with the grid as it was written.
        labels = [list(dict.fromkeys(at[i] for at, _ in entries if i < len(at))) for i in range(len(self.factors))]
        self.models = {_joined(at): member for at, member in members.items()}
        if len(self.models) < len(members):
            raise ValueError("Two cells of `models` have labels that read the same once joined by dots. Rename one.")
        places = (tuple(column.index(label) for column, label in zip(labels, at)) for at in members)
        self.cells, self.levels = tuple(zip(self.models, places)), tuple(map(len, labels))
        self.prior, self.weights = self._table("prior", self.prior), self._table("weights", self.weights)
        self.labels = next((m.labels for m in members.values() if m.labels.dims), Labels())
        self.validate()

    def _table(self, name: str, grid: Any) -> Any:
        """A number for each member, as an array over the factors' levels. Whatever has labels is read by them."""
        if is_labelled(grid):
            if set(grid.dims) != set(self.factors):
                raise ValueError(f"`{name}` must have the dimensions {self.factors}; got {grid.dims}.")
            grid = grid.transpose(*self.factors).to_series()
        if hasattr(grid, "to_dict"):
            grid = grid.to_dict("index") if grid.ndim == 2 else grid.to_dict()
        if not isinstance(grid, Mapping):
            filled = jax.tree.map(lambda x: 0.0 if x is None else x, grid, is_leaf=lambda x: x is None)
            return None if grid is None else as_numbers(name, filled)
        entries = {_joined(at): value for at, value in _cells(name, grid, len(self.factors))}
        for label in self.models.keys() - entries.keys():
            raise ValueError(f"`{name}` must have the labels of `models`, but has no entry for {label}.")
        by_place = {place: entries[label] for label, place in self.cells}
        return as_numbers(name, [by_place.get(at, 0.0) for at in np.ndindex(*self.levels)]).reshape(self.levels)

    @property
    def factors(self) -> tuple[str, ...]:
        """The variables by which the models are arranged."""
        return self.variables[:-1]

    def _holders(self, name: str) -> list[str]:
        """The members that have an input with this bare name."""
        own = name.partition(".")[0] in self.roots()
        return [] if own else [label for label, member in self.models.items() if name in member.inputs()]

    def inputs(self) -> dict[str, Any]:
        found = [(label, *pair) for label, member in self.models.items() for pair in member.inputs().items()]
        full = {f"models.{label}.{name}": value for label, name, value in found}
        return {name: value for _, name, value in found} | super().inputs() | full

    def _holder(self, name: str) -> tuple[Model, str] | None:
        """The member that a full name lies in, with its own name for it."""
        found = ((member, name.removeprefix(f"models.{label}.")) for label, member in self.models.items())
        return next(((member, own) for member, own in found if own != name and own in member.inputs()), None)

    def sources(self, name: str) -> dict[str, tuple[int, ...]]:
        reached = ((label, own) for label in self.models for own in self._routes(label, [name]).values())
        found = {
            f"models.{label}.{inner}": shape
            for label, own in reached
            for inner, shape in self.models[label].sources(own).items()
        }
        return found or super().sources(name)

    def takes(self, name: str, value: Any) -> bool:
        return all(
            member.takes(own, value)
            for label, member in self.models.items()
            for own in self._routes(label, [name]).values()
        )

    def is_index(self, name: str) -> bool:
        return (held := self._holder(name)) is not None and held[0].is_index(held[1])

    def most_observations(self) -> float:
        return min(member.most_observations() for member in self.models.values())

    def future_data(self, key: Array, n: Array) -> dict[str, Array]:
        keys, weighed = jax.random.split(key), self.weights is None
        members = [self.models[label] for label, _ in self.cells]
        logs = [evaluate(member, key, n.dtype, True)[0].evidence.log if weighed else 0 * n for member in members]  # type: ignore[union-attr]
        pick = jax.random.categorical(keys[0], jnp.stack(logs) + jnp.log(self._prior(n.dtype)))
        drawn = [member.future_data(keys[1], n) for member in members]
        if len({tuple(data) for data in drawn}) > 1:
            raise ValueError("The members summarise their data in different ways. Pass a function as `future`.")
        return jax.tree.map(lambda *each: jnp.stack(each)[pick], *drawn)

    def _prior(self, dtype: np.dtype) -> Array:
        """Each member's weight before any evidence."""
        table = self.prior if self.weights is None else self.weights
        return jnp.broadcast_to(jnp.asarray(1 if table is None else table, dtype), self.levels)[self._places()]

    def spec(self, name: str) -> Spec:
        return super().spec(name) if name in ("prior", "weights") else Spec(None, None)

    def convert(self, name: str, value: Any) -> Any:
        if name in ("prior", "weights"):
            return self._table(name, value)
        held = self._holder(name)
        return as_numbers(name, value) if held is None else held[0].convert(held[1], value)

    def replace(self, changes: Mapping[str, Any], **fields: Any) -> "ModelAverage":
        members = {
            label: member.replace({own: changes[name] for name, own in self._routes(label, list(changes)).items()})
            for label, member in self.models.items()
        }
        tables = {name: changes[name] for name in ("prior", "weights") if name in changes}
        return super().replace(tables, models=members, **fields)

    def nodes(self) -> Iterator[tuple[str, Any, Any, bool]]:
        for name in ("prior", "weights"):
            yield name, getattr(self, name), None, getattr(self, name) is not None
        for label, member in self.models.items():
            yield from ((f"models.{label}.{name}", value, None, leaf) for name, value, _, leaf in member.nodes())

    def check(self) -> None:
        require_table(self.levels)
        if self.prior is not None and self.weights is not None:
            raise ValueError("Give `prior`, to be updated by the evidence, or final `weights`, but not both.")
        for name, table in (("prior", self.prior), ("weights", self.weights)):
            if table is not None and table.shape not in ((), self.levels):
                raise ValueError(f"`{name}` must have the shape of `models`, {self.levels}; got {table.shape}.")

    def conditions(self) -> Iterator[Condition]:
        for name, table in (("prior", self.prior), ("weights", self.weights)):
            if table is not None:
                yield (
                    (table[self._places()] if table.ndim else table).sum() > 0,
                    f"`{name}` must be positive for some model.",
                )

    def validate(self) -> None:
        super().validate()
        for member in self.models.values():
            member.validate()

    def _places(self) -> tuple[np.ndarray, ...]:
        return tuple(np.transpose([place for _, place in self.cells]))

    def graph(self) -> Graph:
        places, facts = [place for _, place in self.cells], []
        for i, name in enumerate(self.factors):
            for size in range(len(self.factors)):
                for known in combinations((j for j in range(len(self.factors)) if j != i), size):
                    if len({window(known, at) for at in places}) == len({window((*known, i), at) for at in places}):
                        facts.append((Term(name, window(known, self.factors)), f"the grid then leaves one {name}"))
        return Graph((*arrows(self.factors, DATA, PARAMETERS), *arrows([PARAMETERS], DATA, Y)), facts=tuple(facts))

    @property
    def fits(self) -> bool:
        return any(member.fits for member in self.models.values())

    def _routes(self, label: str, names: Sequence[str]) -> dict[str, str]:
        """Those of these inputs that reach a member, with its own names for them."""
        prefix = f"models.{label}."
        shared = {name: name for name in names if label in self._holders(name)}
        return shared | {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}

    def solved(self, request: Request) -> "ModelAverage":
        context, varying, members = request.context, request.varying, dict(self.models)
        key = jax.random.key(0) if context.key is None else context.key
        for number, (label, member) in enumerate(self.models.items()):
            if member.fits:
                routes = self._routes(label, varying.names)
                picks = tuple(map(varying.names.index, routes))
                own = Varying(
                    tuple(routes.values()), window(picks, varying.arrays), window(picks, varying.axes), varying.shape
                )
                inner = Context(jax.random.fold_in(key, number), context.dtype, self.weights is None)
                try:
                    members[label] = member.solved(
                        Request(inner, own, tuple(self._routes(label, request.wrt).values()))
                    )
                except ValueError as error:
                    raise ValueError(f"In the member {label}: {error}") from None
        return Model.replace(self, {}, models=members)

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

    def point(self, context: Context) -> tuple[Decomposition, Any]:
        weighed = self.weights is None
        if context.evidence and not weighed:
            raise ValueError("An average with given `weights` supplies no evidence. Give the outer one `weights` too.")
        members, valids = zip(
            *(evaluate(self.models[label], context.key, context.dtype, weighed) for label, _ in self.cells)
        )
        batch = _common_batch(members)
        log_evidence = [d.evidence.log if weighed else jnp.zeros_like(d.total) for d in members]
        stacked = _stacked([(log, d.mean, d.residual, d.explained()) for log, d in zip(log_evidence, members)], batch)
        ways = max((d.deviations.shape[-2] for d in members if d.deviations is not None), default=0)
        deviations = _stacked([_deviations(d, ways) for d in members], (*batch, ways))

        def average(prior: Array, summary: Array, deviations: Array) -> tuple[Decomposition, Array, Array | None]:
            def combine(summary: Array) -> tuple[Array, ...]:
                return model_average(self.levels, self._places(), prior, *summary)

            log, *values = combine(summary)
            d = self.result(self._layout(), self._story(), *values, method="a weighted average of models")
            if not ways:
                return d, log, None
            log_moved, *moved = jax.vmap(lambda step: jax.jvp(combine, (summary,), (step,))[1])(deviations)
            return dataclasses.replace(d, deviations=jnp.column_stack(moved)), log, log_moved

        d, log, log_moved = map_points(
            average, self._prior(context.dtype), [stacked, deviations], [tuple(range(len(batch)))] * 2, batch
        )
        valid = jnp.isfinite(log) & jnp.all(jnp.isfinite(stacked[..., 0, :]), axis=-1)
        for member in (*valids, *(_same_data(members) if weighed else ())):
            valid &= jnp.broadcast_to(member, batch)
        d = dataclasses.replace(d, measures=_worst(members, batch))
        if context.evidence:
            d = dataclasses.replace(d, evidence=dataclasses.replace(members[0].evidence, log=log, deviations=log_moved))
        return with_labels(d, next((m.labels for m in members if m.labels.dims), d.labels)), valid

    def _layout(self) -> Listed:
        k = len(self.factors)
        variable, known = np.broadcast_arrays(*edges(k + 1))
        # Each factor's terms, then those of the parameters; given the parameters, the factors add nothing.
        columns = np.where(variable == k, (k << (k - 1)) + known, Dense(k).column(variable, known))
        return Listed(k + 1, tuple(np.where(known >> k, ZERO, columns).ravel().tolist()))

    def _story(self) -> Story:
        steps = ((name, f"not knowing which {name} is right") for name in self.factors)
        return Story.of(
            *steps, (PARAMETERS, "not knowing a model's own parameters"), residual="noise within the models"
        )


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
    return {
        name: combine.get(name, jnp.max)(
            jnp.stack([jnp.broadcast_to(d.measures[name], batch) for d in members if name in d.measures]), axis=0
        )
        for name in sorted({name for d in members for name in d.measures} - {"anchor"})
    }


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
            f"Evidence for {listed} cannot be compared. Build the members from the same data, or give `weights`."
        )
    rank = members[0].total.ndim
    for other, d in zip(others, members[1:]):
        for ours, theirs in zip(first.data, other.data):
            core = ours.shape[rank:]
            if core != theirs.shape[d.total.ndim :]:
                raise ValueError(
                    "The members have data of different lengths. Give them the same data, or give `weights`."
                )
            ours, theirs = (jnp.broadcast_to(x, np.broadcast_shapes(ours.shape, theirs.shape)) for x in (ours, theirs))
            yield jnp.all(jnp.isclose(ours, theirs, rtol=1e-6, atol=0), axis=tuple(range(-len(core), 0)))
