from itertools import permutations

import jax
import numpy as np
import pytest
import xarray as xr

import jppv
from tests.helpers import assert_same, covariance, edges, hierarchy, schools

NAMES = ("a", "b", "c", "d")
MODELS = {
    "Gaussian": lambda: jppv.Gaussian(np.stack([covariance(5, seed) for seed in range(3)]), NAMES),
    "chain": lambda: hierarchy(4, n=[0, 1, 10]),
    "deep chain": lambda: hierarchy(7, n=[0, 1, 10]),
    "listed": lambda: schools(se_new=[1, 2, 3]),
}


@pytest.fixture(scope="module", params=MODELS)
def d(request):
    return jppv.decompose(MODELS[request.param]())


@pytest.fixture(scope="module")
def small():
    return jppv.decompose(
        jppv.Gaussian([[1, 0, 0, 1], [0, 1, 1.8, 2.8], [0, 1.8, 4, 5.8], [1, 2.8, 5.8, 10.6]], NAMES[:3], mean=2)
    )


def test_orderings_shapley_and_ranges_follow_from_the_terms(d):
    every, orders = d.orderings(), list(permutations(d.variables))
    assert list(every.order) == orders
    expected = np.moveaxis([[d.term(name, order[:i]) for i, name in enumerate(order)] for order in orders], -1, 0)
    np.testing.assert_array_equal(every.terms, expected)
    by_variable = np.take_along_axis(expected, np.array([[[o.index(v) for v in d.variables] for o in orders]]), -1)
    np.testing.assert_allclose(d.shapley(), by_variable.mean(1), rtol=1e-12)
    np.testing.assert_array_equal(d.term_range(), (by_variable.min(1), by_variable.max(1)))


def test_members_work_under_jit(d):
    def members(d):
        return (
            d.shapley(),
            d.term_range(),
            d.orderings().terms,
            d.expansion(d.variables[1]),
            d.interval(0.9),
            d.explained(),
        )

    for found, expected in zip(jax.tree.leaves(jax.jit(members)(d)), jax.tree.leaves(members(d))):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_xarray_round_trip(d, tmp_path):
    d.to_xarray().to_netcdf(tmp_path / "d.nc", engine="h5netcdf")
    with xr.open_dataset(tmp_path / "d.nc") as ds:
        back = jppv.Decomposition.from_xarray(ds)
        assert_same(jppv.Decomposition.from_xarray(ds.isel(batch_0=1)), jax.tree.map(lambda x: x[1], d), rtol=0)
    assert_same(back, d, rtol=0)
    assert str(back) == str(d)
    with pytest.raises(ValueError, match="lost 'total'"):
        jppv.Decomposition.from_xarray(d.to_xarray().drop_vars("total"))


def test_blocks_and_latent_variables(small):
    expansion = small.expansion(("a", ("c", "b")))
    assert expansion.order == ("a", ("c", "b"))
    np.testing.assert_allclose([*expansion.terms, expansion.residual], [1, 8.6, 1])
    np.testing.assert_allclose([*small.expansion("b").terms, small.expansion("b").residual], [7.84, 2.76])
    np.testing.assert_allclose([small.explained(), small.explained(["a", "b"]), small.explained(())], [9.6, 8.84, 0])
    np.testing.assert_allclose(small.share("c", "b"), 0.76 / 10.6)
    assert small.stderr(lambda d: {"x": d.total}) == {"x": 0}


def test_interval(small):
    interval, z = small.interval(0.95), 1.959963984540054
    np.testing.assert_allclose(tuple(interval), 2 + z * np.sqrt(10.6) * np.array([-1, 1]))
    np.testing.assert_allclose(interval.widths, -np.diff(2 * z * np.sqrt([10.6, 9.6, 1.76, 1])))
    np.testing.assert_allclose(interval.widths.sum() + interval.residual_width, interval.width)
    assert interval.method == "normal theory"


def test_negligible(d, small):
    assert [str(term) for term in small.negligible(0.05)] == ["b|c", "b|a,c"]
    assert set(d.negligible(0.02)) == {edge for edge in edges(d.variables) if (d.share(*edge) < 0.02).all()}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.term("A"), "Unknown variable 'A'. Did you mean 'a'"),
        (lambda d: d.term("a", "a"), "twice"),
        (lambda d: d.expansion(("a", ("b", "a"))), "twice"),
        (lambda d: d.expansion({"a", "b"}), "sequence"),
        (lambda d: d.explained("x"), "Unknown variable"),
        (lambda d: d.interval(95), "such as 0.95"),
        (lambda d: d.negligible(5), "such as 0.01"),
    ],
)
def test_mistakes(small, call, message):
    with pytest.raises(ValueError, match=message):
        call(small)


def test_the_table_leads_with_the_models_own_order():
    lines = str(jppv.decompose(schools(group=None))).splitlines()
    spread = next(line for line in lines if "the spread between groups" in line)
    assert spread.split()[-2:] == ["23.31", "9.0%"] and "T(theta | mu, tau)" in spread
    assert ["tau,", "mu,", "theta", "10.89", "0.1213", "23.31"] in [
        line.split() for line in lines[lines.index(spread) :]
    ]
    assert "Shapley" in str(jppv.decompose(hierarchy(5)))
