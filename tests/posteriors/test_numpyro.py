"""NumPyro models, against exact engines, closed forms and values computed independently."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro import deterministic, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

import jppv
from jppv import models
from tests.helpers import assert_same, compiles, edges, schools
from tests.sampled import all_terms, assert_estimates, assert_within_errors, sampled_schools, semi_conjugate

REFERENCE = json.loads(Path(__file__).with_name("reference_numpyro.json").read_text())
CONFIGS = Path(__file__).parents[2] / "configs"
Y = np.array([1.1, 3.9, 2.2, 2.6, 1.4, 3.8])


SAMPLED = {"method": "resampling"}


def model_of(fn, variables, predict="y_new", options=(), **inputs):
    return jppv.from_numpyro(fn, predict=predict, variables=variables, inputs=inputs, **dict(options))


def exact_semi_conjugate(y=Y, **changes):
    return models.SemiConjugateNormal.from_data(
        y, **dict(prior_mean=0, prior_sd=1, prior_shape=3, prior_rate=2) | changes
    )


def test_eight_schools_not_centred():
    d, exact = jppv.decompose(sampled_schools()), jppv.decompose(schools())
    assert_estimates(d, exact)
    assert d.stderr(all_terms).max() <= 0.01 * d.explained() and abs(all_terms(d) - all_terms(exact)).max() < 0.94
    # theta is deterministic. Holding its raw z instead would leave these two far from zero.
    assert d.term("mu", "theta") == d.term("tau", "theta") == d.stderr(lambda d: d.term("mu", "theta")) == 0
    assert d.diagnostics["method"] == "NUTS, then conditional resampling"
    assert d.diagnostics["r_hat"] < 1.01 and 1000 < d.diagnostics["ess"] < d.diagnostics["draws"]
    assert "+-" in str(d) and "R-hat 1.00" in str(d) and "divergences" in str(d)
    back = jppv.Decomposition.from_xarray(d.to_xarray())
    np.testing.assert_allclose(back.stderr(lambda d: d.shapley()), d.stderr(lambda d: d.shapley()))
    assert d.to_xarray()["stderr(tau|mu)"] == pytest.approx(d.stderr(lambda d: d.term("tau", "mu")))

    # A share that is below the threshold by less than two errors is not surely below it.
    share, error = d.share("tau"), d.stderr(lambda d: d.share("tau"))
    assert ("tau", ()) not in d.negligible(share + error) and ("tau", ()) in d.negligible(share + 3 * error)

    with compiles() as compiled:
        other = jppv.decompose(sampled_schools(y=np.arange(8.0) ** 2, prior_sd=20.0, tolerance=0.03), key=None)
    assert not compiled
    assert_estimates(other, jppv.decompose(schools(y=np.arange(8.0) ** 2, prior_sd=20)))

    # A sweep, from the same compiled sampler.
    grid = {"prior_sd": [1, 3, 20], "scale": [1, 4, 20]}
    ds = jppv.sweep(sampled_schools(tolerance=0.03), grid)
    swept = jppv.Decomposition.from_xarray(ds)
    assert_estimates(swept, jppv.over_grid(schools(), dict(zip(("prior_sd", "tau_prior.scale"), grid.values()))), 4)
    assert (swept.stderr(all_terms).max(axis=-1) <= 0.03 * swept.explained()).all()
    assert 1 < len(np.unique(ds["anchor"])) < 9 and ds["pareto_k"].max() <= 0.5 and ds["stderr(mu|)"].min() > 0


def test_eight_schools_centred_for_a_new_group():
    d = jppv.decompose(sampled_schools(centred=True, new=True))
    assert_estimates(d, jppv.decompose(schools(group=None)))
    assert d.stderr(all_terms).max() <= 0.01 * d.explained()


@pytest.mark.parametrize("name", REFERENCE)
def test_the_examples(name, command):
    command("sweep", CONFIGS / f"{name}.toml", "--plot", "figure.png")
    point = {"pumps": {"alpha_rate": 1}, "challenger": {"new_temperature": 31}}[name]
    d, case = (
        jppv.Decomposition.from_xarray(xr.load_dataset(f"{name}.nc").sel(point, method="nearest")),
        REFERENCE[name],
    )
    ds = d.to_xarray().rename(predictive_mean="mean")
    for label, value in (case["terms"] | {name: case[name] for name in ("mean", "total", "residual")}).items():
        error = d.to_xarray().get(f"stderr({label.replace('mean', 'predictive_mean')})", 0)
        assert abs(ds[label] - value) <= 3 * error + value * 10.0 ** (1 - case["digits"]), label


def test_quadrature_with_its_derivatives_and_masking():
    model = model_of(semi_conjugate, ("mu", "precision"), y=Y, prior_sd=1, prior_rate=2.0)
    d = jppv.decompose(model)
    assert_same(d, jppv.decompose(exact_semi_conjugate()), rtol=1e-7)
    assert (
        d.diagnostics["method"] == "adaptive quadrature"
        and d.diagnostics["error"] < 1e-6
        and not d.stderr(all_terms).any()
    )

    ds = jppv.sweep(model, {"n": [0, 2, 6]}, wrt="prior_sd")
    for n in (0, 2, 6):
        exact = jppv.sensitivity(exact_semi_conjugate(Y[:n]), "prior_sd")
        np.testing.assert_allclose(ds["mu|precision"].sel(n=n), exact.value.term("mu", "precision"), rtol=1e-6)
        found, expected = ds["d(precision|)_d(prior_sd)"].sel(n=n), exact["prior_sd"].term("precision")
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-9)
    with pytest.raises(ValueError, match="At n = 7: `n` takes the first n of the 6 observations"):
        jppv.sweep(model, {"n": [0, 7]})
    with pytest.raises(
        ValueError, match="At prior_rate = -1: The inputs give the site 'precision' an invalid `rate`: -1"
    ):
        jppv.sweep(model, {"prior_rate": [-1, 1]})


def test_integers_are_swept_as_the_function_needs_them():
    def model(y, first, count):
        mu = sample("mu", dist.Normal(0, 1))
        sample("y", dist.Normal(mu, 1), obs=y[:count])
        sample("y_new", dist.Normal(mu, y[first]))

    ds = jppv.sweep(model_of(model, "mu", y=Y, first=0, count=2), {"count": [1, 3], "first": range(6)})
    np.testing.assert_allclose(ds["total"], np.add.outer([1 / 2, 1 / 4], Y**2))


def test_quadrature_under_transforms_in_float32():
    def share(y):
        return jppv.decompose(model_of(semi_conjugate, ("mu", "precision"), y=y)).share("precision")

    def exact(y):
        return jppv.decompose(exact_semi_conjugate(y)).share("precision")

    differences = [(exact(Y + step) - exact(Y - step)) / 2e-5 for step in 1e-5 * np.eye(6)]
    np.testing.assert_allclose(jax.jit(jax.grad(share))(Y), differences, rtol=2e-3, atol=1e-5)


def test_quadrature_follows_a_ridge_and_a_vector_site_keeps_its_plate():
    years, new = np.linspace(1990, 2020, 12), np.array([2000.0, 2050.0])
    y = 3e3 * years + 2e4 * np.sin(years)

    def line(y):
        a, b = sample("a", dist.Normal(0, 1e8)), sample("b", dist.Normal(0, 1e5))
        sample("y", dist.Normal(a + b * years, 2e4), obs=y)
        with plate("year", 2):
            sample("y_new", dist.Normal(a + b * new, 2e4))

    design = {"a": np.ones(12), "b": years}
    exact = models.LinearMixed(
        blocks=("a", "b"),
        design=design,
        prior_sd={"a": 1e8, "b": 1e5},
        noise_sd=2e4,
        y=y,
        new={"a": [1], "b": new[:, None]},
    )
    d = jppv.decompose(model_of(line, ("a", "b"), y=y))
    assert d.dims == ("year",) and d.diagnostics["method"] == "adaptive quadrature"
    assert_same(d, jppv.decompose(exact), rtol=1e-5)


def test_discrete_sites_past_and_future():
    y, chance = np.array([0.3, 1.9, 1.1]), 0.4

    def mixture(y):
        with plate("data", 3):
            z = sample("z", dist.Bernoulli(chance))
            sample("y", dist.Normal(2 * z, 1), obs=y)
        count = sample("count", dist.Poisson(1.0 + z.sum()))
        sample("y_new", dist.Normal(count + 3 * sample("shock", dist.Bernoulli(0.5)) * z[0], 1))

    z = np.indices((2, 2, 2)).reshape(3, -1).T
    posterior = np.prod(stats.bernoulli.pmf(z, chance) * stats.norm.pdf(y, 2 * z), axis=1)
    counts = np.arange(40)
    weights = posterior[:, None] * stats.poisson.pmf(counts, 1 + z.sum(1, keepdims=True))
    table = jppv.Table(
        weights, counts + 1.5 * z[:, :1], np.broadcast_to(1 + 2.25 * z[:, :1], weights.shape), ("z", "count")
    )
    d = jppv.decompose(model_of(mixture, ("z", "count"), options={"tolerance": 0.005}, y=y))
    assert_estimates(d, jppv.decompose(table))


def located(y, df, gap, prior_sd=1.0):
    """Normal throughout, unless `df` gives `a` heavy tails or `gap` gives it two modes."""
    a, b = sample("a", dist.StudentT(df, 0, prior_sd)), sample("b", dist.Normal().expand([4]))
    numpyro.factor("modes", gap * abs(a))
    sample("y", dist.Normal(b, 1), obs=y)
    sample("y_new", dist.Normal(a + b[0], 1))


def test_failures_are_raised_and_a_given_run_is_used():
    good = dict(y=np.arange(4.0), df=1e6, gap=0.0)
    with pytest.raises(ValueError, match="infinite"):
        jppv.decompose(model_of(located, ("a", "b"), **good | {"df": 1.0}))
    with pytest.raises(ValueError, match="have not mixed: R-hat"):
        jppv.decompose(model_of(located, ("a", "b"), options=SAMPLED, **good | {"gap": 20.0}))
    both = jppv.decompose(model_of(located, ("a", "b"), **good | {"gap": 20.0}))  # which a grid can weigh
    assert both.term("a") == pytest.approx(20**2 + 1, rel=0.005)

    random = np.random.default_rng(0)
    draws = {"a": random.normal(size=(3, 500)), "b": good["y"] / 2 + random.normal(size=(3, 500, 4)) / 2**0.5}
    exact = jppv.Gaussian([[1, 0, 1], [0, 0.5, 0.5], [1, 0.5, 2.5]], ("a", "b"))
    d = jppv.decompose(model_of(located, ("a", "b"), options={"mcmc": draws}, **good))
    assert_estimates(d, jppv.decompose(exact))
    assert d.diagnostics["draws"] == 1500 and d.diagnostics["method"].startswith("the given MCMC run")
    with pytest.raises(ValueError, match="not from this model with these inputs"):
        jppv.decompose(model_of(located, ("a", "b"), options={"mcmc": draws}, **good | {"y": good["y"] + 3}))
    with pytest.raises(ValueError, match=r"'b' has the shape \(4,\) in the model, but \(3,\)"):
        model_of(located, ("a", "b"), options={"mcmc": draws | {"b": draws["b"][..., :3]}}, **good)


def wide(y, prior_sd):
    theta = sample("theta", dist.Normal(0, prior_sd).expand([5]))
    sample("y", dist.Normal(theta, 1), obs=y)
    sample("y_new", dist.Normal(theta[0], 1))


def test_sampled_members_are_weighed_by_their_evidence_with_its_error():
    y, spreads = np.array([3.0, 0, 1, -1, 0.5]), np.array([0.5, 1, 3])
    average = jppv.ModelAverage(
        [model_of(wide, "theta", options=SAMPLED, y=y, prior_sd=sd) for sd in spreads], "spread"
    )
    evidence = stats.norm.pdf(y, 0, np.hypot(spreads, 1)[:, None]).prod(axis=1)
    members = [models.Normal(prior_mean=0, prior_sd=sd, noise_sd=1, n=1, ybar=3) for sd in spreads]
    d = jppv.decompose(average)
    assert_estimates(d, jppv.decompose(jppv.ModelAverage(members, "spread", weights=evidence)))
    assert 0 < d.stderr(lambda d: d.term("spread")) < 0.01 * d.explained()
    with pytest.raises(ValueError, match="same data"):
        jppv.decompose(jppv.ModelAverage([model_of(wide, "theta", y=y + i, prior_sd=1.0) for i in (0, 1)], "spread"))


def test_grad_of_a_sampled_model_goes_through_the_weights():
    def term(prior_sd):
        return jppv.decompose(model_of(wide, "theta", y=np.ones(5), prior_sd=prior_sd)).term("theta")

    # T = s^2 / (1 + s^2), whose slope at 1 is 1/2.
    assert jax.grad(term)(1.0) == pytest.approx(0.5, rel=0.1)
    with pytest.raises(ValueError, match="first derivatives only"):
        jax.eval_shape(jax.grad(jax.grad(term)), 1.0)


def test_derivatives_of_a_sampled_model():
    found = jppv.sensitivity(sampled_schools(tolerance=0.02), ("scale", "prior_sd"))
    exact = jppv.sensitivity(schools(), ("tau_prior.scale", "prior_sd"))
    for ours, theirs in zip(found.values(), exact.values()):
        members = lambda x: [x.mean, x.total, *(x.term(*edge) for edge in edges(("mu", "tau", "theta")))]  # noqa: E731
        assert_within_errors(members(ours), ours.stderr(members), members(theirs))
    # Weighting the outer draws alone would give +0.06.
    assert found["scale"].term("mu") == pytest.approx(-0.301, abs=0.12)


def test_structure_is_read_from_the_program():
    def model():
        a, b, c, scale = (sample(name, dist.Normal()) for name in ("a", "b", "c", "scale"))
        total = a + b
        deterministic("total", total)  # whose own value the model never uses
        deterministic("twice", 2 * a)
        sample("y", dist.Normal(total, 1), obs=1.0)
        sample("y_new", dist.Normal(total, jnp.exp(scale + 0 * c)))

    proofs = jppv.structure(model_of(model, ("a", "twice", {"sum": "total"}, ("scale", "c"))))
    assert proofs.variables == ("a", "twice", "sum", "scale+c")
    assert proofs.is_zero("a", "sum") and proofs.is_zero("twice", "a") and proofs.is_zero("scale+c")
    assert not proofs.is_zero("a", "twice") and not proofs.is_zero("sum", "a") and not proofs.is_irrelevant("scale+c")

    def series(y):
        rho = sample("rho", dist.Uniform())

        def step(x, seen):
            x = sample("x", dist.Normal(rho * x, 1))
            return x, sample("y", dist.Normal(x, 1), obs=seen)

        sample("y_new", dist.Normal(scan(step, 0.0, y)[0], 1))

    assert not jppv.structure(model_of(series, ("rho", "x"), y=Y)).is_zero("rho")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(predict="ynew"), "Unknown site for `predict`: 'ynew'. Did you mean 'y_new'"),
        (dict(predict="y"), "`predict` names the observed site 'y'. Give the inputs to predict at as `new`"),
        (dict(variables=("mu", "sigma")), "Unknown site in `variables`: 'sigma'"),
        (dict(variables=("mu", "y")), "observed site 'y'"),
        (dict(variables=("mu", ("mu", "precision"))), "'mu' twice"),
        (dict(variables={"mu"}), "must be a sequence"),
        (dict(method="nuts"), "Unknown method 'nuts'"),
        (dict(tolerance=5), "`tolerance` is a share"),
        (dict(method="quadrature", mcmc={}), "`mcmc` is given"),
        (dict(inputs={"y": np.array([1, np.nan])}), "site 'y' holds nan at index 1"),
    ],
)
def test_bad_input(changes, message):
    arguments = dict(predict="y_new", variables=("mu", "precision"), inputs={"y": Y}) | changes
    with pytest.raises(ValueError, match=message):
        jppv.decompose(jppv.from_numpyro(semi_conjugate, **arguments))


def counted(y, prior_rate, trials):
    rate = sample("rate", dist.Gamma(2, prior_rate))
    sample("Y", dist.Poisson(rate), obs=y[:3])
    numpyro.factor("more", dist.Poisson(rate).log_prob(y[3:]))
    sample("tails", dist.Binomial(trials, 0.5), obs=0)
    sample("y_new", dist.Poisson(rate))


def test_integer_data_a_vector_factor_and_a_site_called_y():
    y = np.array([3, 0, 4, 1, 0, 2])
    found = jppv.sensitivity(model_of(counted, "rate", y=y, prior_rate=1.0, trials=np.int32(3)), "prior_rate")
    assert (found.value.term("rate"), found["prior_rate"].term("rate")) == pytest.approx((12 / 7**2, -24 / 7**3))


def test_a_threshold_has_no_derivative_at_fixed_draws():
    def exceeding(level):
        numpyro.deterministic("y_new", jnp.where(sample("b", dist.Normal()) > level, 1.0, 0.0))

    with pytest.raises(ValueError, match="no derivative in `level`"):
        jppv.sensitivity(model_of(exceeding, "b", options={"tolerance": 0.05}, level=0.5))
