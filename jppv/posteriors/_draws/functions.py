"""A user's function of one draw, at every draw."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from functools import cache
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppv._base.labels import Labels, from_series, is_labelled, labels_of
from jppv._base.precision import computing_in, eager_dtype, in_transform, is_traced, unshared
from jppv._protocol import priors
from .source import Source

_TRIES = 32  # calls at one draw, to see whether a function is random


class _Draw(Mapping[str, Any]):
    """One draw, as a user's function sees it. It notes which names are read."""

    def __init__(self, source: Source, pick: Callable[[str], Any]) -> None:
        self.source, self.pick, self.reads = source, pick, dict[str, None]()

    def __getitem__(self, name: str) -> Any:
        self.reads[name] = None
        return self.pick(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __contains__(self, name: object) -> bool:
        return name in self.source

    def __iter__(self) -> Iterator[str]:
        return iter(self.source)

    def __len__(self) -> int:
        return len(self.source)


def _flat(source: Source, name: str, draws: Any = ...) -> Any:
    x = source[name]
    x = source.text.get(name, x)[draws]
    x = x.astype(np.float64) if x.dtype == np.float32 and not in_transform() else x
    return x.reshape(-1, *x.shape[2:])


def _mode() -> Any:
    return nullcontext() if in_transform() else computing_in(eager_dtype())


def read_by(source: Source, fn: Callable[..., Any]) -> dict[str, Any]:
    """The draws that a JAX function of one draw reads."""
    draw = _Draw(source, lambda name: jnp.asarray(unshared(_flat(source, name)[0])))
    with _mode(), priors.lenient():
        jax.eval_shape(lambda: fn(draw))
    return {name: _flat(source, name) for name in draw.reads}


def _labelled(value: Any) -> Any:
    """A Series or a DataFrame as a DataArray; anything else as it is."""
    if not hasattr(value, "columns"):
        return from_series(value, 0)
    import xarray as xr

    names = (str(index.name or default) for index, default in zip(value.axes, ("index", "columns")))
    return xr.DataArray(value.to_numpy(), list(zip(names, map(np.asarray, value.axes))))


def _at_first(source: Source, fn: Callable[..., Any], factor: Any = 1, wrap: Any = None) -> Any:
    """A function at the first draw, in NumPy, which unlike JAX refuses an index out of range. None if it needs JAX.

    `factor` scales the labelled arrays that have its shape. `wrap` takes each as a DataArray, and returns what to pass.
    """

    def pick(name: str) -> Any:
        x = _flat(source, name, np.s_[:1, :1])[0]
        if wrap is not None and np.ndim(x) and name in source.labels:
            import xarray as xr

            return wrap(xr.DataArray(x, dict(source.labels[name].coords), source.labels[name].dims))
        return x * factor if np.ndim(factor) and name in source.labels and x.shape == factor.shape else x

    with _mode(), priors.lenient(), np.errstate(all="ignore"), suppress(TypeError, AttributeError):
        return None if in_transform() else fn(_Draw(source, pick))
    return None


def _tried(source: Source, fn: Callable[..., Any], factor: Any = 1) -> np.ndarray | None:
    return None if (value := _at_first(source, fn, factor)) is None else np.asarray(value, float)


def applied(source: Source, fn: Callable[..., Any]) -> tuple[Any, frozenset[str] | None]:
    """A function at every draw, and the names that fix it. One that is random or not JAX's goes draw by draw."""
    flat = cache(lambda name: _flat(source, name))
    reads, axes = set[str](), list[Any]()

    def at(index: Any) -> Any:
        read = (lambda name: jnp.asarray(unshared(flat(name)))) if is_traced(index) else flat
        draw = _Draw(source, lambda name: read(name)[index])
        value = fn(draw)
        reads.update(draw.reads)
        own = getattr(value, "axes", None) or list(getattr(value, "indexes", {}).values())
        axes[:] = axes or own
        if not all(a is b or a.equals(b) for a, b in zip(axes, own)):
            raise ValueError("A function's labels, or their order, differ from draw to draw. Keep them the same.")
        return jnp.asarray(value) if is_traced(index) else np.asarray(value)

    tries = [_tried(source, fn) for _ in range(_TRIES)]
    random, values = tries[0] is not None and len({x.tobytes() for x in tries if x is not None}) > 1, None
    labelled = is_labelled(_labelled(_at_first(source, fn)))
    with _mode(), priors.lenient():
        with suppress(TypeError, IndexError):
            values = None if random or labelled else jax.vmap(at)(jnp.arange(prod(source.shape)))
        if values is None:
            values = np.stack([at(index) for index in range(prod(source.shape))])
        values = values if is_traced(values) else np.asarray(values)
    return values.reshape(*source.shape, *values.shape[1:]), None if random else frozenset(reads)


def _keeps_order(source: Source, fn: Callable[..., Any], shape: tuple[int, ...]) -> bool:
    """Whether each element of a function's result follows the same element of what it reads, and so has its label."""
    before, places = _tried(source, fn), np.arange(prod(shape)).reshape(shape)
    for bit in range(0 if before is None else int(places.max(initial=0)).bit_length()):
        scaled = places >> bit & 1
        moved = np.asarray(_tried(source, fn, 1 + scaled / 64) != before)
        if (moved & (scaled == 0)).any() and not moved.all():
            return False
    return True


def result_labels(source: Source, fn: Callable[..., Any], reads: Any, shape: tuple[int, ...]) -> Labels | None:
    """Those that a function's result has, as from a DataFrame of new rows; or else those of what it reads."""
    if not is_labelled(result := _labelled(_at_first(source, fn))):
        alike = {source.labels[n] for n in reads or () if n in source.labels and source[n].shape[2:] == shape}
        return alike.pop() if len(alike) == 1 and _keeps_order(source, fn, shape) else None
    # A draw's arrays come bare, so pandas and xarray cannot match them by label. That must make no difference.
    for wrap in (lambda x: x, lambda x: x.to_pandas()) if reads else ():
        try:
            other = _labelled(_at_first(source, fn, wrap=wrap))
            gaps = other.reindex_like(result).transpose(*result.dims).values - result.values
        except (ValueError, LookupError, AttributeError):  # it does not take labelled arrays
            continue
        if (abs(gaps) > 1e-6 * abs(result.values).max()).any():
            raise ValueError(
                "A function combines a draw by position with values whose labels are in another order. Put those "
                "values in the order of the draws."
            )
    return labels_of(result, result.dims)
