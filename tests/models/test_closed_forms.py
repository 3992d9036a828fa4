"""Closed forms and their gradients, against 120 digits, over six decades of scale and n up to 1e9."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import xarray as xr
from hypothesis import assume, given, strategies as st

import jppv
from jppv import models
from tests import exact
from tests.helpers import assert_conserved, assert_same, assert_terms, edges, hierarchy


def single(strategy):
    return strategy.map(lambda x: float(np.float32(x)))


def decades(low, high):
    return single(st.integers(low * 16, high * 16).map(lambda e: 10 ** (e / 16)))


SCALE, N = decades(-3, 3), st.just(0.0) | decades(-1, 9)
REAL = st.tuples(st.sampled_from([-1, 1]), SCALE).map(np.prod).map(float)
FRACTION = single(st.sampled_from([0, 1e-3, 0.35, 0.999, 1]))
GAMMA = dict(prior_shape=SCALE, prior_rate=SCALE)
NORMAL = dict(prior_mean=REAL, noise_sd=SCALE, n=N, ybar=REAL)


def chain(depth):
    levels = tuple(f"l{i}" for i in range(depth))

    def build(**x):
        return models.NormalHierarchy(levels=levels, level_sd={name: x.pop(name) for name in levels}, **x)

    def truth(**x):
        return exact.normal_hierarchy(levels, [x.pop(name) for name in levels], **x)

    return build, truth, dict.fromkeys(levels, SCALE) | NORMAL


FORMS = {
    "Normal": (models.Normal, exact.normal, dict(prior_sd=SCALE) | NORMAL),
    "BetaBinomial": (
        models.BetaBinomial,
        exact.beta_binomial,
        dict(alpha=SCALE, beta=SCALE, n=N, ybar=FRACTION, trials=decades(0, 3)),
    ),
    "PoissonGamma": (models.PoissonGamma, exact.poisson_gamma, GAMMA | dict(n=N, ybar=SCALE)),
    "NormalGamma": (
        models.NormalGamma,
        exact.normal_gamma,
        GAMMA | dict(prior_mean=REAL, prior_count=SCALE, n=N, ybar=REAL, yvar=SCALE),
    ),
    "BinomialPoissonGamma": (
        models.BinomialPoissonGamma,
        exact.binomial_poisson_gamma,
        GAMMA | dict(p=FRACTION, n=N, ybar=SCALE),
    ),
    "TwoPoisson": (
        models.TwoPoisson,
        exact.two_poisson,
        dict(prior_shape1=SCALE, prior_shape2=SCALE, prior_rate=SCALE, exposure=N, y1=N, y2=SCALE),
    ),
    "two levels": chain(2),
    "three levels": chain(3),
    "five levels": chain(5),
}


def draw(form, data):
    inputs = data.draw(st.fixed_dictionaries(FORMS[form][2]))
    assume(form != "NormalGamma" or inputs["prior_shape"] + inputs["n"] / 2 > 1.01)
    return inputs


def everything(d):
    return {"mean": d.mean, "total": d.total, "residual": d.residual} | {e: d.term(*e) for e in edges(d.variables)}


def truth_at(form, inputs):
    return FORMS[form][1](**{name: mp.mpf(x) for name, x in inputs.items()})


@pytest.mark.parametrize("form", FORMS)
@given(data=st.data())
def test_values(form, data):
    inputs = draw(form, data)
    d, truth = jppv.decompose(FORMS[form][0](**inputs)), truth_at(form, inputs)
    for name, value in everything(d).items():
        # A mean that is a difference of the prior's and the data's cannot be more precise than they are.
        atol = 1e-15 * abs(inputs.get("prior_mean", 0)) if name == "mean" else 0
        np.testing.assert_allclose(value, float(truth[name]), rtol=1e-12, atol=atol, err_msg=str(name))
    assert_conserved(d)


@cache
def values_and_jacobian(form, mode):
    def values(inputs):
        return jnp.stack(list(everything(jppv.decompose(FORMS[form][0](**inputs))).values()))

    return jax.jit(lambda inputs: (values(inputs), mode(values)(inputs)))


@pytest.mark.parametrize("mode", [jax.jacrev, jax.jacfwd])
@pytest.mark.parametrize("form", [form for form in FORMS if form != "five levels"])
@given(data=st.data())
def test_float32_values_and_gradients(form, mode, data):
    inputs = draw(form, data)
    values, jacobian = values_and_jacobian(form, mode)({name: np.float32(x) for name, x in inputs.items()})
    assert values.dtype == np.float32
    truth, step = truth_at(form, inputs), mp.mpf(10) ** -55
    names = list(everything(jppv.decompose(FORMS[form][0](**inputs))))
    underflow = 1e-34

    def check(found, expected, nudged):
        # Where the inputs' own rounding moves a value by more than the tolerance, that movement is the tolerance.
        assert abs(found - expected) <= 2e-5 * abs(expected) + max(abs(x - expected) for x in nudged) + underflow

    nudges = [inputs | {name: mp.mpf(x) * (1 + 1e-6)} for name, x in inputs.items()]
    near = [truth_at(form, nudge) for nudge in nudges]
    for name, found in zip(names, values.tolist()):
        check(found, truth[name], [other[name] for other in near])
    wrt = data.draw(st.sampled_from(list(inputs)))
    moved = [truth_at(form, at | {wrt: mp.mpf(at[wrt]) + step}) for at in (inputs, *nudges)]
    for name, found in zip(names, jacobian[wrt].tolist()):
        expected, *nudged = ((after[name] - before[name]) / step for after, before in zip(moved, (truth, *near)))
        check(found, expected, nudged)


def test_flat_and_point_priors():
    normal = partial(models.Normal, prior_mean=1, noise_sd=2, ybar=3)
    d = jppv.decompose(normal(prior_sd=[np.inf, np.inf, 0, 0], n=[8, 0, 8, 0]))
    np.testing.assert_array_equal(d.term("mu"), [0.5, np.inf, 0, 0])
    np.testing.assert_array_equal(d.mean, [3, 1, 1, 1])
    slope = jax.grad(lambda x: jppv.decompose(normal(prior_sd=x[0], n=x[1])).total)(jnp.array([np.inf, 8.0]))
    np.testing.assert_allclose(slope, [0, -4 / 64])
    flat, wide = (jppv.decompose(hierarchy(level_sd={"mu": 2, "nu": sd})) for sd in (np.inf, 1e9))
    assert_same(flat, wide)
    assert jppv.decompose(hierarchy(level_sd={"mu": 0, "nu": 1})).term("mu", "nu") == 0


def test_an_infinite_variance_keeps_its_proven_zeros():
    model = models.NormalGamma(prior_mean=0, prior_count=1, prior_shape=0.5, prior_rate=1, n=1, ybar=2, yvar=0)
    d = jppv.decompose(model)
    assert d.total == d.residual == d.term("mu") == np.inf and d.mean == 1
    assert d.term("precision") == d.term("precision", "mu") == 0
    np.testing.assert_array_equal(d.shapley(), [np.inf, 0])
    assert "inf" in str(d)


def test_a_hierarchy_too_deep_to_list():
    d = jppv.decompose(hierarchy(70))
    np.testing.assert_allclose([d.explained(), d.shapley().sum()], d.total - d.residual, rtol=1e-13)
    # With only level 65 in view, the chain is a two-level one.
    variances = (2.0 + np.arange(70)) ** 2
    short = jppv.decompose(hierarchy(level_sd={"mu": variances[:65].sum() ** 0.5, "nu": variances[65:].sum() ** 0.5}))
    assert_terms(
        d, {("level65", ()): short.term("nu"), ("mu", ("level65", "level69")): short.term("mu", "nu")}, rtol=1e-12
    )
    assert "level69" in str(d)


Y = np.array([1.0, 0, 4, 2])


@pytest.mark.parametrize(
    ("model", "inputs", "summaries"),
    [
        (models.Normal, dict(prior_mean=0, prior_sd=1, noise_sd=2), dict(n=4, ybar=1.75)),
        (models.PoissonGamma, dict(prior_shape=1, prior_rate=2), dict(n=4, ybar=1.75)),
        (models.BinomialPoissonGamma, dict(p=0.2, prior_shape=1, prior_rate=2), dict(n=4, ybar=1.75)),
        (
            models.NormalGamma,
            dict(prior_mean=0, prior_count=1, prior_shape=2, prior_rate=2),
            dict(n=4, ybar=1.75, yvar=2.1875),
        ),
        (models.NormalHierarchy, dict(levels="a", level_sd={"a": 1}, prior_mean=0, noise_sd=1), dict(n=4, ybar=1.75)),
    ],
)
def test_from_data(model, inputs, summaries):
    expected = jppv.decompose(model(**inputs, **summaries))
    assert_same(jppv.decompose(model.from_data(Y, **inputs)), expected)
    assert_same(jax.jit(lambda y: jppv.decompose(model.from_data(y, **inputs)))(Y), expected, rtol=1e-5)
    assert_same(
        jppv.decompose(model.from_data([], **inputs)), jppv.decompose(model(**inputs, **dict.fromkeys(summaries, 0)))
    )
    labelled = xr.DataArray([Y, Y + 1], {"site": ["a", "b"]}, ("site", "draw"))
    assert jppv.decompose(model.from_data(labelled, **inputs)).to_xarray().total.sel(site="a") == expected.total
    with pytest.raises(ValueError, match=r"`y`.*nan at index 1"):
        model.from_data([1, np.nan], **inputs)


def test_from_data_for_trials_and_pairs():
    model = models.BetaBinomial.from_data([1, 4], size=[2, 8], alpha=1, beta=1)
    assert (model.n, model.ybar) == (10, 0.5)
    with pytest.raises(ValueError, match="more successes"):
        models.BetaBinomial.from_data([1, 2], alpha=1, beta=1)
    model = models.TwoPoisson.from_data([3, 4], [1, 0], prior_shape1=1, prior_shape2=1, prior_rate=1)
    assert (model.y1, model.y2, model.exposure) == (7, 1, 2)
    hidden = jax.jit(lambda y: jppv.decompose(models.PoissonGamma.from_data(y, prior_shape=1, prior_rate=1)).total)
    assert np.isnan(hidden(jnp.array([-1.0, 5.0])))
