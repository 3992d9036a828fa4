"""The inputs of a model average: its tables of weights, and its members' inputs under their full and bare names."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jppv._base.labels import is_labelled
from jppv._protocol import Inputs, Spec, inputs_of, substitute
from jppv._protocol.domains import as_numbers
from jppv.extend import Model
from jppv_kernels.pointwise import Shape

TABLES = ("prior", "weights")


def cells(name: str, grid: Any, depth: int, at: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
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
            yield from cells(name, entry, depth, (*at, *key) if isinstance(key, tuple) else (*at, key))


def joined(labels: tuple[Any, ...]) -> str:
    """A cell's name."""
    return ".".join(map(str, labels))


def routes_to(label: str, member: Model, names: Iterable[str]) -> dict[str, str]:
    """Those of these inputs that reach a member, with its own names for them. Full names come last, and so prevail."""
    prefix, names = f"models.{label}.", list(names)
    bare = (name for name in names if name.partition(".")[0] not in ("models", *TABLES))
    shared = {name: name for name in bare if name in inputs_of(member)}
    return shared | {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}


class AverageInputs(Inputs):
    """A bare name stands for that input in every member that has it."""

    def _reached(self, name: str) -> list[tuple[str, Inputs, str]]:
        """For each member that a name reaches: its label, its inputs, and its own name for it."""
        routes = ((label, m, routes_to(label, m, [name])) for label, m in self.model.models.items())
        return [(label, inputs_of(m), own[name]) for label, m, own in routes if own and own[name] in inputs_of(m)]

    def changed_fields(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        members = {
            label: substitute(member, {own: changes[name] for name, own in routes_to(label, member, changes).items()})
            for label, member in self.model.models.items()
        }
        return {"models": members} | {name: changes[name] for name in TABLES if name in changes}

    def spec(self, name: str) -> Spec:
        return super().spec(name) if name in TABLES else Spec(None, None)

    def nodes(self) -> Iterator[tuple[str, Any, Any, bool]]:
        for name in TABLES:
            yield name, (table := getattr(self.model, name)), None, table is not None
        for label, member in self.model.models.items():
            yield from ((f"models.{label}.{name}", x, None, leaf) for name, x, _, leaf in inputs_of(member).nodes())

    def listed(self, only: str | None = None) -> dict[str, Any]:
        found = [
            (label, *pair)
            for label, member in self.model.models.items()
            for pair in inputs_of(member).listed(only and only.removeprefix(f"models.{label}.")).items()
        ]
        full = {f"models.{label}.{name}": value for label, name, value in found}
        return {name: value for _, name, value in found} | super().listed() | full

    def convert(self, name: str, value: Any) -> Any:
        if name in TABLES:
            return self._table(name, value)
        reached = self._reached(name) if name.startswith("models.") else ()
        return reached[0][1].convert(reached[0][2], value) if reached else as_numbers(name, value)

    def _table(self, name: str, grid: Any) -> Any:
        """A number for each member, as an array over the factors' levels. Whatever has labels is read by them."""
        model = self.model
        if is_labelled(grid):
            if set(grid.dims) != set(model.factors):
                raise ValueError(f"`{name}` must have the dimensions {model.factors}; got {grid.dims}.")
            grid = grid.transpose(*model.factors).to_series()
        if hasattr(grid, "to_dict"):
            grid = grid.to_dict("index") if grid.ndim == 2 else grid.to_dict()
        if not isinstance(grid, Mapping):
            filled = jax.tree.map(lambda x: 0.0 if x is None else x, grid, is_leaf=lambda x: x is None)
            return None if grid is None else as_numbers(name, filled)
        entries = {joined(at): value for at, value in cells(name, grid, len(model.factors))}
        for label in model.models.keys() - entries.keys():
            raise ValueError(f"`{name}` must have the labels of `models`, but has no entry for {label}.")
        by_place = {place: entries[label] for label, place in model.cells}
        return as_numbers(name, [by_place.get(at, 0.0) for at in np.ndindex(*model.levels)]).reshape(model.levels)

    def sources(self, name: str) -> dict[str, Shape]:
        each = ((label, inputs.sources(own)) for label, inputs, own in self._reached(name))
        found = {f"models.{label}.{inner}": shape for label, shapes in each for inner, shape in shapes.items()}
        return found or super().sources(name)

    def accepts(self, name: str, value: Any) -> bool:
        return all(inputs.accepts(own, value) for _, inputs, own in self._reached(name))

    def is_index(self, name: str) -> bool:
        return any(inputs.is_index(own) for _, inputs, own in self._reached(name))

    def most_observations(self) -> float:
        return min(inputs_of(member).most_observations() for member in self.model.models.values())
