"""A regression with an intercept for each group."""

from typing import Any

import numpyro
import numpyro.distributions as dist


def model(y: Any, x: Any, group: Any, groups: int, new_x: float, new_group: int, slope_sd: float) -> None:
    """The last site is the new observation, which jppv keeps out of inference."""
    level = numpyro.sample("level", dist.Normal(0, 5))
    slope = numpyro.sample("slope", dist.Normal(0, slope_sd))
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    with numpyro.plate("groups", groups):
        effect = numpyro.sample("effect", dist.Normal(level, spread))
    numpyro.sample("y", dist.Normal(effect[group] + slope * x, noise), obs=y)
    numpyro.sample("y_new", dist.Normal(effect[new_group] + slope * new_x, noise))
