"""The examples in the README and the docs run, and print what the pages show."""

import re
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, capsys):
    names = {}
    for kind, block in re.findall(r"```(python|text)\n(.*?)```", page.read_text(), re.DOTALL):
        if kind == "python":
            with jax.numpy_dtype_promotion("standard"):  # which Optax needs
                exec(block, names)
        else:
            assert capsys.readouterr().out == block
