"""A regression with an intercept for each group."""

from typing import Any

import numpyro
import numpyro.distributions as dist


def model(x: Any, group: Any, groups: int, slope_sd: float, y: Any = None) -> None:
    """The function that you would give to `MCMC` and `Predictive`."""
    level = numpyro.sample("level", dist.Normal(0, 5))
    slope = numpyro.sample("slope", dist.Normal(0, slope_sd))
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    with numpyro.plate("groups", groups):
        effect = numpyro.sample("effect", dist.Normal(level, spread))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(effect[group] + slope * x, noise), obs=y)
