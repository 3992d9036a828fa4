"""What float32 costs each engine, on the tests' example models."""

from collections.abc import Iterator

import numpy as np

import jppv
from tests.helpers import FAMILIES


def float32() -> Iterator[str]:
    grid = {"x": np.geomspace(0.1, 10, 64)}
    for name, build in FAMILIES.items():
        model = jppv.from_function(build, {"x": 1.0})
        rough, exact = (
            jppv.Decomposition.from_xarray(jppv.sweep(model, grid, dtype=dtype)) for dtype in ("float32", "float64")
        )
        error = abs(rough.orderings().terms - exact.orderings().terms).max(axis=(-2, -1)) / exact.explained()
        yield f"{name + ', float32':<44}{'worst error in a term, over v(all)':<40}{error.max():>9.1e}"
