"""What a user would run instead of jppv, in float64. Gaussian ones take the covariance `base + h * slope` at each h."""

from collections.abc import Callable
from itertools import permutations
from typing import Any

import jax
import numba
import numpy as np
import xarray as xr
from numpyro.infer.hmc import hmc
from numpyro.infer.util import initialize_model

WIDTH = 64  # points that the compiled loop takes together


def cholesky_per_ordering(base: np.ndarray, slope: np.ndarray, h: np.ndarray) -> np.ndarray:
    """For each order, a batched Cholesky factor, whose squared last row is that order's terms and the residual."""
    y = len(base) - 1
    terms = []
    for order in permutations(range(y)):
        pick = np.ix_((*order, y), (*order, y))
        terms.append(np.square(np.linalg.cholesky(base[pick] + np.multiply.outer(h, slope[pick]))[:, y]))
    return np.array(terms)


def _schedule(k: int) -> np.ndarray:
    """A depth-first tour of the proper subsets: each one's size, its mask, and the variable just added."""
    tour = []

    def visit(members: tuple[int, ...]) -> None:
        if len(members) < k:
            tour.append((len(members), sum(1 << i for i in members), members[-1] if members else -1))
            for i in range(members[-1] + 1 if members else 0, k):
                visit((*members, i))

    visit(())
    return np.array(tour)


@numba.njit(parallel=True, fastmath=True)
def _tour(base: np.ndarray, slope: np.ndarray, h: np.ndarray, schedule: np.ndarray, out: np.ndarray) -> None:
    k = len(base) - 1
    for part in numba.prange(8):
        stack, gain = np.empty((k, k, k + 1, WIDTH)), np.empty(WIDTH)
        for block in range(len(out) * part // 8, len(out) * (part + 1) // 8):
            row = 0
            for step in range(len(schedule)):
                size, mask, p = schedule[step, 0], schedule[step, 1], schedule[step, 2]
                for i in range(k):
                    if mask & (1 << i):
                        continue
                    if size == 0:
                        for j in range(i, k + 1):
                            for w in range(WIDTH):
                                stack[0, i, j, w] = base[i, j] + slope[i, j] * h[WIDTH * block + w]
                    else:
                        a, b = min(i, p), max(i, p)
                        for w in range(WIDTH):
                            gain[w] = stack[size - 1, a, b, w] / stack[size - 1, p, p, w]
                        for j in range(i, k + 1):
                            # A covariance with an earlier variable that was skipped is never read again.
                            if j == i or j > p:
                                a, b = min(j, p), max(j, p)
                                for w in range(WIDTH):
                                    stack[size, i, j, w] = stack[size - 1, i, j, w] - gain[w] * stack[size - 1, a, b, w]
                    for w in range(WIDTH):
                        out[block, row, w] = stack[size, i, k, w] * stack[size, i, k, w] / stack[size, i, i, w]
                    row += 1


def compiled_subsets(base: np.ndarray, slope: np.ndarray, h: np.ndarray) -> np.ndarray:
    """Each distinct term once, from a threaded and vectorised Numba loop, in blocks of `WIDTH` points."""
    k = len(base) - 1
    out = np.empty((len(h) // WIDTH, k << (k - 1), WIDTH))
    _tour(base, slope, h, _schedule(k), out)
    return out


def broadcast_hierarchy(n: np.ndarray, inner: np.ndarray, outer: np.ndarray, ybar: float) -> dict[str, np.ndarray]:
    """Two normal levels with unit noise and a zero prior mean, broadcast by hand. Only four results fill the grid."""
    n, inner, outer = np.ix_(n, inner**2, outer**2)
    conditional = 1 / (n + 1 / inner)
    marginal = 1 / (n + 1 / (inner + outer))
    top = (conditional / inner) ** 2 / (1 / outer + 1 / (inner + 1 / n))
    return {"mean": marginal * (n * ybar), "total": marginal + 1, "mu|": marginal, "nu|": top, "mu|nu": conditional}


def nuts(model: Callable[..., None], **inputs: Any) -> Callable[[], Any]:
    """A function that runs 500 warm-up and 4,000 further steps of NUTS, and compiles only on its first call."""
    with jax.enable_x64(True):
        setup = initialize_model(jax.random.key(0), model, model_kwargs=inputs)
    start, advance = hmc(setup.potential_fn, algo="NUTS")

    @jax.jit
    def chain(key: jax.Array) -> Any:
        state = start(setup.param_info, num_warmup=500, rng_key=key)
        return jax.lax.scan(lambda state, _: (advance(state), state.z), state, length=4500)[1]

    def fit() -> Any:
        with jax.enable_x64(True):
            return jax.block_until_ready(chain(jax.random.key(1)))

    return fit


def table_by_margins(weights: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """v(S) for every subset, from NumPy's sums over contiguous tables whose last axis is the batch."""
    k, moments, explained = weights.ndim - 1, weights * mean, []
    for mask in range(2**k):
        summed = tuple(axis for axis in range(k) if not mask >> axis & 1)
        ratio = np.square(moments.sum(summed)) / weights.sum(summed)
        explained.append(ratio.reshape(-1, weights.shape[-1]).sum(0))
    return (np.array(explained) - explained[0]) / weights.reshape(-1, weights.shape[-1]).sum(0)


def table_by_ordering(weights: np.ndarray, mean: np.ndarray) -> list[xr.DataArray]:
    """Each order's terms from the innermost out, by xarray's weighted reductions."""
    names = [f"v{i}" for i in range(weights.ndim - 1)]
    table = xr.Dataset({"w": ((*names, "batch"), weights), "m": ((*names, "batch"), mean)})
    chances, terms = table.w / table.w.sum(names), []
    for order in permutations(names):
        chance, values, outer = chances, table.m, list(order)
        while outer:
            inner, grouped = outer.pop(), values.weighted(chance)
            chance, values = chance.sum(inner), grouped.mean(inner)
            terms.append((chance * grouped.var(inner)).sum(outer))
    return terms


def hierarchy_statistics(n: np.ndarray, inner: np.ndarray, outer: np.ndarray, ybar: float, axis: Any) -> dict[str, Any]:
    """`broadcast_hierarchy`, and then each result's minimum, mean and maximum, and the extremes' positions."""
    found = broadcast_hierarchy(n, inner, outer, ybar)
    return {name: [x.min(axis), x.mean(axis), x.max(axis), x.argmin(axis), x.argmax(axis)] for name, x in found.items()}


def write_zarr(path: Any, arrays: dict[str, np.ndarray], like: Any) -> None:
    """Arrays that are already in memory, written with the chunks and codecs that they have in the group `like`."""
    import zarr

    group = zarr.create_group(path)
    for name, values in arrays.items():
        options = {"chunks": like[name].chunks, "compressors": like[name].compressors}
        array = group.create_array(
            name, shape=values.shape, dtype=values.dtype, config={"write_empty_chunks": True}, **options
        )
        array[...] = values
