"""The gallery's models beside NumPyro: mean and total from `MCMC` and `Predictive`, and a term by nested simulation."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs, Predictive

import jppv
from .gallery import Example, examples
from .timing import Row

CHAINS, DRAWS, BATCHES = 4, 5000, 40
OUTER, INNER = 1000, 200
NESTED = {"regression": "b_age", "zero_inflated": "on_gate", "autoregression": "const", "state_space": "drift"}
# `Predictive` cannot lengthen a plate, so the new elements of these standard normal sites are drawn here.
LONGER = {"hierarchical": {"level_decentered": 1, "trend_decentered": 1}, "gaussian_process": {"white": 2}}
ERRORS = 4  # the most that any of some dozens of gaps should be


def _fit(fn: Any, example: Example, key: jax.Array, **sizes: Any) -> dict[str, Any]:
    kernel = NUTS(fn, target_accept_prob=0.9)
    mcmc = MCMC(DiscreteHMCGibbs(kernel) if example.fresh else kernel, progress_bar=False, **sizes)
    mcmc.run(key, **example.inputs)
    return {name: x for name, x in mcmc.get_samples().items() if name not in example.fresh}


def _predict(fn: Any, example: Example, samples: dict[str, Any], key: jax.Array) -> jax.Array:
    """Draws of Y, shaped (draw, prediction)."""
    inputs = example.inputs | example.new
    if example.predict != "forecast":
        del inputs[list(example.inputs)[-1]]  # the data
    draws = Predictive(fn, samples, return_sites=[example.predict])(key, **inputs)[example.predict]
    return draws.reshape(len(draws), -1)


def _gap(ours: Any, error: Any, batches: np.ndarray) -> float:
    """The greatest difference from the batches' average, in standard errors of the difference."""
    variance = np.ravel(error) ** 2 + batches.var(axis=0, ddof=1) / len(batches)
    return float(np.max(abs(np.ravel(ours) - batches.mean(axis=0)) / np.sqrt(variance)))


def _nested(example: Example, site: str, samples: dict[str, Any]) -> np.ndarray:
    """Batches of Var E[Y | site], as the covariance of two runs that each hold the site at one posterior draw."""

    def mean(value: jax.Array, key: jax.Array) -> jax.Array:
        held, keys = handlers.condition(example.fn, {site: value}), jax.random.split(key)
        return _predict(held, example, _fit(held, example, keys[0], num_warmup=INNER, num_samples=INNER), keys[1]).mean(
            0
        )

    values, keys = samples[site][:: CHAINS * DRAWS // OUTER], jax.random.split(jax.random.key(3), (2, OUTER))
    means = np.asarray(jax.lax.map(lambda task: mean(*task), (jax.numpy.concatenate([values] * 2), keys.ravel())))
    first, second = (x - x.mean(axis=0) for x in np.split(means, 2))
    return (first * second).reshape(BATCHES, OUTER // BATCHES, -1).mean(axis=1)


def _rows(name: str, example: Example) -> Iterator[Row]:
    start = time.perf_counter()
    try:
        d = jppv.decompose(example.model())
    except ValueError as error:
        print(f"{name} is refused: {error}")
        return
    first = time.perf_counter() - start
    with jax.enable_x64(True):
        sizes = {"num_warmup": 1000, "num_samples": DRAWS, "num_chains": CHAINS, "chain_method": "sequential"}
        samples, random = _fit(example.fn, example, jax.random.key(1), **sizes), np.random.default_rng(0)
        more = {
            site: np.c_[samples[site], random.normal(size=(CHAINS * DRAWS, n))]
            for site, n in LONGER.get(name, {}).items()
        }
        draws = np.asarray(_predict(example.fn, example, samples | more, jax.random.key(2)), float)
        term = _nested(example, NESTED[name], samples) if name in NESTED else None
    means, totals = (
        x.reshape(BATCHES, -1, x.shape[1]).mean(axis=1) for x in (draws, (draws - draws.mean(axis=0)) ** 2)
    )
    gap = max(_gap(d.mean, d.stderr(lambda d: d.mean), means), _gap(d.total, d.stderr(lambda d: d.total), totals))
    yield Row(f"{name}: mean and total", "standard errors from Predictive", gap, ERRORS, True, first)
    if term is not None:
        gap = _gap(d.term(NESTED[name]), d.stderr(lambda d: d.term(NESTED[name])), term)
        yield Row(f"{name}: T({NESTED[name]})", "standard errors from nested simulation", gap, ERRORS, True)


def gallery(*names: str) -> Iterator[Row]:
    for name, example in examples().items():
        yield from _rows(name, example) if name in names or not names else ()
