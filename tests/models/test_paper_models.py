"""The exponential family, the semi-conjugate normal, hidden Markov chains and mixed models, against brute force."""

from collections import defaultdict
from itertools import product

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

import jppv
from jppv import models
from tests import exact
from tests.helpers import assert_result, assert_same, differences
from .test_closed_forms import SCALE, N, decades
from .test_partial_pooling import panels


def softplus(theta):
    return jnp.log(1 + jnp.exp(theta))  # as a user would type it, overflow and all


def half_square(theta):
    return theta**2 / 2


def minus_log(theta):
    return -jnp.log(-theta)


def geometric(theta):
    return -jnp.log(-jnp.expm1(theta))


def family(phi, total, count, support=None):
    return jppv.decompose(
        models.ExponentialFamily(log_partition=phi, prior_sum=total, prior_count=count, n=0, ybar=0, support=support)
    )


def check_family(d, mean, residual, count):
    # Under a conjugate prior, Var phi' = E phi'' / count (Diaconis and Ylvisaker, 1979).
    expected = {
        "mean": mean,
        "residual": residual,
        "total": residual * (1 + 1 / count),
        ("theta", ()): residual / count,
    }
    assert_result(d, expected, 5e-7)


@given(count=decades(-2, 9), mean=SCALE, fraction=st.sampled_from([0.002, 0.3, 0.998]), shift=st.sampled_from([0, 1e6]))
def test_exponential_families(count, mean, fraction, shift):
    check_family(family(jnp.exp, count * mean, count), mean, mean, count)
    check_family(family(half_square, count * (shift - mean), count), shift - mean, 1, count)
    check_family(
        family(softplus, count * fraction, count), fraction, fraction * (1 - fraction) * count / (count + 1), count
    )
    count += 1
    check_family(family(minus_log, count * mean, count, (None, 0)), mean, mean**2 * count / (count - 1), count)
    check_family(
        family(geometric, count * mean, count, (-np.inf, 0)), mean, mean * (1 + mean) * count / (count - 1), count
    )


def test_exponential_family_edges():
    heavy = family(minus_log, 2, [0.5, 1], (None, 0))
    assert np.isinf([heavy.total, heavy.residual, heavy.term("theta")]).all()
    np.testing.assert_allclose(heavy.mean, [4, 2])
    # On a bounded support the identity fails, and theta is a truncated normal.
    theta, weight = panels(np.linspace(1, 3, 20))
    weight *= np.exp(0.5 * theta - theta**2)
    mean = np.average(theta, weights=weight)
    d = family(half_square, 0.5, 2, (1, 3))
    np.testing.assert_allclose(
        [d.mean, d.term("theta")], [mean, np.average((theta - mean) ** 2, weights=weight)], rtol=1e-7
    )
    for phi, total in [(jnp.exp, 0), (jnp.exp, -1), (softplus, 3), (lambda t: -(t**2), 1), (minus_log, 1)]:
        with pytest.raises(ValueError, match="cannot be normalised"):
            family(phi, total, 2)


def test_the_log_partition_may_close_over_a_traced_value():
    slope = jax.grad(lambda variance: family(lambda t: variance * t**2 / 2, 1, 4).term("theta"))(3.0)
    np.testing.assert_allclose(slope, 1 / 4, rtol=1e-4)


def semi_conjugate(prior_mean, prior_sd, prior_shape, prior_rate, n, ybar, yvar):
    """By Gauss-Legendre panels in the log precision, in extended precision."""
    shape, rate, gap = np.longdouble(prior_shape + n / 2), np.longdouble(prior_rate + n * yvar / 2), ybar - prior_mean
    near = np.linspace(-300, 40, 6000) / np.sqrt(shape)
    u, weight = panels(np.unique(np.r_[np.linspace(-400, 10, 8000), near[(near > -400) & (near < 10)]]), 8)
    precision = np.exp(u) * shape / rate
    variance = 1 / (prior_sd**-2 + n * precision)
    learnt = n * precision * variance
    log = shape * (u - np.expm1(u)) + (np.log(variance) - learnt * (gap / prior_sd) ** 2) / 2
    weight = weight * np.exp(log - log.max())
    moved, left, residual = (np.average(x, weights=weight) for x in (learnt, variance, 1 / precision))
    between = gap**2 * np.average((learnt - moved) ** 2, weights=weight)
    terms = differences(("mu", "precision"), lambda s: between + left if "mu" in s else between if s else 0)
    return {"mean": prior_mean + gap * moved, "residual": residual, "total": residual + between + left, **terms}


@given(sd=SCALE, shape=decades(0, 2), rate=SCALE, n=N, gap=decades(-2, 2), yvar=SCALE, shift=st.sampled_from([0, 1e6]))
def test_semi_conjugate_normal(sd, shape, rate, n, gap, yvar, shift):
    inputs = dict(
        prior_mean=shift, prior_sd=sd, prior_shape=shape + 0.1, prior_rate=rate, n=n, ybar=shift + gap * sd, yvar=yvar
    )
    assert_result(jppv.decompose(models.SemiConjugateNormal(**inputs)), semi_conjugate(**inputs), 5e-7)


def test_semi_conjugate_with_two_modes_or_an_infinite_residual():
    inputs = dict(prior_mean=0, prior_sd=1, prior_shape=1, prior_rate=0.01, n=40, ybar=22.5, yvar=0.003)
    assert_result(jppv.decompose(models.SemiConjugateNormal(**inputs)), semi_conjugate(**inputs), 1e-7)
    d = jppv.decompose(models.SemiConjugateNormal(**inputs | dict(n=0, prior_shape=0.001)))
    assert d.total == d.residual == np.inf and d.term("precision") == 0 and d.term("mu") == pytest.approx(1)


def hidden_markov(transition, emission, initial, data, estimated, values):
    """By listing every path of states and emissions."""
    states, symbols, n = *emission.shape, len(data)
    sums = defaultdict(float)
    for seen in product(range(symbols), repeat=n + 1):
        belief, estimates = initial, []
        for x in seen[:-1]:
            estimates.append(np.argmax(belief * emission[:, x]))
            belief = (belief * emission[:, x]) @ transition
        for path in product(range(states), repeat=n + 1):
            if (estimates if estimated else list(path[:-1])) == list(data):
                chance = initial[path[0]] * transition[path[:-1], path[1:]].prod() * emission[path, seen].prod()
                sums[seen, path[-1]] += chance
    joint = np.array([[sums[seen, y] for y in range(states)] for seen in product(range(symbols), repeat=n + 1)])
    joint = joint.reshape(-1, symbols, states)
    weights = joint.sum(-1)
    mean = joint @ values / np.maximum(weights, 1e-300)
    variance = (joint * (values - mean[..., None]) ** 2).sum(-1) / np.maximum(weights, 1e-300)
    return exact.table(weights, mean, variance, ("past", "next")) if weights.any() else None


@given(seed=st.integers(0, 10**6), kind=st.sampled_from(["states", "estimates"]), shift=st.sampled_from([0, 1e6]))
def test_hidden_markov(seed, kind, shift):
    rng = np.random.default_rng(seed)
    chain = dict(
        transition=rng.dirichlet([2] * 3, 3), emission=rng.dirichlet([0.5] * 2, 3), initial=rng.dirichlet([3] * 3)
    )
    data, values = rng.integers(0, 3, 2), rng.normal(size=3) + shift
    expected = hidden_markov(**chain, data=data, estimated=kind == "estimates", values=values)
    model = models.HiddenMarkov(**chain, **{kind: data}, values=values)
    if expected is None:
        with pytest.raises(ValueError, match="probability zero"):
            jppv.decompose(model)
    else:
        assert_result(jppv.decompose(model), expected, 5e-7)


def test_hidden_markov_lengths():
    chain = dict(transition=[[0.9, 0.1], [0.2, 0.8]], emission=[[0.7, 0.3], [0.1, 0.9]], initial=[0.2, 0.8])
    short = jppv.decompose(models.HiddenMarkov(**chain, states=[1]))
    for data in (dict(states=np.arange(10**6) % 2), dict(states=[]), dict(estimates=[])):
        assert_same(jppv.decompose(models.HiddenMarkov(**chain, **data)), short, atol=1e-30)
    assert jppv.decompose(models.HiddenMarkov(**chain, estimates=[1] * 20)).term("next") > 0
    with pytest.raises(jppv.TooLargeError, match="limited to 20 steps"):
        models.HiddenMarkov(**chain, estimates=[1] * 21)
    with pytest.raises(ValueError, match="`transition` must sum to 1"):
        models.HiddenMarkov(**chain | dict(transition=[[0.9, 0.2], [0.1, 0.8]]), states=[0])
    with pytest.raises(ValueError, match="from 0 to 1"):
        models.HiddenMarkov(**chain, states=[2])


def mixed(design, prior_sd, noise_sd, y, new):
    """By inverting the posterior precision in 120 digits."""
    sizes, matrix = [block.shape[1] for block in design.values()], mp.matrix(np.hstack(list(design.values())).tolist())
    row, noise = mp.matrix(np.hstack(list(new.values())).tolist()), mp.mpf(noise_sd) ** 2
    posterior = (
        matrix.T * matrix / noise + mp.diag([mp.mpf(sd) ** -2 for sd in np.repeat(list(prior_sd.values()), sizes)])
    ) ** -1
    lift = mp.matrix([*mp.eye(sum(sizes)).tolist(), list(row)])
    joint = lift * posterior * lift.T
    mean = (row.T * posterior * matrix.T * mp.matrix(y.tolist()))[0] / noise
    return {
        "mean": mean,
        "residual": noise,
        "total": noise + joint[sum(sizes), sum(sizes)],
        **exact.gaussian_terms(joint, tuple(design), sizes),
    }


@given(
    seed=st.integers(0, 10**6),
    spreads=st.tuples(SCALE, SCALE, SCALE),
    noise_sd=decades(-2, 2),
    shift=st.sampled_from([0, 1e6]),
)
def test_linear_mixed_crossed_nested_and_unbalanced(seed, spreads, noise_sd, shift):
    rng = np.random.default_rng(seed)
    room, rater = rng.integers(0, 4, 13), rng.integers(0, 3, 13)
    rows = {
        "level": np.ones((13, 1)),
        "school": np.eye(2)[room // 2],
        "room": np.eye(4)[room],
        "rater": np.eye(3)[rater],
    }
    inputs = dict(
        design={name: x[1:] for name, x in rows.items()},
        prior_sd=dict(zip(rows, (np.inf, *spreads))),
        noise_sd=noise_sd,
        y=rng.normal(size=12) + shift,
        new={name: x[0] for name, x in rows.items()},
    )
    d, expected = jppv.decompose(models.LinearMixed(blocks=tuple(rows), **inputs)), mixed(**inputs)
    assert_result(d, expected, 5e-7)


@given(rows=st.integers(1, 4), columns=st.integers(1, 3), n=st.integers(1, 2), spreads=st.tuples(SCALE, SCALE, SCALE))
def test_two_way_against_the_full_design(rows, columns, n, spreads):
    y = np.random.default_rng(rows).normal(size=(rows, columns, n))
    row, column, _ = np.indices(y.shape).reshape(3, -1)
    design = {"row": np.eye(rows)[row], "column": np.eye(columns)[column]}
    expected = mixed(
        design, dict(zip(design, spreads)), spreads[2], y.ravel(), {name: x[-1] for name, x in design.items()}
    )
    model = models.TwoWayRandomEffects.from_data(
        y, (rows - 1, columns - 1), row_sd=spreads[0], column_sd=spreads[1], noise_sd=spreads[2]
    )
    d = jppv.decompose(model)
    assert_result(d, expected, 1e-12)
    np.testing.assert_allclose([d.term("row"), d.term("column")], [float(expected[v, ()]) for v in design], rtol=1e-12)


def test_linear_mixed_rows_and_mistakes():
    inputs = dict(blocks=("a", "b"), design={"a": [1, 1, 1], "b": [[1, 0], [1, 0], [0, 1]]}, y=[1, 2, 4], noise_sd=1)
    inputs |= dict(prior_sd={"a": 3, "b": 1}, new={"a": 1, "b": np.eye(2)})
    d = jppv.decompose(models.LinearMixed(**inputs))
    assert_same(
        jax.tree.map(lambda x: x[1], d), jppv.decompose(models.LinearMixed(**inputs | dict(new={"a": 1, "b": [0, 1]})))
    )
    for change, message in [
        (dict(prior_sd={"a": np.inf, "b": np.inf}), "do not determine"),
        (dict(y=[1, 2]), "a row for each observation"),
        (dict(new={"a": 1, "b": [1]}), "`new.b` must end in an axis of length 2"),
        (dict(prior_sd={"a": 1}), "no entry for the block 'b'"),
    ]:
        with pytest.raises(ValueError, match=message):
            jppv.decompose(models.LinearMixed(**inputs | change))


def test_linear_mixed_under_vague_priors_and_with_labels():
    design = {"a": np.ones((3, 1)), "b": pd.get_dummies(pd.Series(list("ppq"))).astype(float)}
    inputs = dict(
        blocks=("a", "b"), design=design, y=[1, 2, 4], noise_sd=1, new={"a": 1, "b": pd.Series({"q": 1, "p": 0})}
    )

    def decompose(sd):
        return jppv.decompose(models.LinearMixed(**inputs, prior_sd={"a": sd, "b": sd}))

    np.testing.assert_allclose([decompose(1e8).term("b", "a"), decompose(1e8).mean], [1, 4], rtol=1e-6)
    np.testing.assert_allclose(jax.jit(decompose)(3e3).term("b", "a"), 1, rtol=2e-3)
    assert np.isnan(jax.jit(decompose)(1e8).total)
    with pytest.raises(ValueError, match="disagree on their index"):
        models.LinearMixed(**inputs | dict(y=pd.Series([1, 2, 4])[::-1]), prior_sd={"a": 1, "b": 1})


def test_two_way_means_default_to_the_overall_one():
    inputs = dict(n=1e9, noise_sd=1, row_sd=2, column_sd=0.5, ybar=5)
    np.testing.assert_allclose(jppv.decompose(models.TwoWayRandomEffects(rows=[1, 4], columns=1, **inputs)).mean, 5)
