import os
import sys

# LAPACK's threads spin while they wait, which starves the other workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["MPLBACKEND"] = "agg"

import jax
import pytest
from hypothesis import HealthCheck, settings

from jppv import _cli

# The tests run in JAX's default 32-bit mode, as most users do, and with no implicit promotion.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

# Most of the suite's time is compilation, which XLA's older code generator halves where there is one.
if jax.__version_info__ < (0, 11):
    quick = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {quick}"

settings.register_profile(
    "jppv",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("JPPV_EXAMPLES", 30)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("jppv")

# These do little but compile, so they skip optimising, as a small job on the command line does. The other modules
# run the optimised code, and hold it to the reference values.
UNOPTIMISED = [
    "cli",
    "derivatives",
    "draws",
    "model_average",
    "paper_models",
    "partial_pooling",
    "plot",
    "search",
    "theory",
    "transforms",
]


@pytest.fixture(autouse=True)
def optimisation(request):
    jax.config.update("jax_disable_most_optimizations", request.path.stem.removeprefix("test_") in UNOPTIMISED)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run the command line in this process and an empty folder. Returns what it printed, or its error or status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_cli, "_compile_quickly", lambda _: None)
    monkeypatch.setattr(_cli, "_collect_rarely", lambda: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jppv", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            _cli.main()
        printed = capsys.readouterr().out
        assert not (stop.value.code and printed)
        return stop.value.code or printed

    return run
