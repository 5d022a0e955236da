"""Folders that earlier releases wrote open whole, and carry on as they would have then."""

import json
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest

import jaxpo
from jaxpo import codec
from jaxpo.cli import main
from jaxpo.runs import checkpoint, folder
from jaxpo.sweeps import record
from tests import helpers
from tests.release import stored, with_code

ARCHIVES = sorted(Path(__file__).parent.glob("format*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def project(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_every_format_version_has_its_archive():
    newest = max(module.FORMAT_VERSION for module in (folder, checkpoint, record))
    assert [path.name for path in ARCHIVES] == [f"format{number + 1}.tar.xz" for number in range(newest)]


@pytest.mark.integration
@pytest.mark.parametrize("name", ["sft", "pipo"])
def test_a_run_opens_and_resumes(project, name):
    expected = json.loads(Path("expected.json").read_text())[name]
    found = stored.contents(jaxpo.Run(project / name))
    assert found.pop("classes") == expected["contents"].pop("classes")
    helpers.assert_close(found, expected["contents"], atol=0, rtol=1e-12)
    assert main(["report", name]) == 0
    resumed = stored.train(expected["options"], name, 5)
    for step in (4, 5):
        then, now = (
            next(line for line in lines if line["step"] == step) for lines in (expected["metrics"], resumed.metrics)
        )
        assert {key: now[key] for key in then} == pytest.approx(then, rel=1e-3, abs=1e-4)


@pytest.mark.integration
def test_a_run_exports(project):
    assert (jaxpo.export("sft", out="exported") / "model.safetensors").exists()
    loss = jaxpo.evaluate(model="exported", data="rows.jsonl", dtype="float32", mesh="data=1")["loss"]
    assert loss == pytest.approx(jaxpo.Run(project / "sft").curve("eval/loss")[3], rel=1e-5)


@pytest.mark.integration
def test_a_sweep_repeats_no_run_and_gives_the_same_results(project, capsys):
    before = pd.read_csv("sweep/results.csv")
    results = jaxpo.sweep("sweep.toml", out="sweep")
    assert "Every run has already finished" in capsys.readouterr().err and results.arms.seeds.tolist() == [2, 2]
    assert results.arms.verdict.fast == "not held out"
    pd.testing.assert_frame_equal(pd.read_csv("sweep/results.csv")[before.columns], before)


@pytest.fixture
def coded(tmp_path, monkeypatch):
    with tarfile.open(Path(with_code.__file__).with_suffix(".tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(with_code.high, "__module__", "__main__")


@pytest.mark.integration
@pytest.mark.parametrize("name", ["file", "object", "code"])
def test_a_run_with_the_users_code_is_finished_and_then_resumes_as_raw_text(coded, name):
    if name == "code" and not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    before = Path(name, "metrics.jsonl").read_text()
    assert with_code.train(name, 1).report.exists() and Path(name, "metrics.jsonl").read_text() == before
    assert list(with_code.train(name, 2).curve("loss")) == [1, 2]
    assert folder.read_record(Path(name))["arguments"]["chat"] is False


@pytest.mark.integration
def test_such_a_run_evaluates_once_its_code_is_named_and_refuses_an_edit(coded):
    results = jaxpo.evaluate("file", data="held.jsonl", reward="mine.py:high", mesh="data=1")
    assert results["reward"] == pytest.approx(jaxpo.Run(Path("file")).curve("eval/reward")[1])
    Path("mine.py").write_text(with_code.CODE.replace("127", "128"))
    with pytest.raises(jaxpo.InputError, match="the source of high has changed"):
        with_code.train("file", 2)


@pytest.mark.integration
def test_such_a_sweep_keeps_its_runs_until_their_code_is_edited(coded, capsys):
    assert jaxpo.sweep(with_code.SWEEP, out="sweep").arms["mean"].grape == 0.25
    assert "Every run has already finished" in capsys.readouterr().err
    Path("mine.py").write_text(with_code.CODE.replace("0.25", "0.75"))
    assert jaxpo.sweep(with_code.SWEEP, out="sweep").arms["mean"].grape == 0.75
    assert "1 run to go" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stored_as", "value"),
    [
        ("jaxpo.training.method:State", jaxpo.State(jaxpo.Learner({}, {}), {"score": 1})),
        ("jaxpo.methods.rail.slot:Branching", jaxpo.methods.Branching(anchors=3)),
    ],
)
def test_a_class_that_was_stored_by_its_file_is_found_after_the_file_has_moved(stored_as, value):
    structure, _ = codec.encode(value)
    assert codec.decode(structure | {"class": stored_as}, None) == value
