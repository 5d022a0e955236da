"""Measures of whole curves, intervals that cover the rows, pilots, and tables that are redrawn without their runs."""

import gzip
import json
import math
import shutil

import numpy as np
import pytest
from scipy import stats

import jaxpo
from jaxpo.cli import main
from jaxpo.runs import folder
from jaxpo.sweeps import statistics
from tests import helpers
from tests.sweeps.specs import spec

SEEDS = [0, 1, 2, 3, 4]
TWO = {"base": {}, "mine": {"kl": 0.1}}
CURVED = {"steps": 4, "eval_every": 1}
LUCK = np.random.default_rng(0).normal(size=(5, 2))


def sweep(table):
    return jaxpo.sweep(table, out="out", quiet=True)


def with_curves(table, curves, tokens=None):
    """Each arm's validation reward at steps 0, 1, 2 and 4."""
    results = sweep(table | {"metric": "reward"})
    for arm, run, seed in results.runs[["arm", "run", "seed"]].values:
        lines = [{"step": n, "step_seconds": 1, "sampled_tokens": (tokens or {}).get(arm, 30)} for n in (1, 2, 3, 4)]
        lines += [{"step": n, "eval/reward": y + seed / 100} for n, y in zip((0, 1, 2, 4), curves[arm], strict=True)]
        helpers.write_rows(results.path / run / folder.METRICS, lines)
    return sweep(table)


def test_the_area_tells_apart_arms_that_end_alike(simulator):
    curves = {"base": [0, 0.1, 0.2, 0.8], "mine": [0, 0.6, 0.8, 0.8]}
    results = with_curves(spec(CURVED, arms=TWO, seeds=SEEDS, metric="area(reward)"), curves)
    assert results.arms["mean"].tolist() == pytest.approx([1.2 / 4 + 0.02, 2.6 / 4 + 0.02])
    assert results.arms.verdict.mine == "better" and "mean height of the curve of validation reward" in str(results)


def test_the_area_of_a_training_metric_needs_no_evaluations(simulator):
    results = sweep(spec({"steps": 4}, arms=TWO, seeds=SEEDS, also=["area(train/tied)"]))
    lines = [{"step": n, "step_seconds": 1, "tied": tied} for n, tied in enumerate([1, 1, 0, 0], 1)]
    for run in results.runs.run:
        helpers.write_rows(results.path / run / folder.METRICS, lines)
    assert set(jaxpo.Results(results.path).runs["eval/area(train/tied)"]) == {2.5 / 4}


def test_fewer_tokens_to_a_threshold_are_better(simulator):
    curves = {"base": [0, 0.1, 0.2, 0.8], "mine": [0, 0.6, 0.8, 0.8]}
    table = spec(CURVED, arms=TWO, seeds=SEEDS, metric="tokens_to(reward >= 0.5)", also=["area(reward)"])
    results = with_curves(table, curves)
    assert results.arms["mean"].tolist() == [120, 30] and "0.670" in str(results)
    assert results.arms.verdict.mine != "worse"


def test_an_arm_that_stops_early_short_of_the_threshold_is_not_quicker(simulator):
    curves = {"base": [0, 0.1, 0.2, 0.8], "mine": [0, 0.1, 0.1, 0.1]}
    table = spec(CURVED, arms=TWO, seeds=SEEDS, metric="tokens_to(reward >= 0.5)")
    results = with_curves(table, curves, tokens={"mine": 10})
    assert results.arms["mean"].tolist() == [40, 40] and "mine (5 of 5)" in str(results)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"metric": "area(reward)"}, "give eval_every"),
        ({"also": ["tokens_to(reward >= 1)"]}, "give eval_every"),
        ({"metric": "area(train/reward)"}, "Give the metric as 'reward'"),
        ({"metric": "tokens_to(reward)"}, "cannot be read"),
        ({"metric": "area(rewrd)"}, "no metric 'rewrd'"),
        ({"metric": "area(solved)"}, "whether more solved is better"),
        ({"effect": 0}, "positive number"),
        ({"effect": 0.1, "arms": None}, "only one"),
    ],
)
def test_a_measure_that_cannot_be_taken_is_refused_before_any_run(simulator, keys, message):
    with pytest.raises(jaxpo.InputError, match=message):
        sweep(spec(**{"arms": TWO} | keys))
    assert not simulator.calls


@pytest.mark.parametrize("goal", ["max", "min"])
def test_a_null_says_what_it_rules_out_and_how_many_seeds_an_effect_needs(simulator, goal):
    simulator.result = lambda a, split: 0.5 + 0.05 * LUCK[a["seed"], 1] * (a["kl"] > 0)
    results = sweep(spec(arms=TWO, seeds=SEEDS, effect=0.01, goal=goal))
    row, needed = results.arms.loc["mine"], results.seeds_for(0.01)["mine"]
    gain = row.difference_high if goal == "max" else -row.difference_low
    assert needed == pytest.approx((2.8 * 0.05 * LUCK[:, 1].std(ddof=1) / 0.01) ** 2 + 2, abs=1.5)
    cells = [cell.strip() for cell in str(results).splitlines()[3].split("|")]
    assert cells[-4:-1] == [statistics.UNDETECTED, f"a gain over {math.ceil(gain * 1000) / 1000:.3f}", str(needed)]
    sweep(spec(arms=TWO, seeds=SEEDS, effect=0.02, goal=goal))
    assert not (results.path / "earlier").exists()


def with_rows(simulator):
    """On every seed, the arm gains 12 rows of 40 and loses 8."""
    rows = {"base": [0] * 12 + [1] * 8 + [0] * 20, "mine": [1] * 12 + [0] * 28}
    simulator.result = lambda a, split: 0.3 if a["kl"] else 0.2
    results = sweep(spec(arms=TWO, seeds=SEEDS))
    assert results.arms.verdict.mine != "worse" and "and by row" not in str(results)
    for arm, run in results.runs[["arm", "run"]].values:
        (results.path / run / folder.ROW_REWARDS).write_text(json.dumps({"test": {"": rows[arm]}}))
    return jaxpo.report(results.path), np.subtract(rows["mine"], rows["base"])


def test_seeds_that_all_agree_leave_the_rows_own_interval(simulator):
    results, differences = with_rows(simulator)
    assert results._analysis.compared["mine"].difference.row_variance == pytest.approx(stats.sem(differences) ** 2)
    assert results.arms.verdict.mine == statistics.UNDETECTED and "paired by seed and by row" in str(results)
    assert results.seeds_for(0.1) == {"mine": None}


@pytest.mark.draws
def test_the_tables_are_redrawn_from_one_file_that_names_no_folder(simulator, project, capsys):
    results, _ = with_rows(simulator)
    before = {name: (results.path / name).read_text() for name in ("table.md", "table.tex", "results.csv")}
    kept = shutil.copy(results.path / "results.json.gz", project)
    shutil.rmtree(results.path)
    assert project.name not in gzip.decompress((project / "results.json.gz").read_bytes()).decode()
    main(["report", kept, "--out", "again"])
    assert {name: (project / "again" / name).read_text() for name in before} == before
    assert "mine" in (project / "again" / "comparison.svg").read_text() and "mine" in capsys.readouterr().out
    with pytest.raises(jaxpo.InputError, match="is not a sweep's results"):
        jaxpo.Results("again/results.csv")


def test_a_run_keeps_each_held_out_rows_last_reward(tmp_path, rows_file, held_file):
    run = helpers.train("grpo", rows_file, tmp_path / "run", eval_data=held_file, **helpers.GRPO | {"steps": 1})
    last = [line["reward"] for line in run.samples if (line["split"], line["step"]) == ("eval", 1)]
    assert json.loads((run.path / folder.ROW_REWARDS).read_text()) == {"eval": {"": pytest.approx(last)}}
