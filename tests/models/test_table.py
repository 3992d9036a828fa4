import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, strategies as st

import jppv
from jppv.models import _ensembles
from tests import exact
from tests.helpers import assert_conserved, assert_result, assert_same, edges

NAMES = tuple("abcde")


def random_table(shape, seed, gaps):
    rng = np.random.default_rng(seed)
    weights = 10 ** rng.uniform(-6, 3, shape) * (rng.random(shape) >= gaps)
    weights.flat[-1] = 1
    return weights, rng.normal(size=shape), rng.random(shape)


@pytest.mark.parametrize("shape", [(4,), (2, 3), (3, 1, 20), (2, 3, 2, 2, 3)])
@given(seed=st.integers(0, 10**6), gaps=st.sampled_from([0, 0.3, 0.8]), shift=st.sampled_from([0, 1e6]))
def test_against_exact_fractions(shape, seed, gaps, shift):
    weights, mean, variance = random_table(shape, seed, gaps)
    mean, variance = (np.where(weights > 0, x, np.nan) for x in (mean + shift, variance))
    d = jppv.decompose(jppv.Table(weights, mean, variance, NAMES[: len(shape)]))
    assert_result(d, exact.table(weights, mean, variance, d.variables), 1e-11)


def test_a_batch_is_its_tables():
    tables = random_table((7, 150, 2, 3), 0, 0)
    d = jppv.decompose(jppv.Table(*tables, NAMES[:2]))
    assert_result(jax.tree.map(lambda x: x[6, 149], d), exact.table(*(x[6, 149] for x in tables), NAMES[:2]), 1e-11)


def test_gradients_at_empty_cells_and_levels():
    weights, mean, variance = random_table((3, 2, 2), 1, 0)
    weights = weights**0.1
    weights[0], weights[1, 0], weights[2, 1, 0] = 0, 0, 0
    names, every = NAMES[:3], list(edges(NAMES[:3]))

    def terms(weights, mean):
        d = jppv.decompose(jppv.Table(weights, mean, variance, names))
        return [d.total, *(d.term(*edge) for edge in every)]

    with jax.enable_x64(True):
        by_weight = np.array(jax.jit(jax.jacrev(terms))(weights, mean))
    before = exact.table(weights, mean, variance, names)
    for at in np.ndindex(weights.shape):
        moved = weights.copy()
        moved[at] += 2.0**-40
        after = exact.table(moved, mean, variance, names)
        expected = [float(after[name] - before[name]) / (moved[at] - weights[at]) for name in ("total", *every)]
        np.testing.assert_allclose(by_weight[(slice(None), *at)], expected, atol=1e-9)
    weights[1, 1] = 1e-30
    assert np.isfinite(jax.jit(jax.jacrev(terms, (0, 1)))(weights, np.where(weights > 0, mean, np.nan))).all()


@pytest.mark.parametrize(
    ("weights", "mean", "variance", "message"),
    [
        ([1.0, 1], [np.nan, 1], 0.0, "`mean` is missing.*index 0"),
        ([1.0, 1], [0.0, 1], [0.0, -1], "`variance` is missing or negative.*index 1"),
        ([1.0, 1], [0.0, 1], -1.0, "`variance`"),
        ([2.0, -1], [0.0, 1], 0.0, "`weights`"),
        ([0.0, 0], [0.0, 1], 0.0, "all zero"),
    ],
)
def test_bad_tables(weights, mean, variance, message):
    with pytest.raises(ValueError, match=message):
        jppv.Table(weights, mean, variance, "a")
    assert np.isnan(
        jax.jit(lambda *x: jppv.decompose(jppv.Table(*x, "a")).total)(*map(np.array, (weights, mean, variance)))
    )


@pytest.fixture
def ensemble():
    """Three models with 5, 1 and 2 members, one of which skips a scenario; the last year is masked."""
    values = np.random.default_rng(0).normal(size=(5, 4, 2, 3))
    values[1:, :, :, 1] = values[2:, :, :, 2] = values[:, :, 0, 2] = values[:, 3] = np.nan
    coords = {"member": range(5), "year": [2030, 2040, 2050, 2060], "scenario": ["high", "low"], "model": list("xyz")}
    return xr.DataArray(values, coords, name="tas").to_dataset()


def expected_for(ensemble, weights=1):
    year = ensemble.tas.sel(year=2040)
    cells = (weights * (year.count("member") > 0)).transpose("scenario", "model")
    return exact.table(cells.values * 1.0, year.mean("member").values, year.var("member").values, ("scenario", "model"))


def in_2040(model):
    return jppv.decompose(model).sel(year=2040)


@pytest.mark.filterwarnings("ignore:Degrees of freedom")
def test_replicates_share_their_models_weight(ensemble):
    def whole_population(**options):
        d = in_2040(jppv.Table.from_xarray(ensemble, ("scenario", "model", "member"), replicates="member", **options))
        return [d.mean, *d.expansion().terms]

    def expected(weights=1):
        found = {name: float(x) for name, x in expected_for(ensemble, weights).items()}
        return [
            found["mean"],
            found["scenario", ()],
            found["model", ("scenario",)],
            found["residual"],
        ]

    np.testing.assert_allclose(whole_population(), expected())
    skill, run = xr.DataArray([3, 2, 1], {"model": list("zyx")}), ensemble.tas.notnull().any("member")
    np.testing.assert_allclose(whole_population(weights=run * skill), expected(skill.sortby("model")))
    # Over the models alone they are the models' probabilities, though z ran only one scenario.
    np.testing.assert_allclose(whole_population(weights=skill), expected(skill.sortby("model") / [2, 2, 1]))
    with pytest.raises(ValueError, match="missing value has a positive weight"):
        whole_population(weights=xr.ones_like(run) * skill)

    d = jppv.decompose(jppv.Table.from_xarray(ensemble, ("scenario", "model"), replicates="member"))
    assert np.isnan(d.total[3]) and "nan" not in str(d) and d.sel(year=2040).mean == pytest.approx(expected()[0])
    back = jppv.Decomposition.from_xarray(d.to_xarray())
    np.testing.assert_allclose(back.stderr(lambda d: d.shapley()), d.stderr(lambda d: d.shapley()))


def test_replicates_give_the_analysis_of_variance():
    values = np.random.default_rng(1).normal(size=(4, 6)) + 2 * np.arange(4)[:, None]
    d = jppv.decompose(
        jppv.Table.from_xarray(xr.DataArray(values, dims=("model", "run")), "model", replicates="run", sd=2)
    )
    within, between = values.var(axis=1, ddof=1).mean(), 6 * values.mean(axis=1).var(ddof=1)
    assert (d.residual, d.term("model")) == pytest.approx((4 + within, (between - within) * 3 / 24))


@pytest.mark.parametrize(
    ("effect", "spreads"), [(0, 1), (0.3, 1), (2, 1), (0.5, np.linspace(0.5, 2, 8)[:, None, None])]
)
def test_errors_cover_in_unbalanced_ensembles(effect, spreads):
    random, members = np.random.default_rng(0), np.array([1, 1, 1, 2, 3, 5, 10, 20])
    means = effect * (random.normal(size=(8, 3)) + np.arange(3))
    present = (np.arange(20) < members[:, None, None]) & (np.arange(24).reshape(8, 3, 1) % 7 > 0)
    values = np.where(present, means[..., None] + spreads * random.normal(size=(400, 8, 3, 20)), np.nan)
    data, names = xr.DataArray(values, dims=("seed", "model", "scenario", "run")), ("model", "scenario")
    d = jppv.decompose(jppv.Table.from_xarray(data, names, replicates="run"))
    truth = jppv.decompose(
        jppv.Table(present[..., 0] * 1.0, means, np.broadcast_to(spreads**2, present.shape)[..., 0], names)
    )

    def members_of(d):
        return np.stack([*(d.term(*edge) for edge in edges(names)), d.residual, d.total], axis=-1)

    gaps, errors = members_of(d) - members_of(truth), d.stderr(members_of)
    assert (abs(gaps) <= 2 * errors).mean(axis=0).min() >= 0.9
    assert np.ndim(spreads) or (errors.mean(axis=0) < 3 * np.sqrt(np.mean(gaps**2, axis=0))).all()
    assert_conserved(d)


@pytest.mark.parametrize("members", [2, 3, 5])
def test_errors_cover_when_one_cell_alone_has_replicates(members):
    random, names = np.random.default_rng(0), ("scenario", "model")
    means = random.normal(0, 0.5, (3, 8))
    values = means[..., None] + random.normal(size=(400, 3, 8, members))
    values.reshape(400, 24, -1)[:, 1:, 1:] = np.nan
    d = jppv.decompose(
        jppv.Table.from_xarray(xr.DataArray(values, dims=("seed", *names, "run")), names, replicates="run")
    )
    gaps = d.term("model", "scenario") - means.var(axis=1).mean()
    assert np.mean(abs(gaps) <= 2 * d.stderr(lambda d: d.term("model", "scenario"))) >= 0.9


def test_a_constant_output_and_what_replicates_cannot_tell():
    frame = pd.DataFrame({"model": list("aaab"), "run": [1, 2, 3, 1], "y": 0.1})
    d = jppv.decompose(jppv.Table.from_dataframe(frame, "model", mean="y", replicates="run"))
    assert d.total == d.term("model") == d.stderr(lambda d: d.total) == 0 and "nan" not in str(d)
    with pytest.raises(ValueError, match="No cell has a second replicate"):
        jppv.Table.from_dataframe(frame[2:], "model", mean="y", replicates="run")
    with pytest.raises(ValueError, match="no entry for the model 'b'"):
        jppv.Table.from_dataframe(
            frame, "model", mean="y", replicates="run", weights=pd.Series(1, pd.Index(["a"], name="model"))
        )
    with pytest.raises(ValueError, match="give 'c' a positive weight, but that model has no values"):
        jppv.Table.from_dataframe(frame, "model", mean="y", replicates="run", weights=pd.Series(1, list("abc")))


def test_the_table_shows_how_far_the_order_matters(ensemble):
    d = in_2040(jppv.Table.from_xarray(ensemble.isel(member=0), ("scenario", "model")))
    gap = abs(d.share("model") - d.share("model", "scenario"))
    assert f"by up to {gap:.1%} of the variance" in str(d)
    assert "The order makes no difference" in str(jppv.decompose(jppv.Table(1, [[0, 1], [2, 3]], 0, NAMES[:2])))
    assert "by up to" in str(
        jppv.decompose(jppv.Table.from_xarray(ensemble, ("scenario", "model"), replicates="member"))
    )


def test_a_long_dataframe_and_lazy_data_give_the_same(ensemble, tmp_path, monkeypatch):
    ensemble, how = ensemble.isel(year=slice(3)), dict(variables=("scenario", "model"), replicates="member")
    expected = jppv.decompose(jppv.Table.from_xarray(ensemble, **how))
    frame = ensemble.to_dataframe().dropna().sample(frac=1, random_state=0)
    assert_same(jppv.decompose(jppv.Table.from_dataframe(frame, mean="tas", batch="year", **how)), expected)

    monkeypatch.setattr(_ensembles, "_CHUNK", 30)
    sizes, reduce = [], _ensembles._reduce
    monkeypatch.setattr(_ensembles, "_reduce", lambda mean, *a, **k: sizes.append(mean.size) or reduce(mean, *a, **k))
    ensemble.to_netcdf(tmp_path / "ensemble.nc", engine="h5netcdf")
    with xr.open_dataset(tmp_path / "ensemble.nc") as lazy:
        for data in (lazy, lazy.chunk(year=1)):
            assert_same(jppv.decompose(jppv.Table.from_xarray(data, **how)), expected)
        assert not lazy.tas.variable._in_memory and sizes == [30] * 6


def test_bad_dataframes():
    frame = pd.DataFrame({"model": ["x", "x", "y"], "run": [1, 2, 1], "v": [1, np.nan, 3], "w": [1, 1, 1]})
    for options, message in [
        (dict(mean="v"), "Several rows have"),
        (dict(mean="V", replicates="run"), "Did you mean 'v'"),
        (dict(mean="v", replicates="run", weights="w"), "missing value has a positive weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            jppv.Table.from_dataframe(frame, "model", **options)


def test_labelled_tables_broadcast_by_name():
    mean, weights = xr.DataArray([[0, 5], [1, 9]], dims=("b", "a")), xr.DataArray([9, 1], dims="a")
    model = jppv.Table(weights, mean, 0, ("a", "b"))
    assert jppv.decompose(model).mean == pytest.approx(1.15)
    with pytest.raises(ValueError, match="have labels"):
        jppv.sweep(model, {"weights": {"skill": weights}})
    frame = mean.to_pandas()
    assert jppv.decompose(jppv.Table(frame[::-1][[1, 0]], frame, 0, ("a", "b"))).mean == pytest.approx(107 / 15)
    with pytest.raises(ValueError, match="disagree"):
        jppv.Table(frame.rename(index={0: 7}), frame, 0, ("a", "b"))


def test_weights_do_not_undo_replicates():
    frame = pd.DataFrame({"model": ["a"] * 50 + ["b"], "run": range(51), "y": [0] * 50 + [1], "w": 1})
    for weights, mean in [(None, 0.5), ("w", 0.5), (pd.Series({"b": 3, "a": 1}).rename_axis("model"), 0.75)]:
        table = jppv.Table.from_dataframe(frame, "model", mean="y", replicates="run", weights=weights)
        assert jppv.decompose(table).mean == pytest.approx(mean)
    masked = xr.DataArray([[1, 2], [np.nan, np.nan]], dims=("x", "model"))
    table = jppv.Table.from_xarray(masked, "model", weights=xr.DataArray([1, 3], dims="model"))
    np.testing.assert_allclose(jppv.decompose(table).mean, [1.75, np.nan])
    with pytest.raises(ValueError, match="all zero"):
        jppv.Table.from_xarray(masked, "model", weights=0)
