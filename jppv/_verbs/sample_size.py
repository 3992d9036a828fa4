"""The verb `sample_size`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv._base.precision import computing_in, unshared
from jppv._execute import evaluate, example, in_dtype, read_wrt, staged
from jppv._protocol import CLOSED_FORM, Model, future_data, inputs_of, needs_fit, require_model, substitute
from jppv._result import Decomposition
from jppv_kernels.pointwise import map_points
from .decompose import decompose
from .probe import Probe, Reading, as_floats

_MOST = 10**12
_EXACT_POINTS, _NOISY_POINTS = 1024, 32  # values of n at a time
_DIPS = 8  # local minima that are looked into, on each level
_CHEAP_DRAWS, _COSTLY_DRAWS = 2**14, 2**10

Future = Callable[[Array, Array], Mapping[str, Any]]


class SampleSize(int):
    """A whole n. `value` is the quantity there, and `stderr` its standard error, which is zero if it is exact."""

    value: float
    stderr: float


@partial(jax.jit, static_argnums=(5, 6))
def _averaged(model: Model, key: Array, fn: Any, sizes: Array, future: Any, draws: int, dtype: np.dtype) -> Reading:
    def point(fixed: tuple[Model, Any], n: Array, seed: Array) -> Array:
        model, fn = fixed
        own = jax.random.fold_in(key, seed)  # the same for every n, so that the average is smooth in it
        changes = future_data(model, own, n) if future is None else future(own, n)
        for name in changes:
            inputs_of(model)[name]
        d, valid = evaluate(substitute(model, {**changes, "n": n}), key, dtype)
        return jnp.where(valid.all(), as_floats(fn, d), jnp.nan)

    mapped, shape = [sizes, jnp.arange(draws)], (len(sizes), draws)
    values = map_points(point, (in_dtype(model, dtype), fn), mapped, [(0,), (1,)], shape)
    return Reading(values.mean(axis=1), (values - values[:, :1]).std(axis=1, ddof=1) / draws**0.5, {})  # type: ignore[arg-type]


def _spread(low: int, high: int, count: int) -> np.ndarray:
    """Up to `count` whole numbers from low to high: every one at first, and then in geometric steps."""
    if high - low < count:
        return np.arange(low, high + 1)
    steps = np.minimum(np.geomspace(low + 1, high + 1, count).round().astype(np.int64) - 1, high)
    return np.unique(np.maximum(steps, np.arange(low, low + count)))


class _Search:
    """For the first n at which a reading is below a target."""

    def __init__(self, read: Callable[[np.ndarray], Reading], below: float, count: int) -> None:
        self._read, self._below, self._count = read, below, count
        self.seen = dict[int, tuple[float, float]]()

    def first(self, low: int, high: int) -> int | None:
        """It scans, then looks closer at each dip and at the first crossing, down to neighbouring numbers."""
        sizes = _spread(low, high, self._count)
        if new := [n for n in sizes.tolist() if n not in self.seen]:
            value, error, _ = self._read(np.pad(np.array(new, float), (0, self._count - len(new)), mode="edge"))
            self.seen |= zip(new, zip(value.tolist(), error.tolist()))
        value, error = np.array([self.seen[n] for n in sizes.tolist()]).T
        hits = np.flatnonzero(value < self._below)
        end = hits[0] if len(hits) else len(sizes)
        with np.errstate(invalid="ignore"):
            rise = np.maximum(value[:-2], value[2:]) - value[1:-1]
            # Between its neighbours, a smooth dip goes no deeper than they stand above it.
            lowest = value[1:-1] <= np.minimum(value[:-2], value[2:])
            dips = lowest & (value[1:-1] - rise < self._below) & (rise > 4 * error[1:-1])
        brackets = [(i, i + 2) for i in np.flatnonzero(dips[: max(end - 1, 0)])[:_DIPS]]
        for left, right in brackets + [(end - 1, end)] * bool(len(hits) and end):
            gaps = sizes[right] - sizes[left] > right - left
            if gaps and (found := self.first(int(sizes[left]), int(sizes[right]))) is not None:
                return found
        return int(sizes[end]) if len(hits) else None


def sample_size(
    model: Model,
    quantity: Callable[[Decomposition], Any],
    *,
    below: float,
    future: bool | Future = False,
    at_most: int = _MOST,
    key: Array | None = None,
) -> SampleSize:
    """The smallest whole n at which `quantity(d) < below`. The quantity need not fall steadily with n.

    Args:
        model: one with an input `n`. That of a NumPyro model goes up to the number of its observations.
        quantity: a JAX function that returns one number.
        below: the target.
        future: by default the data's summaries stay as they are, and n starts from 0. With True, n starts from the
            model's own, and the quantity is averaged over the further data that the model predicts. A function
            `future(key, n)` that draws the inputs for n observations does the same for a model of your own.
        at_most: where the search gives up, and raises a `ValueError` that says how near it came.
        key: for `future`, and for engines that sample.

    >>> import jppv
    >>> model = jppv.models.Normal(prior_mean=0, prior_sd=1, noise_sd=1, n=1, ybar=0)
    >>> print(jppv.sample_size(model, lambda d: d.term("mu"), below=0.0101))
    99
    """
    require_model(model)
    if "n" not in inputs_of(model):
        raise ValueError(f"sample_size() varies `n`, and this model has none. Its inputs: {', '.join(model.inputs())}.")
    if not isinstance(below, int | float | np.number | np.ndarray | jax.Array) or np.ndim(below) or np.isnan(below):
        raise ValueError(f"`below` must be one number; got {below!r:.80}.")
    inputs = inputs_of(model := read_wrt(model, "n")[0])
    probe = Probe(model, {"n": np.ravel(inputs["n"])[0]} if future is False else {}, "quantity", quantity, key)
    low, high = 0, int(min(at_most, 2**53, inputs.most_observations()))
    if future is False:
        noisy = needs_fit(probe.model) or probe.estimates()
        search = _Search(lambda sizes: probe({"n": sizes}), float(below), _NOISY_POINTS if noisy else _EXACT_POINTS)
    else:
        if future is True and inputs.batch_shape():
            raise ValueError("With `future`, give sample_size() one model, and not a batch.")
        low = int(np.ceil(np.max(inputs["n"])))
        search = _Search(partial(_over_futures, probe, None if future is True else future), float(below), _NOISY_POINTS)
    if high < low:
        raise ValueError(f"`at_most` must be at least {low}; got {at_most}.")
    found = search.first(low, high)
    _require_answer(model, key, search.seen, found, below, high)
    assert found is not None
    size = SampleSize(found)
    size.value, size.stderr = search.seen[found]
    return size


def _over_futures(probe: Probe, future: Future | None, sizes: np.ndarray) -> Reading:
    key, dtype = jax.random.key(0) if probe.key is None else probe.key, probe.dtype
    with computing_in(dtype):
        d = example(probe.model, key, dtype)
        draws = _CHEAP_DRAWS if d.method == CLOSED_FORM else _COSTLY_DRAWS
        future = future and staged("future", future, key, jnp.zeros((), dtype))
        arguments = unshared((probe.model, key, probe.function(d), sizes.astype(dtype), future))
        return jax.tree.map(np.asarray, _averaged(*arguments, draws, dtype))


def _require_answer(
    model: Model, key: Array | None, seen: dict[int, Any], found: int | None, below: float, high: int
) -> None:
    """A model may be improper until it has some data. After that, an invalid n could hide the answer."""
    valid = sorted(n for n, (value, _) in seen.items() if not np.isnan(value))
    low, limit = valid[0] if valid else -1, np.inf if found is None else found
    invalid = sorted(n for n in seen.keys() - set(valid) if low < n < limit)
    if invalid and (found is not None or not valid):
        decompose(substitute(model, {"n": np.float64(invalid[-1])}), key=key)  # raises, if the model is the cause
        raise ValueError(f"`quantity` is NaN at n = {invalid[-1]:,}.")
    if found is None:
        best = min(valid, key=lambda n: seen[n][0])
        reach = f"{high:,}" if not invalid else f"{invalid[0]:,}, where it becomes NaN,"
        raise ValueError(
            f"No n up to {reach} brings the quantity below {below:g}. "
            f"Its least value is {seen[best][0]:.6g}, at n = {best:,}."
        )
