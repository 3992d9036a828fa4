"""Twelve models in the styles of NumPyro's examples and tutorials, each as it is given to `MCMC` and `Predictive`.

The data are made up. Nothing in a model is there for jppv's sake.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from scipy.integrate import solve_ivp

import jppv


class Example(NamedTuple):
    """A model with its data, and what is asked of it."""

    fn: Callable[..., Any]
    predict: str
    variables: tuple[Any, ...]
    inputs: dict[str, Any]
    new: dict[str, Any]
    fresh: tuple[str, ...] = ()

    def model(self, **options: Any) -> jppv.Model:
        """With `from_numpyro`'s defaults, unless given."""
        return jppv.from_numpyro(**self._asdict(), **options)


def regression(age: Any = None, income: Any = None, rate: Any = None) -> None:
    """Predictors that may be left out, and a robust likelihood."""
    mean = numpyro.sample("a", dist.Normal(0, 1))
    if age is not None:
        mean = mean + numpyro.sample("b_age", dist.Normal(0, 0.5)) * age
    if income is not None:
        mean = mean + numpyro.sample("b_income", dist.Normal(0, 0.5)) * income
    sigma = numpyro.sample("sigma", dist.Exponential(1))
    numpyro.sample("obs", dist.StudentT(5, mean, sigma), obs=rate)


def glm(x: Any, exposure: Any, counts: Any = None) -> None:
    """Overdispersed counts with an offset."""
    intercept = numpyro.sample("intercept", dist.Normal(0, 2))
    beta = numpyro.sample("beta", dist.Normal(jnp.zeros(x.shape[1]), 1))
    concentration = numpyro.sample("concentration", dist.Gamma(4, 0.5))
    rate = numpyro.deterministic("rate", exposure * jnp.exp(intercept + x @ beta))
    with numpyro.plate("rows", x.shape[0]):
        numpyro.sample("counts", dist.NegativeBinomial2(rate, concentration), obs=counts)


@numpyro.handlers.reparam(config={"level": LocScaleReparam(0), "trend": LocScaleReparam(0)})
def hierarchical(patient: Any, week: Any, score: Any = None) -> None:
    """A line for each patient. It counts the patients with NumPy."""
    level_mean = numpyro.sample("level_mean", dist.Normal(0, 10))
    level_sd = numpyro.sample("level_sd", dist.HalfNormal(3))
    trend_mean = numpyro.sample("trend_mean", dist.Normal(0, 1))
    trend_sd = numpyro.sample("trend_sd", dist.HalfNormal(0.5))
    with numpyro.plate("patients", len(np.unique(patient))):
        level = numpyro.sample("level", dist.Normal(level_mean, level_sd))
        trend = numpyro.sample("trend", dist.Normal(trend_mean, trend_sd))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    with numpyro.plate("visits", len(patient)):
        numpyro.sample("score", dist.Normal(level[patient] + trend[patient] * week, sigma), obs=score)


def ordinal(x: Any, grades: int, y: Any = None) -> None:
    """Ordered cutpoints, through a transform."""
    slope = numpyro.sample("slope", dist.Normal(0, 2))
    ordered = dist.transforms.OrderedTransform()
    cutpoints = numpyro.sample("cutpoints", dist.TransformedDistribution(dist.Normal().expand([grades - 1]), ordered))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.OrderedLogistic(x * slope, cutpoints), obs=y)


def censored(treated: Any, running: Any, time: Any = None) -> None:
    """Weibull lifetimes, some of which are still running."""
    baseline, effect = numpyro.sample("baseline", dist.Normal(1, 1)), numpyro.sample("effect", dist.Normal(0, 1))
    shape = numpyro.sample("shape", dist.LogNormal(0.3, 0.3))
    lifetime = dist.Weibull(jnp.exp(baseline + effect * treated), shape)
    with numpyro.plate("subjects", len(treated)):
        numpyro.sample("time", dist.RightCensoredDistribution(lifetime, running), obs=time)


def zero_inflated(x: Any, catch: Any = None) -> None:
    """One regression for the gate, and one for the rate."""
    with numpyro.plate("features", x.shape[1]):
        on_gate, on_rate = numpyro.sample("on_gate", dist.Normal(0, 1)), numpyro.sample("on_rate", dist.Normal(0, 1))
    with numpyro.plate("trips", len(x)):
        numpyro.sample("catch", dist.ZeroInflatedPoisson(jax.nn.sigmoid(x @ on_gate), jnp.exp(x @ on_rate)), obs=catch)


def mixture(size: int, y: Any = None) -> None:
    """Two clusters, with an assignment for each point."""
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.full(2, 2.0)))
    scale = numpyro.sample("scale", dist.LogNormal(0, 0.5))
    with numpyro.plate("clusters", 2):
        locs = numpyro.sample("locs", dist.Normal(jnp.array([-2.0, 2.0]), 1))
    with numpyro.plate("points", size):
        assignment = numpyro.sample("assignment", dist.Categorical(weights))
        numpyro.sample("y", dist.Normal(locs[assignment], scale), obs=y)


def gaussian_process(x: Any, y: Any = None) -> None:
    """A latent function under counts. New points follow the old ones in `x`."""
    amplitude = numpyro.sample("amplitude", dist.LogNormal(-0.5, 0.3))
    length = numpyro.sample("length", dist.InverseGamma(8, 8))
    kernel = amplitude**2 * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + 1e-4 * jnp.eye(len(x))
    with numpyro.plate("points", len(x)):
        white = numpyro.sample("white", dist.Normal())
        f = numpyro.deterministic("f", jnp.linalg.cholesky(kernel) @ white)
        numpyro.sample("y", dist.Poisson(jnp.exp(1 + f)), obs=y)


def autoregression(y: Any, future: int = 0) -> None:
    """Two lags, in a scan that runs on past the data."""
    y = jnp.asarray(y)
    const = numpyro.sample("const", dist.Normal(0, 1))
    first, second = numpyro.sample("first", dist.Normal(0, 0.5)), numpyro.sample("second", dist.Normal(0, 0.5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))

    def transition(carry: Any, _: Any) -> Any:
        value = numpyro.sample("y", dist.Normal(const + first * carry[0] + second * carry[1], sigma))
        return (value, carry[0]), value

    with numpyro.handlers.condition(data={"y": y[2:]}):
        _, path = scan(transition, (y[1], y[0]), jnp.arange(len(y) - 2 + future))
    if future > 0:
        numpyro.deterministic("forecast", path[-future:])


def state_space(steps: int, y: Any = None) -> None:
    """A local level with a drift."""
    drift = numpyro.sample("drift", dist.Normal(0, 0.5))
    step_sd = numpyro.sample("step_sd", dist.LogNormal(-1, 0.5))
    noise_sd = numpyro.sample("noise_sd", dist.LogNormal(-0.5, 0.5))

    def transition(level: Any, seen: Any) -> Any:
        level = numpyro.sample("level", dist.Normal(level + drift, step_sd))
        numpyro.sample("y", dist.Normal(level, noise_sd), obs=seen)
        return level, None

    scan(transition, numpyro.sample("start", dist.Normal(0, 2)), y, length=steps)


def network(x: Any, width: int, y: Any = None) -> None:
    """One hidden layer."""
    inner = numpyro.sample("inner", dist.Normal(jnp.zeros((x.shape[1], width)), 1))
    outer = numpyro.sample("outer", dist.Normal(jnp.zeros((width, 1)), 1))
    precision = numpyro.sample("precision", dist.Gamma(3, 1))
    output = jnp.tanh(x @ inner) @ outer
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(output, precision**-0.5).to_event(1), obs=y)


def _epidemic(state: Any, _: Any, rates: Any) -> Any:
    infections = rates[0] * state[0] * state[1]
    return jnp.stack([-infections, infections - rates[1] * state[1]])


def ode(days: int, y: Any = None) -> None:
    """An epidemic, by an adaptive solver."""
    contact = numpyro.sample("contact", dist.TruncatedNormal(1, 0.4, low=0))
    recovery = numpyro.sample("recovery", dist.TruncatedNormal(0.4, 0.2, low=0))
    times, rates = jnp.arange(float(days)), jnp.stack([contact, recovery])
    path = odeint(_epidemic, jnp.array([0.98, 0.02]), times, rates, rtol=1e-6, atol=1e-8, mxstep=200)
    sigma = numpyro.sample("sigma", dist.LogNormal(-4, 0.5))
    numpyro.sample("y", dist.Normal(path[:, 1], sigma), obs=y)


def examples() -> dict[str, Example]:
    """By the name of the function."""
    random = np.random.default_rng(0)
    normal, found = random.normal, dict[str, Example]()

    age, income = normal(size=(2, 50))
    data = {"age": age, "income": income, "rate": 0.2 - 0.6 * age + 0.2 * income + 0.7 * random.standard_t(5, 50)}
    new: dict[str, Any] = {"age": np.array([-1.0, 0.5, 3.0]), "income": np.array([0.0, 1.0, -2.0])}
    found["regression"] = Example(regression, "obs", ("a", "b_age", "b_income"), data, new)

    x, exposure = normal(size=(120, 4)), random.uniform(0.5, 2, 120)
    counts = random.poisson(exposure * np.exp(1 + x @ [0.5, -0.3, 0, 0.2]) * random.gamma(6, 1 / 6, 120))
    data, new = {"x": x, "exposure": exposure, "counts": counts}, {"x": normal(size=(3, 4)), "exposure": np.ones(3)}
    found["glm"] = Example(glm, "counts", ("intercept", "beta"), data, new)

    patient, week = np.repeat(np.arange(15), 5), np.tile(np.arange(5.0), 15)
    score = normal(5, 2, 15)[patient] + normal(-0.3, 0.3, 15)[patient] * week + normal(size=75)
    data, new = {"patient": patient, "week": week, "score": score}, {"patient": np.arange(16), "week": np.full(16, 8.0)}
    variables = ({"population": ("level_mean", "trend_mean")}, "level", "trend")
    found["hierarchical"] = Example(hierarchical, "score", variables, data, new)

    x = normal(size=80)
    data = {"x": x, "grades": 4, "y": np.digitize(1.2 * x + random.logistic(size=80), [-1, 0.3, 1.5])}
    found["ordinal"] = Example(ordinal, "y", ("slope", "cutpoints"), data, {"x": np.array([-1.0, 2.0])})

    treated = np.arange(60) % 2.0
    time = np.exp(1 + 0.5 * treated) * random.weibull(1.5, 60)
    data = {"treated": treated, "running": time > 5, "time": np.minimum(time, 5)}
    new = {"treated": np.array([0.0, 1.0]), "running": np.zeros(2, bool)}
    found["censored"] = Example(censored, "time", ("baseline", "effect", "shape"), data, new)

    x = np.c_[np.ones(150), normal(size=(150, 2))]
    catch = random.poisson(np.exp(x @ [1, 0.5, -0.2])) * (random.logistic(size=150) > x @ [-0.5, 1, 0])
    new = {"x": np.array([[1.0, 0, 0], [1, 1.5, -1]])}
    found["zero_inflated"] = Example(zero_inflated, "catch", ("on_gate", "on_rate"), {"x": x, "catch": catch}, new)

    data = {"size": 60, "y": np.r_[normal(-2.5, 0.8, 20), normal(2, 0.8, 40)]}
    found["mixture"] = Example(mixture, "y", ("weights", "locs", "assignment"), data, {"size": 1}, ("assignment",))

    x = np.linspace(0, 4, 12)
    data, new = {"x": x, "y": random.poisson(np.exp(1 + 0.7 * np.sin(2 * x)))}, {"x": np.r_[x, 1.1, 4.5]}
    found["gaussian_process"] = Example(gaussian_process, "y", (("amplitude", "length"), "f"), data, new)

    series = [0.5, 0.8]
    for shock in normal(0, 0.5, 60):
        series.append(0.3 + 0.6 * series[-1] - 0.2 * series[-2] + shock)
    variables = ("const", {"lags": ("first", "second")})
    found["autoregression"] = Example(autoregression, "forecast", variables, {"y": np.array(series)}, {"future": 4})

    data = {"steps": 30, "y": np.cumsum(normal(0.2, 0.4, 30)) + normal(0, 0.6, 30)}
    found["state_space"] = Example(state_space, "y", ("drift", "level"), data, {"steps": 34})

    x = np.c_[np.ones(20), np.linspace(-1, 1, 20)]
    data = {"x": x, "width": 4, "y": np.sin(2.5 * x[:, 1:]) + normal(0, 0.4, (20, 1))}
    found["network"] = Example(network, "y", ("inner", "outer"), data, {"x": np.array([[1.0, 0.3], [1, 2]])})

    path = solve_ivp(lambda t, state: _epidemic(state, t, (1.1, 0.35)), (0, 9), [0.98, 0.02], t_eval=np.arange(10)).y
    data = {"days": 10, "y": path[1] + normal(0, 0.015, 10)}
    found["ode"] = Example(ode, "y", ("contact", "recovery"), data, {"days": 14})
    return found
