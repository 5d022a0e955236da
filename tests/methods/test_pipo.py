"""PIPO round an update: when it replays, at what weight, and what it leaves alone."""

import jax
import numpy as np
import pytest

import jaxpo
from jaxpo import Slot, Term, losses
from jaxpo.methods import dynamic_sampling, minimize, online, pipo, policy_gradient, rewards, rollouts
from tests import helpers

SAMPLING = jaxpo.Sampling(max_new_tokens=8)


def successes(*counts):
    """At step t, the first `counts[t - 1]` of each group of 4 succeed."""
    return lambda episode: float(episode.id[1] % 4 < counts[episode.id[0] - 1])


def spied(rows_file, reward, steps, collect=None, **settings):
    calls = []

    def step(state, batch, ctx):
        calls.append((ctx.step, ctx.main_term_only, batch))
        return state, ctx.learner, {}

    update = pipo(Slot(lambda ctx: None, step), window=2, **settings)
    method = online(collect=collect or rollouts(4), score=rewards(reward), update=update, sampling=SAMPLING)
    _, history = helpers.drive(method, rows_file, steps)
    return {step: batch for step, is_replay, batch in calls if is_replay}, calls, [metrics for _, metrics in history]


def test_it_replays_the_last_batch_first_with_the_published_weights(rows_file):
    replays, calls, metrics = spied(rows_file, successes(2, 1, 3, 1), 4)
    assert [call[:2] for call in calls] == [(1, False), (2, False), (3, True), (3, False), (4, True), (4, False)]
    rise = (0.75 - 0.375) / np.std([0.5, 0.25], ddof=1)
    fall = 0.1 * (0.25 - 0.5) / np.std([0.25, 0.75], ddof=1)
    assert [m["pipo/weight"] for m in metrics[2:]] == pytest.approx([rise, fall])
    np.testing.assert_allclose(replays[3].columns["advantage"], rise * np.array([2, *[-2 / 3] * 3] * 2), rtol=1e-5)
    np.testing.assert_allclose(replays[4].columns["advantage"], fall * np.array([*[2 / 3] * 3, -2] * 2), rtol=1e-5)
    np.testing.assert_array_equal(replays[3].tokens, calls[1][2].tokens)
    mask = replays[3].mask
    np.testing.assert_allclose(
        replays[3].columns["old_logp"][mask], replays[3].columns["sampler_logp"][mask], atol=1e-4
    )


def test_a_weight_of_zero_skips_the_replay(rows_file):
    assert spied(rows_file, successes(2, 2, 2), 3)[0] == {}
    assert spied(rows_file, successes(2, 3, 1), 3, damping=0)[0] == {}


def test_the_cap_is_logged_when_it_binds_and_the_control_ignores_the_signal(rows_file):
    capped = spied(rows_file, successes(2, 1, 3, 2), 4, signal_cap=1.0)[2]
    assert [(m["pipo/weight"], m["pipo/capped"]) for m in capped[2:]] == [(1, 1), (0, 0)]
    constant = spied(rows_file, successes(2, 1, 3, 1), 4, constant_weight=0.4)[2]
    assert [m.get("pipo/weight") for m in constant] == [None, None, 0.4, 0.4]


def test_the_mean_reward_is_taken_before_tied_groups_are_dropped(rows_file):
    def reward(episode):  # at step 3, the first batch is all right and is replaced
        return float(episode.id[1] % 4 < 2 or (episode.id[0] == 3 and episode.id[1] < 8))

    metrics = spied(rows_file, reward, 3, collect=dynamic_sampling(rollouts(4)))[2]
    assert (metrics[2]["reward"], metrics[2]["pipo/signal"]) == (0.75, 0.25)


def test_an_unscored_episode_is_left_out_of_its_groups_size(rows_file):
    def reward(episode):
        return [1.0, None, 0.0, 0.0][episode.id[1] % 4]

    replays = spied(rows_file, reward, 3, constant_weight=1.0)[0]
    np.testing.assert_allclose(replays[3].columns["advantage"][:4], [1.5, 0, -0.75, -0.75], rtol=1e-5)


def test_the_wrapper_equals_the_replay_loss_followed_by_the_update(rows_file):
    options = {"collect": rollouts(4), "score": rewards(helpers.high_bytes), "sampling": SAMPLING}
    wrapped, history = helpers.drive(online(update=pipo(policy_gradient(), window=2), **options), rows_file, 3)
    ordinary, replay, kept = policy_gradient(), minimize(Term("replay", losses.pipo_replay)), []

    def by_hand(batch, ctx):
        kept.append(jaxpo.methods.with_old_logp(batch, ctx) if ctx.step > 1 else batch)
        if ctx.step == 3:
            means = [float(b.columns["reward"].mean()) for b in kept]
            signal = (means[2] - np.mean(means[:2])) / np.std(means[:2], ddof=1)
            advantage = kept[1].columns["advantage"].reshape(2, 4)
            shares = 4 * advantage / np.abs(advantage).sum(axis=1, keepdims=True)
            weight = np.full(8, signal if signal > 0 else 0.1 * signal)
            previous = kept[1].with_columns(advantage=shares.ravel(), replay_weight=weight)
            ctx = ctx.replace(learner=replay.step(None, previous, ctx.with_loss_weight(float(weight[0])))[1])
        return ordinary.step(None, kept[-1], ctx)[1]

    expected, _ = helpers.drive(online(update=by_hand, **options), rows_file, 3)
    assert wrapped.learner.updates == 4 and history[2][1]["pipo/weight"] != 0
    helpers.assert_close(jax.device_get(wrapped.learner.params), jax.device_get(expected.learner.params), atol=2e-5)


def test_the_gradients_clip_leaves_the_replay_its_weight(rows_file):
    """Adam's mean shows the gradient that it was given, from which the clip has taken most."""

    def given_to_adam(weight):
        inner, found = policy_gradient(), []

        def mean(learner):
            return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(learner.opt_state["adam"].mu)])

        def step(state, batch, ctx):
            before = mean(ctx.learner)
            state, learner, metrics = inner.step(state, batch, ctx)
            if ctx.main_term_only:
                assert metrics["grad_norm"] > 0.01
                found.append(np.linalg.norm(mean(learner) - 0.9 * before) / 0.1)
            return state, learner, metrics

        update = pipo(Slot(inner.init, step), window=2, constant_weight=weight)
        method = online(collect=rollouts(4), score=rewards(helpers.high_bytes), update=update, sampling=SAMPLING)
        helpers.drive(method, rows_file, 3, max_grad_norm=0.001)
        return found[0]

    assert [given_to_adam(weight) for weight in (2.0, -0.1)] == pytest.approx([0.002, 0.0001], rel=1e-3)


def test_round_ppo_it_replays_token_advantages_and_not_the_critic(rows_file):
    base, seen = jaxpo.methods.ppo(reward=helpers.high_bytes, group_size=4, sampling=SAMPLING), []

    def step(state, batch, ctx):
        before = np.array(ctx.learner.params["scalar_head"])
        state, learner, metrics = base.slots["update"].step(state, batch, ctx)
        seen.append((batch.columns["advantage"], bool((before != learner.params["scalar_head"]).any()), metrics))
        return state, learner, metrics

    spy = base.with_slots(update=Slot(base.slots["update"].init, step))
    helpers.drive(pipo(spy, window=2, constant_weight=0.5), rows_file, 3)
    assert [moved for _, moved, _ in seen] == [True, True, False, True] and "loss/value" not in seen[2][2]
    np.testing.assert_allclose(seen[2][0], 0.5 * seen[1][0])


def test_until_its_window_is_full_it_is_its_base_with_the_bases_flags(tmp_path, rows_file):
    options = helpers.GRPO | {"steps": 2, "loss.clip_high": 0.3, "max_rounds": 2}
    wrapped = helpers.train("pipo", rows_file, tmp_path / "pipo", base="dapo", **options)
    helpers.assert_same_run(wrapped, helpers.train("dapo", rows_file, tmp_path / "dapo", **options))
