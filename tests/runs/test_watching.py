"""Callbacks, the best checkpoint, the log of samples, `jaxpo sample`, and a comparison of any runs."""

import io
import json

import numpy as np
import pytest

import jaxpo
from jaxpo import cli
from jaxpo.runs import samples
from tests import helpers


@pytest.mark.integration
def test_a_callback_sees_every_step_and_a_stopped_run_resumes(rows_file, held_file, tmp_path):
    seen, options = {}, {"eval_data": held_file, "eval_every": 2, "steps": 4}

    def watch(step, metrics):
        seen[step] = metrics
        return step == 2 or 7  # only True stops

    run = helpers.train("sft", rows_file, tmp_path / "run", callback=watch, **options)
    assert list(seen) == [1, 2] and run.kept_steps == [2] and run.report.exists()
    assert (seen[2]["loss"], seen[2]["eval/loss"]) == (run.curve("loss")[2], run.curve("eval/loss")[2])
    with pytest.raises(jaxpo.InputError, match="callback lambda failed: KeyError"):
        helpers.train("sft", rows_file, tmp_path / "run", callback=lambda step, metrics: metrics["lose"], **options)
    assert run.kept_steps == [2, 3]
    resumed = helpers.train("sft", rows_file, tmp_path / "run", **options)
    helpers.assert_same_run(resumed, helpers.train("sft", rows_file, tmp_path / "whole", **options))


def rate(step):
    return 3e-3 if step < 3 else 0.3


@pytest.mark.integration
def test_the_best_step_outlasts_a_resume_and_any_kept_step_loads(rows_file, held_file, tmp_path):
    options = {"eval_data": held_file, "eval_every": 1, "best_by": "loss", "lr": rate, "save_every": 1}
    helpers.train("sft", rows_file, tmp_path / "run", steps=3, **options)
    run = helpers.train("sft", rows_file, tmp_path / "run", steps=6, **options)
    curve = run.curve("eval/loss")
    assert min(curve, key=curve.get) == 2 and run.kept_steps == [2, 5, 6] and run.at("best") == f"{run.path}@2"
    for name, step in ((f"{run.path}@best", 2), (run.at(5), 5), (run, 6)):
        assert jaxpo.evaluate(name)["loss"] == pytest.approx(curve[step], rel=1e-5)
    exported = jaxpo.export(run.at("best"), out=tmp_path / "best")
    found = jaxpo.evaluate(model=exported, data=held_file, dtype="float32")
    assert found["loss"] == pytest.approx(curve[2], rel=1e-5)
    assert "Step 2 is the best" in run.report.read_text()
    with pytest.raises(jaxpo.InputError, match=r"no checkpoint of step 3. It has kept steps 2, 5, 6"):
        jaxpo.export(f"{run.path}@3", out=tmp_path / "gone")
    with pytest.raises(jaxpo.InputError, match=r"no such metric. Did you mean"):
        helpers.train("sft", rows_file, tmp_path / "other", **options | {"best_by": "los"})


@pytest.mark.parametrize("seed", range(5))
def test_the_samples_hold_the_highest_and_the_lowest_reward_of_the_step(seed):
    rng = np.random.default_rng(seed)
    rewards = [None if rng.random() < 0.1 else float(rng.normal()) for _ in range(48)]
    episodes = [helpers.episode(n // 8, [0], [n], scored=True, reward=reward) for n, reward in enumerate(rewards)]
    chosen = samples.spread(episodes, step=seed)
    known, kept = ([own.reward for own in some if own.reward is not None] for some in (episodes, chosen))
    assert (min(kept), max(kept)) == (min(known), max(known))
    assert len({own.group for own in chosen}) == 3 and len(chosen) <= 15


@pytest.mark.integration
def test_samples_carry_their_row_answer_advantage_and_tokens(rows_file, tmp_path, capsys, monkeypatch):
    run = helpers.train("grpo", rows_file, tmp_path / "run", steps=1)
    (line,), lines = run.metrics, run.samples
    assert line["reward_std"] == pytest.approx(np.std([own["reward"] for own in lines], ddof=1))
    for own in lines:
        row = helpers.ROWS[int(own["row"].removeprefix("rows.jsonl, line ")) - 1]
        group = [other["reward"] for other in lines if other["group"] == own["group"]]
        assert (own["prompt"], own["answer"]) == (row["prompt"], row["answer"])
        assert own["advantage"] == pytest.approx(
            (own["reward"] - np.mean(group)) / (np.std(group, ddof=1) + 1e-4), abs=1e-3
        )
    detailed = [own for own in lines if "token_logp" in own]
    assert [len(own["token_texts"]) for own in detailed] == [len(own["token_logp"]) for own in detailed] == [8, 8]
    assert f"log-probability {detailed[0]['token_logp'][0]}" in run.report.read_text()

    monkeypatch.setattr("sys.stdin", io.StringIO("1+2=\n\n30+4=\n"))
    assert cli.main(["sample", str(run.path), "--temperature", "0", "--mesh", "data=1"]) == 0
    jaxpo.evaluate(run, data=helpers.ROWS[:2], out=tmp_path / "greedy.jsonl", mesh="data=1")
    greedy = [json.loads(own)["completion"] for own in (tmp_path / "greedy.jsonl").read_text().splitlines()]
    assert capsys.readouterr().out == "".join(f"{text}\n" for text in greedy)


@pytest.mark.integration
@pytest.mark.draws
def test_any_runs_are_compared_with_their_seeds_together(rows_file, held_file, tmp_path, capsys):
    runs = {
        (lr, seed): helpers.train(
            "sft", rows_file, tmp_path / f"{lr}-{seed}", lr=lr, seed=seed, steps=2, eval_data=held_file
        )
        for lr, seed in ((1e-3, 0), (1e-3, 1), (1e-4, 0), (1e-4, 1), (1e-5, 1))
    }
    assert cli.main(["report", *(str(run.path) for run in runs.values()), "--out", str(tmp_path / "both")]) == 0
    arms, final = jaxpo.Results(tmp_path / "both").arms, {key: run.curve("eval/loss")[2] for key, run in runs.items()}
    assert list(arms.index) == ["lr=0.001", "lr=0.0001", "lr=1e-05"] and list(arms.seeds) == [2, 2, 1]
    assert arms.difference["lr=0.0001"] == pytest.approx(np.mean([final[1e-4, s] - final[1e-3, s] for s in (0, 1)]))
    assert (tmp_path / "both/plots/pdf/eval-loss-by-steps-1.pdf").read_bytes().startswith(b"%PDF")
    assert (tmp_path / "both/arms/lr=0.001/seed1").resolve() == runs[1e-3, 1].path
    assert cli.main(["report", *(str(run.path) for run in runs.values())]) == 2
    assert "--out" in capsys.readouterr().err
    other = helpers.train("sft", rows_file, tmp_path / "other", lr=1e-4, steps=2, eval_data=held_file, eval_size=2)
    labels = jaxpo.report(runs[1e-3, 0], other, out=tmp_path / "two").arms.index
    assert "eval_size=2" in labels[1] and "lr=0.0001" in labels[1]  # also what only one of them sets
