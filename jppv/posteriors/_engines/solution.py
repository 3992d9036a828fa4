"""What an engine finds for a NumPyro model, and the model that stands in once it is found."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jppv._base.labels import Labels
from jppv._execute import along
from jppv._protocol import Context, KeywordModel, Outcome, position_name
from jppv._result import Decomposition, Evidence
from jppv.posteriors._numpyro import Program, plate_labels


class Values(NamedTuple):
    """What has derivatives. The last axes are those of estimates, or have length 1."""

    summaries: Array  # for each prediction
    log_evidence: Array


class Solution(NamedTuple):
    """At one point, unless every array has further axes in front."""

    values: Values
    derivatives: dict[str, Values]  # by input
    measures: dict[str, Any]  # for each prediction
    data: Any  # the observations in order, if the evidence is wanted


def as_decomposition(program: Program, solution: Solution, method: str, labels: Labels) -> Decomposition:
    """With a batch axis for each of the predicted site's."""
    site = program.predicted
    # With no data the answer is a prior predictive's, which is also what a forgotten `y` looks like.
    prior = {} if program.observed else {"prior_predictive": jnp.ones(len(solution.values.summaries))}
    measures = solution.measures | prior
    one = partial(program.lattice.decomposition, method=method)
    d = jax.vmap(one)(solution.values.summaries, measures=measures)
    if solution.data is not None:
        log, data = (jnp.broadcast_to(x, (len(d.total), len(x))) for x in (solution.values.log_evidence, solution.data))
        evidence = Evidence(log[:, 0], "observed sites", (data,), log[:, 1:] if log.shape[1] > 1 else None)
        d = dataclasses.replace(d, evidence=evidence)
    return jax.tree.map(lambda x: x.reshape(site.whole + x.shape[1:]), d).with_labels(
        labels if labels.dims else plate_labels(program)
    )


class Fitted(KeywordModel):
    """A table of solutions over some axes of a grid. Its inputs are the positions, and those with derivatives."""

    program: Program = eqx.field(static=True)
    method: str = eqx.field(static=True)
    axes: tuple[int, ...] = eqx.field(static=True)
    table: Solution

    @property
    def variables(self) -> tuple[str, ...]:
        """Those of the model that was fitted."""
        return self.program.variables

    def point(self, context: Context) -> Outcome:
        index = tuple(self.arguments[position_name(axis)] for axis in self.axes)
        found = jax.tree.map(lambda x: jnp.asarray(x)[index], self.table)
        if found.derivatives:
            steps = {name: (x := self.arguments[name]) - jax.lax.stop_gradient(x) for name in found.derivatives}
            found = found._replace(values=jax.tree.map(jnp.add, found.values, along(found.derivatives, steps)))
        return as_decomposition(self.program, found, self.method, self.labels), True
