"""Imports run one way, and the light entry points stay light."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import networkx as nx
import pytest

ROOT = Path(__file__).parent.parent
# From the top down. A module may import only from its own layer and those below.
LAYERS = ["jppv.__main__", "jppv._cli", "jppv.plot", "jppv.posteriors", "jppv.models", "jppv", "jppv_kernels"]


def imports(top_level_only):
    for folder, package in [(ROOT, "jppv"), (ROOT / "kernels", "jppv_kernels")]:
        for path in (folder / package).rglob("*.py"):
            name, tree = ".".join(path.relative_to(folder).with_suffix("").parts), ast.parse(path.read_text())
            for node in () if name == "jppv.__init__" else tree.body if top_level_only else ast.walk(tree):
                if isinstance(node, ast.ImportFrom):
                    base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                    yield from ((name, base if node.module else f"{base}.{alias.name}") for alias in node.names)


def test_imports_run_one_way():
    def layer(name):
        return next((i for i, start in enumerate(LAYERS) if f"{name}.".startswith(f"{start}.")), len(LAYERS))

    assert [(name, target) for name, target in imports(False) if layer(target) < layer(name)] == []
    assert list(nx.simple_cycles(nx.DiGraph(imports(True)))) == []


@pytest.mark.parametrize("arguments", [["--help"], ["sweep", "--help"], ["--version"], ["init", "Normal"]], ids=str)
def test_finding_ones_way_loads_no_jax(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "jppv", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "jppv" in done.stdout and "typer" in loaded and not loaded & {"jax", "numpy", "matplotlib"}
