"""`jppv.sweep`, warm, in float64, with every term in host memory."""

from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np
import numpyro
import numpyro.distributions as dist

import jppv
from jppv._execute import pages
from . import baselines
from .timing import Row, compare

Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SE = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def gaussian_line(k: int) -> tuple[np.ndarray, np.ndarray, jppv.Model]:
    """Random covariances along a line, and the model for them."""
    a, b = np.random.default_rng(k).normal(size=(2, k + 1, k + 1))
    base, slope, names = a @ a.T + np.eye(k + 1), b @ b.T, [f"v{i}" for i in range(k)]
    return base, slope, jppv.from_function(lambda h: jppv.Gaussian(base + h * slope, names), {"h": 0.0})


def gaussian() -> Iterator[Row]:
    for k in range(3, 11):
        base, slope, model = gaussian_line(k)
        h = np.linspace(0, 1, 2 ** int(np.log2(2**26 / (k << (k - 1)))))
        ours, case = partial(jppv.sweep, model, {"h": h}), f"Gaussian, K = {k}, {len(h):,} points"
        compiled = partial(baselines.compiled_subsets, base, slope, h)
        yield compare(case, ours, "a threaded Numba loop", compiled, at_most=2 if k <= 6 else 3)
        # Guards the comparison itself: both must compute the same numbers.
        np.testing.assert_allclose(
            np.sort(np.concatenate(jppv.Decomposition.from_xarray(ours().isel(h=-1)).parts)),
            np.sort(compiled()[-1, :, -1]),
            atol=1e-10,
        )
        if k == 6:
            few = partial(baselines.cholesky_per_ordering, base, slope, h[:512])
            yield compare(case, ours, "a Cholesky per ordering", few, scale=len(h) / 512, at_least=800)._replace(
                first=None
            )


def hierarchy_model() -> jppv.Model:
    """Two levels, as `baselines.broadcast_hierarchy` has them."""
    spreads = {"mu": 1, "nu": 1}
    return jppv.models.NormalHierarchy(levels=("mu", "nu"), level_sd=spreads, prior_mean=0, noise_sd=1, n=1, ybar=0.4)


def hierarchy() -> Iterator[Row]:
    for shape in [(256, 256, 256), (1000, 160, 100)]:
        n, inner, outer = np.arange(1.0, shape[0] + 1), np.geomspace(0.01, 10, shape[1]), np.geomspace(0.1, 9, shape[2])
        ours = partial(jppv.sweep, hierarchy_model(), {"n": n, "level_sd.mu": inner, "level_sd.nu": outer})
        theirs = partial(baselines.broadcast_hierarchy, n, inner, outer, 0.4)
        case = f"NormalHierarchy, {' x '.join(map(str, shape))}"
        yield compare(case, ours, "NumPy broadcasting", theirs, at_least=1.5)
        copied = mock.patch.object(pages, "AVAILABLE", False)(ours)
        yield compare(case, ours, "the same without huge pages", copied, at_least=1.3)._replace(first=None)


def eight_schools(y: np.ndarray, se: np.ndarray) -> None:
    """The non-centred model."""
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", len(y)):
        numpyro.sample("y", dist.Normal(mu + tau * numpyro.sample("z", dist.Normal()), se), obs=y)


def pooling() -> Iterator[Row]:
    refit = baselines.nuts(eight_schools, y=Y, se=SE)
    grid = {"prior_sd": np.geomspace(0.5, 50, 128), "tau_prior.scale": np.geomspace(0.2, 50, 128)}
    for label, group in [("current", 0), ("new", None)]:
        model = jppv.models.PartialPooling(
            y=Y, se=SE, prior_mean=0, prior_sd=5, tau_prior=dist.HalfCauchy(5.0), group=group, se_new=15
        )
        ours = partial(jppv.sweep, model, grid)
        yield compare(
            f"PartialPooling, {label} group, 128 x 128", ours, "NUTS per point", refit, scale=128**2, at_least=3000
        )


def independent_priors(y: np.ndarray) -> None:
    """The semi-conjugate normal."""
    mu, precision = numpyro.sample("mu", dist.Normal(0, 1)), numpyro.sample("precision", dist.Gamma(3, 2))
    numpyro.sample("y", dist.Normal(mu, precision**-0.5), obs=y)


def semi_conjugate() -> Iterator[Row]:
    y = np.array([1.1, 3.9, 2.2, 2.6, 1.4, 3.8])
    model = jppv.models.SemiConjugateNormal.from_data(y, prior_mean=0, prior_sd=1, prior_shape=3, prior_rate=2)
    ours = partial(
        jppv.sweep, model, {"prior_sd": np.geomspace(0.1, 10, 128), "prior_rate": np.geomspace(0.1, 10, 128)}
    )
    refit = baselines.nuts(independent_priors, y=y)
    yield compare("SemiConjugateNormal, 128 x 128", ours, "NUTS per point", refit, scale=128**2, at_least=3000)
