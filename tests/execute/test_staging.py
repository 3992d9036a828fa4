"""A result follows from what a user's function computes now, and an unchanged function compiles nothing."""

import dataclasses
from functools import cache, partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from scipy.optimize import OptimizeResult

import jppv
from jppv import models
from jppv.extend import REAL, Captions, Dense, Model, input_field
from tests.helpers import compiles, schools

DATA = np.array([0.3, -0.5, 1.2, 0.8])  # under mu ~ N(0, 1) and unit noise, mu | DATA ~ N(0.36, 0.2)
NOISE = 1.0
DRAWS = {"a": np.random.default_rng(0).normal(size=(4, 500))}


def normal(**changes):
    return models.Normal(**dict(prior_mean=0, prior_sd=1, noise_sd=1, n=1, ybar=0) | changes)


def located(read):
    def model():
        mu = sample("mu", dist.Normal(0, 1))
        sample("y", dist.Normal(mu, 1), obs=DATA)
        sample("y_new", dist.Normal(mu, read()))

    return jppv.from_numpyro(model, predict="y_new", variables="mu")


def noisy(read):
    return jppv.from_function(lambda n: normal(n=n, noise_sd=read()), {"n": 0.0})


def reweighted(read):
    def log_prior(draw, shift):
        return draw["a"] * shift * read()

    model = jppv.from_draws(DRAWS, variables="a", mean="a", sd=0, log_prior=log_prior, inputs={"shift": 0.0})
    return jppv.sensitivity(model, "shift")["shift"].mean / DRAWS["a"].var()


def poisson(read):
    """Y is a count times `read()`, with mean 2."""
    return models.ExponentialFamily(
        log_partition=lambda x: jnp.exp(x * read()), prior_sum=2, prior_count=1, n=0, ybar=0
    )


def average(read):
    return jppv.ModelAverage([noisy(read), normal(n=0)], "kind", weights=[1, 1])


# For each route to a user's function: a result from the number that `read` gives, and what it is for 1 and for 3.
ROUTES = {
    "from_numpyro": (lambda read: jppv.decompose(located(read)).total, [1.2, 9.2]),
    "from_numpyro, swept": (lambda read: jppv.sweep(located(read), {"n": [0, 4]}).total[0], [2, 10]),
    "from_numpyro, under vmap": (
        lambda read: jax.vmap(lambda _: jppv.decompose(located(read)).total)(DATA)[0],
        [1.2, 9.2],
    ),
    "from_function": (lambda read: jppv.decompose(noisy(read)).total, [2, 10]),
    "sweep": (lambda read: jppv.sweep(noisy(read), {"n": [0, 1]}).total[0], [2, 10]),
    "over_grid": (lambda read: np.asarray(jppv.over_grid(noisy(read), {"n": [0, 1]}).total)[0], [2, 10]),
    "sensitivity": (lambda read: jppv.sensitivity(noisy(read), "n")["n"].total, [-1, -1 / 9]),
    "sample_size": (lambda read: jppv.sample_size(noisy(read), lambda d: d.term("mu"), below=0.4), [2, 14]),
    "a member of an average": (lambda read: jppv.decompose(average(read)).total, [2, 6]),
    "a model within from_function": (
        lambda read: jppv.decompose(jppv.from_function(lambda: located(read), {})).total,
        [1.2, 9.2],
    ),
    "a function among the inputs": (
        lambda read: jppv.decompose(jppv.from_function(_calling, {"read": read})).total,
        [2, 10],
    ),
    "log_partition": (lambda read: jppv.decompose(poisson(read)).residual, [2, 6]),
    "log_prior": (reweighted, [1, 3]),
    "output": (lambda read: jppv.sweep(normal(), {"n": [0]}, output=lambda d: {"x": d.total * read()}).x[0], [2, 6]),
    "of": (lambda read: jppv.sensitivity(normal(), "prior_sd", of=lambda d: d.total * read())["prior_sd"], [0.5, 1.5]),
    "objective": (
        lambda read: jppv.minimize(normal(n=0), lambda d: (d.term("mu") - read()) ** 2, {"prior_sd": (0.1, 9)}).inputs[
            "prior_sd"
        ],
        [1, 3**0.5],
    ),
    "future": (
        lambda read: jppv.sample_size(
            normal(), lambda d: d.term("mu"), below=0.4, future=lambda *_: {"noise_sd": read()}
        ),
        [2, 14],
    ),
}


def _first(load):
    return jnp.asarray(load())[0]


def _calling(read):
    return normal(n=0, noise_sd=read())


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_sees_a_change_and_compiles_only_for_one(route):
    result, expected = ROUTES[route]
    settings = {"noise": 1.0}

    def read():
        return settings["noise"]

    found = [result(read)]
    settings["noise"] = 3.0
    found.append(result(read))
    settings["noise"] = 1.0
    with compiles() as compiled:
        found.append(result(read))
    np.testing.assert_allclose(found, [*expected, expected[0]], rtol=2e-3)
    assert not compiled


def _global():
    return NOISE


@pytest.mark.parametrize("make", [noisy, located])
def test_the_same_model_follows_a_global_an_array_and_an_attribute(make, monkeypatch):
    array, holder = np.ones(3), SimpleNamespace(noise=np.ones(2))
    model = make(lambda: _global() * jnp.mean(array) * jnp.mean(holder.noise))
    residuals = [jppv.decompose(model).residual]
    monkeypatch.setitem(globals(), "NOISE", 2.0)
    residuals.append(jppv.decompose(model).residual)
    array[1] = 4
    residuals.append(jppv.decompose(model).residual)
    holder.noise[:] = 3
    residuals.append(jppv.decompose(model).residual)
    np.testing.assert_allclose(residuals, [1, 4, 16, 144], rtol=1e-6)


def test_a_sampled_model_follows_a_global_and_a_cell_run_again_compiles_nothing():
    def cell(noise):
        def model():
            mu = sample("mu", dist.Normal(0, 1).expand([5]))
            sample("y_new", dist.Normal(mu[0], noise["sd"]))

        return jppv.from_numpyro(model, predict="y_new", variables="mu", tolerance=0.05)

    model = cell(noise := {"sd": 1.0})
    assert jppv.decompose(model).residual == 1
    noise["sd"] = 3.0
    assert jppv.decompose(model).residual == 9
    with compiles() as compiled:
        assert jppv.decompose(cell({"sd": 1.0})).residual == 1
    assert not compiled


def test_sites_that_swap_roles_are_told_apart():
    def make(which):
        def model():
            sites = {name: sample(name, dist.Normal(0, 1)) for name in "ab"}
            sample("y_new", dist.Normal(sites[which], 1))

        return jppv.structure(jppv.from_numpyro(model, predict="y_new", variables=("a", "b")))

    assert [make(which).is_zero("a") for which in "ab"] == [False, True]


def test_data_inside_a_users_jit():
    def slope(weights):
        weigh = jax.jit(lambda x: jnp.sum(weights * x))
        return jppv.sensitivity(normal(), "prior_sd", of=lambda d: weigh(d.total))["prior_sd"]

    assert [slope(np.ones(40)), slope(np.full(40, 2.0))] == pytest.approx([20, 40])


def test_a_changed_rule_for_derivatives():
    def forward(factor):
        fn = jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda x, step: (x[0], factor * step[0]))
        return fn

    def reverse(factor):
        fn = jax.custom_vjp(lambda x: x)
        fn.defvjp(lambda x: (x, None), lambda _, step: (factor * step,))
        return fn

    def slope(fn):
        return jppv.sensitivity(normal(), ("prior_sd", "n"), of=lambda d: fn(d.total))["prior_sd"]

    for rule in (forward, reverse):
        assert [slope(rule(factor)) for factor in (1.0, 3.0)] == pytest.approx([0.5, 1.5])
        with compiles() as compiled:
            slope(rule(3.0))
        assert not compiled


def test_host_callbacks_are_told_apart():
    def total(fn):
        def output(d):
            return {
                "x": jax.pure_callback(fn, jax.typeof(x := d.total.astype("float32")), x, vmap_method="expand_dims")
            }

        return jppv.sweep(normal(), {"n": [0]}, output=output).x.item()

    assert [total(np.square), total(np.negative)] == [4, -2]


def test_a_users_own_prior_and_model_class():
    settings = {"rate": 1.0}

    class Prior(dist.Distribution):
        support = dist.constraints.positive

        def log_prob(self, value):
            return -settings["rate"] * value

    class Own(Model):
        variables = ("a",)
        x: float = input_field(REAL)

        def point(self, context):
            term = settings["rate"] * self.x
            return self.result(Dense(1), Captions.plain(self.variables), self.x, term, 0 * term, term), True

    pooled, own = schools(tau_prior=Prior()), Own(x=2)
    for rate in (1.0, 0.2):
        settings["rate"] = rate
        exact = jppv.decompose(schools(tau_prior=dist.Exponential(rate)))
        assert jppv.decompose(pooled).term("tau") == pytest.approx(exact.term("tau"), rel=1e-6)
        assert jppv.decompose(own).total == jppv.sweep(own, {"x": [2]}).total == 2 * rate


def test_closures_over_traced_values_stay_with_their_call():
    def total(noise):
        return jppv.decompose(noisy(lambda: noise)).total

    assert [jax.grad(total)(noise) for noise in (1.0, 3.0)] == [2, 6]


def _masked(sd):
    return dist.Normal(0, sd).mask(False)


def _stretched(sd):
    class Forward(dist.transforms.Transform):
        def __call__(self, x):
            return sd * x

        def tree_flatten(self):
            return (), ((), {})

    return dist.TransformedDistribution(dist.Normal(0, 1), Forward())


@pytest.mark.parametrize("family", [_masked, _stretched])
def test_sites_that_differ_in_nothing_but_their_draws_are_told_apart(family):
    def residual(sd):
        def model():
            sample("mu", dist.Normal(0, 1))
            sample("y_new", family(sd))

        return jppv.decompose(jppv.from_numpyro(model, predict="y_new", variables="mu")).residual

    assert [residual(2.0), residual(5.0)] == pytest.approx([4, 25], rel=1e-6)


def test_a_model_may_close_over_the_inputs_of_from_function():
    model = jppv.from_function(lambda sd: located(lambda: sd), {"sd": 1.0})
    np.testing.assert_allclose(jppv.sweep(model, {"sd": [1, 3]}).total, [1.2, 9.2], rtol=1e-6)


def test_the_users_objects_are_neither_copied_nor_left_changed():
    array = np.float32([2])
    first, fit = Holder(array), OptimizeResult(x=array)
    table = {"chosen": first, "calls": 0}

    def read():
        table["calls"] += 1
        return jnp.sum(jnp.asarray(fit.x)) * (1 if table["chosen"] is first else 9)

    assert jppv.decompose(noisy(read)).residual == 4
    assert table["calls"] and first.data is fit.x is array


class Slotted:
    __slots__ = ("data",)

    def __init__(self, data):
        self.data = data

    def __call__(self):
        return jnp.asarray(self.data)[0]


@dataclasses.dataclass
class Holder:
    data: np.ndarray

    def read(self):
        return jnp.asarray(self.data)[0]


@pytest.mark.parametrize(
    "refer",
    [
        lambda x: lambda: (jnp.ones(2) * x)[0],
        lambda x: lambda y=x: jnp.asarray(y)[0],
        lambda x: partial(lambda table: jnp.asarray(table["rows"][0])[0], {"rows": [x]}),
        lambda x: Holder(x).read,
        Slotted,
        lambda x: partial(lambda y: jnp.asarray(y)[0], x),
        lambda x: type("Class", (Holder,), {"data": x, "__init__": lambda _: None})().read,
        lambda x: partial(_first, cache(lambda: x)),
        lambda x: handlers.seed(lambda: jnp.asarray(x)[0], 0),
    ],
)
def test_an_array_that_a_float32_trace_holds_is_read_afresh_and_the_users_caches_stay(refer):
    array, traces = np.array([1.1, 0]), []
    own = jax.jit(lambda x: traces.append(x) or x * array)
    own(1.0)
    model = noisy(refer(array))
    assert jppv.decompose(model).residual == 1.1**2
    array[0] = 1.3
    assert jppv.decompose(model).residual == 1.3**2
    own(1.0)
    assert len(traces) == 1
