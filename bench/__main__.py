"""Print every ratio, or those of the named groups: `python -m bench [GROUP ...]`."""

import platform
import subprocess
import sys

import jax

from . import (
    accuracy,
    agreement,
    calls,
    collapsed,
    derivatives,
    device,
    draws,
    posteriors,
    process,
    scale,
    sweeps,
    verbs,
)
from .timing import HEADER

GROUPS = {
    "gaussian": sweeps.gaussian,
    "hierarchy": sweeps.hierarchy,
    "pooling": sweeps.pooling,
    "semi-conjugate": sweeps.semi_conjugate,
    "table": calls.tables,
    "collapsed": collapsed.beside_nuts,
    "sampling": posteriors.sampling,
    "anchors": posteriors.anchors,
    "gallery": agreement.gallery,
    "draws": draws.beside_earth,
    "batches": draws.batches,
    "hard-draws": draws.hard_cases,
    "coverage": posteriors.coverage,
    "derivatives": derivatives.exact,
    "sampled-derivatives": derivatives.sampled,
    "calls": calls.single,
    "verbs": verbs.table,
    "cli": process.command_line,
    "memory": process.memory,
    "reduce": scale.reduced,
    "store": scale.stored,
    "large": scale.large,
    "bandwidth": device.bandwidth,
    "throughput": device.throughput,
    "float32": accuracy.float32,
}


def report(name: str) -> None:
    """Run one group."""
    print(f"{name}, on {jax.devices()[0].device_kind}:", flush=True)
    for row in GROUPS[name]():
        print(row, flush=True)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - GROUPS.keys():
        sys.exit(f"Unknown group {unknown.pop()!r}. The groups are: {', '.join(GROUPS)}.")
    print(f"Python {platform.python_version()}, JAX {jax.__version__}\n\n{HEADER}", flush=True)
    failed = []
    for name in sys.argv[1:] or GROUPS:
        # Each in a fresh process, since the state that one leaves the allocator in moves the next one's ratios.
        if subprocess.call([sys.executable, "-c", f"from bench.__main__ import report; report({name!r})"]):
            failed.append(name)
    sys.exit(f"These groups failed: {', '.join(failed)}." if failed else 0)
