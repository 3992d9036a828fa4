"""The verb `minimize`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy.stats import qmc

from jppv._base.precision import computing_in
from jppv._execute import read_wrt
from jppv._protocol import Inputs, Model, inputs_of, require_model, substitute
from jppv._protocol.domains import as_numbers
from jppv._result import Decomposition
from .decompose import decompose
from .probe import Probe, as_floats

_STARTS = 32
_SURVEY = 32  # batches of points that the starts are chosen from
_STEPS = 400
_ZOOMS = 3
_LBFGS = optax.scale_by_lbfgs()


class Minimum(NamedTuple):
    """The best inputs found, and the objective there."""

    inputs: dict[str, Any]
    value: float
    converged: bool
    stderr: float  # of the value; zero from exact engines
    decomposition: Decomposition


class _Box:
    """The bounds as a unit cube. An input that spans orders of magnitude is spaced by its logarithm."""

    def __init__(self, inputs: Inputs, bounds: Mapping[str, Any]) -> None:
        self.shapes, ends = {}, []
        for name, pair in bounds.items():
            if not isinstance(pair, tuple | list | np.ndarray) or len(pair) != 2:
                raise ValueError(f"The bounds of `{name}` must be a pair (low, high); got {pair!r:.80}.")
            if inner := inputs.arrays(name):
                raise ValueError(f"`{name}` is not a number. Give bounds for {' or '.join(inner)}.")
            self.shapes[name] = shape = inputs.core_shape(name)
            try:
                low, high = (np.broadcast_to(as_numbers(name, end), shape) for end in pair)
            except ValueError:
                raise ValueError(f"The bounds of `{name}` must be numbers, or arrays of its shape {shape}.") from None
            if not (np.isfinite(np.stack([low, high])).all() and (low <= high).all()):
                raise ValueError(f"The bounds of `{name}` must be finite, with the lower first; got {pair!r:.80}.")
            if (domain := inputs.domains().get(name)) is not None:
                domain.require(name, np.array([low, high]))
            ends.append([low.ravel(), high.ravel()])
        self.low, self.high = np.concatenate(ends, axis=1).astype(float)
        # From zero, the spacing is logarithmic over three orders and linear below.
        self.shift = np.where(self.low == 0, self.high / 1000, 0)
        self.logarithmic = (self.low >= 0) & (self.high > 10 * self.low)

    def inputs(self, unit: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The inputs at points of the cube, and the rate at which each coordinate moves."""
        base = np.where(self.logarithmic, self.low + self.shift, 1)
        span = np.log(np.where(self.logarithmic, self.high + self.shift, 1) / base)
        grown = base * np.exp(span * unit)
        x = np.where(self.logarithmic, grown - self.shift, self.low + (self.high - self.low) * unit)
        x = np.where(unit <= 0, self.low, np.where(unit >= 1, self.high, np.clip(x, self.low, self.high)))
        parts = np.split(x, np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes.values()]), axis=1)
        found = {name: part.reshape(len(unit), *shape) for (name, shape), part in zip(self.shapes.items(), parts)}
        return found, np.where(self.logarithmic, grown * span, self.high - self.low)

    def at(self, unit: np.ndarray) -> dict[str, Any]:
        """The inputs at one point of the cube."""
        return {name: x[0] for name, x in self.inputs(unit[None])[0].items()}

    def design(self, count: int) -> np.ndarray:
        """Sobol points, stretched so that some lie on the faces and corners, where extremes so often are."""
        return np.clip(qmc.Sobol(len(self.low), seed=0).random(count) * 1.2 - 0.1, 0, 1)


@jax.jit
def _directions(state: Any, angles: Array, derivatives: Array, moved: Array, kept: Array) -> tuple[Any, Array]:
    """L-BFGS for each start that has moved. One whose direction does not descend starts afresh."""

    def one(state: Any, angle: Array, gradient: Array, moved: Array, kept: Array) -> tuple[Any, Array]:
        step, new = _LBFGS.update(gradient, state, angle)
        afresh = _LBFGS.update(gradient, _LBFGS.init(angle), angle)
        found = optax.tree.where(jnp.sum(step * gradient) > 0, (step, new), afresh)
        return optax.tree.where(moved, found[::-1], (state, kept))

    with jax.numpy_dtype_promotion("standard"):  # Optax mixes widths of integers
        return jax.vmap(one)(state, angles, derivatives, moved, kept)


def _descend(probe: Probe, box: _Box) -> tuple[np.ndarray, bool]:
    """From the best of a survey, all at once. A coordinate is sin^2 of a free angle, so the faces need no care."""

    def at(angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs, rates = box.inputs(np.sin(angles) ** 2)
        value, _, derivatives = probe(inputs, gradients=True)
        gradient = np.concatenate([derivatives[name].reshape(len(value), -1) for name in inputs], axis=1)
        gradient = np.nan_to_num(gradient * rates * np.sin(2 * angles), posinf=0, neginf=0)
        return np.where(np.isnan(value), np.inf, value), gradient

    survey = np.arcsin(np.sqrt(box.design(_SURVEY * _STARTS)))
    heights = np.concatenate([at(batch)[0] for batch in np.split(survey, _SURVEY)])
    finite = heights[np.isfinite(heights)]
    if not len(finite) or heights.min() == -np.inf:
        return np.sin(survey[heights.argmin()]) ** 2, bool(heights.min() == -np.inf)
    scale = float(np.median(finite) - finite.min()) or float(np.ptp(finite)) or 1.0
    # Points that are lower than their neighbours come first, so that each basin gets a start.
    neighbours = np.argsort(((survey[:, None] - survey[None]) ** 2).sum(axis=2), axis=1)[:, : 4 + 2 * survey.shape[1]]
    ranked = np.lexsort((heights, heights > heights[neighbours].min(axis=1)))
    ranked = ranked[np.sort(np.unique(survey[ranked], axis=0, return_index=True)[1])]
    angles = np.clip(survey[np.resize(ranked, _STARTS)], 0.02, np.pi / 2 - 0.02)  # on a face the gradient is 0

    (value, gradient), length = at(angles), np.full(_STARTS, 0.1)
    moved, blocked, done = np.ones(_STARTS, bool), np.zeros(_STARTS, bool), np.zeros(_STARTS, bool)
    state, step = jax.vmap(_LBFGS.init)(jnp.asarray(angles)), np.zeros_like(angles)
    for _ in range(_STEPS):
        state, step = _directions(state, angles, gradient / scale, moved, step)
        step = np.nan_to_num(np.asarray(step))
        length = np.minimum(length, 0.5 / np.maximum(abs(step).max(axis=1), 1e-300))
        done |= length * abs(step).max(axis=1) < 1e-10
        if done.all():
            break
        trial = angles - length[:, None] * step
        new, new_gradient = at(trial)
        moved = ~done & (new < value - 1e-4 * length * np.sum(step * gradient, axis=1))
        blocked = np.where(done, blocked, np.isinf(new) & np.isfinite(value))
        value, length = np.where(moved, new, value), np.where(moved, 1, length / 4)
        angles, gradient = (np.where(moved[:, None], *pair) for pair in ((trial, angles), (new_gradient, gradient)))
    best, unit = value.argmin(), np.sin(angles) ** 2
    if heights.min() < value[best] - 1e-9 * scale:
        return np.sin(survey[heights.argmin()]) ** 2, False
    converged = (done & ~blocked & (value <= value[best] + 1e-10 * scale)).any()
    return np.where(abs(unit[best] - 0.5) > 0.5 - 1e-9, unit[best].round(), unit[best]), bool(converged)


def _zoom(probe: Probe, box: _Box) -> tuple[np.ndarray, bool]:
    """For estimates, whose gradients are too noisy to follow: ever smaller designs about the best point so far."""
    design, centre = box.design(2 * _STARTS) - 0.5, np.full(len(box.low), 0.5)
    for zoom in range(_ZOOMS):
        unit = np.clip(centre + np.vstack([np.zeros_like(centre), design[1:]]) * 0.35**zoom, 0, 1)
        value, error, _ = probe(box.inputs(unit)[0])
        best = np.nan_to_num(value, nan=np.inf).argmin()
        centre = unit[best]
    return centre, bool(value[0] - value[best] <= 2 * error[best] and not np.isnan(value).any())


@jax.jit
def _with_error(fn: Any, d: Decomposition) -> tuple[Array, Array]:
    return as_floats(fn, d), d.stderr(partial(as_floats, fn))


def minimize(
    model: Model, objective: Callable[[Decomposition], Any], bounds: Mapping[str, Any], *, key: Array | None = None
) -> Minimum:
    """The inputs within a box at which a function of the decomposition is least.

    A survey of the box picks 32 starts, and Optax's L-BFGS runs from all at once. For a sampled model the search zooms
    in instead, until a gain is within the noise, and the value comes from a fit of its own.

    Args:
        model: supplies the inputs that `bounds` leaves alone.
        objective: a JAX function that returns one number. Negate it for a maximum.
        bounds: maps inputs, by dotted name, to (low, high).
        key: for engines that sample.

    >>> import jppv
    >>> model = jppv.models.Normal(prior_mean=0, prior_sd=1, noise_sd=1, n=0, ybar=0)
    >>> best = jppv.minimize(model, lambda d: (d.share("mu") - 0.8) ** 2, {"prior_sd": (0.1, 10)})
    >>> print(best.inputs["prior_sd"].round(6), best.converged)
    2.0 True
    """
    require_model(model)
    if not isinstance(bounds, Mapping) or not bounds:
        raise ValueError('`bounds` must map one or more inputs to (low, high), such as {"prior_sd": (0.1, 10)}.')
    model = read_wrt(model, bounds)[0]
    box = _Box(inputs_of(model), bounds)
    probe = Probe(model, box.at(np.full(len(box.low), 0.5)), "objective", objective, key)
    with computing_in(probe.dtype):
        unit, converged = (_zoom if probe.estimates() else _descend)(probe, box)
    inputs = box.at(unit)
    d = decompose(substitute(probe.model, {name: np.asarray(x) for name, x in inputs.items()}), key=key)
    with computing_in(probe.dtype):
        value, error = _with_error(probe.function(d), d)
    if np.isnan(value):
        raise ValueError("`objective` is NaN throughout the box.")
    return Minimum(inputs, float(value), converged, float(error), d)
