"""Labelled inputs are matched by their labels, and those reach the result."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, strategies as st

import jppv
from tests.helpers import SCHOOLS, assert_same, schools

NAMES = ["a", "b", "c"]
random = np.random.default_rng(0)
ROOT = pd.DataFrame(np.tril(random.normal(size=(3, 3))), NAMES)
COVARIANCE = ROOT @ ROOT.T
FEATURES = pd.DataFrame(random.normal(size=(2, 3)), pd.Index([2030, 2050], name="year"), NAMES)
MEAN = pd.Series([1.0, -2, 4], NAMES)
orders = st.permutations(NAMES)


@given(orders, orders, orders, orders, st.booleans())
def test_the_order_of_labels_makes_no_difference(rows, columns, features, mean, as_xarray):
    plain = jppv.LinearGaussian(FEATURES.to_numpy(), COVARIANCE.to_numpy(), 1.0, NAMES, mean=MEAN.to_numpy())
    covariance, design, expected = COVARIANCE.loc[rows, columns], FEATURES[features], jppv.decompose(plain)
    if as_xarray:
        covariance, design = xr.DataArray(covariance, dims=("w", "w2")), xr.DataArray(design, dims=("year", "w"))
    for spread in ({"covariance": covariance}, {"scale_tril": ROOT.loc[rows]}):
        d = jppv.decompose(jppv.LinearGaussian(design, noise_sd=1.0, variables=NAMES, mean=MEAN[mean], **spread))
        assert_same(d, expected, 1e-9)
        assert_same(d.sel(year=2050), expected.isel(batch_0=1), 1e-9)
    joint = jppv.decompose(jppv.Gaussian(covariance, ("c", "a")))
    assert_same(joint, jppv.decompose(jppv.Gaussian(COVARIANCE.loc[list("cab"), list("cab")].to_numpy(), ("c", "a"))))


def test_labels_that_do_not_match():
    with pytest.raises(ValueError, match="labels of `features` are not those of `covariance`: look for 'd'"):
        jppv.LinearGaussian(FEATURES.rename(columns={"c": "d"}), COVARIANCE, 1.0, NAMES)
    with pytest.raises(ValueError, match="has the label 'c' in another place"):
        jppv.LinearGaussian(FEATURES, COVARIANCE, 1.0, ("c", "rest"), (1, 2))


def test_groups_by_label():
    y, se = (pd.Series(SCHOOLS[name], list("ABCDEFGH")) for name in ("y", "se"))
    expected = jppv.decompose(schools(group=2))
    assert_same(jppv.decompose(schools(y=y, se=se[::-1], group="C")), expected)
    several = jppv.decompose(schools(y=y, se=se, group=["H", "C"]))
    assert_same(several.sel(group="C"), expected, 1e-9)
    assert several.isel(group=[1]).coords["group"].tolist() == ["C"]
    with pytest.raises(ValueError, match=r"Unknown label for `group`: 'c'. Did you mean 'C'"):
        schools(y=y, se=se, group="c")
    with pytest.raises(ValueError, match="`y` must have labels"):
        schools(group="C")


def test_a_mixed_models_rows():
    y, design = pd.Series([1.0, 2, 4], list("pqr")), pd.DataFrame(random.normal(size=(3, 3)), list("pqr"), NAMES)

    def decompose(design, new):
        return jppv.decompose(
            jppv.models.LinearMixed(
                blocks="x", y=y, noise_sd=1, prior_sd={"x": 1}, design={"x": design}, new={"x": new}
            )
        )

    d = decompose(design[::-1], FEATURES[NAMES[::-1]])
    assert_same(d, decompose(design.to_numpy(), FEATURES.to_numpy()))
    assert d.coords["year"].tolist() == [2030, 2050]
