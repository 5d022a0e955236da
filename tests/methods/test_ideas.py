"""The manual's curriculum, moving-average reference and replay buffer do what it says."""

import re
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxpo
from jaxpo import methods
from tests import helpers

PAGE = Path(__file__).parents[2] / "docs" / "ideas.md"
SHORT = jaxpo.Sampling(max_new_tokens=8)


def example(name):
    module = types.ModuleType(name)
    exec(re.search(rf"```python\n(# {name}\.py\n.*?)```", PAGE.read_text(), re.DOTALL)[1], vars(module))
    return module


@pytest.mark.integration
def test_the_curriculum_turns_to_the_rows_that_are_neither_solved_nor_hopeless(rows_file):
    def reward(answer, completion_ids):
        return completion_ids[0] % 2 if answer == "71" else float(answer == "3")

    _, history = helpers.drive(
        example("curriculum").recipe(reward, sampling=SHORT), rows_file, steps=30, batch_size=1, lr=0
    )
    drawn = [episodes[0].task.row["answer"] for episodes, _ in history[15:]]
    assert drawn.count("71") > len(drawn) / 2


@pytest.mark.integration
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_moving_average_is_what_kl_compares_with(rows_file, lora_rank):
    update = methods.Update(kl=0.1)

    def penalties(method):
        _, history = helpers.drive(method, rows_file, steps=3, lora_rank=lora_rank, lr=1e-2)
        return np.array([metrics["loss/kl"] for _, metrics in history])

    def averaged(decay):
        return example("average").recipe(helpers.high_bytes, decay, update, SHORT)

    fixed = penalties(methods.grpo(reward=helpers.high_bytes, update=update, sampling=SHORT))
    helpers.assert_close(penalties(averaged(1.0)), fixed)
    assert penalties(averaged(0.0)).max() < 1e-8 < penalties(averaged(0.5))[2] < fixed[2]


def test_a_reference_that_an_update_would_use_up_is_refused(rows_file):
    ctx = helpers.setup(methods.sft(), rows_file)
    ctx = ctx.replace(learner=jaxpo.Learner({"a": jax.numpy.zeros(2)}, None))
    with pytest.raises(jaxpo.InputError, match="Give it a copy"):
        ctx.with_reference(ctx.learner.params)


def with_ratios(logp, old_logp, sampler_logp, advantage):
    gaps = {"to_sampler": jaxpo.Max(abs(old_logp - sampler_logp)), "to_policy": jaxpo.Max(abs(old_logp - logp))}
    return jaxpo.losses.grpo(logp, old_logp, advantage), gaps


@pytest.mark.integration
def test_replayed_episodes_keep_their_old_policy_and_stay_out_of_the_logged_reward(rows_file):
    method = example("replay").recipe(helpers.high_bytes, update=methods.Update(loss=with_ratios), sampling=SHORT)
    _, history = helpers.drive(method, rows_file, steps=3, lr=1e-2)
    for step, (episodes, metrics) in enumerate(history, 1):
        fresh = [episode.reward for episode in episodes if episode.id[0] == step]
        assert (len(episodes) > len(fresh)) == (step > 1) == (metrics["policy/to_policy"] > 0.01)
        assert metrics["reward"] == pytest.approx(np.mean(fresh))
        assert metrics["policy/to_sampler"] < 1e-4
