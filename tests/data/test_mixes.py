"""Rows from Python, weighted mixes of sources, and held-out sets by name."""

import collections
import json

import numpy as np
import pandas as pd
import pytest

import jaxpo
from jaxpo.rewards.scoring import resolve_rewards, score
from tests import helpers

WORDS = [{"prompt": f"say {word}", "completion": word} for word in ("a", "bb", "ccc")]


def rows_of(data, **options):
    return helpers.setup(jaxpo.methods.sft(), data, **options).setup.rows["train"]


def test_a_list_a_data_frame_and_a_data_set_are_the_file(rows_file):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_list(helpers.ROWS)
    for data in (helpers.ROWS, iter(helpers.ROWS), pd.DataFrame(helpers.ROWS), table, table.with_format("numpy")):
        assert rows_of(data).fingerprint == rows_of(rows_file).fingerprint


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "has no rows"),
        (["a prompt"], "the given rows, row 1: a row must be"),
        (pd.DataFrame([*helpers.ROWS, {"prompt": "a"}]), "the given rows, row 6"),
        ({"prompt": ["a"], "completion": ["b"]}, "list of dicts"),
        ({"two words": WORDS}, "cannot name a source"),
        ("a=sums + sort", "needs a name"),
        ("a=sums + a=sort", "one name"),
        ("0*a=sums + b=sort", "above 0"),
    ],
)
def test_bad_data_is_refused(data, message):
    with pytest.raises(jaxpo.InputError, match=message):
        rows_of(data)


@pytest.mark.parametrize("seed", range(3))
def test_every_stretch_keeps_to_the_weights_and_each_source_to_its_epochs(seed, rows_file):
    weights = np.random.default_rng(seed).uniform(0.1, 5, 3).round(2).tolist()
    data = {"sums": (weights[0], rows_file), "words": (weights[1], WORDS), "held": (weights[2], helpers.HELD)}
    ctx = helpers.setup(jaxpo.methods.sft(), data, batch_size=7, seed=seed)
    tasks = [task for step in range(1, 41) for task in ctx.at(step).tasks]
    assert [task.id for task in tasks] == list(range(280))
    for name, weight, size in zip(data, weights, (5, 3, 5), strict=True):
        is_own = np.array([task.row["source_name"] == name for task in tasks])
        assert np.abs(is_own.cumsum() - np.arange(1, 281) * weight / sum(weights)).max() < 1.5
        counts = collections.Counter(task.row["prompt"] for task in tasks if task.row["source_name"] == name)
        assert len(counts) == min(size, is_own.sum()) and np.ptp(list(counts.values())) <= 1


def test_without_weights_rows_are_pooled_and_weights_are_part_of_the_data(rows_file):
    ctx = helpers.setup(jaxpo.methods.sft(), {"a": rows_file, "b": WORDS}, batch_size=8)
    assert len({task.row["prompt"] for task in ctx.at(1).tasks}) == 8
    digests = [
        rows_of({"a": (weight, rows_file), "b": (other, WORDS)}).fingerprint
        for weight, other in ((1, 1), (2, 2), (2, 1))
    ]
    assert digests[0] == digests[1] != digests[2]


def test_each_source_has_its_own_rewards():
    def lengths(completions, answer):
        return [len(own) for own in answer]

    rows = [{"prompt": "", "source_name": "b", "answer": "xyz"}, {"prompt": "", "source_name": "a"}]
    episodes = [
        jaxpo.Episode((1, n), jaxpo.Task(row, "", n), (jaxpo.Turn((0,), (0,), "e"),)) for n, row in enumerate(rows)
    ]
    scored = score(resolve_rewards({"a": [(2, helpers.vowels)], "b+c": lengths}), episodes, 1, 1)
    assert [(own.reward, own.rewards) for own in scored] == [(3, {"lengths": 3}), (2, {"vowels": 1})]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": "sums=final_number"}, "no --reward applies.*words=REWARD"),
        ({"reward": "sum=final_number,words=brevity"}, "names the source sum"),
        ({"reward": "final_number"}, "answer"),
        ({"reward": "brevity", "eval_data": "2*a=sums + b=sort"}, "take no weights"),
    ],
)
def test_rewards_and_sources_must_match(rows_file, tmp_path, no_loading, options, message):
    data = {"sums": rows_file, "words": [{"prompt": "say a"}]}
    with pytest.raises(jaxpo.InputError, match=message):
        helpers.train("grpo", data, tmp_path / "run", **options)


@pytest.mark.integration
def test_each_held_out_set_is_reported_as_if_alone_and_again_by_eval(rows_file, held_file, tmp_path):
    other = helpers.write_rows(tmp_path / "other.jsonl", [{"prompt": "spell a"}, {"prompt": "spell b"}, WORDS[0]])
    options = {
        "reward": {"sums+held": helpers.high_bytes, "words+other": helpers.vowels},
        "eval_temperature": 1.0,
        "steps": 2,
    }
    data = {"sums": (3, rows_file), "words": WORDS}
    run = helpers.train("grpo", data, tmp_path / "run", eval_data=f"held={held_file} + other={other}", **options)
    last = run.metrics[-1]
    assert last["eval/reward"] == pytest.approx((last["eval/held/reward"] + last["eval/other/reward"]) / 2)
    assert last["eval/reward_stderr"] == pytest.approx(
        np.hypot(last["eval/held/reward_stderr"], last["eval/other/reward_stderr"]) / 2
    )
    assert run.curve("source/sums/reward") and run.curve("source/words/reward")

    found = jaxpo.evaluate(run, temperature=1.0, out=tmp_path / "answers.jsonl")
    assert (found["rows"], found["other/rows"], found["other/trained_rows_left_out"]) == (7, 2, 1)
    assert (found["held/reward"], found["other/reward"]) == (last["eval/held/reward"], last["eval/other/reward"])
    assert json.loads((tmp_path / "answers-other.jsonl").read_text().splitlines()[0])["source_name"] == "other"
