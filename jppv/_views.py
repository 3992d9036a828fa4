"""What a Dataset holds besides a result itself: its standard errors and derivatives, each laid out as the result is."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._decomposition import Decomposition
from ._differentiate import differentiate
from ._evaluate import evaluate
from ._labels import Labels
from ._model import Model
from ._precision import is_float

STDERR, DEVIATIONS = "stderr({})", "deviations({})"


class Batch(eqx.Module):
    """The shape and labels of a decomposition's batch, as a pytree with no leaves."""

    shape: tuple[int, ...] = eqx.field(static=True)
    labels: Labels = eqx.field(static=True)


class View(eqx.Module):
    """A decomposition, or a dict of arrays, with a pattern for its variables' names and some further axes."""

    content: Any
    pattern: str = eqx.field(static=True, default="{}")
    dims: tuple[str, ...] = eqx.field(static=True, default=())  # after the batch's, or a dict's own


def _like(d: Decomposition, rows: Any) -> Decomposition:
    """A decomposition of these numbers, which end in the axis that a row of deviations has."""
    parts = tuple(rows[..., 3 + start : 3 + end] for start, end in d.spans())
    return dataclasses.replace(
        d, mean=rows[..., 0], total=rows[..., 1], residual=rows[..., 2], parts=parts, measures={}, deviations=None
    )


def _errors(d: Decomposition) -> Decomposition:
    return _like(d, (d.deviations**2).sum(axis=-2) ** 0.5)  # type: ignore[operator]


def of_decomposition(d: Decomposition, *, deviations: bool = True) -> list[View]:
    """The result, and for an estimate its standard errors and the deviations that those come from."""
    if d.deviations is None:
        return [View(d)]
    views = [View(dataclasses.replace(d, deviations=None)), View(_errors(d), STDERR)]
    return views + [View(_like(d, d.deviations), DEVIATIONS, ("deviation",))] * deviations


class Wanted(NamedTuple):
    """What a sweep is to compute at each point."""

    output: Callable[[Decomposition], Any] | None
    wrt: tuple[str, ...]
    deviations: bool


def _floats(output: Callable[[Decomposition], Any], d: Decomposition) -> dict[str, Array]:
    found = output(d)
    return {name: x for name, x in found.items() if is_float(jnp.asarray(x))} if isinstance(found, Mapping) else {}


def tabulated(model: Model, key: Array | None, dtype: np.dtype, wanted: Wanted) -> tuple[Array, list[View], Batch]:
    """Whether a whole batch is valid, its views, and its shape."""
    output, slopes, errors = wanted.output, dict[str, Any](), None
    if wanted.wrt:
        valid, d, _, slopes, errors = differentiate(model, key, dtype, wanted.wrt, output and partial(_floats, output))
    else:
        d, valid = evaluate(model, key, dtype)
    views = of_decomposition(d, deviations=wanted.deviations) if output is None else [View(output(d))]
    for name, slope in slopes.items():
        pattern, rank = f"d({{}})_d({name})", len(next(iter(model.sources(name).values())))
        dims = tuple(f"{name}_{axis}" for axis in range(rank))
        error: Any
        if output is None:
            error, slope = (
                None if slope.deviations is None else _errors(slope),
                dataclasses.replace(slope, deviations=None),
            )
        else:
            error = errors and errors[name]
        views += [View(slope, pattern, dims)] + ([] if error is None else [View(error, STDERR.format(pattern), dims)])
    return valid.all(), views, Batch(d.total.shape, d.labels)
