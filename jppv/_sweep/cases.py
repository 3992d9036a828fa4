"""What a sweep computes at each point, and its jobs: one for each combination of choices."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple, NoReturn

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array

from jppv._base.labels import Labels
from jppv._base.precision import is_float
from jppv._execute import Advance, Job, differentiate, evaluate, stream
from jppv._protocol import Corner, Model, inputs_of, substitute
from jppv._result import Decomposition
from jppv._result.dataset import STDERR, View, of_decomposition, standard_errors
from .collect import Collector
from .grid import Grid

Annotate = Callable[[xr.Dataset], xr.Dataset]  # adds attributes and coordinates to a result


class Case(NamedTuple):
    """One combination of choices: its positions along their axes, its model, and the job that computes it."""

    picks: dict[int, int]
    model: Model
    job: Job


class Cases:
    """The sweep that keeps every point. `default` says that it has no `output`."""

    def __init__(self, grid: Grid, model: Model, cases: Sequence[Case], *, default: bool) -> None:
        self.grid, self.model, self.default = grid, model, default
        self.all = {tuple(case.picks.values()): case for case in cases}

    def within(self, corner: Corner) -> Iterator[tuple[dict[int, int], Case]]:
        """The cases in a box, each with its positions in the box."""
        for picks in product(*(range(corner[axis].start, corner[axis].stop) for axis in self.grid.choices)):
            yield {axis: pick - corner[axis].start for axis, pick in zip(self.grid.choices, picks)}, self.all[picks]

    def fail(self, case: Case, index: Sequence[int]) -> NoReturn:
        """Raise the error for an invalid point, given by its positions along the axes that are not choices."""
        self.grid.fail(case.model, case.picks, index, case.job.dtype)

    def blank(self) -> xr.Dataset:
        """A result of zeros with at most two positions along each axis, to read names and types from."""
        programs = [case.job.compiled.program for case in self.all.values()]
        return Collector(self.grid.cut(self.grid.start(2)), self.model, programs, default=self.default).dataset()

    def compute(self, corner: Corner | None, advance: Advance) -> xr.Dataset:
        """The result over a box, without the grid's coordinates; or with them, over the whole grid."""
        grid = self.grid.loaded() if corner is None else self.grid.cut(corner)
        cases, inner = list(self.within(corner or self.grid.start())), self.grid.rest(corner or self.grid.start())
        result = Collector(grid, self.model, [case.job.compiled.program for _, case in cases], default=self.default)
        for picks, case in cases:
            job, writers = case.job.cut(inner), result.writers(case.job.compiled.program, picks)
            if (index := stream.run(job, writers, advance, keeps=result.keeps)) is not None:
                self.fail(case, [part.start + at for part, at in zip(inner, index)])
        return result.dataset()


class Batch(eqx.Module):
    """The shape and labels of a decomposition's batch, as a pytree with no leaves."""

    shape: tuple[int, ...] = eqx.field(static=True)
    labels: Labels = eqx.field(static=True)


def _floats(output: Callable[[Decomposition], Any], d: Decomposition) -> dict[str, Array]:
    found = output(d)
    return {name: x for name, x in found.items() if is_float(jnp.asarray(x))} if isinstance(found, Mapping) else {}


def tabulated(
    fixed: Any, changes: dict[str, Array], dtype: np.dtype, wrt: tuple[str, ...], deviations: bool
) -> tuple[Array, list[View], Batch]:
    """For a model, a key and a sweep's `output`: whether the model's whole batch is valid, its views, and its shape."""
    model, (key, output), derivatives, errors = substitute(fixed[0], changes), fixed[1:], dict[str, Any](), None
    if wrt:
        valid, d, _, derivatives, errors = differentiate(model, key, dtype, wrt, output and partial(_floats, output))
    else:
        d, valid = evaluate(model, key, dtype)
    views = of_decomposition(d, deviations=deviations) if output is None else [View(output(d))]
    for name, derivative in derivatives.items():
        pattern, error = f"d({{}})_d({name})", errors and errors[name]
        dims = tuple(f"{name}_{axis}" for axis in range(len(inputs_of(model).core_shape(name))))
        if output is None and derivative.deviations is not None:
            error, derivative = standard_errors(derivative), dataclasses.replace(derivative, deviations=None)
        views.append(View(derivative, pattern, dims))
        views += [] if error is None else [View(error, STDERR.format(pattern), dims)]
    return valid.all(), views, Batch(d.total.shape, d.labels)
