"""Reduced and stored sweeps: their speed, and their peak memory as the grid grows."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import jppv
from . import baselines, sweeps
from .process import peak_memory
from .timing import Row, compare

AXES = ("n", "level_sd.mu", "level_sd.nu")


def grid(*shape: int) -> dict[str, np.ndarray]:
    """A grid for `sweeps.hierarchy_model`."""
    axes = np.arange(1.0, shape[0] + 1), np.geomspace(0.01, 10, shape[1]), np.geomspace(0.1, 9, shape[2])
    return dict(zip(AXES, axes))


def reduced() -> Iterator[Row]:
    points = grid(512, 256, 256)
    for names, axis in [(AXES, None), (AXES[:1], 0), (AXES[2:], 2)]:
        ours = partial(jppv.sweep, sweeps.hierarchy_model(), points, reduce=names)
        theirs = partial(baselines.hierarchy_statistics, *points.values(), 0.4, axis)
        case = f"512 x 256 x 256, reducing {names[0] if axis is not None else 'all'}"
        yield compare(case, ours, "NumPy's statistics", theirs, at_least=5)
        np.testing.assert_allclose(ours()["nu|"], theirs()["nu|"][:3], rtol=1e-11)


def stored() -> Iterator[Row]:
    import zarr  # which an accelerator's image may lack

    points = grid(512, 256, 256)
    with tempfile.TemporaryDirectory() as folder:
        paths = (Path(folder) / f"{number}.zarr" for number in range(100))

        def ours() -> Path:
            jppv.sweep(sweeps.hierarchy_model(), points, store=(path := next(paths)))
            return path

        like, ds = zarr.open_group(ours(), mode="r"), jppv.sweep(sweeps.hierarchy_model(), points)

        def theirs() -> None:
            baselines.write_zarr(next(paths), {name: x.values for name, x in ds.items()}, like)

        def tidy() -> None:
            for path in set(Path(folder).iterdir()) - {Path(folder) / "0.zarr"}:
                shutil.rmtree(path)

        yield compare("512 x 256 x 256, stored", ours, "Zarr alone", theirs, at_most=1.5, between=tidy)


def _peak(options: str, *shape: int) -> tuple[int, float]:
    start = time.perf_counter()
    code = f"from bench.scale import AXES, grid; jppv.sweep(sweeps.hierarchy_model(), grid{shape}, {options})"
    return peak_memory(code), time.perf_counter() - start


def large() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        store = f"store={folder + '/a.zarr'!r}, overwrite=True"
        for case, options, shape in [
            ("10^10 points, reduced", "reduce=AXES", (10_000, 1000, 1000)),
            ("10^8 points, stored", store, (1000, 400, 250)),
        ]:
            (small, _), (peak, seconds) = _peak(options, shape[0] // 10, *shape[1:]), _peak(options, *shape)
            label = f"{case}, {peak / 2**20:.0f} MiB"
            yield Row(label, "peak memory over a tenth of the grid's", peak / small, 1.5, True, seconds)
