"""Credit and metrics for each turn, and environments through the commands."""

import dataclasses
import itertools
import types

import numpy as np
import pytest

import jaxpo
from jaxpo import Feedback, InputError, Turn
from jaxpo.metrics.episodes import summarise_held_out
from jaxpo.sweeps.plan import make_plan
from jaxpo.sweeps.spec import read_spec
from tests import helpers, worlds

CTX = types.SimpleNamespace(environment=worlds.echo(), sampling=jaxpo.Sampling(2))
PLAYED = {"env": "tests/worlds.py:echo", "group_size": 4, "max_new_tokens": 8}


def episode(shares, group=0):
    """Two generated tokens a turn, and one of observation."""
    changes = np.diff([0, *shares])
    turns = [Turn((1, *(7, 8, 9) * n), (7, 8), feedback=Feedback("\t", change)) for n, change in enumerate(changes)]
    return jaxpo.Episode((0, 0), jaxpo.Task({}, "test", group), tuple(turns), True, shares[-1], ending="turns")


def credit(mode, *histories, advantage=jaxpo.advantages.group_relative):
    batch = jaxpo.methods.per_turn(mode, advantage).step(None, list(map(episode, histories)), CTX)[1]
    assert not batch.columns["advantage"][~batch.mask].any()
    return [row[mask][::2].tolist() for row, mask in zip(batch.columns["advantage"], batch.mask, strict=True)]


@pytest.mark.parametrize(
    ("mode", "returns"),
    [
        ("ratio", [[1], [2 / 3, 0.75, 1], [0.25, 0.125, 0.25]]),
        ("delta", [[1], [1, 0.5, 0.5], [0.25, -0.25, 0.25]]),
        ("outcome", [[1], [1, 1, 1], [0, 0, 0]]),
    ],
)
def test_returns_by_hand(mode, returns):
    found = credit(mode, [1], [0.5, 0.5, 1], [0.5, 0, 0.25], advantage=lambda reward: reward)
    assert found == [pytest.approx(row) for row in returns]


def test_delta_has_the_expected_gradient_of_grpo_on_the_final_share():
    """Over every group of two episodes, for a policy with one coin at each history. What came before is a baseline."""
    rng = np.random.default_rng(0)
    paths = list(itertools.product((0, 1), repeat=3))
    chance = {path[:turn]: rng.uniform(0.2, 0.8) for path in paths for turn in range(3)}
    share = {path[: turn + 1]: rng.uniform(0, 0.9) for path in paths for turn in range(3)}

    def probability(path):
        return np.prod([chance[path[:t]] if path[t] else 1 - chance[path[:t]] for t in range(3)])

    def centred(reward):
        return reward - reward.mean()

    delta, final = dict.fromkeys(chance, 0.0), dict.fromkeys(chance, 0.0)
    for own, other in itertools.product(paths, repeat=2):
        histories = [[share[path[: t + 1]] for t in range(3)] for path in (own, other)]
        for t, advantage in enumerate(credit("delta", *histories, advantage=centred)[0]):
            slope = probability(own) * probability(other) * (own[t] - chance[own[:t]])
            delta[own[:t]] += slope * advantage
            final[own[:t]] += slope * (share[own] - share[other]) / 2
    assert delta == pytest.approx(final, abs=1e-7) and max(map(abs, final.values())) > 0.001


def test_a_solved_episode_stays_in_the_baseline_of_later_turns():
    assert credit("ratio", [1], [0, 0, 0])[1] == pytest.approx([-(0.5**0.5)] * 3, abs=1e-3)


@pytest.mark.parametrize("mode", ["ratio", "delta", "outcome"])
def test_neither_failing_slowly_nor_spoiling_the_first_attempt_pays(mode):
    others = [h for n in (2, 3) for h in itertools.product([0, 0.5, 0.9, 1], repeat=n) if 1 not in h[:-1]]
    others = [history for history in others if len(history) == 3 or history[-1] == 1]
    at_once, *rest = (advantages[0] for advantages in credit(mode, [1], *others))
    first = dict(zip(others, rest, strict=True))
    for history, advantage in first.items():
        assert advantage < at_once if history[-1] < 1 or mode == "ratio" else advantage == at_once
        assert first[0, *history[1:]] <= advantage


def test_turn_metrics_by_hand():
    histories = [[1], [0.5, 1], [0.5, 0, 1], [0, 0, 0], [1, 0.5]]
    found = summarise_held_out([episode(history, group) for group, history in enumerate(histories)])
    expected = {"solved_by_turn_1": 0.4, "solved_by_turn_2": 0.6, "solved_by_turn_3": 0.8, "solved": 0.6}
    expected |= {
        "repair_rate": 2 / 3,
        "regressed": 0.4,
        "fixed": 2,
        "broken": 1,
        "turns": 2.2,
        "solved_stderr": 0.06**0.5,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("tapr", {}, "needs an --env"),
        ("grpo", {"reward": "env"}, "needs an --env"),
        ("dpo", {"env": worlds.echo}, "takes no --env"),
        ("rrpo", {"env": worlds.echo}, "takes no --env"),
        ("grape", {"env": worlds.echo, "rubric": "tests/rubric.toml", "judge": helpers.judge}, "takes no --env"),
        ("tapr", {"env": "househld"}, "Did you mean 'household'"),
        ("tapr", {"env": worlds.echo, "env.turn": 2}, "Did you mean 'turns'"),
        ("tapr", {"env": worlds.echo, "env.turns": 0}, "--env.turns must be at least 1"),
        ("tapr", {"env": lambda: 3}, "must return a jaxpo.Environment"),
        ("tapr", {"env": lambda: jaxpo.Environment(lambda row: row["x"], None)}, "line 1: the environment failed to"),
        ("sft", {"env": lambda: jaxpo.Environment(None, None)}, "has no expert"),
    ],
)
def test_bad_input_is_refused_before_loading(rows_file, tmp_path, no_loading, method, options, message):
    with pytest.raises(InputError, match=message):
        helpers.train(method, rows_file, tmp_path / "run", **options)


def test_sft_imitates_the_experts_actions_and_not_the_observations(rows_file):
    _, [(episodes, metrics)] = helpers.drive(jaxpo.methods.sft(), rows_file, env=lambda: worlds.echo(turns=1))
    assert [[turn.ids for turn in episode.turns] for episode in episodes] == [[(ord("x"), 256)]] * 2
    assert metrics["loss"] > 0


@pytest.mark.integration
@pytest.mark.parametrize("method", ["tapr", "grpo", "pipo", "ppo", "dapo", "rft"])
def test_a_method_trains_in_an_environment(rows_file, tmp_path, method):
    run = helpers.train(
        method, rows_file, tmp_path / "run", steps=2, **PLAYED | ({"reward": "env"} if method == "grpo" else {})
    )
    assert all(line["turns"] > 1 and line["grad_norm"] > 0 and line["sampler_gap"] < 1e-4 for line in run.metrics)
    for line in run.samples:
        assert line["reward"] == pytest.approx(sum(turn["reward"] for turn in line["turns"]))
    assert '<pre class="observation">&lt;ab' in run.report.read_text()


@pytest.mark.integration
def test_eval_plays_the_runs_environment(rows_file, held_file, tmp_path):
    options = PLAYED | {"eval_data": held_file, "eval_temperature": 1.0, "env.turns": 2}
    run = helpers.train("tapr", rows_file, tmp_path / "run", steps=0, **options)
    found = jaxpo.evaluate(run, mesh="data=1", temperature=1.0)
    assert found["reward"] == run.curve("eval/reward")[0] and 1 < found["turns"] <= 2
    assert jaxpo.evaluate(run, mesh="data=1", **{"env.turns": 1})["turns"] == 1


@pytest.mark.parametrize(("shares", "total"), [([0.2, 0.8, 0], 0), ([0.9, 0.3, 1], 1)])
def test_changes_add_up_without_residue(shares, total):
    assert jaxpo.rewards.env(episode(shares)) == total


def test_another_reward_reaches_every_turn():
    penalised = dataclasses.replace(episode([0.5, 1]), reward=0.75)
    batch = jaxpo.methods.per_turn("delta", lambda reward: reward).step(None, [penalised], CTX)[1]
    assert batch.columns["advantage"][batch.mask].tolist() == [0.75, 0.75, 0.25, 0.25]


def test_an_experts_episode_is_never_cut_short(rows_file):
    with pytest.raises(InputError, match="the expert's episode takes more than 12 tokens"):
        helpers.drive(
            jaxpo.methods.sft(),
            rows_file,
            env=lambda: dataclasses.replace(worlds.echo(), expert=lambda state: "y"),
            max_length=12,
        )


def test_a_sweep_implies_the_reward_and_hands_its_warm_start_the_environment(tmp_path):
    (file := tmp_path / "study.toml").write_text(
        'method = "grpo"\nseeds = [0, 1]\nwarm_start.steps = 1\narms.grpo = {}\narms.tapr.method = "tapr"\n'
        'args = { model = "tiny", data = "repair", env = "repair", max_new_tokens = 12 }'
    )
    jobs = make_plan(read_spec(file), tmp_path / "out").jobs.values()
    assert sorted((job.method, job.options["env"]) for job in jobs) == [
        (name, "repair") for name in ("grpo", "grpo", "sft", "tapr", "tapr")
    ]
