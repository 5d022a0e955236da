import itertools
import json
import sys

import numpy as np
import pytest

import jaxpo
from jaxpo.metrics.statistics import pass_at
from tests import helpers


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_equals_the_share_of_subsets_that_pass(k):
    rewards = np.random.default_rng(0).random((6, 5))
    shares = [np.mean([max(subset) >= 0.8 for subset in itertools.combinations(group, k)]) for group in rewards]
    expected = {f"pass@{k}": np.mean(shares), f"pass@{k}_stderr": np.std(shares, ddof=1) / 6**0.5}
    found = pass_at(k, (rewards >= 0.8).tolist())
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_a_run_is_evaluated_with_its_own_settings_from_any_folder(tmp_path, rows_file, held_file, monkeypatch):
    (tmp_path / "my.py").write_text("def low(completion_ids, *, below=0):\n    return completion_ids[0] / below\n")
    monkeypatch.chdir(tmp_path)
    options = {"eval_data": held_file.name, "steps": 1, "reward": "2*my.py:low,brevity", "reward.below": 99}
    run = helpers.train("grpo", "rows.jsonl", tmp_path / "run", **options)
    monkeypatch.chdir(run.path)
    results = jaxpo.evaluate(run, mesh="data=1")
    assert results["reward"] == run.curve("eval/reward")[1] and results["rows"] == 5


def test_a_reward_that_was_a_python_object_is_found_but_never_imported(tmp_path, rows_file, held_file, monkeypatch):
    run = helpers.train("grpo", rows_file, tmp_path / "run", eval_data=held_file, steps=1)
    assert jaxpo.evaluate(run, mesh="data=1")["reward"] == run.curve("eval/reward")[1]
    monkeypatch.delitem(sys.modules, "tests.helpers")
    with pytest.raises(jaxpo.InputError, match="not defined here"):
        jaxpo.evaluate(run)


@pytest.mark.parametrize("method", ["sft", "dpo", pytest.param("kto", marks=pytest.mark.slow)])
def test_a_watched_reward_is_what_eval_gives_and_changes_no_weight(
    tmp_path, rows_file, pairs_file, held_file, held_pairs, method
):
    data, held = (rows_file, held_file) if method == "sft" else (pairs_file, held_pairs)
    watched = {"reward": helpers.high_bytes, "max_new_tokens": 8}
    plain = helpers.train(method, data, tmp_path / "plain", steps=1, eval_data=held)
    run = helpers.train(method, data, tmp_path / "watched", steps=1, eval_data=held, **watched)
    assert helpers.distance(helpers.weights_of(plain), helpers.weights_of(run)) == 0
    alone = jaxpo.evaluate(model=run, data=held_file, mesh="data=1", **watched)
    assert run.curve("eval/reward")[1] == pytest.approx(alone["reward"]) and not plain.curve("eval/reward")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"reward": "exact_match"}, "Give --eval-data"), ({"max_new_tokens": 4}, "needs a --reward")],
)
def test_a_watched_reward_that_would_do_nothing_is_refused(tmp_path, rows_file, no_loading, options, message):
    with pytest.raises(jaxpo.InputError, match=message):
        helpers.train("sft", rows_file, tmp_path / "run", **options)


def test_asking_for_three_samples_gives_three(tmp_path, rows_file):
    options = {"model": "tiny", "data": rows_file, "mesh": "data=1", "reward": helpers.high_bytes, "max_new_tokens": 8}
    results = jaxpo.evaluate(samples=3, pass_threshold=0.6, out=tmp_path / "samples.jsonl", **options)
    lines = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    passed = np.array([line["reward"] >= 0.6 for line in lines]).reshape(5, 3)
    assert len({line["completion"] for line in lines}) == 15
    assert (results["pass@1"], results["pass@3"]) == pytest.approx((passed.mean(), passed.any(axis=1).mean()))
    assert 0 < results["pass@1"] < results["pass@3"]
    with pytest.raises(jaxpo.InputError, match="already exists"):
        jaxpo.evaluate(out=tmp_path / "samples.jsonl", **options)
