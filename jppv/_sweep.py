"""The verb `sweep`."""

from collections.abc import Callable, Mapping
from math import prod
from os import PathLike
from typing import TYPE_CHECKING, Any

import jax
from jax import Array

from ._decompose import require_model
from ._decomposition import Decomposition
from ._devices import read_devices
from ._differentiate import read_wrt
from ._evaluate import solve
from ._fingerprint import of_values
from ._grid import read_grid
from ._labels import Labels
from ._model import Model
from ._names import Names, as_names
from ._plan import prepare
from ._precision import eager_dtype, in_transform
from ._progress import progress
from ._views import Wanted, tabulated

if TYPE_CHECKING:
    import xarray as xr

_MOST_POINTS = 2**53  # up to which a float64 counts exactly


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
) -> "xr.Dataset":
    """Decompose a model at every point of a grid, into an `xarray.Dataset`.

    Args:
        model: supplies the inputs that the grid leaves alone.
        grid: maps inputs, by dotted name, to axes, and means their product. An axis is a sequence of values, or a
            mapping from labels to values. A DataFrame or a `Design` is a list of points instead.
        output: maps one point's `Decomposition` to a dict of arrays, which replace the default variables. It is
            traced, once for each function object and set of shapes.
        reduce: dimensions to collapse on the device into one, `statistic`: "min", "mean" and "max". For a variable x
            and such a dimension n, the variable "x@n" says where along n each `extreme` lies. A NaN is never skipped.
        wrt: inputs to differentiate by. For a variable x and such an input n, the result gains "d(x)_d(n)".
        store: a folder to stream the result to as Zarr, in constant memory. After any interruption the same call
            does the rest. One that holds anything else, or that another run is writing, is refused.
        overwrite: replace a store that holds another sweep, or compute a finished one again.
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
    return annotated_sweep(model, grid, output, reduce, wrt, store, overwrite, dtype, devices, key, lambda ds: ds)


def annotated_sweep(
    model: Model,
    grid: Any,
    output: Any,
    reduce: Names | None,
    wrt: Names | None,
    store: Any,
    overwrite: bool,
    dtype: Any,
    devices: Any,
    key: Array | None,
    annotate: Callable[["xr.Dataset"], "xr.Dataset"],
) -> "xr.Dataset":
    """`sweep`, with a function that adds attributes and coordinates to the result before it is stored."""
    from ._cases import Case, Cases
    from ._record import record
    from ._reduce import Order, Reduction

    require_model(model)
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
        ready, varying = solve(ready, key, dtype, points.varying, inputs)
        arguments = (Wanted(output, inputs, not names), ready.replace({}, labels=unlabelled), key)
        varying = order.varying(varying) if order else varying
        found.append(Case(picks, case, prepare(tabulated, *arguments, varying, dtype, local, digest=stored)))
    cases = Cases(points, model, found, default=output is None)
    work = Reduction(cases, names, order) if order else cases

    with progress(prod(points.shape)) as advance:
        if not stored:
            ds = work.compute(None, advance)
            ds.attrs.update(attrs)
            return annotate(ds)
        from ._resume import fill

        blank = work.blank()
        attrs["jppv_fingerprint"] = of_values(
            [attrs["jppv_format"], attrs["jppv_seed"], dtype.name, sorted(names), attrs["jppv_inputs"]],
            sorted(map(of_values, jax.tree.leaves(model))),
            [points.labels.dims, points.labels.coords, model.labels.coords, points.varying],
            [case.job.digest for case in found],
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
