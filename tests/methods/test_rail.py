"""RAIL: its controller, its anchors and gains, and how a shared prefix is trained."""

import collections
import dataclasses

import jax
import numpy as np
import pytest

import jaxpo
from jaxpo import InputError, Turn
from jaxpo.methods import Branching, grape, grpo, pats, pipo, rail
from jaxpo.methods.papers.rail import controller as control
from jaxpo.methods.papers.rail.anchors import Features, groups_of
from jaxpo.rollout.play import branch_point
from jaxpo.training.objective import Term
from tests import helpers, worlds

SAMPLING = jaxpo.Sampling(8)
FEW = {"counts": (2, 4), "rollout_budget": 6}


def base(reward=helpers.high_bytes):
    return grpo(reward=reward, group_size=4, sampling=SAMPLING)


def traces_of(features, gain, step):
    new = control.Traces(features, gain, np.zeros(len(gain)), np.broadcast_to(step, gain.shape))
    return control.appended(control.no_traces(features.shape[1]), new)


def test_the_loss_is_huber_weighted_by_age():
    rng = np.random.default_rng(0)
    features, gain, step = rng.normal(size=(50, 3)), rng.normal(size=50) / 5, rng.integers(1, 21, 50)
    traces = traces_of(features, gain, step)
    controller = control.fit(control.new_controller(jax.random.key(0), 3), traces, 20)[0]
    for weight, bias in jax.device_get(controller.layers):
        features = np.tanh(output := features @ weight.astype(np.float64) + bias)
    error = np.abs(output[:, 0] - gain)
    huber = np.where(error < 0.1, error**2 / 2, 0.1 * (error - 0.05))
    assert control.loss(controller, traces, 20) == pytest.approx(np.average(huber, weights=0.95 ** (20 - step)), 1e-4)


@pytest.mark.computes
def test_the_controller_follows_a_rule_that_changes_and_keeps_the_latest_traces():
    rng = np.random.default_rng(0)
    controller, traces = control.new_controller(jax.random.key(0), 3), control.no_traces(3)
    for step in range(1, 121):
        features, sign = rng.normal(size=(20, 3)), 1 if step <= 60 else -1
        gain = sign * 0.1 * (features[:, 0] > 0)
        traces = control.appended(traces, control.Traces(features, gain, 0 * gain, np.full(20, step)))
        controller = control.fit(controller, traces, step)[0]
        if step in (60, 120):
            assert control.predict(controller, np.array([[1, 0, 0], [-1, 0, 0]])) == pytest.approx(
                [sign / 10, 0], abs=0.03
            )
    assert len(traces.step) == 2048 and traces.step.min() == 18


def sampled(number, ids, reward):
    return jaxpo.Episode((1, number), jaxpo.Task({}, "test"), (Turn((1,), ids),), True, reward)


def branched(parent, number, token, ids, reward):
    turn = sum(np.cumsum([len(turn.ids) for turn in parent.turns]) <= token)
    position = branch_point(parent, turn, token - sum(len(own.ids) for own in parent.turns[:turn]))
    turns = (*position.episode.turns, Turn(position.context, ids))
    return dataclasses.replace(position.episode, id=(1, number), turns=turns, scored=True, reward=reward)


@pytest.fixture
def family():
    root = sampled(0, (5, 6, 7, 8), 1)
    child = branched(root, 1, 2, (9, 9, 9), 2)
    # One branches from the child's own tokens, and one from those that the child inherited. The last is no relation.
    return [root, child, branched(child, 2, 3, (3,), 6), branched(child, 3, 1, (4,), 7), sampled(4, (5, 6), 9)]


def trained_once(episodes):
    batch = jaxpo.to_batch(episodes)
    batch = batch.with_columns(advantage=batch.columns["reward"]).without_copies()
    return [row[mask].tolist() for row, mask in zip(batch.columns["advantage"], batch.mask, strict=True)]


def test_a_shared_prefix_is_trained_once_with_the_mean_advantage_through_it(family):
    assert trained_once(family) == [[4, 3, 1, 1], [4, 2, 2], [6], [7], [9, 9]]
    without_root = [dataclasses.replace(family[0], excluded=True), *family[1:]]
    assert trained_once(without_root) == [[], [5, 4, 4, 2, 2], [6], [7], [9, 9]]
    assert trained_once(family[1:]) == trained_once(without_root)[1:]


def test_the_gradient_is_that_of_every_copy_divided_by_their_number(family):
    def reinforce(logp, advantage):
        return -logp * advantage

    terms, model = [Term("policy", reinforce, reduction=lambda mask: 1.0 * mask)], helpers.small_model()
    batch = jaxpo.to_batch(family)
    copies = np.ones(batch.mask.shape)
    copies[:4, 0], copies[:3, 1], copies[1:3, 2] = 4, 3, 2
    once = batch.with_columns(advantage=batch.columns["reward"]).without_copies()
    every = batch.with_columns(advantage=batch.columns["reward"][:, None] / copies)
    helpers.assert_close(*(helpers.loss_and_gradient(model, one, terms)[1] for one in (once, every)), atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"env": worlds.echo}], ids=["tokens", "turns"])
def test_anchors_are_the_distinct_steps_of_highest_entropy(rows_file, options):
    ctx = helpers.setup(base(), rows_file, **options).at(1).replace(sampling=SAMPLING)
    episodes = [dataclasses.replace(e, reward=0.0) for e in ctx.sample(ctx.tasks, 4)]
    batch, expected = jaxpo.to_batch(episodes, 8), collections.defaultdict(dict)
    for episode, row in zip(episodes, ctx.inspect(batch, "entropy"), strict=True):
        for turn in episode.turns:
            own = row[len(turn.context) - len(episode.turns[0].context) :][: len(turn.ids)]
            for token, value in enumerate([own.mean()] if options else own):
                expected[episode.group].setdefault(turn.context + turn.ids[:token], value)
    for group, steps in zip(groups_of(episodes, ctx, 3), expected.values(), strict=True):
        found = [branch_point(anchor.episode, anchor.turn, anchor.token).context for anchor in group.anchors]
        assert found == sorted(steps, key=lambda context: -steps[context])[:3]


@pytest.mark.parametrize(("variance", "options"), [("sample", {}), ("population", {"env": worlds.echo})])
def test_gains_are_changes_of_variance_and_the_budget_holds(rows_file, variance, options):
    method = rail(base(), branching=Branching(variance=variance, **FEW))
    state, [(episodes, metrics)] = helpers.drive(method, rows_file, **options)
    first, branches = episodes[:8], episodes[8:]
    assert (
        all(e.lineage for e in branches) and 9 <= len(branches) <= 12 and metrics["rail/rollouts"] == len(episodes) / 2
    )
    assert metrics["reward"] == pytest.approx(np.mean([episode.reward for episode in first]))
    assert metrics["sampler_gap"] < 1e-4 and len({e.turns[-1].temperature for e in branches}) > 1

    def variances(episodes):
        groups = {e.group: [o.reward for o in episodes if o.group == e.group] for e in episodes}
        return sum(np.var(rewards, ddof=variance == "sample") for rewards in groups.values())

    assert state.slots["collect"]["traces"].gain.sum() == pytest.approx(
        variances(episodes) - variances(first), abs=1e-6
    )


def collected(rows_file, branching, steps=1, reward=helpers.high_bytes, believing=None):
    """The branches of the last step, and the controller after each."""
    method = rail(base(reward), branching=branching)
    ctx = helpers.setup(method, rows_file)
    state, controllers = method.init(ctx), []
    if believing:
        layers = state.slots["collect"]["controller"].layers
        layers[:] = [(np.zeros_like(weight), bias) for weight, bias in layers]
        layers[1][0][0, 0] = layers[2][0][0, 0] = 1
        for name, weight in believing.items():
            layers[0][0][Features._fields.index(name), 0] = weight
    for step in range(1, steps + 1):
        state, episodes, _ = method.step(state, ctx.at(step).tasks, ctx.at(step))
        controllers.append(state.slots["collect"]["controller"].layers)
    return [episode for episode in episodes if episode.lineage], controllers


def test_the_live_controller_takes_its_best_arm_only_above_the_gate(rows_file):
    live, hot = {"shadow_steps": 0, "explore": 0, "anchors": 1} | FEW, {"temperature": 1}
    branches, _ = collected(rows_file, Branching(**live), believing=hot)
    assert [episode.turns[-1].temperature for episode in branches] == [1.3] * 4  # of equal gains, the cheaper count
    assert len(collected(rows_file, Branching(**live), believing=hot | {"continuations": 1})[0]) == 8
    assert not collected(rows_file, Branching(**live, gate=0.5), believing=hot)[0]
    assert not collected(rows_file, Branching(**live, cost=3), believing=hot)[0]
    assert collected(rows_file, Branching(**live | {"explore": 1}, gate=0.5), believing=hot)[0]


def test_the_controls(rows_file):
    ties = Branching(chooser="ties", **FEW)
    assert not collected(rows_file, ties, reward=lambda completion_ids: sum(completion_ids))[0]
    assert collected(rows_file, ties, reward=lambda: 0)[0]
    for chooser, learns in (("frozen", False), ("controller", True)):
        _, controllers = collected(rows_file, Branching(chooser=chooser, shadow_steps=1, explore=1, **FEW), 2)
        assert (helpers.distance(*controllers) > 0) == learns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base": "sft"}, "must be an online method"),
        ({"counts": "4,0"}, "--counts must be at least 1"),
        ({"temperatures": "0,1"}, "must all be above 0"),
        ({"rollout_budget": 1}, "leaves no room for 4 continuations"),
        ({"chooser": "ties", "gate": 0.1}, "--gate does nothing beside --chooser ties"),
        ({"base": "ppo"}, "--group-size of 2 or more"),
        ({"max_sampled_tokens": 100}, "give --shadow-steps too"),
        ({"explore": 2}, "between 0 and 1"),
    ],
)
def test_bad_input_is_refused_before_loading(rows_file, tmp_path, no_loading, options, message):
    with pytest.raises(InputError, match=message):
        helpers.train("rail", rows_file, tmp_path / "run", reward="final_number", **options)


def test_revisions_are_neither_branched_nor_made_of_branches(rows_file):
    graped = grape(rubric="tests/rubric.toml", judge=helpers.judge, revisions=2, group_size=4, sampling=SAMPLING)
    _, [(episodes, metrics)] = helpers.drive(rail(graped, branching=Branching(**FEW)), rows_file)
    revisions = [episode for episode in episodes if episode.task.prompt_ids]
    assert len(revisions) == 4 and all(episode.group < 0 and not episode.lineage for episode in revisions)
    assert metrics["revision/groups"] == 2 and metrics["rail/interventions"] > 0


def all_three(reward):
    return pipo(rail(pats(base(reward), success_reward=0.5), branching=Branching(shadow_steps=2, **FEW)), window=2)


@pytest.mark.slow
def test_pipo_rail_and_pats_run_together_and_resume(rows_file, tmp_path):
    options = {"env": worlds.fussy, "reward": "env"}
    unbroken = helpers.train(all_three, rows_file, tmp_path / "unbroken", steps=4, **options)
    for steps in (1, 3, 4):
        resumed = helpers.train(all_three, rows_file, tmp_path / "resumed", steps=steps, **options)
    helpers.assert_same_run(resumed, unbroken)
    last = unbroken.metrics[-1]
    assert last["pipo/replay/grad_norm"] > 0 and last["rail/live"] and last["pats/shown_tokens"] > 0
    assert max(unbroken.curve("sampler_gap").values()) < 1e-4
