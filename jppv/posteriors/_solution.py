"""What an engine finds for a NumPyro model, and the model that stands in once it is found."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._decomposition import Decomposition
from .._evaluate import with_labels
from .._graph import Graph
from .._jacobian import along
from .._keywords import KeywordModel
from .._labels import Labels
from .._model import Context, position_name
from .._results import Evidence
from ._outline import Outline


class Values(NamedTuple):
    """What has derivatives. The last axes are those of estimates, or have length 1."""

    summaries: Array  # for each prediction
    log_evidence: Array


class Solution(NamedTuple):
    """At one point, unless every array has further axes in front."""

    values: Values
    slopes: dict[str, Values]  # by input
    measures: dict[str, Any]  # for each prediction
    data: Any  # the observations in order, if the evidence is wanted


def as_decomposition(outline: Outline, solution: Solution, method: str) -> Decomposition:
    """With a batch axis for each of the predicted site's."""
    site = outline.by_name[outline.predict]
    d = jax.vmap(lambda summary, measures: outline.lattice.decomposition(summary, method, measures))(
        solution.values.summaries, solution.measures
    )
    if solution.data is not None:
        log, data = (jnp.broadcast_to(x, (len(d.total), len(x))) for x in (solution.values.log_evidence, solution.data))
        d = dataclasses.replace(
            d, evidence=Evidence(log[:, 0], "observed sites", (data,), log[:, 1:] if log.shape[1] > 1 else None)
        )
    plates = {len(site.shape) - site.event + axis: name for name, axis in site.plates}
    labels = Labels(tuple(plates.get(axis, f"{site.name}_{axis}") for axis in range(len(site.shape))))
    return with_labels(jax.tree.map(lambda x: x.reshape(site.shape + x.shape[1:]), d), labels)


class Solved(KeywordModel):
    """A table of solutions over some axes of a grid. Its inputs are the positions, and those with derivatives."""

    outline: Outline = eqx.field(static=True)
    method: str = eqx.field(static=True)
    axes: tuple[int, ...] = eqx.field(static=True)
    table: Solution

    @staticmethod
    def of(outline: Outline, method: str, axes: tuple[int, ...], table: Solution, at: Mapping[str, Any]) -> "Solved":
        """`at` holds the inputs that have derivatives."""
        return Solved({**at, **{position_name(axis): np.zeros((), int) for axis in axes}}, outline, method, axes, table)

    @property
    def variables(self) -> tuple[str, ...]:
        """Those of the model that was solved."""
        return self.outline.variables

    def graph(self) -> Graph:
        return self.outline.graph

    def point(self, context: Context) -> tuple[Decomposition, Any]:
        found = jax.tree.map(
            lambda x: jnp.asarray(x)[tuple(self.arguments[position_name(a)] for a in self.axes)], self.table
        )
        if found.slopes:
            steps = {name: self.arguments[name] - jax.lax.stop_gradient(self.arguments[name]) for name in found.slopes}
            found = found._replace(values=jax.tree.map(jnp.add, found.values, along(found.slopes, steps)))
        return as_decomposition(self.outline, found, self.method), True
