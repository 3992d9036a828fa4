"""Every kernel, lowered for GPUs and TPUs, and the branches that they take, on any machine."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jppv
from jppv._execute import devices, evaluate
from jppv._execute.chunks import Chunks
from jppv_kernels import pointwise
from jppv_kernels.platforms import Target, assumed
from jppv_kernels.reduction import Reducer
from tests.helpers import FAMILIES, assert_reduces, assert_same, covariance, hierarchy
from tests.sampled import semi_conjugate


@pytest.fixture(autouse=True)
def as_on_an_accelerator():
    with assumed(Target(accelerator=True, memory=2**20)):
        yield


def assert_lowers(fn, *arguments):
    """Exporting refuses a host callback, and any call that a platform lacks."""
    text = jax.export.export(jax.jit(fn), platforms=["cuda", "tpu"])(*arguments).mlir_module()
    products = [line for line in text.splitlines() if re.search(r"stablehlo\.(dot|convolution)", line)]
    assert "callback" not in text and all("HIGHEST" in line for line in products)
    return products


@pytest.mark.parametrize("name", FAMILIES)
def test_every_engine_lowers(name):
    model = jppv.from_function(FAMILIES[name], {"x": 1.0})
    assert_lowers(lambda x: jppv.over_grid(model, {"x": x}), jax.ShapeDtypeStruct((300,), "float32"))


def test_a_users_matrix_products_are_at_full_precision_too():
    root = covariance(3).astype("float32")
    model = jppv.from_function(lambda x: jppv.Gaussian((x * root) @ root, ("a", "b")), {"x": 1.0})
    assert assert_lowers(lambda x: jppv.over_grid(model, {"x": x}), jnp.ones(5))


@pytest.mark.parametrize("reduced", [(0,), (1,), (0, 1)])
def test_the_reducing_kernel_lowers(reduced):
    def point(_, n, sd):
        return evaluate(hierarchy(n=n, noise_sd=sd), None, np.dtype("float32"))[::-1]

    axes, shape = [jnp.ones(700), jnp.ones(50)], (700, 50)
    program = pointwise.Pointwise(point, (), axes, [(0,), (1,)])
    kernel = Reducer(program, reduced, "float32", "gpu")
    run = partial(kernel.run, shape, kernel.tile(shape, 4096))
    assert_lowers(run, program.share(program.constants, ()), axes, jnp.zeros(2, "int32"))


def test_an_accelerators_chunks_follow_its_memory_and_give_the_same_results(monkeypatch):
    grid = {"n": np.random.default_rng(0).uniform(0, 9, 301), "level_sd.mu": np.linspace(1, 2, 131)}
    expected, shapes, run = jppv.sweep(hierarchy(), grid), set(), Chunks.run
    monkeypatch.setattr(Chunks, "run", lambda self, *rest: shapes.add(self.shape) or run(self, *rest))
    monkeypatch.setattr(devices.Devices, "platform", "gpu")
    for memory in (2**22, 2**24):
        monkeypatch.setattr(devices, "memory_of", lambda _, memory=memory: memory)
        xr.testing.assert_allclose(jppv.sweep(hierarchy(), grid), expected, rtol=1e-14)
    assert len(shapes) == 2
    for names in (["n"], list(grid)):
        assert_reduces(jppv.sweep(hierarchy(), grid, reduce=names), expected, names)


def test_the_engines_for_numpyro_and_draws_lower():
    def term(x, **options):
        inputs = {"y": x[0, :3]}
        return jppv.decompose(
            jppv.from_numpyro(semi_conjugate, predict="y_new", variables="precision", inputs=inputs, **options)
        )

    def drawn(x):
        return jppv.decompose(jppv.from_draws({"a": x, "m": x**2}, variables="a", mean="m", sd=1))

    for fn in (term, partial(term, method="resampling"), drawn):
        assert assert_lowers(fn, jnp.ones((2, 100)))


MANY = 2**17  # points, from which an accelerator's kernels are unrolled


def on_a_large_card(fn, *arguments):
    with assumed(Target(accelerator=True)), jax.enable_x64(True):
        return jax.tree.map(np.asarray, jax.jit(fn)(*arguments))


def assert_agrees_at_some_points(batch, one):
    for i in (0, 1, MANY // 2, MANY - 1):
        assert_same(jax.tree.map(lambda x, i=i: x[i], batch), jppv.decompose(one(i)), 1e-9)


@pytest.mark.parametrize("k", [1, 2, 4])
def test_an_unrolled_gaussian(k):
    """From a covariance of rank 2 to a full one, and at one point no covariance at all."""
    root, h = np.random.default_rng(k).normal(size=(k + 1, 2)), np.linspace(0, 1, MANY)
    h[5] = -100

    def model(h):
        return jppv.Gaussian(root @ root.T + h * covariance(k + 1), tuple("abcd"[:k]))

    found = on_a_large_card(lambda h: jppv.over_grid(jppv.from_function(model, {"h": 1.0}), {"h": h}), h)
    assert np.flatnonzero(np.isnan(found.shapley()).any(-1)).tolist() == [5]
    assert_agrees_at_some_points(found, lambda i: model(h[i]))


def test_an_unrolled_table():
    weights, mean = np.random.default_rng(0).random((2, MANY, 2, 3, 2))
    weights[0, 1], mean[0, 1], weights[5, 0, 0, 0] = 0, np.nan, -1
    found = on_a_large_card(lambda *tables: jppv.decompose(jppv.Table(*tables, 1, ("a", "b", "c"))), weights, mean)
    assert np.flatnonzero(np.isnan(found.total)).tolist() == [5]
    assert_agrees_at_some_points(found, lambda i: jppv.Table(weights[i], mean[i], 1, ("a", "b", "c")))
