"""The maths sets, their reward, and UltraFeedback."""

import json

import pytest

import jaxpo
from jaxpo.benchmarks.maths import boxed
from jaxpo.data.sources import read_source
from tests import helpers
from tests.benchmarks.fixtures import maths, ultrafeedback

SUITE = "small=benchmark:aime25:samples=4 + large=benchmark:math500"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPO_DATA", str(tmp_path))
    maths.write_fixture(tmp_path)
    return tmp_path


def rows_of(source):
    return [task.row for task in read_source(f"benchmark:{source}", "test")]


def score(completion, row):
    return boxed(completion, row["answer"], row.get("tolerance"))


@pytest.mark.parametrize(
    "name",
    [
        "math@train",
        "math",
        "math500",
        "aime24",
        "aime25",
        "amc23",
        "minerva",
        "olympiadbench",
        "gsm8k",
        "dapo_math@train",
    ],
)
def test_each_set_asks_its_problem_and_knows_its_answer(folder, name):
    row = rows_of(name)[0]
    assert row["prompt"].startswith("What is $") and "reminder" not in row["prompt"]
    right = sum(map(int, row["prompt"].split("$")[1].split("+")))
    assert [score(rf"So \boxed{{{value}}}.", row) for value in (right, right + 1)] == [1, 0]
    assert score(row["completion"], row) == 1


@pytest.mark.parametrize("name", ["math", "gsm8k", "dapo_math"])
def test_validation_is_carved_out_of_the_training_file(folder, name):
    train, validation = ([row["prompt"] for row in rows_of(f"{name}@{split}")] for split in ("train", "validation"))
    assert len(train + validation) == len({*train, *validation}) == 80 and 0 < len(validation) < 12


def test_a_solutions_last_box_is_its_answer(folder):
    solutions = [r"First \boxed{1}, then \boxed{\frac{1}{2}}.", r"It is $\boxed 9$.", r"None: $\boxed{}$."]
    helpers.write_rows(folder / "math/test.jsonl", [{"problem": "?", "solution": text} for text in solutions])
    assert [row["answer"] for row in rows_of("math")] == [r"\frac{1}{2}", "9"]
    helpers.write_rows(folder / "math/test.jsonl", [{"input": "?"}])
    with pytest.raises(jaxpo.InputError, match="row 1: it needs a problem"):
        rows_of("math")


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        (r"\boxed{0.5}", r"\dfrac{1}{2}", 1),
        (r"\boxed{4.5 \times 10^{33}}", "4.5e33", 1),
        (r"\boxed{4.6 \times 10^{33}}", "4.5e33", 0),
        (r"\boxed{2.0 \cdot 10^{-9}}", "2e-9", 1),
        (r"\boxed{3 \times 10^{-9}}", "2e-9", 0),
        (r"\boxed{84, 69}", "69,84", 1),
        (r"\boxed{69}", "69,84", 0),
        (r"\boxed{(5, 6)}", "(6,5)", 0),
        (r"\boxed{1} or rather \boxed{2}", "2", 1),
        (r"\boxed{2} or rather \boxed{1}", "2", 0),
        (r"<think>\boxed{2}</think> I give up.", "2", 0),
        ("The answer is 2.", "2", 0),
        (r"\boxed{\text{4:30 p.m.}}", r"\text{4:30 p.m.}", 1),
        (r"\boxed{4}", r"\text{4:30 p.m.}", 0),
    ],
)
def test_the_last_box_decides(completion, answer, expected):
    assert boxed(completion, answer) == expected


def test_a_rows_tolerance_applies():
    assert [boxed(rf"\boxed{{{value}}}", "4.2", 0.1) for value in (4.3, 4.31)] == [1, 0]


@pytest.mark.integration
def test_on_olympiadbench_the_references_score_full_marks_and_other_answers_do_not(monkeypatch):
    path = helpers.public_data("olympiadbench/test.jsonl")
    monkeypatch.setenv("JAXPO_DATA", str(path.parent.parent))
    rows, published = rows_of("olympiadbench"), [json.loads(line) for line in path.read_text().splitlines()]
    assert len(rows) == 675
    assert all(score(rf"\boxed{{{own['final_answer'][0]}}}", row) for own, row in zip(published, rows, strict=True))
    assert not any(score(text, row) for text in ("", r"\boxed{}") for row in rows)
    assert not any(score(r"\boxed{-98765}", row) for row in rows[::10])


@pytest.mark.integration
def test_gsm8ks_own_solutions_score_full_marks(gsm8k, monkeypatch):
    monkeypatch.setenv("JAXPO_DATA", str(gsm8k.parent))
    splits = [rows_of(f"gsm8k@{split}") for split in ("train", "validation", "test")]
    assert len(splits[0]) + len(splits[1]) == 7473 and len(splits[2]) == 1319
    assert all(score(row["completion"], row) and "<<" not in row["completion"] for rows in splits for row in rows)


def starts_high(completion_ids):
    return float(completion_ids[0] > 127)


@pytest.mark.parametrize(
    ("method", "options", "problem"),
    [("grpo", {"reward": starts_high}, "4 greedy samples are all the same"), ("sft", {}, "draws no samples")],
)
def test_test_rows_that_cannot_be_sampled_are_refused_before_training(folder, method, options, problem):
    with pytest.raises(jaxpo.InputError, match=problem):
        helpers.train(method, "benchmark:math", folder / "run", test_data=SUITE, eval_data="none", steps=2, **options)
    assert not (folder / "run" / "metrics.jsonl").exists()


@pytest.mark.integration
def test_a_run_and_eval_report_each_set_by_its_own_samples_and_their_mean(folder):
    options = {"reward": starts_high, "test_data": SUITE, "eval_data": "none", "steps": 0}
    run = helpers.train("grpo", "benchmark:math", folder / "run", eval_temperature=1.0, **options)
    logged = {name.removeprefix("test/"): value for name, value in run.metrics[-1].items()}
    assert logged["reward"] == pytest.approx((logged["small/reward"] + logged["large/reward"]) / 2)
    assert logged["small/pass@4"] >= logged["small/reward"] > 0 and "large/pass@4" not in logged

    sizes = {"model": "tiny", "mesh": "data=1", "dtype": "float32", "max_new_tokens": 8}
    found = jaxpo.evaluate(data=SUITE, reward=starts_high, out=folder / "out.jsonl", **sizes)
    lines = [json.loads(line) for line in (folder / "out-small.jsonl").read_text().splitlines()]
    groups = [[line["reward"] for line in lines[start : start + 4]] for start in (0, 4, 8)]
    assert len(lines) == 12 and len((folder / "out-large.jsonl").read_text().splitlines()) == 3
    for metrics in (found, logged):  # every evaluation draws the same samples
        assert metrics["small/reward"] == pytest.approx(sum(map(sum, groups)) / 12)
        assert metrics["small/pass@4"] == pytest.approx(sum(map(any, groups)) / 3)


def test_ultrafeedback_leaves_out_pairs_that_teach_nothing(folder):
    ultrafeedback.write_fixture(folder)
    rows = rows_of("ultrafeedback")
    assert [row["chosen"][0]["content"] for row in rows] == ["200", "202", "204", "206"]
    assert rows[0]["prompt"] == [{"role": "user", "content": "Double 100."}]
