"""The examples in the README, the docs and the help run, and print what the pages show."""

import inspect
import re
import shlex
import shutil
from pathlib import Path

import jax
import pytest
from matplotlib import pyplot as plt

import jppv
from jppv._cli import app

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page.read_text() for page in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))}
COMMAND = re.compile(r"(?:^ *|bin/)jppv (.*)", re.MULTILINE)
BASE = 'model = "PartialPooling"\n[inputs]\ny = [1, 2]\nse = 1\nprior_mean = 0\nprior_sd = 1\n'
BASE += 'tau_prior = { family = "HalfCauchy", scale = 5 }\n'


def blocks(*kinds):
    found = {name: re.findall(rf"```({'|'.join(kinds)})\n(.*?)```", text, re.DOTALL) for name, text in PAGES.items()}
    return [pytest.param(examples, id=name) for name, examples in found.items() if examples]


def run_lines(command, text):
    """Every `jppv` command of a script but those that need a cluster, which `test_processes` covers."""
    shutil.copytree(ROOT / "configs", "configs")
    shutil.copy("configs/eight_schools.csv", "mine.csv")
    for line in COMMAND.findall(text):
        if "--coordinator" not in line:
            printed = command(*shlex.split(line, comments=True))
            assert isinstance(printed, str) and not printed.startswith("error"), (line, printed)


@pytest.mark.parametrize("examples", blocks("python", "text"))
def test_python(examples, capsys, tmp_path, monkeypatch):
    names = {"__name__": __name__}
    monkeypatch.chdir(tmp_path)
    for kind, block in examples:
        if kind == "python":
            with jax.numpy_dtype_promotion("standard"):  # which Optax needs
                exec(block, names)
        else:
            assert capsys.readouterr().out == block
    plt.close("all")


@pytest.mark.parametrize(
    "examples", [x for x in blocks("sh") if COMMAND.search("".join(block for _, block in x.values[0]))]
)
def test_shell(examples, command):
    run_lines(command, "".join(block for _, block in examples))


def test_the_help(command):
    verbs = [app.registered_callback, *app.registered_commands]
    text = "\n".join(verb.callback.__doc__ for verb in verbs)
    assert text.count("Examples:") == len(app.registered_commands)
    run_lines(command, text)


@pytest.mark.parametrize("examples", blocks("toml"))
def test_parts_of_configs(examples, command):
    for number, (_, block) in enumerate(examples):
        Path(f"{number}.toml").write_text(BASE + block)
        assert f"are in {number}.nc" in command("sweep", f"{number}.toml")


def test_the_reference_has_every_name_and_signature():
    assert all(f"`{name}" in PAGES["reference.md"] for name in jppv.__all__)
    assert all(re.search(rf"`{name}\b", PAGES["extending.md"]) for name in jppv.extend.__all__)
    assert not re.search(r"jppv[\w.]*\._|import _", "".join(PAGES.values()))
    assert all(f"`{name}(" in PAGES["plots.md"] for name in jppv.plot.__all__)
    for page, module, common in [("reference.md", jppv, ()), ("plots.md", jppv.plot, ("at", "ax"))]:
        for name, listed in re.findall(r"^\| `([a-z_]+)\((.*?)\)` \|", PAGES[page], re.MULTILINE):
            actual = [x for x in inspect.signature(getattr(module, name)).parameters if x not in common]
            assert re.findall(r"(?:^|, )(\w+)", listed) == actual


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            assert not file or (ROOT / ("" if (ROOT / name).exists() else "docs") / file).exists(), (name, file)
            headings = re.findall(r"^#+ (.*)", PAGES.get(Path(file or name).name, ""), re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], (
                anchor
            )
