"""The verb `sweep`."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from jax import Array

from . import _stream
from ._decompose import checked, require_model
from ._decomposition import Decomposition
from ._grid import read_grid
from ._labels import Labels
from ._model import Model
from ._precision import eager_dtype, in_transform

if TYPE_CHECKING:
    import xarray as xr


def sweep(
    model: Model,
    grid: Any,
    *,
    output: Callable[[Decomposition], Mapping[str, Any]] | None = None,
    dtype: Any = None,
    key: Array | None = None,
) -> "xr.Dataset":
    """Decompose a model at every point of a grid, into an `xarray.Dataset`.

    Args:
        model: supplies the inputs that the grid leaves alone.
        grid: maps inputs, by dotted name, to axes, and means their product. An axis is a sequence of values, or a
            mapping from labels to values. A DataFrame is a list of points instead.
        output: maps one point's `Decomposition` to a dict of arrays, which replace the default variables. It is
            traced, once for each function object and set of shapes.
        dtype: float64 (the default, except on a TPU) or float32.
        key: for engines that sample.

    Returns:
        By default `predictive_mean`, `total`, `residual`, and every term under a name such as "mu|nu" for T(mu | nu).
        With more than six variables those names label a dimension `term` of one variable, `terms`. What is constant
        along an axis takes no memory along it, and is read-only.

    >>> import jppv
    >>> model = jppv.models.Normal(prior_mean=0, prior_sd=1, noise_sd=1, n=1, ybar=0)
    >>> ds = jppv.sweep(model, {"n": [0, 1, 3], "prior_sd": [1, 2]})
    >>> print(ds["mu|"].sel(prior_sd=1).values)
    [1.   0.5  0.25]
    """
    require_model(model)
    if in_transform():
        raise ValueError("sweep() fills host memory, so it cannot run under jit, vmap or grad. Use over_grid() there.")
    dtype, points = eager_dtype(dtype), read_grid(model, grid)
    cases = list(points.cases(model))
    unlabelled = Labels(model.labels.dims)  # new coordinates are no reason to compile
    jobs = [
        _stream.prepare(checked, output, case.replace({}, labels=unlabelled), key, points.varying, dtype)
        for _, case in cases
    ]

    from ._collect import collector

    result = collector(points, model, [job.plan.program for job in jobs], default=output is None)
    with _stream.progress(result.points) as advance:
        for (picks, case), job in zip(cases, jobs):
            writers = result.writers(job.plan.program, picks)
            if (index := _stream.run(job, writers, advance, keeps=result.keeps)) is not None:
                points.fail(case, picks, index, dtype)
    return result.dataset()
