import numpy as np
import pytest
import xarray as xr
from scipy.stats import kstest, qmc

import jppv
from tests.helpers import assert_reduces, assert_same, hierarchy

BOUNDS = {"n": (0, 50), "noise_sd": (0.1, 10)}


def test_sobol_points_are_scipys():
    points = jppv.Design(BOUNDS, 2**18, log="noise_sd", seed=3).to_frame()
    unit = qmc.Sobol(2, bits=32, rng=3).random(2**18)
    np.testing.assert_allclose(points.n / 50, unit[:, 0], atol=2**-32, rtol=0)
    np.testing.assert_allclose((np.log10(points.noise_sd) + 1) / 2, unit[:, 1], atol=2**-32, rtol=0)


def test_random_points_are_uniform_and_independent():
    points = jppv.Design({"a": (0, 1), "b": (0, 1)}, 20_000, method="random").to_frame()
    assert min(kstest(points[name], "uniform").pvalue for name in "ab") > 0.01 and abs(points.a.corr(points.b)) < 0.02
    assert not np.isin(jppv.Design({"a": (0, 1)}, 100, method="random", seed=1).to_frame().a, points.a).any()


@pytest.mark.parametrize("method", ["sobol", "random"])
def test_a_design_sweeps_as_its_table_does(method):
    design = jppv.Design(BOUNDS, 300_001, method=method)
    table = jppv.sweep(hierarchy(), design.to_frame()).drop_vars("point")
    xr.testing.assert_equal(jppv.sweep(hierarchy(), design), table)
    assert_reduces(jppv.sweep(hierarchy(), design, reduce="point"), table, ["point"])
    fewer = jppv.over_grid(hierarchy(), jppv.Design(BOUNDS, 5, method=method))
    assert_same(fewer, jppv.Decomposition.from_xarray(table.isel(point=slice(5))))


@pytest.mark.parametrize(
    ("bounds", "options", "message"),
    [
        ({"n": (2, 1)}, {}, "in that order"),
        ({"n": (0, np.inf)}, {}, "finite"),
        ({"n": 3}, {}, r"\(low, high\)"),
        ({}, {}, "one or more"),
        ({"n": (0, 1)}, {"log": "n"}, "must be positive"),
        ({"n": (1, 2)}, {"log": "N"}, "Did you mean 'n'"),
        ({"n": (1, 2)}, {"method": "Sobol"}, "Did you mean 'sobol'"),
        ({"n": (1, 2)}, {"points": 0}, "`points`"),
        ({"n": (1, 2)}, {"seed": -1}, "`seed`"),
        ({"n": (-1, 2)}, {}, "`n` must be zero or positive"),
        ({"m": (1, 2)}, {}, "Unknown input 'm'"),
        ({"n": (1, 2)}, {"points": 10**13, "method": "random"}, "GiB of memory"),
    ],
)
def test_bad_designs(bounds, options, message):
    with pytest.raises(ValueError, match=message):
        jppv.sweep(hierarchy(), jppv.Design(bounds, **{"points": 8} | options))
