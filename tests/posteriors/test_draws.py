"""Draws from any sampler, against distributions whose terms are known."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, strategies as st
from scipy import signal

import jppv
from jppv.posteriors._estimates.lattice import Lattice
from tests.helpers import assert_conserved, assert_same, differences
from tests.sampled import all_terms, assert_estimates, assert_within_errors

SHAPE = (4, 1000)
# a and b have correlation 0.6, and Y = a + 2 b + noise.
LINEAR = jppv.Gaussian([[1, 0.6, 2.2], [0.6, 1, 2.6], [2.2, 2.6, 8.4]], ("a", "b"))


def normals(seed, memory=0.0, count=2):
    z = np.random.default_rng(seed).normal(size=(count, SHAPE[0], SHAPE[1] + 500))
    return signal.lfilter([(1 - memory**2) ** 0.5], [1, -memory], z)[..., 500:]


def linear(seed=0, memory=0.0):
    a, z = normals(seed, memory)
    return {"a": a, "b": 0.6 * a + 0.8 * z, "m": 2.2 * a + 1.6 * z}


def decomposed(draws, **options):
    return jppv.decompose(jppv.from_draws(draws, **dict(variables=("a", "b"), mean="m", sd=1) | options))


def assert_explains(d, explained):
    """Against v of a, of b and of both."""
    v = {frozenset(): 0, frozenset("a"): explained[0], frozenset("b"): explained[1], frozenset("ab"): explained[2]}
    expected = list(differences(d.variables, lambda names: v[frozenset(names)]).values())
    assert_within_errors(all_terms(d), d.stderr(all_terms), expected)
    assert d.stderr(all_terms).max() < 0.15 * max(explained)
    assert_conserved(d)


def test_errors_cover_with_autocorrelation_copies_and_weights():
    exact = all_terms(jppv.decompose(LINEAR))

    def copied(seed):
        picks = np.random.default_rng(seed).integers(0, 500, SHAPE)
        return decomposed({name: x.ravel()[picks] for name, x in linear(seed).items()})

    def weighted(seed):
        draws = {name: 1.3 * x for name, x in linear(seed).items()}
        squares = draws["a"] ** 2 + ((draws["b"] - 0.6 * draws["a"]) / 0.8) ** 2
        return decomposed(draws, weights=np.exp(-squares * (1 - 1.3**-2) / 2))

    for make in (lambda seed: decomposed(linear(seed)), lambda seed: decomposed(linear(seed, 0.9)), copied, weighted):
        scores = np.array([(all_terms(d) - exact) / d.stderr(all_terms) for d in map(make, range(40))])
        assert np.mean(abs(scores) < 2) >= 0.88 and 0.7 < np.sqrt(np.mean(scores**2)) < 1.3


def test_shapes_of_dependence():
    (a, b), uniform = normals(1), np.random.default_rng(2).uniform(-np.pi, np.pi, (2, *SHAPE))
    assert_explains(
        decomposed({"a": a, "b": b, "m": a * b + np.sin(a)}), [(1 - np.exp(-2)) / 2, 0, 1.5 - np.exp(-2) / 2]
    )
    skewed = {"a": np.exp(2 * a), "b": np.tan(uniform[0] / 2), "m": a + uniform[0]}  # log-normal and Cauchy
    assert_explains(decomposed(skewed), [1, np.pi**2 / 3, 1 + np.pi**2 / 3])
    assert_explains(decomposed({"a": a > 0, "b": b > 0, "m": (a > 0) ^ (b > 0)}), [0, 0, 0.25])
    assert_explains(decomposed({"a": a, "b": b, "m": (a > 0) + 0.5 * normals(3)[0]}), [0.25, 0, 0.25])
    first, second = uniform
    ishigami = np.sin(first) * (1 + 0.1 * second**4)
    main, both = (1 + 0.1 * np.pi**4 / 5) ** 2 / 2, (1 + 0.2 * np.pi**4 / 5 + 0.01 * np.pi**8 / 9) / 2
    assert_explains(decomposed({"a": first, "b": second, "m": ishigami}), [main, 0, both])


def test_a_long_vector_and_labels_in_no_order():
    z, random = normals(4, count=62), np.random.default_rng(5)
    effects, labels = random.normal(size=30), random.integers(0, 30, SHAPE)
    vector = np.moveaxis(z[:60] + z[60], 0, -1) / 2**0.5
    d = decomposed({"a": vector, "b": labels, "m": np.exp(vector[..., 7] / 2) + effects[labels] + z[61] / 2})
    own = np.exp(0.5) - np.exp(0.25)
    assert_explains(d, [own, effects.var(), own + effects.var()])


def counties():
    z = normals(6, count=4)
    effect = xr.DataArray(z[0] + z[1:] * np.array([0.5, 1, 2])[:, None, None], dims=("county", "chain", "draw"))
    return xr.Dataset({"mu": (("chain", "draw"), z[0]), "effect": effect}, {"county": ["x", "y", "z"]})


def test_each_prediction_conditions_on_its_own_element(tmp_path):
    options = dict(variables=("mu", "effect"), mean="effect", sd=[1, 2, 3], own={"effect": ["x", "y", "z"]})
    d = jppv.decompose(jppv.from_draws(counties(), **options))
    assert d.dims == ("county",) and d.coords["county"].tolist() == ["x", "y", "z"] and d.residual.tolist() == [1, 4, 9]
    assert not d.term("mu", "effect").any()
    terms = lambda d: d.expansion().terms  # noqa: E731
    assert_within_errors(terms(d), d.stderr(terms), [[1, 0.25], [1, 1], [1, 4]])

    tree = xr.DataTree.from_dict(
        {"posterior": counties(), "sample_stats": xr.Dataset({"diverging": counties().mu > 3})}
    )
    tree.to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    for source in (tree, tmp_path / "fit.nc"):
        again = jppv.decompose(jppv.from_draws(source, **options))
        assert_same(again, d)
        assert (again.diagnostics["divergences"] == (counties().mu > 3).sum().item()).all()


def test_a_config(command):
    draws = xr.Dataset({name: (("chain", "draw"), x) for name, x in linear().items()})
    draws.to_netcdf("fit.nc", group="posterior", engine="h5netcdf")
    command("init", "from_draws")
    text = (config := Path("from_draws.toml")).read_text()
    config.write_text(text.replace('"mu", "theta"', '"a", "b"').replace('"theta"', '"m"').replace('"sigma"', "1"))
    printed, d = json.loads(command("decompose", config, "--format", "json", "--plot", "a.png")), decomposed(linear())
    assert printed["terms"]["a|b"] == pytest.approx(d.term("a", "b"))
    assert printed["stderr"]["terms"]["a|b"] == pytest.approx(d.stderr(lambda d: d.term("a", "b")))


def test_forms_of_the_mean():
    draws = linear()
    named = decomposed(draws)
    assert_estimates(named, jppv.decompose(LINEAR))
    assert_same(decomposed(draws, mean=draws["m"], sd=None, variance=np.ones(SHAPE)), named)
    in_jax, in_numpy = (decomposed(draws, mean=lambda x, xp=xp: xp.add(x["a"], 2 * x["b"])) for xp in (jnp, np))
    assert_same(in_jax, in_numpy, rtol=1e-9)
    assert_estimates(in_jax, jppv.decompose(LINEAR))
    assert jppv.structure(jppv.from_draws(draws, variables=("a", "b"), mean=lambda x: x["a"], sd=0)).is_zero("b", "a")
    assert not jppv.structure(jppv.from_draws(draws, variables=("a", "b"), mean="m", sd=0)).is_zero("b", "a")


def test_derivatives_through_a_log_prior():
    # a ~ N(0, s^2) and b = a + noise, with Y's mean b: T(a) = s^2, and nothing else moves.
    a, z = normals(7)
    prior = dict(log_prior=lambda x, s: -((x["a"] / s) ** 2) / 2, inputs={"s": 1.0})
    model = jppv.from_draws({"a": a, "b": a + z}, variables=("a", "b"), mean="b", sd=1, **prior)
    slope, terms = jppv.sensitivity(model, "s")["s"], lambda x: x.expansion().terms
    assert_within_errors(terms(slope), slope.stderr(terms), [2, 0])
    assert slope.stderr(terms).max() < 0.3
    d = jppv.decompose(model.replace({"s": np.array(0.7)}))
    assert_within_errors(terms(d), d.stderr(terms), [0.49, 1])
    with pytest.raises(ValueError, match="out of the draws' reach"):
        jppv.decompose(model.replace({"s": np.array(100.0)}))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x: x | {"b": np.where(x["b"] > 3, np.nan, x["b"])}, {}, "`b` is NaN in"),
        (lambda x: x | {"b": x["b"][:, :-1]}, {}, r"`b` has the shape \(4, 999\), but `a` has 4 chains of 1000"),
        (lambda x: {name: v[0, :5] for name, v in x.items()}, {}, "For the few members of an ensemble, use jppv.Table"),
        (
            lambda x: {name: v.reshape(200, 20) for name, v in x.items()},
            {},
            "could be 200 draws, or as many chains of 20",
        ),
        (lambda x: {name: v[:, :20] for name, v in x.items()}, {}, "at least 100 draws"),
        (dict, dict(variables=("a", "c")), "Unknown name in the draws: 'c'"),
        (dict, dict(mean=np.ones(4000)), r"`mean` has the shape \(4000,\)"),
        (dict, dict(variance=1), "exactly one of `sd` and `variance`"),
        (dict, dict(sd="a"), "`sd` must be zero or positive"),
        (dict, dict(weights="a"), "`weights` must be zero or positive"),
        (dict, dict(weights=np.ones(SHAPE) * [[1], [0], [0], [0]]), "One quarter of the draws has 100% of the weight"),
        (dict, dict(own={"a": [0]}), "element of a vector"),
        (lambda x: x | {"b": np.zeros((*SHAPE, 1001))}, {}, "1,002 elements"),
        (lambda x: x | {"b": x["b"] + np.arange(4)[:, None]}, {}, r"R-hat is 1\.\d\d for b"),
        (lambda x: x | {"m": x["a"] / x["b"]}, {}, "infinite or undefined.*squared mean"),
        (lambda x: x | {"s": 1 / abs(x["b"])}, dict(sd="s"), "infinite or undefined.*Y's variance"),
    ],
)
def test_bad_draws(change, options, message):
    with pytest.raises(ValueError, match=message):
        decomposed(change(linear()), **options)


_LATTICE = Lattice(("a", "b", "c"), (0, 1, 2, 3, 0, 4, 5, 5), (1, 2, 3, 5, 6))
_projected = jax.jit(lambda summary: _LATTICE.decomposition(summary, "", {}))


@given(st.lists(st.floats(-1, 3), min_size=5, max_size=5))
def test_any_estimates_become_a_decomposition(values):
    with jax.enable_x64(True):
        d = jax.tree.map(np.asarray, _projected(np.array([0, 2, 1, *values])[:, None]))
    assert_conserved(d)
    assert d.term("c") == d.term("a", ("b", "c")) == 0 and d.total == 3


def test_an_element_that_another_variable_picks_and_an_inner_product():
    random = np.random.default_rng(0)
    (a, b), z = random.normal(size=(2, 4, 1000, 12)), random.integers(1, 13, (4, 1000))
    m = np.take_along_axis(a, z[..., None] - 1, -1)[..., 0] + (a * b).sum(-1) / 12**0.5
    d = jppv.decompose(jppv.from_draws({"a": a, "b": b, "z": z * 1.0}, variables=("a", "z", "b"), mean=m, sd=0))
    terms = lambda d: d.expansion().terms  # noqa: E731
    assert_within_errors(terms(d), d.stderr(terms), [1 / 12, 11 / 12, 1])
    assert d.stderr(terms).max() < 0.06


def test_a_function_sees_text_and_may_be_random():
    random, draws = np.random.default_rng(0), linear()
    draws["link"] = np.where(draws["a"] > 0, "logit", "probit").astype(object)
    model = jppv.from_draws(draws, variables="link", mean=lambda x: 3.0 * (x["link"] == "logit"), sd=0)
    np.testing.assert_array_equal(model.mean[0], 3 * (draws["a"] > 0))
    model = jppv.from_draws(draws, variables="a", mean=lambda x: x["a"] + 2 * random.normal(), sd=0)
    assert np.var(model.mean[0] - draws["a"]) == pytest.approx(4, 0.1) and model.needs is None


def test_labels_are_never_guessed():
    def model(draws, **options):
        return jppv.from_draws(draws, variables=("mu", "effect"), sd=1, **options)

    assert model(counties(), mean=lambda x: x["effect"] * np.arange(3) + x["mu"]).labels.dims == ("county",)
    assert model(counties(), mean=lambda x: x["effect"][np.array([2, 0, 1])]).labels.dims == ()
    with pytest.raises(IndexError):
        model(counties(), mean=lambda x: x["effect"][3])
    numbered = counties().assign_coords(county=[1, 2, 3])
    assert model(numbered, mean="effect", own={"effect": numbered.county}).own[1].tolist() == [0, 1, 2]
    assert model(numbered, mean="mu", own={"effect": "2"}).own[1].tolist() == [1]
    with pytest.raises(ValueError, match="positions or labels"):
        model(numbered, mean="mu", own={"effect": 2})


def test_a_functions_labelled_predictions():
    draws, rows = linear(), pd.DataFrame({"u": [1.0, 0], "v": [2.0, 1]}, pd.Index([2030, 2050], name="year"))
    plain = decomposed(draws, mean=lambda x: rows.u.to_numpy() * x["a"] + rows.v.to_numpy() * x["b"])
    for mean in (
        lambda x: x["a"] * rows.u + x["b"] * rows.v,
        lambda x: rows @ np.array([x["a"], x["b"]]),
        lambda x: rows.u.to_xarray() * x["a"] + rows.v.to_xarray() * x["b"],
    ):
        assert_same((d := decomposed(draws, mean=mean)), plain, 1e-9)
        assert d.coords["year"].tolist() == [2030, 2050] and d.sel(year=2050).total == pytest.approx(1 + 1, 0.05)
    sizes = pd.Series([1.0, 2, 3], pd.Index(["z", "y", "x"], name="county"))
    for mean, message in [
        (lambda x: sizes * x["effect"], "in another order"),
        (lambda x: sizes.to_frame().T @ x["effect"], "in another order"),
        (lambda x: sizes.to_xarray() * x["effect"], "in another order"),
        (lambda x: (sizes * x["mu"]).sort_values(), "differ from draw to draw"),
    ]:
        with pytest.raises(ValueError, match=message):
            jppv.from_draws(counties(), variables="effect", mean=mean, sd=0)
    assert decomposed(draws, mean=lambda x: rows * x["a"]).dims == ("year", "columns")


def test_labels_are_matched_along_every_axis():
    draws = counties().assign_coords(chain=range(4), draw=range(1000))
    options = dict(variables=("mu", "effect"), mean=draws.effect, sd=[1, 2, 3], weights=np.exp(draws.mu / 4))
    expected = decomposed(draws, **options, own={"effect": ["x", "y", "z"]})
    options |= {
        name: options[name].isel(chain=[3, 1, 0, 2], draw=slice(None, None, -1)) for name in ("mean", "weights")
    }
    options |= {"sd": pd.Series([3, 1, 2], list("zxy")), "own": {"effect": pd.Series(list("yzx"), list("yzx"))}}
    assert_same(decomposed(draws, **options), expected, 1e-9)
    stacked = draws.stack(sample=("chain", "draw"))
    with pytest.raises(ValueError, match="labels of `mean` are not those of the draws"):
        decomposed(stacked.isel(sample=slice(0, 1500)), variables="mu", mean=stacked.mu[1:1501])


def test_a_dataframe_of_draws():
    frame = pd.DataFrame({name: x.ravel() for name, x in linear().items()})
    assert_same(decomposed(frame, chains=4), decomposed(linear()))


def test_a_bound_that_cuts_the_draws_has_no_derivative():
    def log_prior(draw, high):
        return jnp.where(draw["a"] < high, 0.0, -jnp.inf)

    draws = {"a": np.random.default_rng(0).uniform(0, 2, (4, 500))}
    model = jppv.from_draws(draws, variables="a", mean="a", sd=0, log_prior=log_prior, inputs={"high": 2.0})
    with pytest.raises(ValueError, match="no derivative in `high`"):
        jppv.sensitivity(model)


def test_a_batch_one_prediction_and_a_traced_call_agree():
    (a, b, c), x = normals(8, count=3), np.linspace(-3, 3, 70)
    draws, means = {"a": a, "b": b, "c": c}, (a[..., None] + x * b[..., None] > 1) + c[..., None] * x / 9

    def estimate(means):
        return jppv.decompose(jppv.from_draws(draws, variables=tuple(draws), mean=means, sd=1))

    batch = estimate(means)
    with jax.enable_x64(True):
        traced = jax.tree.map(np.asarray, jax.jit(estimate)(means[..., ::23]))
    for i in range(4):
        for found in (jax.tree.map(lambda x, i=i: x[i], traced), estimate(means[..., 23 * i])):
            expected = jax.tree.map(lambda x, i=i: x[23 * i], batch)
            assert_same(found, expected, 0, 1e-7)
            np.testing.assert_allclose(found.stderr(all_terms), expected.stderr(all_terms), atol=1e-6)
