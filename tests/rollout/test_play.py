"""Episodes of several turns: their tokens, their history, their branches and their failures."""

import dataclasses
import functools
import sys
import threading

import jax
import numpy as np
import pytest

import jaxpo
from jaxpo import Environment, Feedback, InputError
from jaxpo.data.tokenize import Encoder
from jaxpo.data.tokenizers import ByteTokenizer, HubTokenizer
from jaxpo.rewards.scoring import resolve_rewards, score
from jaxpo.rollout import actor as acting
from jaxpo.rollout.environment import step_all
from jaxpo.rollout.play import Position, branch_point, play
from tests import helpers, worlds

ENCODER = Encoder(ByteTokenizer(), tuple(range(2, 12)))
CONFIG = dataclasses.replace(helpers.SMALL, vocab_size=ByteTokenizer.vocab_size + 2)
WINDOWED = dataclasses.replace(CONFIG, window=20, sliding_layers=(0,), attention_cap=5.0)
SAMPLING = jaxpo.Sampling(8, 2, 0.9)


def starts(count=3):
    tasks = [jaxpo.Task({"prompt": prompt}, f"row {n}", n) for n, prompt in enumerate(["1+2=", "a longer one " * 8])]
    return [
        Position(jaxpo.Episode((1, count * task.id + n), task, ()), ENCODER.prompt(task.row), ())
        for task in tasks
        for n in range(count)
    ]


def played(model, environment=None, positions=None, longest=1000, **settings):
    actor = acting.PolicyActor(model, ENCODER.tokenizer, SAMPLING, jax.random.key(0), 8, **settings)
    return play(environment or worlds.echo(turns=5), positions or starts(), actor, ENCODER, longest)


def assert_trainer_agrees(model, episodes, atol=5e-5):
    batch = jaxpo.to_batch(episodes)
    assert len(batch.mask) == len(episodes) and batch.mask.sum() == sum(episode.length for episode in episodes)
    np.testing.assert_allclose(helpers.logp(model, batch) * batch.mask, batch.columns["sampler_logp"], atol=atol)


@pytest.fixture(scope="module")
def model():
    return helpers.small_model(stop_ids=ENCODER.stop_ids, config=CONFIG)


@pytest.fixture(scope="module")
def episodes(model):
    return played(model)


def test_the_trainer_agrees_with_the_sampler_on_every_turn(model, episodes):
    assert len({len(episode.turns) for episode in episodes}) > 1
    assert {episode.ending for episode in episodes} == {"done", "turns"}
    assert max(len(episode.turns[-1].context) for episode in episodes) > 128  # so the history has grown
    assert_trainer_agrees(model, episodes)


@pytest.mark.integration
@pytest.mark.parametrize(
    "settings",
    [{"config": WINDOWED}, {"mesh": helpers.CUBE}, {"dtype": "bfloat16"}],
    ids=["window", "mesh", "bfloat16"],
)
def test_they_agree_on_other_models(settings):
    other = helpers.small_model(**{"stop_ids": ENCODER.stop_ids, "config": CONFIG} | settings)
    assert_trainer_agrees(other, played(other), 0.15 if "dtype" in settings else 5e-5)


@pytest.mark.integration
def test_they_agree_after_an_observation_that_is_read_in_pieces(model):
    long_winded = Environment(None, lambda state, action: (state, Feedback("z" * 300 + action)), 2)
    assert_trainer_agrees(model, played(model, long_winded))


@pytest.mark.integration
@pytest.mark.parametrize("settings", [{"keeps_history": False}, {"slots": 2}, {}], ids=["off", "slots", "outgrown"])
def test_reading_the_history_again_gives_the_same_episodes(model, episodes, settings, monkeypatch):
    calls, original = [], acting.generate_from
    monkeypatch.setattr(acting, "generate_from", lambda *given: calls.append(1) or original(*given))
    if not settings:
        monkeypatch.setattr(acting.History, "fits", lambda *_: not calls)
    again = played(model, **settings)
    assert len(calls) == (not settings)
    assert [[turn.ids for turn in e.turns] for e in again] == [[turn.ids for turn in e.turns] for e in episodes]


def test_a_context_is_the_last_one_with_its_action_and_observation(episodes):
    for episode in episodes:
        for before, turn in zip(episode.turns, episode.turns[1:], strict=False):
            assert turn.context == before.context + before.ids + tuple(before.feedback.text.encode())
            assert turn.state == (*before.state, before.text)


def test_a_branch_shares_its_past_and_no_more(model, episodes):
    parent = max(episodes, key=lambda episode: len(episode.turns))
    points = [(1, 0)] * 3 + [(2, 1)] * 3
    positions = [branch_point(parent, *point) for point in points]
    positions = [p._replace(episode=dataclasses.replace(p.episode, id=(2, n))) for n, p in enumerate(positions)]
    branches = played(model, positions=positions)
    assert_trainer_agrees(model, branches)
    for (turn, token), branch in zip(points, branches, strict=True):
        assert branch.turns[:turn] == parent.turns[:turn] and len(branch.feedback) <= 5
        assert branch.turns[turn].ids[:token] == parent.turns[turn].ids[:token]
    for branch in branches[3:]:
        stem, rest = branch.turns[2:4]
        assert stem.feedback is None and len(stem.ids + rest.ids) <= 8 and rest.min_tokens == 1
        if len(branch.turns) > 4:  # the environment was given the whole action
            whole = [token for token in stem.ids + rest.ids if token not in ENCODER.stop_ids]
            assert branch.turns[4].state == (*stem.state, ENCODER.tokenizer.decode(whole))
    assert len({branch.turns[1].ids for branch in branches[:3]}) == 3
    with pytest.raises(InputError, match="has no turn 9"):
        branch_point(parent, 9, 0)


def scripted(number, playing):
    return [jaxpo.Turn(position.context, (65 + index, 2), chr(65 + index)) for index, position in playing.items()]


def test_a_conversation_that_outgrows_the_context_says_so():
    endless = Environment(None, lambda state, action: (state, Feedback("0123456789")), 50)
    short, long = play(endless, starts(1), scripted, ENCODER, 110)
    assert (short.ending, len(short.turns), long.ending, len(long.turns)) == ("context", 9, "context", 1)


def spin():
    while True:
        pass


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (sys.exit, "SystemExit"),
        (spin, "more than 0.5 seconds"),
        (functools.partial(threading.Event().wait, 30), "more than 0.5 seconds"),
        (lambda: "text", "must return"),
        (lambda: (0, Feedback(reward=float("nan"))), "finite"),
        (lambda: (0, Feedback(7)), "must be text"),
    ],
)
def test_a_failing_step_costs_its_episode_alone(fault, cause, caplog):
    def step(state, action):
        return fault() if action == "B" else (state, Feedback(reward=1, done=True))

    episodes = play(Environment(None, step, seconds=0.5), starts(2), scripted, ENCODER, 1000)
    assert [jaxpo.rewards.env(episode) for episode in episodes] == [1, None, 1, 1]
    assert score(resolve_rewards("env,brevity"), episodes, 1, 1)[1].reward is None
    assert episodes[1].excluded and cause in episodes[1].error and "1 of 4 episodes" in caplog.text


def test_many_failures_stop_the_run_with_the_cause():
    with pytest.raises(InputError, match=r"failed in 4 of 4 episodes.*row 0: KeyError"):
        play(Environment(None, lambda state, action: {}[action]), starts(2), scripted, ENCODER, 1000)


def test_steps_run_on_as_many_threads_as_the_environment_allows():
    together = threading.Barrier(3, timeout=10)
    environment = Environment(None, lambda state, action: (together.wait() * 0 + state, Feedback()), threads=3)
    assert [state for state, _ in step_all(environment, [(n, "") for n in range(6)])] == list(range(6))


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_a_conversation_has_the_tokens_of_the_whole_chat_template(smol, is_cut_off):
    tokenizer = HubTokenizer(smol)
    encoder, row = Encoder(tokenizer, (tokenizer.eos_id,)), {"prompt": [{"role": "user", "content": "Guess."}]}
    action = tokenizer.encode("Is it 7?", start=False) + (tokenizer.eos_id,) * (not is_cut_off)
    messages = [*row["prompt"], {"role": "assistant", "content": "Is it 7?"}, {"role": "user", "content": "Higher."}]
    assert encoder.prompt(row) + action + encoder.between(row, action[-1], "Higher.") == encoder.prompt(
        {"prompt": messages}
    )
