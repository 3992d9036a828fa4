import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jppv
from tests import exact
from tests.exact import gaussian_terms
from tests.helpers import assert_conserved, assert_same, assert_terms, covariance, differences

SIZES = [(1,), (1, 1), (1, 1, 1), (1,) * 5, (3,), (2, 1, 3), (1, 4, 1, 2)]


def names(k):
    return tuple(f"v{i}" for i in range(k))


def by_least_squares(factor, sizes):
    """Every term for variables and Y that are these combinations of standard normals."""
    owner = np.repeat(names(len(sizes)), sizes)

    def explained(subset):
        rows = factor[:-1][np.isin(owner, list(subset))].T
        return np.sum((rows @ np.linalg.lstsq(rows, factor[-1], rcond=1e-10)[0]) ** 2)

    return differences(names(len(sizes)), explained)


@pytest.mark.parametrize("sizes", SIZES)
@given(seed=st.integers(0, 10**6))
def test_against_high_precision_in_any_units(sizes, seed):
    units = 10 ** np.random.default_rng(seed).uniform(-12, 12, sum(sizes) + 1)
    matrix = covariance(sum(sizes) + 1, seed) * np.outer(units, units)
    d = jppv.decompose(jppv.Gaussian(matrix, names(len(sizes)), sizes))
    assert_terms(d, gaussian_terms(matrix.tolist(), d.variables, sizes), atol=1e-13 * d.total)
    assert_conserved(d)


@pytest.mark.parametrize("sizes", SIZES[1:])
@given(seed=st.integers(0, 10**6), rank=st.integers(1, 4))
def test_singular(sizes, seed, rank):
    factor = np.random.default_rng(seed).integers(-2, 3, (sum(sizes) + 1, rank)) * np.pi
    d = jppv.decompose(jppv.Gaussian(factor @ factor.T, names(len(sizes)), sizes))
    assert_terms(d, by_least_squares(factor, sizes), atol=1e-11 * d.total)
    assert_conserved(d, rtol=1e-11)


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (2, 1, 1)])
def test_gradients_at_a_singular_covariance(sizes):
    # The third weight is the sum of the first two, and the fourth is constant.
    mix = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 0], [0, 0, 1.0]])

    def effects(factor):
        return jppv.decompose(jppv.Gaussian(mix @ factor @ (mix @ factor).T, names(len(sizes)), sizes)).shapley()

    factor, direction = np.random.default_rng(0).normal(size=(2, 3, 3))
    expected = (effects(factor + 1e-6 * direction) - effects(factor - 1e-6 * direction)) / 2e-6
    with jax.enable_x64(True):
        np.testing.assert_allclose(np.tensordot(jax.jacrev(effects)(factor), direction), expected, atol=1e-7)
    matrix = np.float32(mix @ factor @ (mix @ factor).T)
    slope = jax.grad(lambda c: jppv.decompose(jppv.Gaussian(c, names(len(sizes)), sizes)).shapley()[0])(matrix)
    assert np.isfinite(slope).all() and np.allclose(slope, slope.T)


@pytest.mark.parametrize("sizes", [(1, 1), (2, 1)])
def test_second_derivatives(sizes):
    def term(h):
        size = sum(sizes) + 1
        return jppv.decompose(jppv.Gaussian(covariance(size) + h * covariance(size, 1), ("a", "b"), sizes)).term(
            "a", "b"
        )

    with jax.enable_x64(True):
        np.testing.assert_allclose(
            jax.hessian(term)(0.5), (term(0.5001) - 2 * term(0.5) + term(0.4999)) / 1e-8, rtol=1e-5
        )


@pytest.mark.parametrize("sizes", [(1, 1), (1, 2)])
def test_a_tiny_term_keeps_its_digits(sizes):
    matrix = np.eye(sum(sizes) + 1)
    matrix[-1, :2] = matrix[:2, -1] = [0.9, 1e-12]
    d = jppv.decompose(jppv.Gaussian(matrix, ("big", "small"), sizes))
    np.testing.assert_allclose([d.term("small"), d.term("small", "big")], 1e-24, rtol=1e-12)


def test_twenty_variables():
    matrix = covariance(21)
    d = jppv.decompose(jppv.Gaussian(matrix, names(20)))
    for seed in range(5):
        order = [*np.random.default_rng(seed).permutation(20), 20]
        expected = np.linalg.cholesky(matrix[np.ix_(order, order)])[-1] ** 2
        np.testing.assert_allclose(
            d.expansion([f"v{i}" for i in order[:-1]]).terms, expected[:-1], atol=1e-12 * d.total
        )
    np.testing.assert_allclose(d.shapley().sum() + d.residual, d.total)
    with pytest.raises(jppv.TooLargeError, match="shapley"):
        d.orderings()
    with pytest.raises(jppv.TooLargeError, match="limit is 20"):
        jppv.Gaussian(np.eye(22), names(21))


@pytest.mark.parametrize("size", [1, 2])
def test_the_program_grows_slowly_with_k(size):
    def length(k):
        traced = jax.jit(lambda c: jppv.decompose(jppv.Gaussian(c, names(k), [size] * k)))
        return len(traced.lower(np.eye(k * size + 1)).as_text())

    assert length(18) < 3 * length(9)


@pytest.mark.parametrize("k", [2, 12])
@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({(0, 1): 1.001, (1, 0): 1.001}, "not positive semi-definite"),
        ({(0, -1): 2, (-1, 0): 2}, "not positive semi-definite"),
        ({(0, 0): -1}, "not positive semi-definite"),
        ({(0, 0): 0, (0, 1): 0.1, (1, 0): 0.1}, "not positive semi-definite"),
        ({(1, 0): 0.5}, "not symmetric"),
        ({(1, 0): np.nan}, "`covariance` must be a finite number"),
        ({(1, 1): np.inf}, "`covariance` must be a finite number"),
    ],
)
def test_not_a_covariance(k, entries, message):
    matrix = np.eye(k + 1)
    for at, value in entries.items():
        matrix[at] = value
    with pytest.raises(ValueError, match=message):
        jppv.Gaussian(matrix, names(k))
    d = jax.jit(lambda c: jppv.decompose(jppv.Gaussian(c, names(k))))(matrix)
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(d))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.eye(2), ("a", "b")), "then one for Y"),
        ((np.eye(3), ("a", "a")), "twice"),
        ((np.eye(3), {"a", "b"}), "sequence"),
        ((np.eye(3), ("a", "b"), (2,)), "`sizes`"),
        ((np.eye(3), ("a", "b"), (2, 0)), "`sizes`"),
    ],
)
def test_bad_structure(arguments, message):
    with pytest.raises(ValueError, match=message):
        jppv.Gaussian(*arguments)


def test_a_singular_covariance_rounded_to_float32_is_accepted():
    factor = np.random.default_rng(1).normal(size=(5, 2))
    d = jppv.decompose(jppv.Gaussian(jnp.asarray(factor @ factor.T), names(4)))
    assert_terms(d, by_least_squares(factor, [1] * 4), atol=1e-4 * d.total)


@pytest.mark.parametrize("rank", [6, 3])
def test_linear_gaussian_is_the_gaussian_of_each_row(rank):
    rng = np.random.default_rng(0)
    factor, features, mean = np.tril(rng.normal(size=(6, 6))), rng.normal(size=(5, 6)), rng.normal(size=6)
    factor[:, rank:] = 0
    shared = dict(noise_sd=0.5, variables=("a", "b", "c"), sizes=(2, 1, 3), mean=mean)
    d = jppv.decompose(jppv.LinearGaussian(features, factor @ factor.T, **shared))
    joint = np.array([np.vstack([factor, row @ factor]) for row in features])
    joint = joint @ joint.mT + np.diag([0] * 6 + [0.25])
    assert_same(d, jppv.decompose(jppv.Gaussian(joint, d.variables, (2, 1, 3), features @ mean)), atol=1e-11)
    assert_same(d, jppv.decompose(jppv.LinearGaussian(features, scale_tril=factor, **shared)), atol=1e-11)
    with pytest.raises(ValueError, match="exactly one"):
        jppv.LinearGaussian(features, **shared)


def test_a_numerically_low_rank_kernel_matrix():
    x = np.linspace(0, 1, 120)
    kernel = np.exp(-((x[:, None] - x) ** 2) / 0.02)
    features = np.random.default_rng(0).normal(size=(4, 120))
    d = jppv.decompose(jppv.LinearGaussian(features, kernel, 0, "whole", 120))
    np.testing.assert_allclose(d.total, np.einsum("ri,ij,rj->r", features, kernel, features), rtol=1e-10)
    assert_conserved(d, rtol=1e-8)


def test_rows_share_one_factorisation():
    def traced(features, matrix):
        return jppv.decompose(jppv.LinearGaussian(features, matrix, 1, ("a", "b"), (32, 32))).total

    (call,) = (e for e in jax.make_jaxpr(traced)(np.ones((5000, 64)), np.eye(64)).eqns if "argmax" in str(e))
    pivoting = [str(e) for e in call.params["jaxpr"].eqns if "argmax" in str(e)]
    assert pivoting and not any("5000" in text for text in pivoting)


def test_float32_keeps_the_narrow_directions_of_a_posterior():
    rows = np.random.default_rng(0).normal(size=(100, 512))
    posterior = np.linalg.inv(10 * rows.T @ rows + 0.1 * np.eye(512))
    d = jax.jit(lambda c: jppv.decompose(jppv.LinearGaussian(rows[0], c, 0, ("a", "b"), (256, 256))))(posterior)
    np.testing.assert_allclose(d.total, rows[0] @ posterior @ rows[0], rtol=0.01)
    assert_conserved(d, rtol=0.01)


def test_a_batch_of_noise_too_large_for_memory_is_refused():
    with pytest.raises(jppv.TooLargeError, match="GiB of memory"):
        jppv.decompose(jppv.LinearGaussian(np.ones((10**6, 1)), np.eye(1), np.ones((10**6, 1)), "a"))


def test_a_term_that_rounding_decides_is_refused():
    """A squared-exponential process at 30 close points, given five noisy sensors."""
    with mpmath.workdps(120):
        points, sensors = mpmath.linspace(-1, 1, 30), mpmath.linspace(-1, 1, 5)

        def kernel(rows, columns):
            return mpmath.matrix([[mpmath.exp(-2 * (a - b) ** 2) for b in columns] for a in rows])

        cross = kernel(points, sensors)
        exact = kernel(points, points) - cross * (kernel(sensors, sensors) + mpmath.eye(5) / 100) ** -1 * cross.T
        covariance, factor = (np.array(x.tolist(), float) for x in (exact, mpmath.cholesky(exact)))

    def decompose(**spread):
        return jppv.decompose(jppv.LinearGaussian(np.eye(30), variables=("left", "right"), sizes=(15, 15), **spread))

    with pytest.raises(ValueError, match="so nearly singular that its rounding moves a term"):
        decompose(covariance=covariance)
    with pytest.raises(ValueError, match="so nearly singular"):
        jppv.decompose(jppv.Gaussian(covariance, ("left", "right"), (15, 14)))
    for row, dtype in itertools.product((27, 28, 29), ("float32", "float64")):
        with pytest.raises(ValueError, match="so nearly singular"):
            jppv.decompose(jppv.LinearGaussian(np.eye(30)[row], covariance.astype(dtype), 1, ("a", "b"), (15, 15)))
    assert np.isnan(jax.jit(lambda x: decompose(covariance=x).term("left"))(covariance)).any()
    np.testing.assert_allclose(decompose(scale_tril=factor).term("left"), np.sum(factor[:, :15] ** 2, axis=1))
    jittered = decompose(covariance=covariance + 1e-10 * np.eye(30))
    truth = np.sum(np.linalg.cholesky(covariance + 1e-10 * np.eye(30))[:, :15] ** 2, axis=1)
    assert 0 < jittered.diagnostics["error"].max() < 1e-3
    np.testing.assert_allclose(jittered.term("left"), truth, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_scalar_variables_are_right_or_refused(dtype):
    """A smooth process far off, given its values at ever closer points. One more, near Y, masks their part in it."""
    refused, traced = [], jax.jit(lambda matrix: jppv.decompose(jppv.Gaussian(matrix, names(6))))
    for spacing in np.geomspace(0.6, 0.001, 24):
        points = [*(mpmath.mpf(spacing) * i for i in range(-4, 1)), mpmath.mpf("0.6"), mpmath.mpf("0.7")]
        matrix = [[mpmath.exp(-2 * (a - b) ** 2) for b in points] for a in points]
        with jax.enable_x64(dtype == "float64"):
            d = jax.tree.map(np.asarray, traced(np.array(matrix, float).astype(dtype)))
        refused.append(np.isnan(d.total))
        if not refused[-1]:
            assert_terms(d, exact.gaussian_terms(matrix, names(6)), atol=0.01 * d.explained())
    assert not any(refused[:4]) and all(refused[-4:])
