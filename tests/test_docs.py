"""The manual's snippets and the notebooks run as they are written."""

import re
import shlex
from pathlib import Path

import nbclient
import nbformat
import pytest

import jaxpo
from jaxpo.cli import main
from jaxpo.context import setup
from jaxpo.methods.papers.rrpo import score
from jaxpo.models.config import mesh_for
from jaxpo.runs import folder
from tests import helpers

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *sorted(ROOT.glob("experiments/**/README.md"))]
BUILT_IN_DATA = r"--data (sums|sort|reverse|household|repair|notes)\b"

pytestmark = pytest.mark.draws


def on_tiny(code):
    """The real model takes minutes, and is trained by other tests."""
    if helpers.SMOL not in code:
        return code
    code = re.sub(r"--steps \d+ |steps=\d+, ", "", code.replace(helpers.SMOL, "tiny"))
    return code.replace("--out", "--steps 2 --out").replace("out=", "steps=2, out=")


def shortened(code):
    """The same command, sweep file or notebook cell with few steps, two seeds, and little to evaluate."""
    code = re.sub(r'(--[\w-]*steps |"steps": |\bsteps ?= ?)(\d+)', lambda at: f"{at[1]}{min(int(at[2]), 3)}", code)
    code = re.sub(r'(--eval-size|"eval_size":|--episodes) \d+', r"\1 4", code)
    code = re.sub(r"(--batch-size |batch_size\W+)(8|16|32)\b", r"\g<1>4", code)
    code = code.replace("[0, 1, 2, 3, 4]", "[0, 1]").replace('data="sort", ', 'data="sort", eval_size=4, ')
    if "[args]" in code and "eval_size" not in code:
        code = code.replace("[args]", "[args]\neval_size = 4")
    if code.startswith("jaxpo train reguide"):
        return f"{code} --updates-per-step 5"
    if code.startswith("jaxpo train"):
        # A built-in task brings hundreds of held-out rows.
        if "--eval-size" not in code and re.search(BUILT_IN_DATA, code):
            code += " --eval-size 4"
        if "--batch-size" not in code:
            code += " --batch-size 4"
        if "train grpo" in code and "--max-new-tokens" not in code:
            code += " --max-new-tokens 8"
    return code


def name_of(path):
    return str(path.relative_to(ROOT))


def short_and_whole(paths):
    """The whole one is slow. A page's Python is never shortened."""
    for path in paths:
        yield pytest.param(path, shortened, id=name_of(path))
        if path.suffix == ".ipynb" or any(kind != "python" for kind, _ in snippets(path)):
            yield pytest.param(path, str, id=f"{name_of(path)}-whole", marks=[pytest.mark.slow, pytest.mark.computes])


def snippets(page):
    """Without the studies' commands, which get a dry run elsewhere."""
    found = re.findall(r"```(python|sh|toml)\n(.*?)```", page.read_text(), re.DOTALL)
    short = [(kind, on_tiny(code)) for kind, code in found if "experiments/" not in code]
    return [(kind, code) for kind, code in short if "jaxpo" in code or kind != "sh"]


def assert_runs_are_sound(project):
    """Each has finished with a report, and has taken every step with a finite loss."""
    for run in map(jaxpo.Run, filter(folder.is_run, project.glob("**/"))):
        assert folder.is_finished(run.path) and run.report.exists(), run
        steps = folder.read_record(run.path)["arguments"]["steps"]
        assert list(run.curve("step_seconds")) == list(range(1, steps + 1)), run
        assert None not in run.curve("loss").values() and not any(run.curve("nonfinite_updates").values()), run


@pytest.mark.integration
@pytest.mark.parametrize(("page", "sized"), list(short_and_whole(filter(snippets, PAGES))))
def test_a_pages_snippets_run(page, sized, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if sized is shortened:  # on one device, as most readers have
        monkeypatch.setattr(
            setup, "mesh_for", lambda config, text, devices: mesh_for(config, text or "data=1", devices)
        )
        monkeypatch.setattr(score, "require_better_than_chance", lambda metrics: None)  # three steps fit no head
    for kind, code in snippets(page):
        if "gsm8k/" in code:
            (tmp_path / "gsm8k").symlink_to(helpers.public_data("gsm8k"))
        if file := re.match(r"# (\w+\.(?:py|toml|jsonl|patch))\n", code):
            (tmp_path / file[1]).write_text(sized(code))
        elif kind == "python":
            exec(code, {})
        elif kind == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                words = shlex.split(sized(line.partition(" #")[0]), comments=True)
                assert words[:1] != ["jaxpo"] or main(words[1:]) == 0, line
    assert_runs_are_sound(tmp_path)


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
    assert_runs_are_sound(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
