"""`minimize` against dense sweeps, and `sample_size` against scans and sums over the data to come."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jppv
from jppv import models
from jppv._execute import evaluate
from jppv._protocol.inputs import substitute
from tests.helpers import FAMILIES, assert_same, hierarchy, schools

BOXES = {
    "hierarchy": (hierarchy(), lambda d: d.share("nu"), {"level_sd.mu": (0.01, 10), "n": (0, 100)}),
    "two peaks": (FAMILIES["ModelAverage"](1.0), lambda d: d.share("width"), {"ybar": (-9, 12), "n": (1, 30)}),
    "quadrature": (
        FAMILIES["SemiConjugateNormal"](1.0),
        lambda d: d.share("precision"),
        {"prior_sd": (0.05, 20), "prior_mean": (-9, 9)},
    ),
}


@pytest.mark.parametrize("name", BOXES)
def test_minimize_finds_the_extremes_of_a_dense_sweep(name):
    model, quantity, bounds = BOXES[name]
    grid = {input: low + (high - low) * np.linspace(0, 1, 201) ** 2 for input, (low, high) in bounds.items()}
    dense = jppv.sweep(model, grid, output=lambda d: {"x": quantity(d)})["x"]
    for sign in (1, -1):
        best = jppv.minimize(model, lambda d, sign=jnp.float32(sign): sign.astype(d.total.dtype) * quantity(d), bounds)  # noqa: B008
        least = (sign * dense).min().item()
        assert least - 0.01 * np.ptp(dense.values) <= best.value <= least + 1e-9 and best.converged
        assert all(low <= best.inputs[input] <= high for input, (low, high) in bounds.items())
        assert_same(best.decomposition, again := jppv.decompose(model.replace(best.inputs)))
        assert sign * quantity(again) == pytest.approx(best.value) and best.stderr == 0


def test_a_target_share_a_kink_and_a_vector():
    model = models.Normal(prior_mean=0, prior_sd=1, noise_sd=1, n=0, ybar=0)
    best = jppv.minimize(model, lambda d: abs(d.share("mu") - 0.9), {"prior_sd": (0, 1e4)})
    assert best.inputs["prior_sd"] == pytest.approx(3, rel=1e-6) and best.converged
    rows = jppv.LinearGaussian([1, 1], [[1, 0.5], [0.5, 1]], 1, ("a", "b"))
    best = jppv.minimize(rows, lambda d: d.total, {"features": ([1, -3], [2, 3])})
    np.testing.assert_allclose(best.inputs["features"], [1, -0.5], atol=1e-6)


@pytest.mark.parametrize(
    ("objective", "bounds", "message"),
    [
        (lambda d: d.total, {"n": (5, 1)}, "lower first"),
        (lambda d: d.total, {"n": (0, np.inf)}, "finite"),
        (lambda d: d.total, {"noise_sd": (0, 1)}, "`noise_sd` must be positive"),
        (lambda d: d.total, {"level_sd": (0, 1)}, "level_sd.mu or level_sd.nu"),
        (lambda d: d.total, {"m": (0, 1)}, "Unknown input 'm'"),
        (lambda d: d.shapley(), {"n": (0, 1)}, "must return one number"),
    ],
)
def test_bad_boxes(objective, bounds, message):
    with pytest.raises(ValueError, match=message):
        jppv.minimize(hierarchy(), objective, bounds)


SCANS = {
    "falling": (hierarchy(), lambda d: d.term("mu"), 1e-5),
    "rising first": (FAMILIES["PoissonGamma"](1.0).replace({"ybar": np.array(90.0)}), lambda d: d.term("rate"), 1.0),
    "met with no data": (
        FAMILIES["PoissonGamma"](1.0).replace({"ybar": np.array(90.0)}),
        lambda d: d.term("rate"),
        11.0,
    ),
    "one narrow dip": (hierarchy(), lambda d: abs(d.term("mu") - 1e-5), 1e-10),
    "infinite at first": (FAMILIES["NormalGamma"](1.0).replace({"prior_shape": np.array(0.1)}), lambda d: d.total, 1.0),
    "quadrature": (FAMILIES["SemiConjugateNormal"](1.0), lambda d: d.share("mu"), 1e-3),
}


@pytest.mark.parametrize("name", SCANS)
def test_sample_size_agrees_with_a_scan(name):
    model, quantity, below = SCANS[name]
    scan = jppv.sweep(
        model, {"n": range(3000 if name == "quadrature" else 300_000)}, output=lambda d: {"x": quantity(d)}
    )["x"]
    found = jppv.sample_size(model, quantity, below=below)
    assert (
        found == np.flatnonzero(scan < below)[0]
        and found.value == pytest.approx(scan[found].item())
        and not found.stderr
    )


def test_sample_size_says_when_there_is_none():
    with pytest.raises(ValueError, match=r"No n up to 1,000,000,000,000 brings .* least value is 2.25"):
        jppv.sample_size(hierarchy(), lambda d: d.total, below=2)
    with pytest.raises(ValueError, match="this model has none"):
        jppv.sample_size(FAMILIES["Gaussian"](1.0), lambda d: d.total, below=2)
    with pytest.raises(ValueError, match="cannot draw the data still to come"):
        jppv.sample_size(FAMILIES["ExponentialFamily"](1.0), lambda d: d.total, below=2, future=True)
    flat = models.Normal(prior_mean=0, prior_sd=np.inf, noise_sd=1, n=1, ybar=0)
    assert jppv.sample_size(flat, lambda d: d.term("mu"), below=0.3) == 4


def test_averaged_over_the_data_to_come():
    def expected(n):
        successes = np.arange(n - 3)
        chances = stats.betabinom.pmf(successes, n - 4, 2, 4)
        return chances @ stats.beta.var(2 + successes, n - successes)

    model = models.BetaBinomial(alpha=1, beta=1, n=4, ybar=0.25)
    found = jppv.sample_size(model, lambda d: d.term("p"), below=0.004, future=True)
    assert abs(found - next(n for n in range(4, 99) if expected(n) < 0.004)) <= 1
    assert 0 < found.stderr < 2e-5 and abs(found.value - expected(found)) < 3.5 * found.stderr


FUTURES = [
    "Normal",
    "PoissonGamma",
    "NormalGamma",
    "BinomialPoissonGamma",
    "NormalHierarchy",
    "SemiConjugateNormal",
    "ModelAverage",
    "PartialPooling",
]


@pytest.mark.parametrize("name", FUTURES)
def test_the_data_to_come_obey_the_law_of_total_variance(name):
    model = schools(se_new=0) if name == "PartialPooling" else FAMILIES[name](2.0)

    @jax.jit
    def later(model, key):
        more = model.inputs()["n"] + 6

        def one(key):
            d = evaluate(substitute(model, model.future_data(key, more) | {"n": more}), None, np.dtype(float))[0]
            return d.mean, d.total

        return jax.vmap(one)(jax.random.split(key, 4000))

    with jax.enable_x64(True):
        means, totals = map(np.asarray, later(model, jax.random.key(0)))
    now = jppv.decompose(model)
    for values, expected in ((means, now.mean), (totals + (means - now.mean) ** 2, now.total)):
        assert abs(values.mean() - expected) < 3.5 * stats.sem(values)
