"""Models as they are given to `MCMC` and `Predictive`: new rows, new groups and forecasts."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam

import jppv
from tests.helpers import assert_same, compiles
from tests.sampled import assert_estimates, gaussian, solve

X, Y = np.array([0.5, -1.0, 2.0, 1.5]), np.array([0.9, -0.4, 1.1, 2.0])
ROUGH = {"tolerance": 0.03}


def line(x, y=None, slope_sd=1.0):
    a, b = sample("a", dist.Normal()), sample("b", dist.Normal(0, slope_sd))
    mean = deterministic("mean", a + b * x)
    with plate("rows", len(x)):
        sample("y", dist.Normal(mean, 0.5), obs=y)


def exact_line(x, own_sd=0.5, rows=slice(None)):
    return gaussian(np.c_[np.ones(4), X][rows], Y[rows], 0.5, {"a": [1, 0], "b": [0, 1]}, np.array([1, x]), own_sd)


def assert_line(d, points, **options):
    assert d.total.shape == (len(points),)
    for i, x in enumerate(points):
        assert_same(d.isel({d.dims[0]: i}), exact_line(x, **options), rtol=1e-6, atol=1e-12)


def test_new_rows_with_their_sweeps_and_derivatives():
    model = jppv.from_numpyro(line, predict="y", variables=("a", "b"), inputs={"x": X, "y": Y}, new={"x": [3.0, 0.0]})
    assert_line(d := jppv.decompose(model), [3, 0])
    assert d.dims == ("rows",) and "prior predictive" not in str(d)
    with compiles() as compiled:
        assert_line(jppv.decompose(model.replace({"new.x": [1.0, 2.0]})), [1, 2])
    assert not compiled
    ds = jppv.sweep(model, {"new.x": [[1.0, 2.0], [4.0, 5.0]]}, wrt="new.x")
    np.testing.assert_allclose(ds["total"][1], [exact_line(x).total for x in (4, 5)])
    slope = (exact_line(4.01).total - exact_line(3.99).total) / 0.02
    np.testing.assert_allclose(ds["d(total)_d(new.x)"][1, 0], [slope, 0], atol=1e-6)


def test_replicates_and_a_deterministic_site():
    assert_line(solve(line, "y", ("a", "b"), {}, x=X, y=Y), X)
    assert_line(solve(line, "mean", ("a", "b"), {"x": np.array([3.0])}, x=X, y=Y), [3], own_sd=0)


def test_labels_are_matched_and_reach_the_result():
    x, y = (pd.Series(values, list("pqrs")) for values in (X, Y))
    new = {"x": pd.Series([3.0, 0.0], pd.Index([2030, 2050], name="year"))}
    model = jppv.from_numpyro(line, predict="y", variables=("a", "b"), inputs={"x": x, "y": y[::-1]}, new=new)
    assert_line(d := jppv.decompose(model), [3, 0])
    assert (
        d.sel(year=2030).total
        == d.total[0]
        == pytest.approx(jppv.sweep(model, {"n": [4]})["total"].sel(year=2030, n=4))
    )
    with pytest.raises(ValueError, match="labels of `y` are not those of `x`: look for 't'"):
        solve(line, "y", "a", {}, x=x, y=y.rename({"s": "t"}))


def in_numpy(table, terms):
    """It reads a DataFrame's attributes, takes a mask, and branches on a value."""
    a, b = (sample(name, dist.Normal()) for name in terms)
    kept = table[np.isfinite(table.x)]
    noise = 0.5 if float(kept.x.max()) < 10 else 9.0
    sample("y", dist.Normal(a + b * kept.x.to_numpy(), noise), obs=kept.y.to_numpy() if "y" in kept else None)


def needs_its_data(x, y):
    line(x, jnp.log(y) if len(y) == len(x) else None)


def nested_inputs(data):
    line(data["x"], data["y"])


def with_gaps(x, y=None):
    a, b = sample("a", dist.Normal()), sample("b", dist.Normal())
    with plate("rows", len(x)):
        sample("y", dist.Normal(a + b * x, 0.5), obs=y, obs_mask=None if y is None else ~jnp.isnan(y))


@pytest.mark.parametrize(
    ("fn", "inputs", "new", "points", "rows"),
    [
        (
            in_numpy,
            {"table": pd.DataFrame({"x": [*X, np.nan], "y": [*Y, 0]}), "terms": ("a", "b")},
            {"table": pd.DataFrame({"x": [3.0]})},
            [3],
            slice(None),
        ),
        (needs_its_data, {"x": X, "y": np.exp(Y)}, {"x": X + 1}, X + 1, slice(None)),
        (nested_inputs, {"data": {"x": X, "y": Y}}, {}, X, slice(None)),
        (with_gaps, {"x": X, "y": np.r_[Y[:3], np.nan]}, {"x": np.array([3.0])}, [3], slice(3)),
    ],
)
def test_other_ways_to_pass_data(fn, inputs, new, points, rows):
    assert_line(solve(fn, "y", ("a", "b"), new, **inputs), points, rows=rows)


def test_an_input_that_numpy_reads_is_swept_but_not_differentiated():
    def model(variance, y=None):
        sample("y", dist.Normal(sample("mu", dist.Normal(0, np.sqrt(variance))), 1), obs=y)

    found = jppv.from_numpyro(model, predict="y", variables="mu", inputs={"variance": 1.0, "y": 0.5}, new={})
    np.testing.assert_allclose(jppv.sweep(found, {"variance": [1, 3]})["mu|"], [1 / 2, 3 / 4])
    with pytest.raises(ValueError, match="reads `variance` with NumPy or Python"):
        jppv.sensitivity(found, "variance")


def classes_in_schools(school_of, schools, group, rater, raters, y=None, spread=1.5):
    with plate("schools", schools):
        school = sample("school", dist.Normal(0, spread))
    with plate("classes", len(school_of)):
        effect = sample("class", dist.Normal(school[school_of], 1))
    with plate("raters", raters):
        bias = deterministic("bias", 0.5 * sample("raw", dist.Normal()))
    with plate("rows", len(group)):
        sample("y", dist.Normal(effect[group] + bias[rater], 0.5), obs=y)


DESIGN = dict(
    school_of=np.array([0, 0, 1]), schools=2, group=np.array([0, 1, 2, 2]), rater=np.array([0, 1, 0, 1]), raters=2, y=Y
)
GROWN = dict(
    school_of=np.array([0, 0, 1, 1, 2]), schools=3, group=np.array([0, 3, 4]), rater=np.array([2, 0, 2]), raters=3
)


def test_old_and_new_groups_at_every_level():
    """An old class with a new rater, a new class in an old school, and a new school."""
    d = solve(classes_in_schools, "y", ("school", "class", "bias"), GROWN, options=ROUGH, **DESIGN)
    school, own, bias = np.split(np.eye(11) * np.repeat([1.5, 1, 0.5], [3, 5, 3]), [3, 8])
    effect = school[GROWN["school_of"]] + own
    rows, variables = effect[DESIGN["group"]] + bias[DESIGN["rater"]], {"school": school, "class": effect, "bias": bias}
    for i, mean in enumerate(effect[GROWN["group"]] + bias[GROWN["rater"]]):
        assert_estimates(d.isel({d.dims[0]: i}), gaussian(rows, Y, 0.5, variables, mean, 0.5), 4)


@pytest.mark.parametrize(
    ("new", "fresh", "message"),
    [
        (dict(school_of=np.array([0])), (), r"'class' has the shape \(3,\) in the fit, and \(1,\).*fresh=\"class\""),
        (dict(school_of=np.array([1, 0, 1])), (), "the site 'class' has another distribution"),
        (dict(spread=3.0), (), r"\(where `y` is None\), the site 'school' has another distribution"),
        ({}, "school", "the site 'class' has another distribution"),
        (dict(group=np.array([0, 1, 2, 3])), (), "in `new` make the site 'y' .* index 3 is out of bounds .* size 3"),
        (dict(school_of=np.array([0, 0, 1, 2])), (), "'class' read past the end .* index 2 is out of bounds .* size 2"),
        ({}, "schol", "Unknown latent site in `fresh`: 'schol'. Did you mean 'school'"),
    ],
)
def test_what_is_not_the_fitted_model(new, fresh, message):
    with pytest.raises(ValueError, match=message):
        solve(classes_in_schools, "y", "school", new, fresh, **DESIGN)


def test_an_index_is_checked_all_along_a_sweep_and_under_jit():
    def model(group, y=None):
        sample("y", dist.Normal(sample("effect", dist.Normal().expand([2]))[group], 1), obs=y)

    def build(group):
        inputs = {"group": np.array([0, 0]), "y": Y[:2]}
        return jppv.from_numpyro(model, predict="y", variables="effect", inputs=inputs, new={"group": group})

    with pytest.raises(ValueError, match=r"At new.group = 2: .* index 2 is out of bounds"):
        jppv.sweep(build(np.array(0)), {"new.group": [0, 2, 1]})
    totals = jax.jit(jax.vmap(lambda group: jppv.decompose(build(group)).total))(jnp.arange(3))
    np.testing.assert_allclose(totals, [4 / 3, 2, np.nan], rtol=1e-4)


def studies(se, y=None):
    mu = sample("mu", dist.Normal(0, 2))
    with plate("studies", len(se)):
        sample("y", dist.Normal(sample("theta", dist.Normal(mu, 1)), se), obs=y)


def counted_studies(count, se, y=None):
    theta = sample("theta", dist.Normal(sample("mu", dist.Normal(0, 2)), 1), sample_shape=(count,))
    sample("y", dist.Normal(theta, se), obs=y)


def two_studies(se, y=None):
    counted_studies(2, se, y)


@pytest.mark.parametrize("fn", [studies, handlers.reparam(studies, {"theta": LocScaleReparam()})])
def test_a_fresh_study(fn):
    d = solve(fn, "y", ("mu", "theta"), {"se": np.array([2.0])}, "theta", ROUGH, se=np.ones(2), y=Y[:2])
    new = np.array([2, 0, 0, 1])
    exact = gaussian([[2, 1, 0, 0], [2, 0, 1, 0]], Y[:2], 1, {"mu": [2, 0, 0, 0], "theta": new}, new, 2)
    assert_estimates(d.isel({d.dims[0]: 0}), exact) if d.deviations is not None else assert_same(
        d.isel({d.dims[0]: 0}), exact, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("fn", "inputs", "new"),
    [
        (studies, {}, {"se": np.array([2.0, 3.0])}),
        (studies, {}, {"se": np.array([2.0, 1.0, 1.0])}),
        (counted_studies, {"count": 2}, {"count": 3, "se": np.full(3, 2.0)}),
        (two_studies, {}, {"se": np.array([2.0, 3.0])}),
    ],
)
def test_an_effect_for_each_row_is_ambiguous_for_new_rows(fn, inputs, new):
    with pytest.raises(ValueError, match=r"'theta' has an element for each row.*fresh=\"theta\""):
        solve(fn, "y", "mu", new, se=np.ones(2), y=Y[:2], **inputs)


def test_as_many_coefficients_as_rows_are_not_one_for_each():
    def model(x, y=None):
        sample("y", dist.Normal(x @ sample("beta", dist.Normal().expand([2])), 1), obs=y)

    d = solve(model, "y", "beta", {"x": 2 * np.eye(2)}, x=np.eye(2), y=Y[:2])
    np.testing.assert_allclose(d.total, 3)


def walk(kind, steps, y=None):
    """One random walk with a drift, in four spellings."""
    drift, times = sample("drift", dist.Normal()), jnp.arange(1, steps + 1)
    if kind == "scan":
        path = scan(lambda x, _: (sample("path", dist.Normal(x, 0.5)),) * 2, 0.0, None, length=steps)[1]
    elif kind == "state space":
        path = sample("path", dist.GaussianStateSpace(steps, jnp.eye(1), scale_tril=0.5 * jnp.eye(1)))[:, 0]
    elif kind == "process":
        path = sample("path", dist.MultivariateNormal(0.0, 0.25 * jnp.minimum(times[:, None], times)))
    else:
        path = sample("path", dist.GaussianRandomWalk(0.5, steps))
    sample("y", dist.Normal(path + drift * times, 0.5), obs=y)


@pytest.mark.parametrize("kind", ["scan", "state space", "process", "walk"])
def test_a_latent_series_is_continued(kind):
    d = solve(walk, "y", ("drift", "path"), {"steps": 6}, options=ROUGH, kind=kind, steps=4, y=Y)
    path, drift = np.c_[0.5 * np.tri(6), np.zeros(6)], np.eye(7)[6]
    means = path + np.outer(np.arange(1, 7), drift)
    for i in (1, 4, 5):
        assert_estimates(
            d.isel({d.dims[0]: i}), gaussian(means[:4], Y, 0.5, {"drift": drift, "path": path}, means[i], 0.5), 4
        )


def test_a_longer_site_that_continues_nothing():
    def model(group, groups, y=None):
        sample("y", dist.Normal(sample("effect", dist.ZeroSumNormal(1.0, (groups,)))[group], 1), obs=y)

    with pytest.raises(ValueError, match="a longer ZeroSumNormal does not continue a shorter one"):
        solve(model, "y", "effect", {"groups": 3}, group=np.array([0, 1]), groups=2, y=Y[:2])


def smoothing(y, future=0):
    """It reads past the end of the data and discards what it read, as NumPyro's Holt-Winters example does."""
    drift = sample("drift", dist.Normal())

    def step(level, t):
        value = sample("y", dist.Normal(level + drift, 1))
        return jnp.where(t < len(y), y[t], value), value

    with handlers.condition(data={"y": y}):
        deterministic("path", scan(step, 0.0, jnp.arange(len(y) + future))[1])


@pytest.mark.parametrize(("predict", "future", "new"), [("y", 0, {"future": 2}), ("path", 2, None)])
def test_a_scan_that_runs_past_its_data(predict, future, new):
    d = solve(smoothing, predict, "drift", new, y=Y, future=future)
    np.testing.assert_allclose(d.term("drift")[4:], [1 / 5, 4 / 5], rtol=1e-6)
    np.testing.assert_allclose(d.residual[4:], [1, 2], rtol=1e-6)
    # Over the data, the site is predicted one step ahead, and its deterministic copy is the data.
    np.testing.assert_allclose(d.total[:4], 1.2 * (predict == "y"), atol=1e-6)
    np.testing.assert_allclose(d.mean[4:], Y[-1] * (1 + np.array([1, 2]) / 5), rtol=1e-6)


def drifting(steps, conditioned, y=None):
    drift = sample("drift", dist.Normal())

    def step(last, seen):
        return (sample("y", dist.Normal(last + drift, 1), obs=seen),) * 2

    with handlers.condition(data={"y": y} if conditioned else {}):
        scan(step, 0.0, None if conditioned else y, length=steps)


def test_a_forecast_never_drops_its_history():
    d = solve(drifting, "y", "drift", {"steps": 3}, steps=2, conditioned=True, y=np.array([4.0, 10]))
    assert (d.mean[-1], d.total[-1]) == pytest.approx((10 + 10 / 3, 4 / 3))
    with pytest.raises(
        ValueError, match="depends on its own past, so with `y` as None the series would be drawn again"
    ):
        solve(drifting, "y", "drift", {"steps": 3}, steps=2, conditioned=False, y=np.array([4.0, 10]))


def mediated(x, m=None, y=None):
    m = sample("m", dist.Normal(sample("a", dist.Normal()) * x, 1), obs=m)
    sample("y", dist.Normal(2 * m + sample("b", dist.Normal()), 1), obs=y)


def test_old_data_are_not_paired_with_new_rows():
    data = {"x": np.ones(4), "m": X, "y": Y}
    with pytest.raises(ValueError, match=r"computed from the site 'm', .* set `m` to None"):
        solve(mediated, "y", "a", {"x": np.array([10.0])}, **data)
    assert solve(mediated, "y", "a", {"x": np.array([10.0]), "m": None}, **data).total == pytest.approx(401 / 5 + 5)
    np.testing.assert_allclose(solve(mediated, "y", "a", {}, **data).mean, 2 * X + (Y - 2 * X).sum() / 5)


def test_data_in_new_are_not_ignored():
    def model(measured, y=None):
        true = sample("true", dist.Normal().expand([len(measured)]))
        sample("measured", dist.Normal(true, 0.1), obs=measured)
        sample("y", dist.Normal(sample("b", dist.Normal()) * true, 1), obs=y)

    with pytest.raises(ValueError, match="The data that `new` gives the site 'measured' bear on 'true'"):
        solve(model, "y", "b", {"measured": np.array([3.0])}, "true", measured=X, y=Y)


def test_a_marginal_gaussian_process_is_conditioned_on_its_data():
    def kernel(x):
        return jnp.exp(-((x[:, None] - x) ** 2)) + 0.1 * jnp.eye(len(x))

    def model(x, y=None):
        sample("y", dist.MultivariateNormal(sample("level", dist.Normal()), kernel(x)), obs=y)

    d = solve(model, "y", "level", {"x": (x := np.r_[X, 0.7])}, x=X, y=Y)
    joint = 1 + np.exp(-((x[:, None] - x) ** 2)) + 0.1 * np.eye(5)
    weights = np.linalg.solve(joint[:4, :4], joint[4, :4])
    assert (d.mean[4], d.total[4]) == pytest.approx((weights @ Y, joint[4, 4] - weights @ joint[4, :4]))
    for new, message in [(x[4:], "Keep all of those in the call"), (X + 1, "begin `new` with the fit's rows")]:
        with pytest.raises(ValueError, match=message):
            solve(model, "y", "level", {"x": new}, x=X, y=Y)


def test_an_imputed_value_belongs_to_its_row():
    def model(x, y=None):
        gaps = np.flatnonzero(np.isnan(x))
        x = jnp.asarray(x).at[gaps].set(sample("imputed", dist.Normal().expand([len(gaps)])))
        sample("y", dist.Normal(sample("b", dist.Normal()) * x, 1), obs=y)

    with pytest.raises(ValueError, match="'imputed' has an element for each row"):
        solve(model, "y", "b", {"x": [np.nan, 1.0]}, x=np.array([1, np.nan, 2, 3]), y=Y)


def test_a_site_that_exists_only_without_data_and_a_forgotten_input():
    def model(x, offset, y=None):
        predicted = dist.Normal(sample("b", dist.Normal()) * x + offset, 1)
        sample("predicted", predicted) if y is None else numpyro.factor("fit", predicted.log_prob(y))

    data = {"x": np.ones(4), "offset": X, "y": Y}
    np.testing.assert_allclose(solve(model, "predicted", "b", {}, **data).total, 1.2)
    with pytest.raises(TypeError, match=r"incompatible shapes(.|\n)*must be in `new`"):
        solve(model, "predicted", "b", {"x": [1.0, 2.0]}, **data)


def test_counts_are_fed_back():
    def model(y, future=0):
        rate = sample("rate", dist.Gamma(2, 1))
        with handlers.scope(prefix="counts"), handlers.condition(data={"y": y}):
            scan(lambda last, _: (sample("y", dist.Poisson(rate * (1 + last))),) * 2, 0, None, length=len(y) + future)

    d = solve(model, "counts/y", "rate", {"future": 2}, options=ROUGH, y=np.array([1, 0, 2]))
    shape, rate = 2 + 3, 1 + 4
    m = np.cumprod((shape + np.arange(4)) / rate)  # the raw moments. Two steps ahead, Y's mean is r + 3 r^2.
    between = m[1] + 6 * m[2] + 9 * m[3] - (m[0] + 3 * m[1]) ** 2
    assert abs(d.term("rate")[-1] - between) < 4 * d.stderr(lambda d: d.term("rate"))[-1]
    assert abs(d.residual[-1] - (m[0] + 3 * m[1] + 3 * m[2])) < 4 * d.stderr(lambda d: d.residual)[-1]


def test_a_given_run_predicts_a_new_group():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(studies), num_warmup=300, num_samples=4000, progress_bar=False)
        mcmc.run(jax.random.key(0), np.ones(2), Y[:2])
    d = solve(studies, "y", ("mu", "theta"), {"se": np.ones(3)}, options={"mcmc": mcmc}, se=np.ones(2), y=Y[:2])
    theta = np.c_[np.full(3, 2), np.eye(3)]
    for i in (0, 2):
        assert_estimates(
            d.isel({d.dims[0]: i}), gaussian(theta[:2], Y[:2], 1, {"mu": [2, 0, 0, 0], "theta": theta}, theta[i], 1), 4
        )


def test_a_function_of_the_data_alone_is_refused():
    def model(y=None):
        deterministic("sum", sample("y", dist.Normal(sample("mu", dist.Normal()), 1).expand([2]), obs=y).sum())

    with pytest.raises(ValueError, match="'sum' is computed from the data of the site 'y' alone"):
        solve(model, "sum", "mu", {}, y=Y[:2])
    assert solve(model, "sum", "mu", {"y": None}, y=Y[:2]).total == pytest.approx(2 + 4 / 3)


def test_a_prior_among_the_inputs_is_swept():
    def model(prior, y=None):
        sample("y", dist.Poisson(sample("rate", prior)), obs=y)

    found = jppv.from_numpyro(
        model, predict="y", variables="rate", inputs={"prior": dist.Gamma(2, 1.0), "y": 3}, new={}
    )
    np.testing.assert_allclose(jppv.sweep(found, {"prior.rate": [1, 4]})["rate|"], [5 / 4, 5 / 25])
    assert jppv.decompose(found.replace({"prior": dist.Exponential(1.0)})).term("rate") == pytest.approx(1)


def test_scoped_names_are_stored_and_a_prior_predictive_says_so(tmp_path):
    scoped = handlers.scope(line, "north")
    inputs = {"x": X, "slope_sd": 1.0}
    model = jppv.from_numpyro(scoped, predict="north/y", variables=("north/a", "north/b"), inputs=inputs)
    jppv.sweep(model, {"slope_sd": [1, 2]}).to_netcdf(tmp_path / "saved.nc")
    jppv.sweep(model, {"slope_sd": [1, 2]}, store=tmp_path / "saved.zarr")
    for ds in (xr.load_dataset(tmp_path / "saved.nc"), xr.open_zarr(tmp_path / "saved.zarr", consolidated=False)):
        d = jppv.Decomposition.from_xarray(ds)
        np.testing.assert_allclose([d.term("north/b", "north/a"), ds["north.b|north.a"]], [np.outer([1, 4], X**2)] * 2)
        assert str(d).startswith("This is a prior predictive") and d.dims == ("slope_sd", "north.rows")


def test_new_rows_on_the_command_line(command):
    Path("model.py").write_text(
        "import numpyro, numpyro.distributions as dist\n"
        "def model(x, group, groups, y=None):\n"
        "    effect = numpyro.sample('effect', dist.Normal().expand([groups]))\n"
        "    numpyro.sample('y', dist.Normal(effect[group] * x, 1), obs=y)\n"
    )
    config = (
        'model = "model.py:model"\n[numpyro]\npredict = "y"\nvariables = "effect"\n[data]\nfile = "old.csv"\n'
        'x = "dose"\ny = "score"\ngroup = { labels = "site" }\ngroups = { count = "site" }\n'
    )
    Path("old.csv").write_text("site,dose,score\nLeeds,1,0.5\nYork,1,2\nYork,1,1\n")
    Path("new.csv").write_text("Planned\n\nDose;Site;Score\n2,0;york;\n3,0;Hull;\n1,0;Leeds;\n")

    def totals(text, *options):
        Path("model.toml").write_text(config + text)
        found = command("decompose", "model.toml", "--format", "json", *options)
        return json.loads(found)["total"] if found.startswith("{") else found

    assert totals('[new]\nfile = "new.csv"') == totals("", "--new", "new.csv") == pytest.approx([7 / 3, 10, 3 / 2])
    assert totals("[new]") == pytest.approx([3 / 2, 4 / 3, 4 / 3])
    assert totals('[new]\nx = 3.0\ngroup = { column = "site", label = "York" }') == pytest.approx(4)
    assert "`predict` names the observed site 'y'" in totals("")
    Path("short.csv").write_text("site\nYork\n")
    assert "dose" in totals("", "--new", "short.csv")
