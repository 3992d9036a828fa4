"""What derivatives cost, beside the value and beside central differences."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

import jppv
from jppv import models
from jppv._protocol.inputs import inputs_of, substitute
from . import posteriors, sweeps
from .timing import Row, compare


def _batches() -> Iterator[tuple[str, jppv.Model]]:
    """Models in which every input has a value of its own at each point."""
    random = np.random.default_rng(0)

    def spread(count: int, *names: str) -> dict[str, np.ndarray]:
        return {name: random.uniform(1, 3, count) for name in names}

    inputs = spread(2**18, "prior_mean", "noise_sd", "n", "ybar")
    yield "NormalHierarchy", models.NormalHierarchy(levels=("mu", "nu"), level_sd=spread(2**18, "mu", "nu"), **inputs)
    normal = ("prior_mean", "prior_shape", "prior_rate", "n", "ybar", "yvar")
    yield "NormalGamma", models.NormalGamma(**spread(2**18, "prior_count", *normal))
    root = random.normal(size=(2**13, 5, 8))
    yield "Gaussian, K = 4", jppv.Gaussian(root @ root.mT, tuple("abcd"))
    yield "Table, 4 x 4 x 4", jppv.Table(*random.random((3, 2**12, 4, 4, 4)), tuple("abc"))
    yield "SemiConjugateNormal", models.SemiConjugateNormal(**spread(2**11, "prior_sd", *normal))
    prior = dist.HalfCauchy(random.uniform(1, 9, 2**10))
    inputs = spread(2**10, "prior_mean", "prior_sd", "n")
    yield "PartialPooling", models.PartialPooling(y=sweeps.Y, se=sweeps.SE, tau_prior=prior, group=0, **inputs)


def _in_float64(fn: Callable[[Any], Any], model: jppv.Model) -> Callable[[], Any]:
    with jax.enable_x64(True):
        jitted, model = jax.jit(fn), jax.device_put(model)

    def run() -> Any:
        with jax.enable_x64(True):
            return jax.block_until_ready(jitted(model))

    return run


def _term(model: jppv.Model) -> Any:
    return jppv.decompose(model).term(model.variables[0]).sum()


def _differences(model: jppv.Model, names: list[str]) -> list[Any]:
    def at(name: str, step: float) -> list[np.ndarray]:
        return jax.tree.leaves(jppv.decompose(substitute(model, {name: model.inputs()[name] + step})))

    return [[(above - below) / 2e-6 for above, below in zip(at(name, 1e-6), at(name, -1e-6))] for name in names]


def exact() -> Iterator[Row]:
    for case, model in _batches():
        both, value = _in_float64(jax.value_and_grad(_term), model), _in_float64(_term, model)
        yield compare(f"{case}, one term's gradient", both, "the value", value, at_most=4)
        if names := [
            name for name, x in inputs_of(model).arrays().items() if x.shape == inputs_of(model).batch_shape()
        ]:
            ours, theirs = partial(jppv.sensitivity, model, names), partial(_differences, model, names)
            yield compare(f"{case}, every term's", ours, "central differences", theirs, at_least=2)

    axes = {
        "n": np.arange(1.0, 129),
        "level_sd.mu": np.geomspace(0.1, 9, 128),
        "level_sd.nu": np.geomspace(0.1, 9, 128),
    }

    def differences() -> list[Any]:
        moved = (
            [jppv.sweep(sweeps.hierarchy_model(), axes | {name: x + h}) for h in (1e-6, -1e-6)]
            for name, x in axes.items()
        )
        return [[(above[name].values - below[name].values) / 2e-6 for name in above] for above, below in moved]

    ours = partial(jppv.sweep, sweeps.hierarchy_model(), axes, wrt=list(axes))
    yield compare("NormalHierarchy, a sweep with `wrt`", ours, "central differences", differences, at_least=2)


def sampled() -> Iterator[Row]:
    model, names = posteriors.schools(tolerance=0.02), ["prior_sd", "scale"]
    one, value = partial(jppv.sensitivity, model, of=lambda d: d.term("mu")), partial(jppv.decompose, model)
    yield compare("eight schools, one term in all 18 inputs", one, "the value", value, at_most=4, rounds=3)
    ours, theirs = partial(jppv.sensitivity, model, names), partial(_differences, model, names)
    yield compare("eight schools, every term in 2 inputs", ours, "central differences", theirs, at_least=2, rounds=3)
