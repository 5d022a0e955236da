"""The four slots, driven from a loop of the user's own."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxpo
from jaxpo import InputError, Slot, Term
from jaxpo.methods import minimize, online, policy_gradient, rewards, rollouts
from tests import helpers, wrappers
from tests.helpers import drive


def build(**slots):
    defaults = {"collect": rollouts(4), "score": rewards(helpers.high_bytes), "update": policy_gradient()}
    return online(**defaults | slots, sampling=jaxpo.Sampling(max_new_tokens=8))


def keeping(batches):
    """An update that only looks."""
    return lambda batch, ctx: batches.append(batch) or ctx.learner


def test_a_loop_of_ones_own_equals_the_run_loop(tmp_path, rows_file):
    state, _ = drive(build(), rows_file, steps=2)
    run = helpers.train(build(), rows_file, tmp_path / "run", steps=2)
    assert helpers.distance(jax.device_get(state.learner.params), helpers.weights_of(run)) == 0


def test_a_collect_wrapper_reads_rewards_and_each_episode_is_scored_once(rows_file):
    seen = []

    def reward(episode, completion_ids):
        seen.append(episode.id)
        return helpers.high_bytes(completion_ids)

    _, history = drive(build(collect=wrappers.sample_more(rollouts(4)), score=rewards(reward)), rows_file, steps=2)
    assert sorted(seen) == [(step, n) for step in (1, 2) for n in range(12)]
    for episodes, metrics in history:
        assert sorted(np.unique([e.group for e in episodes], return_counts=True)[1]) == [4, 8]
        assert all(e.reward == helpers.high_bytes([i for turn in e.turns for i in turn.ids]) for e in episodes)
        # Across other temperatures and branches too.
        assert metrics["sampler_gap"] < 1e-5 and "more/notes" in metrics


def test_an_update_wrapper_replays_against_the_policy_that_sampled(rows_file):
    state, history = drive(build(update=wrappers.replay(policy_gradient())), rows_file, steps=3)
    assert state.learner.updates == 5
    previous = state.slots["update"].previous
    helpers.assert_close(previous.columns["old_logp"] * previous.mask, previous.columns["sampler_logp"])
    assert history[0][1]["policy/clip_fraction"] == 0 and history[2][1]["replay/loss"] < -0.01


def test_a_wrapper_that_forgets_old_logp_is_stopped(rows_file):
    inner = policy_gradient()

    def twice(batch, ctx):
        return inner.step(None, batch, ctx.replace(learner=inner.step(None, batch, ctx)[1]))[1]

    with pytest.raises(InputError, match="with_old_logp"):
        drive(build(update=twice), rows_file)


def test_a_batch_rebuilt_from_episodes_needs_its_own_old_logp(rows_file):
    def rebuilt(batch, ctx):
        stored = jaxpo.to_batch(ctx.sample(ctx.tasks, 4)).with_columns(advantage=np.ones(8))
        return policy_gradient().step(None, stored, ctx)[1]

    with pytest.raises(InputError, match="did not come from the credit slot"):
        drive(build(update=rebuilt), rows_file)


def test_a_method_object_with_other_settings_does_not_resume_the_run(tmp_path, rows_file):
    for steps in (1, 2):
        helpers.train(build(), rows_file, tmp_path / "run", steps=steps)
    for slots in ({"collect": rollouts(2)}, {"score": rewards("brevity")}, {"update": policy_gradient(kl=0.1)}):
        with pytest.raises(InputError, match="the method was custom-"):
            helpers.train(build(**slots), rows_file, tmp_path / "run", steps=3)


def test_an_episode_of_several_rows_counts_once_in_the_baseline(rows_file):
    def collect(tasks):
        split = tuple(jaxpo.Turn((start,), (9,)) for start in (1, 2, 3))
        turns = [split, split[:1], split[:1]]
        return [jaxpo.Episode((1, n), tasks[n // 2], turns[n]) for n in range(3)]

    def centred(reward, group):
        return jaxpo.advantages.group_relative(reward, group, scale=False)

    batches, score = [], rewards(lambda episode: [1, 0, 5][episode.id[1]])
    _, ((_, metrics),) = drive(build(collect=collect, score=score, credit=centred, update=keeping(batches)), rows_file)
    assert batches[0].columns["advantage"].tolist() == [0.5, 0.5, 0.5, -0.5, 0]
    assert (metrics["reward"], metrics["singleton_groups"]) == (2, 1)


def test_a_score_slot_can_sample_and_add_episodes_and_columns_for_the_loss(rows_file):
    inner = rewards(helpers.high_bytes)

    def step(state, episodes, ctx):
        _, scored, _ = inner.step(None, [*episodes, *ctx.sample([episodes[0].task], 4)], ctx)
        return state + 1, [dataclasses.replace(e, columns={"bonus": 2.0}) for e in scored], {}

    update = minimize(Term("main", lambda logp, bonus, weight: 0 * logp + bonus + 0 * weight))
    state, ((episodes, metrics),) = drive(
        build(score=Slot(lambda ctx: 0, step, columns=("bonus",)), update=update), rows_file
    )
    assert (len(episodes), state.slots["score"], metrics["loss"]) == (12, 1, pytest.approx(2))


def test_with_every_episode_unscored_nothing_moves_but_lengths_are_still_logged(rows_file):
    state, ((_, metrics),) = drive(build(score=rewards(lambda: None)), rows_file)
    assert (metrics["loss"], metrics["unscored"], state.learner.updates) == (0, 8, 0)
    assert "reward" not in metrics and metrics["completion_length"] > 1


def test_slots_get_different_keys_at_every_step(rows_file):
    keys = []

    def noting(slot):
        def step(state, x, ctx):
            keys.append(tuple(jax.random.key_data(ctx.key).tolist()))
            return slot.step(state, x, ctx)

        return slot.init, step

    drive(
        build(collect=noting(rollouts(4)), score=noting(rewards("brevity")), update=noting(policy_gradient())),
        rows_file,
        2,
    )
    assert len(set(keys)) == 6


def test_evaluating_does_not_change_training(tmp_path, rows_file, held_file):
    options = {"reward": helpers.high_bytes, "steps": 2}
    plain = helpers.train(wrappers.both, rows_file, tmp_path / "plain", **options)
    watched = helpers.train(
        wrappers.both, rows_file, tmp_path / "watched", eval_data=held_file, eval_every=1, **options
    )
    assert helpers.distance(helpers.weights_of(plain), helpers.weights_of(watched)) == 0
