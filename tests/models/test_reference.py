"""Values that were computed independently of jppv."""

import json
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pytest

import jppv
from tests.helpers import assert_conserved

CASES = json.loads(Path(__file__).with_name("reference.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=[case["model"] for case in CASES])
def test_reference(case):
    inputs = case["inputs"] | ({"tau_prior": dist.HalfCauchy(5)} if "tau_prior" in case["inputs"] else {})
    d = jppv.decompose((getattr(jppv.models, case["model"], None) or getattr(jppv, case["model"]))(**inputs))
    ds, rtol = d.to_xarray(), 10.0 ** (1 - case["digits"])
    assert d.variables == tuple(case["variables"])
    for name in ("mean", "total", "residual"):
        np.testing.assert_allclose(getattr(d, name), case[name], rtol=rtol)
    for label, value in case["terms"].items():
        np.testing.assert_allclose(ds[label], value, rtol=rtol, err_msg=label)
    assert_conserved(d)
