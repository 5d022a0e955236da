"""Methods that a user writes from the manual."""

import json
import statistics

import numpy as np
import pytest

import jaxpo
from jaxpo import InputError, methods
from tests import helpers

UNLIKELIHOOD = """
import jax.numpy as jnp
from jaxpo import Slot, Term, data
from jaxpo.methods import held_out_auc, held_out_loss, labelled, minimize, offline

def unlikelihood(logp, label, *, alpha=1.0):
    return jnp.where(label > 0, -logp, -alpha * jnp.log1p(-jnp.exp(logp)))

def recipe(loss=unlikelihood):
    terms = [Term("unlikelihood", loss)]

    def prepare(seen, tasks, ctx):
        return seen + len(tasks), labelled(tasks, ctx), {}

    def evaluate(seen, tasks, ctx):
        return [], {"loss": held_out_loss(terms, tasks, ctx), "seen": seen} | held_out_auc(labelled(tasks, ctx)[1], ctx)

    return offline(Slot(lambda ctx: 0, prepare, columns=("label",)), minimize(*terms), evaluate, data.labelled_rows())
"""


@pytest.mark.integration
def test_eval_asks_an_offline_recipe_for_its_own_figures(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    (project / "mine.py").write_text(UNLIKELIHOOD)
    for name, rows in (("rows", helpers.ROWS), ("held", helpers.HELD)):
        helpers.write_rows(project / f"{name}.jsonl", [row | {"label": n % 2 == 0} for n, row in enumerate(rows)])
    monkeypatch.chdir(project)
    helpers.train("mine.py:recipe", "rows.jsonl", "run", eval_data="held.jsonl", steps=2, **{"loss.alpha": 30.0})
    monkeypatch.chdir(tmp_path)
    logged = {name.removeprefix("eval/"): value for name, value in jaxpo.Run(project / "run").metrics[-1].items()}
    assert logged.pop("step") == 2 and logged["seen"] == 4
    assert jaxpo.evaluate("project/run", mesh="data=1") == pytest.approx(logged | {"rows": 5})
    assert jaxpo.evaluate("project/run", data="project/rows.jsonl", mesh="data=1")["trained_rows"] == 5

    # A record may be anyone's, and any option of a recipe may name code.
    record = json.loads((project / "run/config.json").read_text())
    record["arguments"]["loss"] = "planted.py:loss"
    (project / "run/config.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="this account has not trained with"):
        jaxpo.evaluate("project/run")


def test_a_baseline_that_the_credit_slot_scores_is_not_logged_as_reward(tmp_path, rows_file, caplog):
    trained = []

    def credit(state, episodes, ctx):
        greedy = {e.group: e.reward for e in ctx.score(ctx.sample(ctx.tasks, 4, temperature=0))}
        trained.extend(episode.reward for episode in episodes)
        batch = jaxpo.to_batch(episodes, 8)
        advantage = np.array([episode.reward - greedy[episode.group] for episode in episodes])
        return state, batch.with_columns(advantage=advantage), {"greedy_reward": statistics.fmean(greedy.values())}

    base = methods.grpo(reward=helpers.high_bytes, group_size=4, sampling=jaxpo.Sampling(8))
    method = base.with_slots(credit=jaxpo.Slot(lambda ctx: ctx.headline("greedy_rewrd"), credit))
    (line,) = helpers.train(method, rows_file, tmp_path / "run", steps=1).metrics
    assert line["reward"] == pytest.approx(statistics.fmean(trained)) != line["greedy_reward"]
    assert "Did you mean 'greedy_reward'?" in caplog.text
