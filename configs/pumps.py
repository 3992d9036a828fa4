"""Failure rates of pumps, drawn from one gamma distribution."""

from typing import Any

import numpyro
import numpyro.distributions as dist


def pumps(time: Any, failures: Any, pump: int, horizon: float, alpha_rate: float = 1.0) -> None:
    """Predicts the failures of one pump over a further `horizon`."""
    alpha = numpyro.sample("alpha", dist.Exponential(alpha_rate))
    beta = numpyro.sample("beta", dist.Gamma(0.1, 1))
    with numpyro.plate("pumps", len(time)):
        theta = numpyro.sample("theta", dist.Gamma(alpha, beta))
        numpyro.sample("failures", dist.Poisson(theta * time), obs=failures)
    numpyro.sample("new_failures", dist.Poisson(theta[pump] * horizon))
