"""What a sweep's report concludes from runs with known results, and that text in it stays text."""

import base64
import csv
import html
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxpo
from jaxpo.cli import main
from jaxpo.sweeps.curves import band
from tests.sweeps.specs import spec

SEEDS = [0, 1, 2, 3, 4]
TWO = {"base": {}, "mine": {"kl": 0.1}}
LUCK = np.random.default_rng(0).normal(size=(5, 2))
HOSTILE = ["=cmd|' /C calc'!A0", "<script>alert(1)</script>", r"[_50% of $x$ & {#} \input{a} ~^", '*λ* Δ≥ | `b`, "c"']


def sweep(table):
    return jaxpo.sweep(table, out="out", quiet=True)


def test_pairing_finds_a_gain_that_the_seeds_own_spread_would_hide(simulator):
    simulator.result = lambda a, split: LUCK[a["seed"], 0] + (0.1 + 0.01 * LUCK[a["seed"], 1]) * (a["kl"] > 0)
    results = sweep(spec(arms=TWO, seeds=SEEDS))
    base, mine = LUCK[:, 0], LUCK[:, 0] + 0.1 + 0.01 * LUCK[:, 1]
    row = results.arms.loc["mine"]
    assert (row.difference_low, row.difference_high) == pytest.approx(stats.ttest_rel(mine, base).confidence_interval())
    assert (row.low, row.high) == pytest.approx(stats.ttest_1samp(mine, 0).confidence_interval())
    assert stats.ttest_ind(mine, base).pvalue > 0.5 and results.arms.verdict.tolist() == ["baseline", "better"]
    cell = f"{row.difference:+.3f} ± {row.difference_high - row.difference:.3f}"
    assert all(
        cell in text for text in (str(results), (results.path / "table.md").read_text(), results.report.read_text())
    )
    assert cell.replace("±", r"$\pm$") in (results.path / "table.tex").read_text()
    assert sweep(spec(arms=TWO, seeds=SEEDS, goal="min")).arms.verdict.mine == "worse"


def test_settings_are_chosen_on_validation_and_reported_on_test(simulator):
    table = {("eval", 1): 0.2, ("eval", 2): 0.6, ("eval", 3): 0.4, ("test", 1): 0.987, ("test", 2): 0.3}
    simulator.result = lambda a, split: table.get((split, a["lr"]), 0.0)
    results = sweep(spec(grid={"lr": [1, 2, 3]}))
    assert results.arms.loc["grpo", ["chosen", "mean"]].tolist() == ["lr=2", 0.3]
    assert results.runs.query("reported").lr.tolist() == [2, 2] and "0.987" not in results.report.read_text()


def test_a_setting_that_fails_on_a_seed_does_not_win_on_its_other_one(simulator):
    simulator.result = lambda a, split: 0.1 if a["lr"] == 1 else 1 / a["seed"]
    assert sweep(spec(grid={"lr": [1, 2]})).arms.chosen.grpo == "lr=1"


def test_a_result_that_is_not_finite_gives_no_verdict(simulator):
    simulator.result = lambda a, split: None if (a["kl"], a["seed"], split) == (0.1, 1, "test") else 0.5 + a["kl"]
    results = sweep(spec(arms=TWO, seeds=SEEDS))
    assert results.arms.verdict.mine == "incomplete" and "1 finished run had no finite test/reward" in str(results)


@pytest.mark.parametrize("change", [{"rubric": "other.toml"}, {"judge": "my.py:high"}, {"weighting": "uniform"}])
def test_arms_that_are_scored_on_unlike_scales_get_no_verdict(project, change):
    (project / "my.py").write_text("def high():\n    return 1, 1\ndef low():\n    return 0.5, 1\n")
    for name in ("rubric", "other"):
        (project / f"{name}.toml").write_text(f'[[item]]\nname = "{name}"\ncriterion = "Good?"\n')
    args = {"reward": None, "rubric": "rubric.toml", "judge": "my.py:low", "steps": 0, "eval_data": None}
    verdicts = []
    for shared in ({}, {"reward": "brevity"}):
        results = sweep(spec(args | shared, method="grape", seeds=[0], arms={"a": {}, "b": change}))
        verdicts.append(results.arms.verdict.b)
    assert verdicts == ["other measure", "too few seeds"]


def test_arms_whose_evaluation_is_truncated_differently_get_no_verdict(project):
    verdicts = []
    for temperature in (1.0, 0.0):
        table = spec({"steps": 0, "eval_temperature": temperature}, seeds=[0], arms={"a": {}, "b": {"top_k": 2}})
        results = sweep(table)
        verdicts.append(results.arms.verdict.b)
    assert verdicts == ["other sampling", "too few seeds"]


def test_arms_whose_clip_cannot_bind_are_announced_and_called_identical(caplog):
    results = sweep(spec(arms={"a": {}, "b": {"loss.clip_low": 0.0001}}))
    assert results.arms.verdict.b == "identical" and "clip_low of the loss grpo can have no effect" in caplog.text
    assert caplog.text.count("can have no effect") == 1  # not once for each run
    caplog.clear()
    for table in (spec({"loss.clip_low": 0.1, "epochs": 2}), spec({"loss.clip_low": 0.1}, method="pipo"), spec()):
        jaxpo.sweep(table, dry_run=True, quiet=True)
    assert "no effect" not in caplog.text


def test_a_rate_of_0_on_every_seed_has_an_interval(simulator):
    simulator.result = lambda a, split: 0.0
    results = sweep(spec(arms=TWO))
    assert "0.000 (0.000 to 0.004)" in str(results)
    # One that was measured on only 132 of the rows is as uncertain as those make it.
    high = stats.binomtest(0, 132).proportion_ci(method="wilson").high
    for file in results.path.glob("runs/*/metrics.jsonl"):
        *earlier, last = file.read_text().splitlines()
        last = json.dumps(json.loads(last) | {"test/reward_low": 0.0, "test/reward_high": high})
        file.write_text("\n".join([*earlier, last, ""]))
    assert "0.000 (0.000 to 0.028)" in str(jaxpo.report(results.path))


@pytest.mark.parametrize(("seed", "is_said"), [(0, True), ("each", False)])
def test_a_verdict_says_when_it_is_for_one_warm_start(simulator, seed, is_said):
    results = sweep(spec(arms=TWO, warm_start={"steps": 1, "seed": seed}))
    assert ("Verdict for this warm start" in str(results)) == is_said == results.arms.shared_start.all()


def test_another_sweep_in_the_same_folder_keeps_the_first_ones_results(simulator):
    first = sweep(spec(arms=TWO))
    table = (first.path / "table.md").read_text()
    sweep(spec({"lr": 0.5}))
    assert (first.path / "earlier/1/table.md").read_text() == table
    assert str(jaxpo.Results(first.path / "earlier/1")) == str(first)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (spec({"test_data": None}, grid={"lr": [1, 2]}), "the rows that chose the settings also report them"),
        (spec({"test_data": None, "eval_data": None}), "this is reward in training"),
        (spec({"eval_data": None}, grid={"lr": [1, 2]}), "Settings were chosen on training"),
        (spec(grid={"lr": [1, 2, 3]}), "The chosen lr, 3, is the highest tried"),
        (spec(arms={"a": {}, "b": {"grid": {"lr": [1, 2]}}}), "More settings were tried than for the baseline: b"),
        (spec(arms={"a": {}, "b": {"test_data": "held.jsonl"}}), "other rows than the baseline: b"),
        (spec(arms={"a": {}, "b": {"reward": "brevity"}}), "another scale than the baseline"),
        (spec(arms=TWO, seeds=[0]), "too few seeds"),
        (spec({"reward": None}, grid={"reward": ["brevity", "2*brevity"]}), "Tuning reward changes what reward means"),
        (spec({"chat": True}, grid={"system": ["a\nb", "c"]}, compare=["system"]), r"| grpo (system=a\nb) |"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_the_table_says_what_should_make_a_reader_doubt_it(simulator, table, expected):
    simulator.result = lambda a, split: a["lr"]
    assert expected in str(sweep(table))


def test_a_metric_that_no_run_logged_loses_nothing(simulator):
    with pytest.raises(jaxpo.InputError, match=r"grpo has no finite tokenz\. Did you mean 'tokens'"):
        sweep(spec(metric="tokenz", goal="min"))
    assert len(pd.read_csv("out/results.csv")) == 2
    assert sweep(spec(metric="tokens", goal="min")).arms["mean"].grpo == 10 and len(simulator.calls) == 2


def test_an_arm_that_cannot_be_tuned_is_an_error_not_a_gap(simulator):
    simulator.result = lambda a, split: None if a["kl"] and split == "eval" else 0.5
    with pytest.raises(jaxpo.InputError, match="mine has no finite eval/reward"):
        sweep(spec(arms=TWO, grid={"lr": [1, 2]}, tuning_seeds=[9]))


def test_results_load_as_tables(simulator):
    simulator.result = lambda a, split: a["lr"] + a["seed"]
    results = sweep(spec({"steps": 20}, grid={"lr": [1, 2], "loss": ["grpo", "my.py:plain"]}))
    stored = pd.read_csv(results.path / "results.csv")
    pd.testing.assert_frame_equal(stored.drop(columns="error"), results.runs.drop(columns="error"), check_dtype=False)
    last = stored.iloc[-1]
    assert last[["arm", "lr", "loss", "seed", "test/reward"]].tolist() == ["grpo", 2, "my.py:plain", 1, 3]
    assert last[["train/reward", "sampled_tokens", "seconds"]].tolist() == pytest.approx([3 * 19.5 / 20, 600, 40])
    curve = results.curves.query("lr == 2 and seed == 1 and loss == 'grpo'").set_index("step")
    assert curve["train/reward"][10] == 1.5 and curve["eval/reward"].dropna().to_dict() == {0: 0.1, 20: 3}


def test_a_band_counts_set_up_and_passes_over_the_run_that_compiled():
    runs = [
        {"eval/x": {0: 0, 2: final}, "step_seconds": {1: first, 2: 1}, "set_up_seconds": {0: 5}}
        | {"sampled_tokens": {0: 100, 1: 10 * final, 2: 10}}
        for first, final in [(60, 1), (1, 2), (1, 3)]
    ]
    found = band(runs, "eval/x")
    assert found.costs["seconds"].tolist() == [5, 7] and found.costs["sampled tokens"].tolist() == [100, 130]
    assert found.mean.tolist() == [0, 2] and found.margin[1] == pytest.approx(stats.t.ppf(0.975, 2) / np.sqrt(3))


def test_a_band_ends_at_each_seeds_own_last_step():
    runs = [
        {"eval/x": {0: 0, end: end}, "sampled_tokens": dict.fromkeys(range(1, end + 1), 12 / end)} for end in (3, 4)
    ]
    found = band(runs, "eval/x")
    assert found.mean.tolist() == found.costs["steps"].tolist() == [0, 3.5]
    assert found.costs["sampled tokens"].tolist() == [0, 12]


def test_an_arm_that_leaves_its_budget_unspent_is_named(simulator):
    arms = {"spent": {"max_sampled_tokens": 60}, "short": {"max_sampled_tokens": 61}}
    assert "before max_sampled_tokens: short." in str(sweep(spec({"steps": 2}, arms=arms)))


@pytest.fixture
def hostile(simulator):
    simulator.completion = "</pre><img src=x onerror=alert(2)>"
    simulator.result = lambda a, split: a["lr"] * LUCK[a["seed"], 0] - a["kl"]
    arms = {name: {"kl": number} for number, name in enumerate(HOSTILE)}
    return spec(arms=arms, grid={"lr": [1, 2]})


@pytest.mark.draws
def test_names_and_completions_stay_text_and_the_page_stands_alone(hostile, simulator, with_plots):
    results = sweep(hostile)
    page = results.report.read_text()
    assert "<script" not in page and "<img src=x" not in page
    assert all(text in html.unescape(page) for text in (*HOSTILE, simulator.completion))
    sources = re.findall(r'src="([^"]*)"', page)
    assert len(sources) == 3 and not re.search(r"https?:|<link", page)
    for source in sources:
        image = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        assert set(HOSTILE) <= {element.text for element in image.iter() if element.tag.endswith("text")}
    assert {"steps", "sampled tokens", "seconds"} <= set(
        re.findall(">([a-z ]+)<", (results.path / "plots/curves-1.svg").read_text())
    )

    with (results.path / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(dict.fromkeys(row["arm"] for row in rows)) == [f"'{HOSTILE[0]}", *HOSTILE[1:]]
    assert float(rows[-1]["test/reward"]) < 0

    from markdown_it import MarkdownIt

    rendered = MarkdownIt().enable("table").render((results.path / "table.md").read_text())
    assert [html.unescape(cell) for cell in re.findall(r"<tr>\n<td>([^<]*)</td>", rendered)] == HOSTILE
    latex = (results.path / "table.tex").read_text()
    assert r"{[}\_50\% of \$x\$ \& \{\#\} \textbackslash{}input\{a\} \textasciitilde{}\textasciicircum{} &" in latex


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_latex_table_compiles(hostile, project):
    sweep(hostile)
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{out/table}\end{document}"
    (project / "paper.tex").write_text(document)
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"], capture_output=True, input=b""
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("table", "plots"),
    [
        (spec(seeds=[0]), ["comparison", "curves-1"]),
        (
            spec(
                seeds=[0], random={"points": 3, "lr": {"log_uniform": [1e-5, 1]}, "loss": {"choice": ["grpo", "gspo"]}}
            ),
            ["comparison", "curves-1", "sensitivity"],
        ),
        pytest.param(
            spec(grid={"kl": list(range(10))}, compare=["kl"]),
            ["comparison", "curves-1", "curves-2", "sensitivity"],
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.draws
def test_plots_are_drawn_for_any_shape_of_sweep(table, plots, with_plots):
    assert sorted(path.stem for path in (sweep(table).path / "plots").glob("*.svg")) == plots


def test_a_report_is_made_from_the_folder_alone_wherever_it_is(simulator, project, capsys):
    table = str(sweep(spec(arms=TWO)))
    for name in ("my.py", "rows.jsonl", "out/results.csv", "out/report.html"):
        (project / name).unlink()
    (project / "out").rename("moved")
    assert main(["report", "moved"]) == 0 and table in capsys.readouterr().out
    assert (project / "moved/results.csv").exists() and (project / "moved/report.html").exists()

    record = json.loads((project / "moved/sweep.json").read_text())
    (project / "moved/sweep.json").write_text(json.dumps(record | {"format_version": record["format_version"] + 1}))
    assert main(["report", "moved"]) == 2 and "Upgrade jaxpo" in capsys.readouterr().err


def test_further_metrics_get_a_table_of_their_own_and_a_misspelt_one_is_named(simulator):
    simulator.result = lambda a, split: LUCK[a["seed"], 0] + 10 * (split == "test")
    results = sweep(spec(arms=TWO, seeds=SEEDS, also=["reward", "reward/styl"]))
    low, high = stats.ttest_1samp(LUCK[:, 0] + 10, 0).confidence_interval()
    assert f"| mine | {(low + high) / 2:.3f} ± {(high - low) / 2:.3f} |" in str(results).partition("| Arm  | reward")[2]
    assert "No run has the metric reward/styl" in str(results) and "Further metrics" in results.report.read_text()
    assert (results.path / "table.tex").read_text().count(r"\begin{table}") == 2
