"""The accelerator check runs at toy sizes, so that it is known to work before an accelerator is at hand."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from benchmarks.accelerator import __main__ as command
from benchmarks.accelerator import workload
from benchmarks.accelerator.job import Job, read_figures
from jaxpo.devices.mesh import make_mesh
from jaxpo.models.architecture import Architecture
from jaxpo.models.families import read_config

ROOT = Path(__file__).parent.parent


def check(out, *words):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    words = [sys.executable, "-m", "benchmarks.accelerator", "--out", out, *words]
    return subprocess.run(words, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.integration
def test_every_part_runs_and_passes(tmp_path):
    pytest.importorskip("torch")
    done = check(tmp_path, "--toy")
    assert done.returncode == 0, done.stdout + done.stderr
    figures = read_figures(tmp_path)
    assert {figure.job for figure in figures} == {name for name in command.JOBS if not name.endswith("-model")}
    found = {(figure.job, figure.name): figure for figure in figures}
    assert 0 < found["gradients", "worst gradient's error, float32, data=1"].value < 1e-5
    assert found["resume-deterministic", "bits of the weights and moments"].verdict == "pass"
    assert found["comparison", "jaxpo, times as fast"].value > 0
    assert found["step-deterministic", "step over the default's"].value > 0


@pytest.mark.slow
def test_a_part_that_runs_out_of_time_fails_and_real_sizes_need_an_accelerator(tmp_path):
    assert check(tmp_path / "late", "--toy", "--minutes", "0", "speed").returncode == 1
    assert [(one.value, one.verdict) for one in read_figures(tmp_path / "late")] == [("cut off", "FAIL")] * 3
    refused = check(tmp_path / "real")
    assert refused.returncode == 2 and "no accelerator" in refused.stderr and not (tmp_path / "real").exists()


def test_a_figure_that_is_not_a_number_fails(tmp_path):
    job = Job("job", tmp_path, tmp_path, is_toy=False)
    for value in (float("nan"), 0.5, 2):
        job.at_most("error", value, 1)
        job.target("share", value, 1)
    assert [one.verdict for one in read_figures(tmp_path)] == ["FAIL", "MISSED", "pass", "MISSED", "FAIL", "met"]


@pytest.mark.parametrize(
    ("name", "parameters"), [("Qwen3-0.6B", 596_049_920), ("Qwen3-1.7B", 1_720_574_976), ("Qwen3-8B", 8_190_735_360)]
)
def test_the_models_have_their_published_sizes(name, parameters):
    shapes = Architecture(read_config(workload.MODELS[name], name), "float32", make_mesh({}), ()).abstract_params()
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == parameters
