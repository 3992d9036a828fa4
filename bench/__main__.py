"""Print every ratio, or those of the named groups: `python -m bench [GROUP ...]`."""

import platform
import sys

import jax

from . import accuracy, calls, derivatives, device, posteriors, process, scale, sweeps, verbs
from .timing import HEADER

GROUPS = {
    "gaussian": sweeps.gaussian,
    "hierarchy": sweeps.hierarchy,
    "pooling": sweeps.pooling,
    "semi-conjugate": sweeps.semi_conjugate,
    "table": calls.tables,
    "sampling": posteriors.sampling,
    "anchors": posteriors.anchors,
    "draws": posteriors.draws,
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

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - GROUPS.keys():
        sys.exit(f"Unknown group {unknown.pop()!r}. The groups are: {', '.join(GROUPS)}.")
    print(f"Python {platform.python_version()}, JAX {jax.__version__}, {jax.devices()[0].device_kind}\n\n{HEADER}")
    for name in sys.argv[1:] or GROUPS:
        for row in GROUPS[name]():
            print(row, flush=True)
