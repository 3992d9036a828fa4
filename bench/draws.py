"""`from_draws`: its speed and error beside R's `earth`, its batches, and its errors where a regression cannot fit."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from scipy import signal, special, stats

import jppv
from .timing import Row, compare, seconds


def _correlation(first_two: float, others: float = 0) -> np.ndarray:
    matrix = np.full((5, 5), others) + (1 - others) * np.eye(5)
    matrix[0, 1] = matrix[1, 0] = first_two
    return matrix


# For each: the correlation of five normal scores, their transform, and m.
FUNCTIONS: dict[str, tuple[np.ndarray, Callable[..., Any], Callable[..., Any]]] = {
    "sin x1 + x2 x3 + x4^2 / 2 + 0.3 x5": (
        _correlation(0.6),
        np.asarray,
        lambda x: np.sin(x[0]) + x[1] * x[2] + x[3] ** 2 / 2 + 0.3 * x[4],
    ),
    "Ishigami": (
        _correlation(0),
        lambda z: np.pi * (2 * special.ndtr(z) - 1),
        lambda x: np.sin(x[0]) * (1 + 0.1 * x[2] ** 4) + 7 * np.sin(x[1]) ** 2,
    ),
    "Friedman": (
        _correlation(0),
        special.ndtr,
        lambda x: 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4],
    ),
    "logistic": (_correlation(0.5, 0.5), np.asarray, lambda x: special.expit(2 * x[0] - x[1] + x[2] + 2 * x[3] - 1)),
    "steps": (_correlation(0.6), np.asarray, lambda x: (x[0] > 0.3) + (x[1] > -0.5) * x[2] + np.maximum(x[3], x[4])),
}
NAMES = tuple("abcde")
SUBSETS = [[i for i in range(5) if mask >> i & 1] for mask in range(1, 32)]
# With its default of 21 terms, earth stops long before it fits these.
_EARTH = """
suppressMessages(library(earth)); d <- as.matrix(read.table(commandArgs(TRUE)))
fit <- function(s) earth(d[, which(bitwAnd(s, 2^(0:4)) > 0), drop = FALSE], d[, 6], degree = 3, nk = {terms})$rsq
took <- system.time(v <- sapply(1:31, fit)); cat(took[3], v)
"""


def true_shares(correlation: np.ndarray, transform: Callable[..., Any], m: Callable[..., Any]) -> np.ndarray:
    """v(S) / Var m, from pairs of quasi-random points that share their scores in S."""
    z = stats.norm.ppf(stats.qmc.Sobol(10, seed=0).random(2**18).T)
    first, second = np.linalg.cholesky(correlation) @ z.reshape(2, 5, -1)
    pairs = (
        second + correlation[:, s] @ np.linalg.solve(correlation[np.ix_(s, s)], (first - second)[s]) for s in SUBSETS
    )
    values = m(transform(first))
    return np.array([1 - np.mean((values - m(transform(other))) ** 2) / 2 / values.var() for other in pairs])


def _shares(x: np.ndarray, m: np.ndarray) -> np.ndarray:
    d = jppv.decompose(
        jppv.from_draws(dict(zip(NAMES, x.reshape(5, 4, -1))), variables=NAMES, mean=m.reshape(4, -1), sd=0)
    )
    return np.array([d.explained([NAMES[i] for i in subset]) for subset in SUBSETS]) / d.total


def _earth(x: np.ndarray, m: np.ndarray, terms: int) -> tuple[float, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(file := Path(folder) / "draws.txt", np.vstack([x, m]).T)
        command = ["Rscript", "-e", _EARTH.format(terms=terms), str(file)]
        took, *shares = map(float, subprocess.run(command, check=True, capture_output=True, text=True).stdout.split())
    return took, np.array(shares)


def beside_earth() -> Iterator[Row]:
    """Against earth, if `Rscript` is on the path. Errors are root mean squares over the subsets and four samples."""
    for case, (correlation, transform, m) in FUNCTIONS.items():
        truth, root = true_shares(correlation, transform, m), np.linalg.cholesky(correlation)
        samples = [
            (x := transform(root @ np.random.default_rng(seed).normal(size=(5, 20_000))), m(x)) for seed in range(4)
        ]
        first, *warm = (seconds(partial(_shares, *sample)) for sample in samples)
        error = np.sqrt(np.mean([(_shares(*sample) - truth) ** 2 for sample in samples]))
        yield Row(case, "error in v(S) / Var m", error, first=first, warm=float(np.median(warm)))
        for terms in (21, 100) if shutil.which("Rscript") else ():
            took, shares = zip(*(_earth(*sample, terms) for sample in samples))
            yield Row(case, f"speed over earth, {terms} terms", np.median(took) / np.median(warm), 5)
            yield Row(
                case, f"error over earth's, {terms} terms", error / np.sqrt(np.mean((shares - truth) ** 2)), 1, True
            )


def chains(seed: int, memory: float) -> jppv.Model:
    """Four autoregressive chains of 1,000, for the first of `FUNCTIONS` in its first three variables."""
    z = np.random.default_rng(seed).normal(size=(5, 4, 1500))
    correlation, _, m = next(iter(FUNCTIONS.values()))
    x = np.tensordot(
        np.linalg.cholesky(correlation), signal.lfilter([(1 - memory**2) ** 0.5], [1, -memory], z)[..., 500:], 1
    )
    return jppv.from_draws(dict(zip(NAMES, x)), variables=NAMES[:3], mean=m(x), sd=0)


def batches() -> Iterator[Row]:
    """4,000 draws of three variables, and means that are not linear in them."""
    random, x = np.random.default_rng(0), np.linspace(-2, 2, 1000)
    a, b, c = random.normal(size=(3, 4, 1000, 1))
    vector = random.normal(size=(4, 1000, 10))
    for case, last, means, target in [
        ("1,000 predictions, three scalars", c, a + np.tanh((b + a / 2) * x) + a * c * x**2, 20),
        ("100 predictions, with a vector", vector, a + np.tanh(vector @ random.normal(size=(10, 100)) / 3), None),
    ]:

        def run(mean: np.ndarray, last: np.ndarray = last) -> jppv.Decomposition:
            return jppv.decompose(jppv.from_draws({"a": a, "b": b, "c": last}, variables=NAMES[:3], mean=mean, sd=1))

        first = seconds(one := partial(run, means[..., 0]))
        yield Row(f"one of {case}", "seconds for the first call", first, 3, True, first, seconds(one))
        row = compare(case, partial(run, means), "one", one, at_most=np.inf, rounds=3)
        yield row._replace(target=target)


def _network(w: Any, b: Any, u: Any) -> Any:
    return (np.tanh(np.linspace(-2, 2, 12) + w + b / 2) * (np.cos(np.arange(12)) + u / 2)).sum(-1)


def _product(a: Any, b: Any, c: Any) -> Any:
    first, second, third = (x.reshape(*x.shape[:-1], 3, 3) + np.eye(3) / 2 for x in (a, b, c))
    return np.trace(first @ second @ third, axis1=-2, axis2=-1)


# Each is a function of three vectors of independent standard normals, with these lengths.
HARD: dict[str, tuple[Callable[..., Any], tuple[int, ...]]] = {
    "a two-layer network": (_network, (12, 12, 12)),
    "a product of matrices": (_product, (9, 9, 9)),
    "a threshold on the greatest of 20": (lambda *x: 1.0 * (np.concatenate(x, -1).max(-1) > 1.8), (7, 7, 6)),
    "a threshold on the sum of 20": (lambda *x: 1.0 * (np.concatenate(x, -1).sum(-1) > 1), (7, 7, 6)),
}
EDGES = [(i, mask) for i in range(3) for mask in range(8) if not mask >> i & 1]


def _every_term(d: Any) -> np.ndarray:
    names = d.variables
    edges = ((i, mask) for i, mask in EDGES if i < len(names) and mask < 2 ** len(names))
    terms = (d.term(names[i], [name for j, name in enumerate(names) if mask >> j & 1]) for i, mask in edges)
    return np.stack([*terms, d.residual], axis=-1)


def _covered(case: str, found: list[jppv.Decomposition], truth: np.ndarray) -> Row:
    covered = np.array([abs(_every_term(d) - truth) <= 2 * d.stderr(_every_term) for d in found])
    return Row(case, "terms covered by two standard errors", covered.mean(), 0.9)


def hard_cases(seeds: int = 100) -> Iterator[Row]:
    """The mean is stored beside its variables, so nothing is proven. The truth is from 2^20 pairs that share S."""
    for case, (m, sizes) in HARD.items():
        random = np.random.default_rng(0)
        x, y = ([random.normal(size=(2**20, size)) for size in sizes] for _ in range(2))
        centred = m(*x) - (mean := m(*x).mean())
        v = [np.mean(centred * (m(*((x if s >> i & 1 else y)[i] for i in range(3))) - mean)) for s in range(8)]
        found = []
        for _ in range(seeds):
            draws = {name: random.normal(size=(4, 1000, size)) for name, size in zip(NAMES, sizes)}
            found.append(jppv.decompose(jppv.from_draws(draws, variables=NAMES[:3], mean=m(*draws.values()), sd=0.2)))
        yield _covered(case, found, np.array([*(v[mask | 1 << i] - v[mask] for i, mask in EDGES), 0.04]))

    random, members, names = np.random.default_rng(0), np.array([1, 1, 1, 2, 3, 5, 10, 20]), ("model", "scenario")
    for effect in (0, 1):
        means = effect * (random.normal(size=(8, 3)) + np.arange(3))
        values = means[..., None] + random.normal(size=(seeds, 8, 3, 20))
        runs = xr.DataArray(np.where(np.arange(20) < members[:, None, None], values, np.nan), dims=("s", *names, "run"))
        found = [jppv.decompose(jppv.Table.from_xarray(runs, names, replicates="run"))]
        truth = _every_term(jppv.decompose(jppv.Table(np.ones((8, 3)), means, 1, names)))
        yield _covered(f"1 to 20 members, with effects of {effect}", found, truth)
