"""The package as its users get it, in a venv that has neither the checkout nor any extra."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
SWEEP = """
method = "sft"
seeds = [0, 1]
args = { model = "exported", data = "sums", steps = 1, batch_size = 2, eval_size = 2 }
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_trains_exports_and_sweeps(tmp_path, source):
    def run(program, *words):
        own = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "JAX_NUM_CPU_DEVICES")}
        own.pop("PYTHONDONTWRITEBYTECODE", None)
        return subprocess.check_output([tmp_path / "venv/bin" / program, *words], cwd=tmp_path, env=own, text=True)

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("pip", "wheel", "--quiet", "--no-deps", ROOT)
        [package] = tmp_path.glob("jaxpo-*.whl")
    run("pip", "install", "--quiet", "--no-compile", package)
    assert run("python", "-c", "import jaxpo; print(jaxpo.__file__)").startswith(str(tmp_path))
    sizes = ["--max-new-tokens", "4", "--batch-size", "2", "--eval-size", "2", "--steps", "2"]
    run("jaxpo", "train", "grpo", "--model", "tiny", "--data", "sums", "--reward", "final_number", *sizes, "--out", "a")
    assert json.loads(run("jaxpo", "eval", "a"))["rows"] == 2
    run("jaxpo", "export", "a", "--out", "exported")
    (tmp_path / "sweep.toml").write_text(SWEEP)
    run("jaxpo", "sweep", "sweep.toml", "--out", "sweep")
    assert all("<svg" in page or "data:image" in page for page in map(Path.read_text, tmp_path.glob("*/report.html")))
    assert len(list(tmp_path.glob("*/report.html"))) == 2
