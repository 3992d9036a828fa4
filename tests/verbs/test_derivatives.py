"""`sensitivity` and `sweep(wrt=...)`, against differences of independent references."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import jppv
from jppv import models
from jppv._protocol.inputs import inputs_of
from tests import exact
from tests.helpers import FAMILIES, covariance, edges, hierarchy, schools

GAMMA = dict(prior_shape=2.5, prior_rate=0.5)
CLOSED = [
    (models.Normal, exact.normal, dict(prior_mean=1, prior_sd=0.7, noise_sd=2, n=5, ybar=3)),
    (models.BetaBinomial, exact.beta_binomial, dict(alpha=2, beta=1.5, n=20, ybar=0.35, trials=10)),
    (models.PoissonGamma, exact.poisson_gamma, dict(**GAMMA, n=4, ybar=3.25)),
    (models.NormalGamma, exact.normal_gamma, dict(prior_mean=0.5, prior_count=2, **GAMMA, n=10, ybar=1.5, yvar=0.8)),
    (models.BinomialPoissonGamma, exact.binomial_poisson_gamma, dict(p=0.3, **GAMMA, n=4, ybar=3)),
    (models.TwoPoisson, exact.two_poisson, dict(prior_shape1=2, prior_shape2=3, prior_rate=1, exposure=2, y1=7, y2=1)),
]


def member(x, key):
    return getattr(x, key) if isinstance(key, str) else x.term(*key)


@pytest.mark.parametrize(("make", "reference", "inputs"), CLOSED, ids=[case[0].__name__ for case in CLOSED])
@pytest.mark.parametrize("empty", [False, True])
def test_closed_forms_in_every_input(make, reference, inputs, empty):
    inputs = inputs | ({"n": 0} if empty and "n" in inputs else {})
    found, step = jppv.sensitivity(make(**inputs)), mpmath.mpf(10) ** -25
    assert list(found) == list(inputs_of(make(**inputs)).arrays())
    for name, at in inputs.items():
        above, here = (
            reference(**{k: mpmath.mpf(v) for k, v in inputs.items()} | {name: at + h}) for h in (step, 0 * step)
        )
        for key in here:
            slope = float((above[key] - here[key]) / step)
            assert member(found[name], key) == pytest.approx(slope, rel=1e-9, abs=1e-13), (name, key)
            if here[key]:
                assert member(found[name].elasticity, key) == pytest.approx(slope * at / float(here[key]), abs=1e-9)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in {case[0].__name__ for case in CLOSED}])
def test_every_other_model_along_a_random_direction(name):
    model, random = FAMILIES[name](2.0), np.random.default_rng(0)
    found = jppv.sensitivity(model)
    steps = {
        input: np.asarray(model.inputs()[input]) * random.normal(size=np.shape(model.inputs()[input]))
        for input in found
    }
    for input, step in steps.items():
        if input.endswith("covariance"):
            steps[input] = step + step.T
        elif input in ("transition", "emission", "initial"):
            steps[input] = step - step.mean(axis=-1, keepdims=True)
    if name == "ModelAverage":  # the members must keep the same data
        steps = {input: step for input, step in steps.items() if not input.endswith((".n", ".ybar"))}
    above, below = (
        jppv.decompose(
            model.replace({input: np.asarray(model.inputs()[input] + h * step) for input, step in steps.items()})
        )
        for h in (1e-5, -1e-5)
    )
    for key in ("mean", "total", "residual", *edges(model.variables)):
        slope = sum(np.sum(member(found[input], key) * step) for input, step in steps.items())
        expected = (member(above, key) - member(below, key)) / 2e-5
        assert slope == pytest.approx(expected, rel=1e-6, abs=1e-7 * above.explained()), key


@pytest.mark.parametrize("name", ["NormalHierarchy", "Gaussian", "Table", "SemiConjugateNormal"])
def test_second_derivatives(name):
    def share(x):
        return jppv.decompose(FAMILIES[name](x)).shapley()[0] ** 2

    with jax.enable_x64(True):
        found = jax.jit(jax.hessian(share))(2.0)
    np.testing.assert_allclose(found, (share(2.001) - 2 * share(2.0) + share(1.999)) / 1e-6, rtol=1e-4)


@pytest.mark.parametrize("name", ["Gaussian", "Table", "SemiConjugateNormal"])
def test_reverse_mode_through_a_grid(name):
    # With two points, a misplaced batch axis could pass for one of the kernel's own.
    def total(x):
        return jppv.over_grid(jppv.from_function(FAMILIES[name], {"x": 1.0}), {"x": x}).shapley()[:, 0].sum()

    points = np.array([0.5, 2])
    expected = [
        np.diff([jppv.decompose(FAMILIES[name](x + h)).shapley()[0] for h in (-1e-5, 1e-5)])[0] / 2e-5 for x in points
    ]
    np.testing.assert_allclose(jax.grad(total)(points), expected, rtol=1e-3)


def test_of_in_both_modes_with_vectors_and_batches():
    model = jppv.LinearGaussian([[1, 2, -1], [0, 1, 3]], covariance(3), 1, ("a", "b"), (1, 2))
    every = jppv.sensitivity(model, ("features", "noise_sd"))
    assert every["features"].term("a").shape == (2, 3) and every["features"].expansion().terms.shape == (2, 2, 3)
    found = jppv.sensitivity(model, ("features", "noise_sd"), of=lambda d: {"share": d.share("a")})
    for name in found:
        np.testing.assert_allclose(found[name]["share"], every[name].share("a"))
        np.testing.assert_allclose(found.elasticity[name]["share"], every[name].elasticity.share("a"))
        assert not found.stderr[name]["share"].any() and not every[name].stderr(lambda x: x.total).any()
    # Scaling the features and the noise together leaves a share alone.
    np.testing.assert_allclose(found.elasticity["features"]["share"].sum(-1), -found.elasticity["noise_sd"]["share"])


def test_a_changed_global_is_seen_and_transforms_work():
    def scaled(d):
        return factor * d.residual

    for factor in (1.0, 2.0):
        assert jppv.sensitivity(hierarchy(), "noise_sd", of=scaled)["noise_sd"] == 3 * factor
    slopes = jax.jit(jax.vmap(lambda sd: jppv.sensitivity(hierarchy(noise_sd=sd), ("noise_sd", "level_sd"))))(
        jnp.array([1.0, -1])
    )
    assert list(slopes) == ["noise_sd", "level_sd.mu", "level_sd.nu"]
    np.testing.assert_allclose(slopes["noise_sd"].residual, [2, np.nan])


def test_a_shared_input_moves_each_member_from_its_own_value():
    model = FAMILIES["ModelAverage"](1.0)
    found = jppv.sensitivity(model, ("prior_sd", "models.0.0.prior_sd", "models.0.1.prior_sd"), of=lambda d: d.total)
    assert found["prior_sd"] == pytest.approx(found["models.0.0.prior_sd"] + found["models.0.1.prior_sd"])


def test_a_sweep_with_derivatives(tmp_path):
    grid, wrt = {"n": [0, 1, 10], "level_sd.mu": [0.5, 2]}, ("n", "level_sd.nu")
    ds = jppv.sweep(hierarchy(), grid, wrt=wrt)
    expected = jppv.sensitivity(hierarchy(n=[[0], [1], [10]], level_sd={"mu": [0.5, 2], "nu": 3}), wrt)
    shares = jppv.sweep(hierarchy(), grid, wrt=wrt, output=lambda d: {"share": d.share("nu"), "big": d.total > 3})
    assert set(shares) == {"share", "big", "d(share)_d(n)", "d(share)_d(level_sd.nu)"}
    for name in wrt:
        np.testing.assert_allclose(ds[f"d(mu|nu)_d({name})"], expected[name].term("mu", "nu"), atol=1e-15)
        np.testing.assert_allclose(shares[f"d(share)_d({name})"], expected[name].share("nu"))
        assert not ds[f"d(nu|mu)_d({name})"].any()
    stored = jppv.sweep(hierarchy(), grid, wrt=wrt, reduce="n", store=tmp_path / "a.zarr")
    np.testing.assert_allclose(stored["d(total)_d(n)"].sel(statistic="min"), ds["d(total)_d(n)"].min("n"))

    vector = jppv.sweep(FAMILIES["LinearGaussian"](1.0), {"noise_sd": [1, 2]}, wrt="features")["d(a|)_d(features)"]
    assert vector.dims == ("noise_sd", "features_0")
    np.testing.assert_allclose(
        vector[1], jppv.sensitivity(FAMILIES["LinearGaussian"](1.0), "features")["features"].term("a")
    )


@pytest.mark.parametrize(
    ("wrt", "of", "error", "message"),
    [
        ("prior_s", None, ValueError, "Did you mean 'prior_sd'"),
        ("group", None, ValueError, "`group` is an index"),
        ((), None, ValueError, "one or more"),
        ("n", "total", TypeError, "`of` must be a function"),
    ],
)
def test_bad_requests(wrt, of, error, message):
    with pytest.raises(error, match=message):
        jppv.sensitivity(schools(), wrt, of=of)
