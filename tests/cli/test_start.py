"""The light entry points stay light."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("arguments", [["--help"], ["sweep", "--help"], ["--version"], ["init", "Normal"]], ids=str)
def test_finding_ones_way_loads_no_jax(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "jppv", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "jppv" in done.stdout and "typer" in loaded and not loaded & {"jax", "numpy", "matplotlib"}
