"""NumPyro models that are Gaussian given their spreads, with default settings, beside one fit by NUTS."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import jppv
from . import baselines, posteriors
from .gallery import Example, examples
from .timing import Row, compare


def process(x: Any, y: Any) -> None:
    """A Gaussian process with an unknown length scale. The points to predict at follow those that are observed."""
    length = numpyro.sample("length", dist.LogNormal(0, 0.5))
    kernel = jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + 1e-6 * jnp.eye(len(x))
    f = numpyro.sample("f", dist.MultivariateNormal(jnp.zeros(len(x)), kernel))
    numpyro.sample("y", dist.Normal(f[: len(y)], 0.2), obs=y)


def _examples() -> dict[str, Example]:
    gallery, x = examples(), np.linspace(0, 4, 15)
    grouped = (posteriors.varying_intercepts, "first", ("mu", "effect", "slope"), posteriors.groups(), {})
    return {
        "eight schools": Example(posteriors.eight_schools, "first", ("mu", "tau", "theta"), posteriors.SCHOOLS, {}),
        "919 observations in 85 groups": Example(*grouped),
        "a line for each of 15 patients": gallery["hierarchical"],
        "a local level over 30 steps": gallery["state_space"],
        "a process at 15 + 200 points": Example(
            process, "f", ("length", "f"), {"x": x, "y": np.sin(2 * x)}, {"x": np.r_[x, np.linspace(0, 5, 200)]}
        ),
    }


def beside_nuts() -> Iterator[Row]:
    for case, example in _examples().items():
        ours, refit = partial(jppv.decompose, example.model()), baselines.nuts(example.fn, **example.inputs)
        row, d = compare(case, ours, "one fit", refit, at_most=0.2, rounds=3), ours()
        yield row
        yield Row(
            case, "greatest error over the explained variance", np.max(d.stderr(type(d).shapley).T / d.explained())
        )
    model, axis = posteriors.schools(method="auto"), np.geomspace(1, 10, 32)
    ours = partial(jppv.sweep, model, {"prior_sd": axis, "scale": axis})
    refit = baselines.nuts(posteriors.eight_schools, **posteriors.SCHOOLS)
    yield compare("eight schools, 32 x 32 priors", ours, "NUTS per point", refit, scale=1024, at_least=100, rounds=1)
