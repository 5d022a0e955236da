"""PPO, DAPO, the variants of GRPO, rejection sampling and distillation, each against what defines it."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxpo
from jaxpo import InputError, Slot, Term, advantages, losses, methods
from tests import helpers

SAMPLING = jaxpo.Sampling(max_new_tokens=8)
SHORT = {"stop_ids": tuple(range(1, 21))}  # so that a random model's completions differ in length


def batches_of(method, rows_file, steps=1, **options):
    """What the update was given, and each step's episodes and metrics."""
    batches, inner = [], method.slots["update"]
    spy = Slot(inner.init, lambda state, batch, ctx: batches.append(batch) or (state, ctx.learner, {}))
    return batches, helpers.drive(method.with_slots(update=spy), rows_file, steps, **options)[1]


@pytest.mark.parametrize("name", ["drgrpo", "gspo", pytest.param("rloo", marks=pytest.mark.slow)])
def test_a_variants_first_loss_is_its_papers_formula(rows_file, name):
    method = getattr(methods, name)(reward=helpers.high_bytes, group_size=4, sampling=SAMPLING)
    ((episodes, metrics),) = helpers.drive(method, rows_file, **SHORT)[1]
    reward, lengths = (np.reshape([getattr(e, key) for e in episodes], (2, 4)) for key in ("reward", "length"))
    centred, logp = (
        reward - reward.mean(axis=1, keepdims=True),
        np.reshape([sum(e.turns[0].logp) for e in episodes], (2, 4)),
    )
    expected = {
        "drgrpo": -(centred * lengths).sum() / (8 * 8),
        "gspo": -(centred / (reward.std(axis=1, ddof=1, keepdims=True) + 1e-4)).mean(),
        "rloo": -(centred * 4 / 3 * logp).mean(),
    }
    assert np.ptp(lengths) > 0 and metrics["grad_norm"] > 0
    assert metrics["loss"] == pytest.approx(expected[name], abs=1e-4)


def test_dynamic_sampling_fills_the_batch_with_new_prompts_and_logs_the_unfiltered_reward(rows_file):
    def reward(episode):  # of the groups in the order that they are sampled, the 1st, 2nd and 3rd are tied
        return float(episode.id[1] >= 12 and episode.id[1] % 2)

    (batch,), ((episodes, metrics),) = batches_of(
        methods.dapo(reward=reward, group_size=4, sampling=SAMPLING), rows_file
    )
    assert (metrics["dynamic_sampling/rounds"], metrics["reward"], len(episodes)) == (3, 0.25, 24)
    assert len({episode.group for episode in episodes}) == 6 and batch.mask.any(axis=1).all()
    assert batch.group.tolist() == [episode.group for episode in episodes[12:20]]


def test_the_groups_of_later_rounds_stay_apart_in_an_estimator_written_in_jax(rows_file):
    def reward(episode):  # the first of the first round's groups and of the second round's are mixed
        return float(episode.id[1] % 8 < 2)

    method = methods.dapo(
        reward=reward, advantage=jax.jit(lambda reward, group: 0 * reward + group), group_size=4, sampling=SAMPLING
    )
    assert batches_of(method, rows_file)[0][0].columns["advantage"].tolist() == [0] * 4 + [1] * 4


def test_a_batch_that_stays_tied_trains_on_nothing_and_is_counted(rows_file):
    method = methods.dapo(reward=lambda completion: 1.0, max_rounds=2, group_size=4, sampling=SAMPLING)
    state, ((_, metrics),) = helpers.drive(method, rows_file)
    assert (metrics["dynamic_sampling/rounds"], metrics["dynamic_sampling/short_by"], state.learner.updates) == (
        2,
        2,
        0,
    )


def test_overlong_shaping_changes_the_advantages_and_can_mask_what_was_cut_off(rows_file):
    settings = {"overlong_buffer": 4, "mask_truncated": True, "group_size": 4, "sampling": SAMPLING}
    (batch,), ((episodes, metrics),) = batches_of(
        methods.dapo(reward=helpers.high_bytes, **settings), rows_file, **SHORT
    )
    shaped = np.array([e.reward - max(e.length - 4, 0) / 4 for e in episodes]).reshape(2, 4)
    expected = (shaped - shaped.mean(axis=1, keepdims=True)) / (shaped.std(axis=1, ddof=1, keepdims=True) + 1e-4)
    np.testing.assert_allclose(batch.columns["advantage"], expected.ravel(), atol=1e-5)
    stopped = [episode.turns[0].finish == "stop" for episode in episodes]
    assert batch.mask.any(axis=1).tolist() == stopped and 0 < sum(stopped) < 8
    assert metrics["reward"] == pytest.approx(np.mean([episode.reward for episode in episodes]))


@pytest.mark.parametrize(
    ("settings", "trained"),
    [({}, [0.7]), ({"keep_best": 4}, [0.7, 0.4]), ({"keep_best": 2, "min_reward": 0.5}, [0.7, 0.5, 0.5])],
)
def test_rejection_sampling_imitates_only_the_best(rows_file, settings, trained):
    def reward(episode):
        return [0.1, 0.7, None, 0.4, 0.5, 0.5, 0.5, 0.5][episode.id[1]]

    (batch,), _ = batches_of(methods.rft(reward=reward, group_size=4, sampling=SAMPLING, **settings), rows_file)
    assert batch.columns["reward"][batch.mask.any(axis=1)].tolist() == pytest.approx(trained)


def test_ppos_columns_are_gae_on_the_heads_values_through_every_row_of_an_episode(rows_file):
    method = methods.ppo(
        reward=helpers.high_bytes, gamma=0.9, lam=0.8, whiten=False, kl_reward=0.3, group_size=4, sampling=SAMPLING
    )
    state, history = helpers.drive(method, rows_file, steps=2)
    first, second, unscored = history[-1][0][:3]
    rewritten = dataclasses.replace(first, turns=(*first.turns, dataclasses.replace(second.turns[0], context=(5, 6))))
    episodes = [rewritten, second, dataclasses.replace(unscored, reward=None)]
    ctx = helpers.setup(method, rows_file).at(3).replace(learner=state.learner, sampling=SAMPLING)
    _, batch, _ = method.slots["credit"].step(None, episodes, ctx)

    value = ctx.inspect(batch, "hidden") @ np.asarray(state.learner.params["scalar_head"])[0]
    penalty = 0.3 * (ctx.inspect(batch) - ctx.inspect(batch, model="ref"))
    assert batch.episode.tolist() == [0, 0, 1, 2] and np.abs(value).max() > 0.01 and not batch.mask[3].any()
    for index, episode in enumerate(episodes[:2]):
        own = batch.mask & (batch.episode == index)[:, None]
        values, rewards = np.append(value[own], np.float64(0)), -penalty[own].astype(np.float64)
        rewards[-1] += episode.reward
        deltas = rewards + 0.9 * values[1:] - values[:-1]
        expected = [deltas[t:] @ 0.72 ** np.arange(len(deltas) - t) for t in range(len(deltas))]
        np.testing.assert_allclose(batch.columns["advantage"][own], expected, atol=1e-4)
        np.testing.assert_allclose(batch.columns["returns"][own], expected + values[:-1], atol=1e-4)


def test_the_critic_learns_at_its_own_rate_and_carries_over_only_to_ppo(tmp_path, rows_file):
    options = helpers.GRPO | {"reward": lambda completion: 1.0, "lam": 1.0}
    run = helpers.train("ppo", rows_file, tmp_path / "ppo", steps=12, lr=0, head_lr=2e-3, **options)
    assert run.curve("loss/value")[1] == pytest.approx(0.5) and run.curve("loss/value")[12] < 0.3
    head = helpers.weights_of(run)["scalar_head"]
    further = helpers.train("ppo", rows_file, tmp_path / "further", model=run, steps=0, **options)
    np.testing.assert_array_equal(helpers.weights_of(further)["scalar_head"], head)
    assert "scalar_head" not in helpers.weights_of(
        helpers.train("sft", rows_file, tmp_path / "sft", model=run, steps=0)
    )


def test_distillation_starts_from_the_log_ratio_to_the_teacher_and_lowers_it(tmp_path, rows_file):
    teacher = helpers.train("sft", rows_file, tmp_path / "teacher", steps=8)
    method = methods.distill(update=methods.Update(loss=losses.distill, teacher=str(teacher.path)), sampling=SAMPLING)
    _, history = helpers.drive(method, rows_file, steps=12)
    batch = jaxpo.to_batch(history[0][0])
    theirs = helpers.setup(method, rows_file, model=teacher).inspect(batch)
    assert history[0][1]["loss"] == pytest.approx((batch.columns["sampler_logp"] - theirs)[batch.mask].mean(), abs=1e-4)
    assert np.mean([metrics["loss"] for _, metrics in history[-3:]]) < history[0][1]["loss"]
    assert "reward" not in history[0][1] and history[0][1]["unscored"] == 0


def test_a_teacher_with_another_tokenizer_is_refused(tmp_path, rows_file, spiece):
    teacher = helpers.train("sft", rows_file, tmp_path / "teacher", steps=0)
    with pytest.raises(InputError, match="has another tokenizer"):
        helpers.train("distill", rows_file, tmp_path / "run", teacher=teacher, tokenizer=spiece)


def test_importance_weights_multiply_each_tokens_loss_and_are_cut_off():
    model, batch = helpers.small_model(), helpers.random_batch()
    shift = np.random.default_rng(0).normal(size=batch.mask.shape)
    batch = batch.with_columns(sampler_logp=helpers.logp(model, batch) - shift)
    weighted = helpers.loss_and_gradient(model, batch, [Term("p", losses.grpo, factor=advantages.truncated_importance)])
    scaled = batch.with_columns(advantage=batch.columns["advantage"][:, None] * np.minimum(np.exp(shift), 2))
    expected = helpers.loss_and_gradient(model, scaled, [Term("p", losses.grpo)])
    helpers.assert_close((weighted[0]["loss"], weighted[1]), (expected[0]["loss"], expected[1]))


def test_a_verifier_is_logged_as_the_reward_and_never_trained_on(rows_file):
    plain = methods.grpo(reward=helpers.high_bytes, group_size=4, sampling=SAMPLING)
    verified = plain.with_slots(verifier=lambda completion_ids: -helpers.high_bytes(completion_ids))
    (left, ((_, own),)), (right, ((_, shown),)) = (helpers.drive(method, rows_file) for method in (plain, verified))
    assert helpers.distance(*jax.device_get((left.learner.params, right.learner.params))) == 0
    assert (shown["reward"], shown["reward/score"], shown["score_auc"]) == (-own["reward"], own["reward"], 0)
