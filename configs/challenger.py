"""Distress of O-rings, averaged over three links and every subset of three covariates."""

from itertools import combinations
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import jppv

RINGS = 6
LINKS = {"logit": jax.nn.sigmoid, "probit": jax.scipy.special.ndtr, "cloglog": lambda x: -jnp.expm1(-jnp.exp(x))}
COVARIATES = ("x", "x2", "pressure")


def regression(
    temperature: Any, pressure: Any, distressed: Any, new_temperature: Any, new_pressure: Any, link: Any, used: Any
) -> None:
    """One member. Its link and covariates are arrays, so that members of one size share a compiled program."""
    prior_sd = jnp.ones(1 + len(used)).at[0].set(5)
    coefficients = numpyro.sample("coefficients", dist.Normal(0, prior_sd))

    def rings(temperature: Any, pressure: Any) -> dist.Distribution:
        x = (temperature - 70) / 10
        columns = jnp.stack([x, x**2, (pressure - 150) / 100], axis=-1)[..., used]
        return dist.Binomial(
            RINGS, jax.lax.switch(link, [*LINKS.values()], coefficients[0] + columns @ coefficients[1:])
        )

    numpyro.sample("distressed", rings(temperature, pressure), obs=distressed)
    numpyro.sample("new_distressed", rings(new_temperature, new_pressure))


def average(**inputs: Any) -> jppv.Model:
    """The 24 members, with equal prior weights."""
    members = {
        (link, "+".join(COVARIATES[i] for i in used) or "none"): jppv.from_numpyro(
            regression,
            predict="new_distressed",
            variables="coefficients",
            inputs=inputs | {"link": np.int32(number), "used": np.array(used, int)},
        )
        for number, link in enumerate(LINKS)
        for size in range(len(COVARIATES) + 1)
        for used in combinations(range(len(COVARIATES)), size)
    }
    return jppv.ModelAverage(members, ("link", "covariates"))
