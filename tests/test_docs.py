"""The manual's snippets and the notebooks run as they are written."""

import re
import shlex
from pathlib import Path

import nbclient
import nbformat
import pytest

from jaxpo.cli import main
from tests import helpers

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *sorted(ROOT.glob("experiments/**/README.md"))]


def on_tiny(code):
    """The real model takes minutes, and is trained by other tests."""
    if helpers.SMOL not in code:
        return code
    code = re.sub(r"--steps \d+ |steps=\d+, ", "", code.replace(helpers.SMOL, "tiny"))
    return code.replace("--out", "--steps 2 --out").replace("out=", "steps=2, out=")


def shortened(code):
    """The same commands with few steps and little to evaluate."""
    code = re.sub(r'(--[\w-]*steps|"steps":) (\d+)', lambda flag: f"{flag[1]} {min(int(flag[2]), 3)}", code)
    code = re.sub(r"\bsteps = (\d+)", lambda key: f"steps = {min(int(key[1]), 3)}", code)
    code = re.sub(r"^seeds = \[0, 1, 2, 3, 4\]", "seeds = [0, 1]", code, flags=re.MULTILINE)
    code = code.replace("train reguide", "train reguide --updates-per-step 5")
    return re.sub(r'(--eval-size|"eval_size":|--episodes) \d+', r"\1 4", code)


def name_of(path):
    return str(path.relative_to(ROOT))


def short_and_whole(paths):
    """The whole one is slow, and is left out where it is the same."""
    for path in paths:
        yield pytest.param(path, shortened, id=name_of(path))
        if path.suffix == ".ipynb" or any(kind == "sh" and shortened(code) != code for kind, code in snippets(path)):
            yield pytest.param(path, str, id=f"{name_of(path)}-whole", marks=pytest.mark.slow)


def snippets(page):
    """Without the studies' commands, which get a dry run elsewhere."""
    found = re.findall(r"```(python|sh|toml)\n(.*?)```", page.read_text(), re.DOTALL)
    short = [(kind, on_tiny(code)) for kind, code in found if "experiments/" not in code]
    return [(kind, code) for kind, code in short if "jaxpo" in code or kind != "sh"]


@pytest.mark.integration
@pytest.mark.parametrize(("page", "sized"), list(short_and_whole(filter(snippets, PAGES))))
def test_a_pages_snippets_run(page, sized, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind, code in snippets(page):
        if "gsm8k/" in code:
            (tmp_path / "gsm8k").symlink_to(helpers.public_data("gsm8k"))
        if file := re.match(r"# (\w+\.(?:py|toml|jsonl|patch))\n", code):
            (tmp_path / file[1]).write_text(sized(code))
        elif kind == "python":
            exec(code, {})
        elif kind == "sh":
            for line in sized(code).replace("\\\n", " ").splitlines():
                words = shlex.split(line, comments=True)
                assert words[:1] != ["jaxpo"] or main(words[1:]) == 0, line


@pytest.mark.integration
@pytest.mark.parametrize(("path", "sized"), list(short_and_whole(sorted(ROOT.glob("notebooks/*.ipynb")))))
def test_a_notebook_runs_in_a_kernel(path, sized, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        cell.source = sized(cell.source)
    nbclient.execute(notebook, cwd=str(tmp_path))
    assert notebook.cells[-1].outputs and list(tmp_path.glob("runs/*/report.html"))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
