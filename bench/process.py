"""Whole processes: the README's sweep from the command line, and the peak memory of a large sweep."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .timing import Row, compare

ROOT = Path(__file__).parent.parent
_BARE = "import jax, xarray; jax.jit(lambda x: x + 1)(1.0).block_until_ready()"
_PEAK = """
import numpy as np, jppv
from bench import sweeps
{}
# Unlike getrusage's figure, this one is not inherited from the parent. Linux only.
print(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024)
"""
# For each case: its call at a given size, two sizes, and the bytes of result that each unit of size adds.
_SWEEPS = {
    "Gaussian, K = 6": (
        "jppv.sweep(sweeps.gaussian_line(6)[2], {{'h': np.linspace(0, 1, {})}})",
        2**18,
        2**20,
        195 * 8,
    ),
    # For tables the measure is the input: three arrays of 81 cells each.
    "Table, K = 4 (its input)": (
        "jppv.decompose(jppv.Table(*np.random.default_rng(0).random((3, {}, 3, 3, 3, 3)), tuple('abcd')))",
        2**16,
        2**18,
        3 * 81 * 8,
    ),
    "NormalHierarchy": (
        "a = np.arange(1, 257); grid = {{'n': range({}), 'level_sd.mu': a, 'level_sd.nu': a}}; "
        "jppv.sweep(sweeps.hierarchy_model(), grid)",
        256,
        1024,
        4 * 8 * 256**2,
    ),
}


def python(*arguments: str) -> str:
    """What a fresh interpreter prints."""
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, capture_output=True, text=True).stdout


def peak_memory(code: str) -> int:
    """The most bytes that a fresh interpreter holds while it runs this."""
    return int(python("-c", _PEAK.format(code)))


def command_line() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        ours = partial(python, "-m", "jppv", "sweep", "configs/eight_schools.toml", "--out", f"{folder}/out.nc")
        yield compare(
            "jppv sweep configs/eight_schools.toml",
            ours,
            "imports and one jit",
            partial(python, "-c", _BARE),
            at_most=3,
        )


def memory() -> Iterator[Row]:
    for case, (code, small, large, unit) in _SWEEPS.items():
        low, high = (peak_memory(code.format(size)) for size in (small, large))
        label = f"{case}, {(low - small * unit) / 2**20:.0f} MiB constant"
        yield Row(label, "peak memory's growth over the result's", (high - low) / ((large - small) * unit), 1.25, True)
