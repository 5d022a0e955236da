"""`--smoke` and `jaxpo plan` on sweep files, and every paper's study through `--smoke`."""

import importlib
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

import jaxpo
from jaxpo.cli import main
from jaxpo.context import setup
from jaxpo.errors import Unavailable
from jaxpo.runs import report
from jaxpo.sweeps.smoke import shrunk
from jaxpo.sweeps.spec import read_spec
from tests.sweeps import specs

TESTS = Path(__file__).parent.parent
PAPERS = sorted(TESTS.parent.glob("experiments/*/paper*.toml"))
LARGE = {
    "method": "grape",
    "seeds": [3, 4],
    "tuning_seeds": [9],
    "compare": ["judge"],
    "warm_start": {"steps": 50},
    "args": {"model": "a/large", "data": "sums", "rubric": "r.toml", "steps": 900, "mesh": "fsdp=8", "kl": 0.1},
    "grid": {"judge": ["a/weak", "a/strong"], "lr": [1e-6, 1e-5]},
    "arms": {"base": {"steps": 0, "without": ["kl"]}, "new": {}},
    "smoke": {"kl": 0.2, "epochs": 2},
}


def test_smoke_keeps_the_arms_and_shrinks_the_rest():
    whole = read_spec(LARGE)
    small = shrunk(whole)
    assert [(arm.name, arm.baseline) for arm in small.arms] == [(arm.name, arm.baseline) for arm in whole.arms]
    assert (small.seeds, small.tuning_seeds) == ((3,), ())
    base, new = small.arms[0].fixed, small.arms[-1].fixed
    expected = {"model": "tiny", "judge": "tiny", "rubric": "r.toml", "lr": 1e-6, "steps": 2, "warm_start.steps": 2}
    assert new.items() >= (expected | {"kl": 0.2, "epochs": 2, "eval_size": 2}).items() and "mesh" not in new
    assert base["steps"] == 0 and base["epochs"] == 2 and "kl" not in base
    with pytest.raises(jaxpo.InputError, match=r"\[smoke\]: no arm has an option 'epoch'. Did you mean 'epochs'"):
        shrunk(read_spec(LARGE | {"smoke": {"epoch": 2}}))


@pytest.mark.integration
def test_plan_gives_each_arm_the_fewest_chips_that_hold_its_models(tmp_path, capsys):
    (tmp_path / "qwen").mkdir()
    shutil.copy(TESTS / "qwen3-8b.json", tmp_path / "qwen/config.json")
    arms = {"full": {}, "adapter": {"lora_rank": 16}, "taught": {"lora_rank": 16, "teacher": "qwen"}}
    arms["warmed"] = {"lora_rank": 16, "warm_start": {"steps": 1}}  # which trains every weight
    table = specs.spec({"model": "qwen", "reward": "brevity", "mesh": None, "dtype": None}, arms=arms)
    file = specs.write(tmp_path / "study.toml", table)
    assert main(["plan", file]) == 0
    rows = {line.split()[0]: line.split()[1:3] for line in capsys.readouterr().out.splitlines()[1:5]}
    # With gradients, 8.2 billion weights take 16 bytes each, or 122 GiB, and a chip has 60 to use.
    assert [chips for chips, _ in rows.values()] == ["4", "1", "1", "4"]
    assert int(rows["taught"][1]) - int(rows["adapter"][1]) == pytest.approx(2 * 8.19e9 / 2**30, abs=1)
    assert main(["plan", file, "--chip", "rtx4090"]) == 1
    assert re.search(r"full +over 8 .* does not fit", capsys.readouterr().out)


@pytest.fixture(scope="session")
def downloads(tmp_path_factory):
    """Every benchmark's fixture, except where JAXPO_TEST_DATA has its real files."""
    folder = tmp_path_factory.mktemp("downloads")
    for file in sorted((TESTS / "benchmarks/fixtures").glob("[!_]*.py")):
        importlib.import_module(f"tests.benchmarks.fixtures.{file.stem}").write_fixture(folder)
    real = Path(os.environ.get("JAXPO_TEST_DATA", "/nonexistent")).absolute()
    for name in ("gsm8k", "olympiadbench"):
        if (real / name).is_dir():
            shutil.rmtree(folder / name, ignore_errors=True)
            (folder / name).symlink_to(real / name)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("file", PAPERS, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_every_arm_of_a_papers_study_runs(file, downloads, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPO_DATA", str(downloads))
    monkeypatch.setenv("XDG_CACHE_HOME", str(downloads / "cache"))  # for the indexes
    monkeypatch.setattr(report, "_plot", lambda name, curves: "")  # a run's plots take longer than the run
    mesh_for = setup.mesh_for  # on one device, which compiles fastest
    monkeypatch.setattr(setup, "mesh_for", lambda config, text, devices: mesh_for(config, text or "data=1", devices))
    try:
        results = jaxpo.sweep(file, smoke=True, out=tmp_path / "study", quiet=True)
    except jaxpo.InputError as error:
        if isinstance(error.__context__, Unavailable) and "JAXPO_DATA" not in str(error):
            pytest.skip(str(error))  # an extra or a program
        raise
    assert results.failed == {} and results.path == tmp_path / "study-smoke"
    assert list(results.arms.index) == [arm.name for arm in read_spec(file).arms]
    assert results.arms["mean"].notna().all()
    for name in json.loads((results.path / "sweep.json").read_text())["also"]:
        assert any(column.endswith(name) for column in results.runs), name


@pytest.mark.slow
def test_the_manuals_commands_run_with_the_tiny_model(downloads, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JAXPO_DATA", str(downloads))
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```text\n(.*?)```", (TESTS.parent / "docs/benchmarks.md").read_text(), re.DOTALL)
    for line in "".join(blocks).replace("\\\n", " ").splitlines():
        line = re.sub(r"--max-new-tokens \d+", "--max-new-tokens 8", re.sub(r"Qwen/\S+", "tiny", line))
        small = "--steps 1 --batch-size 2 --group-size 2" if line.startswith("jaxpo train") else ""
        assert main(shlex.split(f"{line} {small} --mesh data=1")[1:]) == 0, line
    printed = capsys.readouterr().out
    assert '"aime/pass@16"' in printed and '"math500/reward"' in printed and '"solved"' in printed
