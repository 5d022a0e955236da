import pytest

from jaxpo import InputError, codec, envs
from jaxpo.data.procedural import generate


def play(environment, row, actions=None):
    state, told = environment.reset(row)[0], []
    while len(told) < len(actions or range(environment.turns)) and not (told and told[-1].done):
        state, feedback = environment.step(state, actions[len(told)] if actions else environment.expert(state))
        told.append(feedback)
    return told


@pytest.mark.parametrize("name", ["household", "repair"])
def test_the_expert_solves_every_held_out_problem(name):
    episodes = [play(getattr(envs, name)(), row) for row in generate(name, "test")]
    assert all(sum(one.reward for one in told) == 1 and all(one.valid for one in told) for told in episodes)
    assert len({len(told) for told in episodes}) > 1
    with pytest.raises(InputError, match=f"plays the rows of --data {name}"):
        getattr(envs, name)().reset(generate("sums", "test")[0])


@pytest.mark.parametrize("name", ["household", "repair", "notes"])
def test_a_state_is_stored_without_the_name_of_its_module(name):
    state = getattr(envs, name)().reset(generate(name, "test")[0])[0]
    assert codec.from_bytes(stored := codec.to_bytes(state)) == state and b"jaxpo.envs" not in stored


def test_the_household_pays_only_for_the_thing_in_its_place():
    row = {"prompt": "Put egg in box. Places: bed box tub.", "answer": "tub"}
    actions = ["take egg", "go box", "put egg", "go tub", "take cup", "take egg", "put egg", "take egg", "go box"]
    told = play(envs.household(), row, [*actions, "put egg"])
    assert " ".join(one.text for one in told) == "No. See none. No. See egg. No. Got. Ok. Got. See none. Ok."
    assert [one.reward for one in told] == [0] * 9 + [1]


def test_repair_pays_the_change_in_tests_passed():
    told = play(envs.repair(), {"prompt": "a1 b2 fails a3:", "answer": "a3 b4"}, ["a3 b2", "a3 b4 b2", "a3 b4"])
    assert [(one.text, one.reward) for one in told] == [(" fails b4:", 0.5), (" error:", -0.5), (" passes", 1)]
