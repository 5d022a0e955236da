"""Sources, environments and rewards by name, on a benchmark of the test's own."""

from typing import Literal

import pytest

import jaxpo
from jaxpo import benchmarks
from jaxpo.benchmarks import files
from jaxpo.commands import options
from jaxpo.data import sources
from jaxpo.errors import Unavailable
from tests import helpers
from tests.sweeps import specs


def quiz(split: Literal["train", "test"], *, before: str = "", after: str = ""):
    for row in jaxpo.data.read_rows(files.downloaded(f"quiz/{split}.jsonl", "Ask the quiz's makers.")):
        yield {**row, "prompt": before + row["prompt"] + after}


def hall():
    greeting = files.downloaded("quiz/greeting.txt", "Ask the host.").read_text()
    return jaxpo.Environment(lambda row: (0, greeting + row["prompt"]), lambda state, action: (0, jaxpo.Feedback()))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPO_DATA", str(tmp_path))
    monkeypatch.setitem(benchmarks.SETS, "quiz", quiz)
    monkeypatch.setitem(benchmarks.ENVIRONMENTS, "hall", hall)
    monkeypatch.setitem(options.BUILT_IN["env"], "hall", hall)
    (tmp_path / "quiz").mkdir()
    helpers.write_rows(tmp_path / "quiz/train.jsonl", helpers.ROWS)
    helpers.write_rows(tmp_path / "quiz/test.jsonl", helpers.HELD)
    (tmp_path / "quiz/greeting.txt").write_text("Hi. ")
    return tmp_path / "quiz"


def test_settings_and_splits_reach_the_set_also_in_a_mix(folder):
    tasks = sources.read_source("a=benchmark:quiz:before=Q,after=? + b=benchmark:quiz@test")
    assert [task.row["prompt"] for task in tasks[::5]] == ["Q1+2=?", "1&2="]
    assert tasks[5].place == "benchmark:quiz@test, row 1" and tasks[5].row["source_name"] == "b"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("benchmark:quizz", "no benchmark 'quizz'.*Did you mean 'quiz'"),
        ("benchmark:quiz@validation", "no split 'validation'. It has train, test"),
        ("benchmark:quiz:befor=1", "takes before, after, samples, not 'befor'"),
        ("benchmark:quiz:samples=0", "samples must be a positive whole number"),
        ("benchmark:quiz:before", "give before one value"),
    ],
)
def test_a_mistake_is_named(folder, source, message):
    with pytest.raises(jaxpo.InputError, match=message):
        sources.read_source(source)


def test_training_brings_the_held_out_splits_that_the_set_has(folder):
    splits = helpers.setup(jaxpo.methods.sft(), "benchmark:quiz").splits
    assert list(splits) == ["train", "test"] and splits["test"][0].row["prompt"] == "1&2="
    assert list(helpers.setup(jaxpo.methods.sft(), "benchmark:quiz@test").splits) == ["train"]


def planned(**args):
    results = jaxpo.sweep(specs.spec({"eval_data": None, "test_data": None, "reward": "brevity"} | args), dry_run=True)
    return list(results.runs["run"])


@pytest.mark.parametrize(
    ("file", "args"),
    [
        ("train.jsonl", {"data": "2*a=benchmark:quiz:before=Q,after=? + b=sums"}),
        ("test.jsonl", {"data": "benchmark:quiz"}),
        ("greeting.txt", {"data": "benchmark:quiz", "env": "hall"}),
    ],
)
def test_a_sweeps_runs_are_named_by_the_files_wherever_they_lie(folder, file, args, monkeypatch):
    before = planned(**args)
    (moved := folder.parent / "moved").mkdir()
    folder = folder.rename(moved / "quiz")
    monkeypatch.setenv("JAXPO_DATA", str(moved))
    assert planned(**args) == before
    (folder / file).write_text((folder / file).read_text().replace("66", "67").replace("Hi", "Ho"))
    assert not set(planned(**args)) & set(before)


def test_missing_data_stops_a_run_before_its_model_and_a_dry_run_only_warns(folder, no_loading, caplog):
    (folder / "test.jsonl").unlink()
    with pytest.raises(Unavailable, match=r"quiz/test.jsonl is missing. Ask the quiz's makers. .*JAXPO_DATA"):
        helpers.train("sft", "benchmark:quiz", folder / "run")
    assert planned(data="benchmark:quiz") and "Ask the quiz's makers." in caplog.text


@pytest.mark.integration
def test_a_resume_notices_a_changed_file(folder):
    helpers.train("sft", "benchmark:quiz", folder / "run", steps=1)
    helpers.write_rows(folder / "test.jsonl", helpers.HELD[1:])
    with pytest.raises(jaxpo.InputError, match="the content of --test-data has changed"):
        helpers.train("sft", "benchmark:quiz", folder / "run", steps=2)
