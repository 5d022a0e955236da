"""A held-out figure covers every row, none that is trained on, and has an interval even at 0."""

import json
import math

import pytest
from scipy import stats

import jaxpo
from jaxpo import Feedback
from jaxpo.metrics.episodes import summarise_held_out
from jaxpo.metrics.statistics import mean_and_error
from tests import helpers

QUICK = {"mesh": "data=1", "dtype": "float32", "max_new_tokens": 8}


@pytest.mark.parametrize(("right", "rows"), [(0, 64), (64, 64), (3, 10), (1, 200)])
def test_a_rate_has_wilsons_interval(right, rows):
    found, expected = mean_and_error("a", [n < right for n in range(rows)]), stats.binomtest(right, rows)
    assert (found["a_low"], found["a_high"]) == pytest.approx(tuple(expected.proportion_ci(method="wilson")), abs=1e-6)
    assert found["a_stderr"] > 0


@pytest.mark.parametrize(("rewards", "mean"), [([1, 1, None, None], 0.5), ([-1, -3, None], -7 / 3)])
def test_an_unscored_row_counts_as_the_worst(rewards, mean):
    episodes = [helpers.episode(n, [1], [1], scored=True, reward=reward) for n, reward in enumerate(rewards)]
    summary = summarise_held_out(episodes)
    assert (summary["reward"], summary["unscored"]) == (pytest.approx(mean), rewards.count(None))


def test_held_out_rows_that_are_trained_on_are_left_out(tmp_path, rows_file, caplog):
    respaced = {"messages": [{"role": "user", "content": " 30+4= "}, {"role": "assistant", "content": "x"}]}
    held = helpers.write_rows(tmp_path / "held", [helpers.HELD[0], helpers.ROWS[0] | {"id": 7}, respaced])
    for method in (jaxpo.methods.sft(), jaxpo.methods.grpo(reward="brevity")):
        kept = helpers.setup(method, rows_file, eval_data=held).setup.data["eval"]
        assert [task.row for task in kept] == helpers.HELD[:1]
    assert "2 of 3 eval rows" in caplog.text


def test_a_prompt_that_many_rows_share_does_not_make_them_one(tmp_path):
    poems = [{"prompt": "A poem:", "completion": text} for text in "abcd"]
    data, held = helpers.write_rows(tmp_path / "rows", poems[:3]), helpers.write_rows(tmp_path / "held", poems[2:])
    kept = helpers.setup(jaxpo.methods.sft(), data, eval_data=held).setup.data["eval"]
    assert [task.row for task in kept] == poems[3:]


def test_training_rows_are_never_the_held_out_set(tmp_path, rows_file):
    run = helpers.train("sft", rows_file, tmp_path / "run", test_data=rows_file, steps=1)
    assert list(run.curve("trained_test/loss")) == [0, 1] and not run.curve("test/loss")
    assert "Nothing was held out" in run.report.read_text()
    assert set(helpers.setup(jaxpo.methods.sft(), "sums@test").setup.data) == {"train", "eval", "trained_test"}


@pytest.mark.integration
def test_what_a_model_trained_on_follows_it_to_later_runs_and_to_eval(tmp_path, rows_file, held_file):
    first = helpers.train("sft", rows_file, tmp_path / "first", steps=1)
    second = helpers.train("sft", held_file, tmp_path / "second", model=first, eval_data=rows_file, steps=1)
    assert second.curve("trained_eval/loss") and not second.curve("eval/loss")
    assert jaxpo.evaluate(second, data=rows_file, mesh="data=1")["trained_rows"] == 5
    mixed = helpers.write_rows(tmp_path / "mixed", helpers.ROWS[:2] + helpers.HELD[:3])
    results = jaxpo.evaluate(first, data=mixed, mesh="data=1")
    assert (results["rows"], results["trained_rows_left_out"]) == (3, 2)


def halves(*, crashes=False):
    def step(is_hard, action):
        if is_hard and crashes:
            raise RuntimeError("too hard")
        return is_hard, Feedback(reward=float(not is_hard), done=True)

    return jaxpo.Environment(lambda row: (row["is_hard"], row["prompt"]), step)


@pytest.mark.integration
def test_an_arm_that_crashes_on_the_hard_rows_is_not_better(tmp_path):
    rows = [row | {"is_hard": n % 2 == 1} for n, row in enumerate([*helpers.ROWS[:4], *helpers.HELD[:4]])]
    data, held = (str(helpers.write_rows(tmp_path / name, own)) for name, own in (("a", rows[:4]), ("b", rows[4:])))
    args = helpers.ONE_DEVICE | QUICK | {"data": data, "test_data": held, "env": halves, "steps": 0}
    spec = {"method": "grpo", "seeds": [0, 1], "args": args, "arms": {"whole": {}, "fragile": {"env.crashes": True}}}
    results = jaxpo.sweep(spec, out=tmp_path / "sweep", quiet=True)
    assert results.arms["mean"].tolist() == [0.5, 0.5] and results.runs["test/solved"].tolist() == [0.5] * 4
    assert results.arms.verdict.fragile == "unscored rows"


def well_formed():
    return 1.0


@pytest.mark.parametrize("reward", ["exact_match,format", ["exact_match", well_formed], [lambda: 0, well_formed]])
def test_a_wrong_answer_in_the_right_form_does_not_pass(rows_file, reward):
    pattern = {"reward.pattern": ".*"} if "format" in reward else {}
    results = jaxpo.evaluate(model="tiny", data=rows_file, reward=reward, **QUICK | pattern)
    assert (results["reward"], results["pass@1"]) == (1, 0) and 0.4 < results["pass@1_high"] < 0.5


def test_a_penalty_is_no_test_of_being_right(rows_file):
    assert jaxpo.evaluate(model="tiny", data=rows_file, reward=[well_formed, (-1, lambda: 0)], **QUICK)["pass@1"] == 1


def longer_is_better(chosen_logp, rejected_logp, chosen_length, rejected_length):
    return 0 * (chosen_logp - rejected_logp) + rejected_length - chosen_length


@pytest.mark.integration
@pytest.mark.parametrize("loss", ["ipo", longer_is_better])
def test_eval_gives_the_accuracy_that_the_run_logged(tmp_path, pairs_file, held_pairs, loss):
    run = helpers.train("dpo", pairs_file, tmp_path / "run", eval_data=held_pairs, loss=loss, steps=1)
    assert jaxpo.evaluate(run, mesh="data=1")["accuracy"] == run.curve("eval/accuracy")[1]
    assert loss == "ipo" or run.curve("eval/accuracy")[1] == 0


@pytest.mark.integration
def test_dpos_first_step_is_a_tie_in_bfloat16(tmp_path):
    run = helpers.train("dpo", "sums:pairs", tmp_path / "run", dtype="bfloat16", steps=1, batch_size=8, eval_size=2)
    first = next(line for line in run.metrics if "loss" in line)
    assert first["accuracy"] == 0.5 and first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert first["grad_norm"] > 0 and json.loads((run.path / "config.json").read_text())["trained_on"] == {}


def test_the_loss_of_labelled_rows_counts_a_pair_as_two_responses(tmp_path):
    terms = [jaxpo.Term("signed", lambda logp, label: (1 - 2 * label) * logp)]
    ctx = helpers.setup(jaxpo.methods.kto(), helpers.write_rows(tmp_path / "pairs.jsonl", helpers.PAIRS))
    expected = ctx.loss(jaxpo.methods.labelled(ctx.data, ctx)[1], terms)
    assert jaxpo.methods.held_out_loss(terms, ctx.data, ctx) == expected != 0
