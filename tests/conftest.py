import gc
import os
import sys
from contextlib import contextmanager

os.environ["MPLBACKEND"] = "agg"

import jax
import pytest
from hypothesis import HealthCheck, settings
from jax.experimental.compilation_cache import compilation_cache

from jppv import _cli

# The tests run in JAX's default 32-bit mode, as most users do, and with no implicit promotion.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile(
    "jppv",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("JPPV_EXAMPLES", 30)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("jppv")


@contextmanager
def own_process():
    """Undo the settings that a command makes for its process, so that they reach no test of the library."""
    before, threshold = dict(jax.config.values), gc.get_threshold()
    try:
        yield
    finally:
        gc.set_threshold(*threshold)
        for name, value in before.items():
            if jax.config.values[name] != value:
                jax.config.update(name, value)
        compilation_cache.reset_cache()


@pytest.fixture
def command(tmp_path, tmp_path_factory, monkeypatch, capsys):
    """Run the command line in this process and an empty folder. Returns what it printed, or its error or status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jppv", *map(str, arguments)])
        with own_process(), pytest.raises(SystemExit) as stop:
            _cli.main()
        printed = capsys.readouterr().out
        assert not (stop.value.code and printed)
        return stop.value.code or printed

    return run
