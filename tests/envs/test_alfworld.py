"""ALFWorld's games through the adapter. `make test-alfworld` installs its package."""

import random
import sys

import pytest

import jaxpo
from jaxpo import InputError, envs
from jaxpo.data.sources import as_tasks, placed_rows
from jaxpo.envs import folders
from jaxpo.envs.alfworld import _Engines
from tests import helpers


@pytest.fixture
def games(monkeypatch, tmp_path):
    pytest.importorskip("textworld", reason="the extra alfworld is not installed")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    return helpers.public_data("alfworld")


def tasks_in(folder):
    return list(as_tasks(placed_rows(str(folder), "train", folders.rows_in)))


def test_a_folder_of_games_is_data(tmp_path):
    with pytest.raises(InputError, match="no ALFWorld games"):
        tasks_in(tmp_path)
    (game := tmp_path / "train" / "pick_two-Book-None-Desk-3" / "trial_1" / "game.tw-pddl").parent.mkdir(parents=True)
    game.write_text("{}")
    [task] = tasks_in(tmp_path)
    assert (task.row["game"], task.row["task_type"]) == (str(game.resolve()), "pick_two")
    game.write_text("[]")
    assert tasks_in(tmp_path)[0].row != task.row


def test_without_the_package_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "textworld", None)
    with pytest.raises(InputError, match=r"pip install 'jaxpo\[alfworld\]'"):
        envs.alfworld()


@pytest.mark.slow
def test_the_expert_wins_every_game(games):
    world, tasks = envs.alfworld(open_games=2), tasks_in(games)
    assert len(tasks) == 48 and len({task.row["task_type"] for task in tasks}) == 6
    for task in tasks:
        (state, prompt), rewards = world.reset(task.row), []
        assert "Your task is to:" in prompt
        while not any(rewards):
            state, feedback = world.step(state, world.expert(state))
            assert feedback.valid and feedback.done == bool(feedback.reward), task.place
            rewards.append(feedback.reward)
        assert sum(rewards) == 1 and len(rewards) <= world.turns


@pytest.mark.slow
def test_any_earlier_state_steps_as_a_game_played_straight_through(games, monkeypatch):
    import textworld
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

    rng, world, arguments = random.Random(0), envs.alfworld(commands=False, open_games=2), sys.argv
    rows = [task.row for task in tasks_in(games)[::40]]
    states = [world.reset(row)[0] for row in rows]
    for _ in range(14):
        state = rng.choice(states[-4:])
        states.append(world.step(state, f"<action>{rng.choice(state.scene.admissible).upper()}</action>")[0])
    assert sys.argv is arguments and world.step(state, "dance") == (
        state,
        jaxpo.Feedback("Nothing happens.", valid=False),
    )
    monkeypatch.setattr(sys, "argv", arguments)
    for state in states[-5:]:
        asked = textworld.EnvInfos(admissible_commands=True)
        game = textworld.start(state.file, asked, wrappers=[AlfredDemangler(shuffle=False)])
        game.reset()
        last = [game.step(command)[0] for command in state.done][-1]
        assert (last.feedback, tuple(last.admissible_commands)) == state.scene[:2]

    monkeypatch.setattr(_Engines, "opening", lambda *_: pytest.fail("an opening was not kept"))
    assert [envs.alfworld(commands=False).reset(row)[0] for row in rows] == states[:2]


@pytest.mark.slow
def test_a_pretrained_model_trains_on_it(games, smol, tmp_path):
    data = next(games.glob("valid_seen/pick_and_place_simple-Book-None-Sofa-*"))
    shared = {"env": "alfworld", "data": data, "chat": True, "mesh": "data=1", "batch_size": 1, "quiet": True}
    shared |= {"env.commands": False, "env.turns": 5}
    taught = jaxpo.train("sft", model=smol, out=tmp_path / "sft", steps=5, lr=1e-4, **shared)
    assert taught.curve("loss")[5] < taught.curve("loss")[1] / 2
    run = jaxpo.train("grpo", model=taught, out=tmp_path / "grpo", steps=2, max_new_tokens=16, **shared)
    assert all(line["turns"] > 1 and line["invalid_actions"] < 1 and line["sampler_gap"] < 0.05 for line in run.metrics)
