"""NumPyro models beside NUTS, and whether the errors of every estimate cover the truth."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import jppv
from . import baselines
from .draws import FUNCTIONS, NAMES, SUBSETS, chains, true_shares
from .sweeps import SE, Y
from .timing import Row, compare, seconds

SCHOOLS = {"y": Y, "se": SE, "prior_sd": 5.0, "scale": 5.0}
REFIT = 4000  # the draws of `baselines.nuts`
REPLICATIONS = 100


def eight_schools(y: Any, se: Any, prior_sd: Any, scale: Any) -> None:
    """The non-centred model."""
    mu, tau = numpyro.sample("mu", dist.Normal(0, prior_sd)), numpyro.sample("tau", dist.HalfCauchy(scale))
    with numpyro.plate("schools", len(y)):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
        numpyro.sample("y", dist.Normal(theta, se), obs=y)
    numpyro.deterministic("first", theta[0])


def varying_intercepts(y: Any, x: Any, group: Any) -> None:
    """A regression with 85 groups."""
    mu, slope = (numpyro.sample(name, dist.Normal(0, 5)) for name in ("mu", "slope"))
    spread, noise = (numpyro.sample(name, dist.HalfNormal(1)) for name in ("spread", "noise"))
    effect = numpyro.sample("effect", dist.Normal(mu, spread).expand([85]))
    numpyro.sample("y", dist.Normal(effect[group] + slope * x, noise), obs=y)
    numpyro.deterministic("first", effect[0] + slope)


def schools(**options: Any) -> jppv.Model:
    """For the first school's effect."""
    return jppv.from_numpyro(
        eight_schools,
        predict="first",
        variables=("mu", "tau", "theta"),
        inputs=SCHOOLS,
        **{"method": "resampling"} | options,
    )


def _exact_schools() -> jppv.Model:
    return jppv.models.PartialPooling(y=Y, se=SE, prior_mean=0, prior_sd=5, tau_prior=dist.HalfCauchy(5.0), group=0)


def _terms(d: Any, variables: tuple[str, ...] = ("mu", "tau", "theta")) -> np.ndarray:
    subsets = (s for size in range(len(variables)) for s in itertools.combinations(variables, size))
    return np.stack([d.term(name, given) for given in subsets for name in variables if name not in given], axis=-1)


def groups() -> dict[str, np.ndarray]:
    """919 observations in 85 groups of very unequal sizes."""
    random = np.random.default_rng(0)
    group, x = (85 * random.random(919) ** 2).astype(int), random.integers(0, 2, 919).astype(float)
    return {"y": random.normal(1.4, 0.33, 85)[group] - 0.7 * x + random.normal(0, 0.75, 919), "x": x, "group": group}


def sampling() -> Iterator[Row]:
    data = groups()
    grouped = jppv.from_numpyro(
        varying_intercepts, predict="first", variables=("mu", "effect", "slope"), inputs=data, method="resampling"
    )
    for case, model, fn, inputs in [
        ("eight schools", schools(), eight_schools, SCHOOLS),
        ("919 observations in 85 groups", grouped, varying_intercepts, data),
    ]:
        first = seconds(partial(jppv.decompose, model))
        draws, ours = jppv.decompose(model).diagnostics["draws"], partial(jppv.decompose, model)
        refit, case = baselines.nuts(fn, **inputs), f"{case}, {draws:,.0f} draws"
        yield compare(case, ours, "NUTS for as many draws", refit, scale=draws / REFIT, at_most=3, rounds=3)._replace(
            first=first
        )


def anchors() -> Iterator[Row]:
    model, axis = schools(tolerance=0.02), np.geomspace(1, 10, 32)
    ours, case = partial(jppv.sweep, model, {"prior_sd": axis, "scale": axis}), "eight schools, 32 x 32 priors"
    yield compare(
        case, ours, "NUTS per point", baselines.nuts(eight_schools, **SCHOOLS), scale=1024, at_least=20, rounds=3
    )
    points = [{"prior_sd": np.array(a), "scale": np.array(b)} for a in axis[5::11] for b in axis[5::11]]

    def each() -> None:
        for point in points:
            jppv.decompose(model.replace(point))

    yield compare(case, ours, "decompose per point", each, scale=1024 / len(points), at_least=50, rounds=3)._replace(
        first=None
    )

    wide = [np.geomspace(0.5, 30, 12), np.geomspace(0.2, 20, 12)]
    found = jppv.Decomposition.from_xarray(jppv.sweep(model, dict(zip(("prior_sd", "scale"), wide))))
    exact = jppv.Decomposition.from_xarray(
        jppv.sweep(_exact_schools(), dict(zip(("prior_sd", "tau_prior.scale"), wide)))
    )
    worst = (abs(_terms(found) - _terms(exact)).max(axis=-1) / exact.explained()).max()
    yield Row("eight schools, 12 x 12 wide priors", "worst error over the explained variance", worst, 0.07, True)


def coverage() -> Iterator[Row]:
    """The share of the non-zero terms that lie within two standard errors of the truth."""

    def row(
        case: str, estimate: Callable[[jax.Array], Any], terms: Callable[[Any], np.ndarray], truth: np.ndarray
    ) -> Row:
        found = (estimate(seed) for seed in range(REPLICATIONS))
        covered = np.array([abs(terms(d) - truth) <= 2 * d.stderr(terms) for d in found])
        return Row(case, "covered by two standard errors", covered[:, abs(truth) > 1e-4].mean(), 0.9)

    def keyed(verb: Callable[..., Any], *arguments: Any) -> Callable[[int], Any]:
        return lambda seed: verb(*arguments, key=jax.random.key(seed))

    truth = _terms(jppv.decompose(_exact_schools()))
    for method in ("collapsed", "resampling", "regression"):
        yield row(
            f"eight schools, {method}", keyed(jppv.decompose, schools(method=method, tolerance=0.02)), _terms, truth
        )
    slopes, exact = (
        keyed(jppv.sensitivity, schools(tolerance=0.03), "scale"),
        jppv.sensitivity(_exact_schools(), "tau_prior.scale"),
    )
    yield row(
        "eight schools, derivatives", lambda seed: slopes(seed)["scale"], _terms, _terms(exact["tau_prior.scale"])
    )
    swept = keyed(jppv.sweep, schools(tolerance=0.04), {"scale": [2.5, 5, 8]})
    exact = jppv.Decomposition.from_xarray(jppv.sweep(_exact_schools(), {"tau_prior.scale": [2.5, 5, 8]}))
    yield row(
        "eight schools, reweighted", lambda seed: jppv.Decomposition.from_xarray(swept(seed)), _terms, _terms(exact)
    )

    correlation, transform, m = next(iter(FUNCTIONS.values()))
    variance = (1 - np.exp(-2)) / 2 + 1 + 0.5 + 0.09
    v = dict(zip((frozenset(NAMES[i] for i in s) for s in SUBSETS), variance * true_shares(correlation, transform, m)))

    class Truth:
        def term(self, name: str, given: tuple[str, ...]) -> float:
            return v[frozenset({name, *given})] - v.get(frozenset(given), 0)

    terms = partial(_terms, variables=NAMES[:3])
    for memory in (0, 0.5, 0.9):
        estimate = partial(lambda memory, seed: jppv.decompose(chains(seed, memory)), memory)
        yield row(f"draws with autocorrelation {memory}", estimate, terms, terms(Truth()).round(3))
