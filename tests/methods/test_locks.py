"""The locks that the studies of PATS and RAIL play."""

import itertools
from pathlib import Path

import pytest

from experiments.pats import locks
from jaxpo.data.tokenizers import load_tokenizer
from jaxpo.methods.papers.pats.bank import render
from jaxpo.methods.papers.pats.refiners import advice, warning


def reward_of(world, row, keys):
    state, _ = world.reset(row)
    for key in keys:
        state, feedback = world.step(state, key)
        if feedback.done:
            return feedback.reward


def test_one_guess_in_256_opens_a_lock_and_practice_does_not_tell_which():
    guesses = list(itertools.product(*([f"b{dial}{number}" for number in "1234"] for dial in "WXYZ")))
    rows = [{"task_type": "b", "prompt": str(number)} for number in range(200)]
    opening = [keys for keys in guesses if reward_of(locks.locks(), rows[0], keys)]
    assert opening == [("bW2", "bX4", "bY1", "bZ3")]
    assert sum(reward_of(locks.locks(practice=True), row, opening[0]) for row in rows) < 5


@pytest.mark.integration
def test_the_stored_tokenizer_is_up_to_date_and_keeps_every_hint(tmp_path):
    stored = Path(locks.__file__).parent / "tokenizer"
    locks.write_tokenizer(tmp_path)
    tokenizer, hints = load_tokenizer(stored), [advice("aW1"), warning("fZ4")]
    assert tokenizer.pieces() == load_tokenizer(tmp_path).pieces()
    assert [tokenizer.decode(tokenizer.encode(hint, start=False)) for hint in hints] == hints
    ids = tokenizer.encode(render(hints) + "Set aW.\n", start=False)
    assert [tokenizer.decode([one]) for one in ids] == ["Hints:", *hints, "Set aW."]
