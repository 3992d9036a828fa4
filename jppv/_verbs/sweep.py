"""The verb `sweep`."""

from collections.abc import Callable, Mapping
from math import prod
from os import PathLike
from typing import Any, NamedTuple

import jax
import xarray as xr
from jax import Array

from jppv._base import interrupts
from jppv._base.labels import Labels
from jppv._base.names import Names, as_names
from jppv._base.precision import computing_in, eager_dtype, in_transform
from jppv._base.progress import progress
from jppv._execute import example, make_job, of_values, prepare, read_devices, read_wrt, staged
from jppv._protocol import Model, require_model, substitute
from jppv._result import Decomposition
from jppv._sweep.cases import Annotate, Case, Cases, tabulated
from jppv._sweep.grid import read_grid
from jppv._sweep.record import record
from jppv._sweep.reduce import Order, Reduction

_MOST_POINTS = 2**53  # up to which a float64 counts exactly


class Annotated(NamedTuple):
    """A grid, with a function that adds attributes and coordinates to the result before it is stored."""

    grid: Any
    annotate: Annotate


@interrupts.noting(deferred=False)
def sweep(
    model: Model,
    grid: Any,
    *,
    output: Callable[[Decomposition], Mapping[str, Any]] | None = None,
    reduce: Names | None = None,
    wrt: Names | None = None,
    store: str | PathLike[str] | None = None,
    overwrite: bool = False,
    dtype: Any = None,
    devices: Any = None,
    key: Array | None = None,
) -> xr.Dataset:
    """Decompose a model at every point of a grid, into an `xarray.Dataset`.

    Args:
        model: supplies the inputs that the grid leaves alone.
        grid: maps inputs, by dotted name, to axes, and means their product. An axis is a sequence of values, or a
            mapping from labels to values. A DataFrame or a `Design` is a list of points instead.
        output: maps one point's `Decomposition` to a dict of arrays, which replace the default variables. It is
            traced, so write it with `jax.numpy`.
        reduce: dimensions to collapse on the device into one, `statistic`: "min", "mean" and "max". For a variable x
            and such a dimension n, the variable "x@n" says where along n each `extreme` lies. A NaN is never skipped.
        wrt: inputs to differentiate by. For a variable x and such an input n, the result gains "d(x)_d(n)".
        store: a folder to stream the result to as Zarr, in constant memory. After any interruption the same call
            does the rest. One that holds anything else, or that another run is writing, is refused.
        overwrite: replace a store that holds another sweep, or compute a finished one again. The old one stays
            until the new one is whole, and other files in the folder are left alone.
        dtype: float64 (the default, except on a TPU) or float32.
        devices: JAX devices, or how many to use; by default all local ones. With a `store`, the processes of
            `jax.distributed` share the work, unless this lists local devices only.
        key: for engines that sample.

    Returns:
        By default `predictive_mean`, `total`, `residual`, and every term under a name such as "mu|nu" for T(mu | nu).
        With more than six variables those names label a dimension `term` of one variable, `terms`. What is constant
        along an axis takes no memory along it, and is read-only. An estimate x also has "stderr(x)".
        A store is read lazily.

    >>> import jppv
    >>> model = jppv.models.Normal(prior_mean=0, prior_sd=1, noise_sd=1, n=1, ybar=0)
    >>> ds = jppv.sweep(model, {"n": [0, 1, 3], "prior_sd": [1, 2]})
    >>> print(ds["mu|"].sel(prior_sd=1).values)
    [1.   0.5  0.25]
    >>> worst = jppv.sweep(model, {"n": [0, 1, 3], "prior_sd": [1, 2]}, reduce=("n", "prior_sd"))
    >>> print(worst["mu|"].sel(statistic="max").item(), worst["mu|@prior_sd"].sel(extreme="max").item())
    4.0 2
    """
    require_model(model)
    grid, annotate = grid if isinstance(grid, Annotated) else (grid, lambda ds: ds)
    if in_transform():
        raise ValueError("sweep() fills host memory, so it cannot run under jit, vmap or grad. Use over_grid() there.")
    if not isinstance(store, str | PathLike | None) or store == "":
        raise ValueError(f"`store` must be the path of a folder, such as 'sweep.zarr'; got {store!r:.80}.")
    dtype, points, names, stored = eager_dtype(dtype), read_grid(model, grid), _read_reduce(reduce), store is not None
    if prod(points.shape) > _MOST_POINTS:
        raise ValueError(f"A grid of {prod(points.shape):.1e} points is more than can be counted. Use fewer points.")
    local, shared = read_devices(devices, stored=stored)
    attrs = record(model, points, dtype, key, names, local.members[0])

    order = Order(points, names) if names else None
    unlabelled = Labels(model.labels.dims)  # new coordinates are no reason to compile
    found = []
    for picks, case in list(points.cases(model)):
        ready, inputs = (case, ()) if wrt is None else read_wrt(case, wrt)
        ready, varying = prepare(ready, key, dtype, points.varying, inputs)
        ready, varying = substitute(ready, {}, labels=unlabelled), order.varying(varying) if order else varying
        with computing_in(dtype):
            fn = None if output is None else staged("output", output, example(ready, key, dtype))
        job = make_job(tabulated, (ready, key, fn), varying, dtype, (inputs, not names), local)
        found.append(Case(picks, case, job._replace(steady=stored)))
    cases = Cases(points, model, found, default=output is None)
    work = Reduction(cases, names, order) if order else cases

    with progress(prod(points.shape)) as advance:
        if not stored:
            ds = work.compute(None, advance)
            ds.attrs.update(attrs)
            return annotate(ds)
        from jppv._sweep.store.resume import fill  # which needs Zarr

        blank = work.blank()
        attrs["jppv_fingerprint"] = of_values(
            [attrs["jppv_format"], attrs["jppv_seed"], dtype.name, sorted(names), attrs["jppv_inputs"]],
            sorted(map(of_values, jax.tree.leaves(model))),
            [points.labels.dims, points.labels.coords, model.labels.coords, points.varying],
            [case.job.digest() for case in found],
            [blank.attrs, {name: (x.dims, x.shape, x.dtype.str) for name, x in blank.variables.items()}],
        )
        return fill(work, blank, store, attrs, annotate, advance, overwrite=overwrite, shared=shared)


def _read_reduce(reduce: Any) -> tuple[str, ...]:
    try:
        names = as_names(() if reduce is None else reduce)
    except ValueError:
        raise ValueError(f"`reduce` must name one or more of the grid's axes; got {reduce!r}.") from None
    if len(set(names)) < len(names):
        raise ValueError(f"`reduce` names {max(names, key=names.count)!r} twice. Name each axis once.")
    return names
