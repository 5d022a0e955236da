import dataclasses

import numpy as np
import pytest

from jaxpo import Episode, InputError, Task, Turn, to_batch
from tests.helpers import episode


def with_turns(*turns):
    return dataclasses.replace(episode(0, [1], [1]), turns=turns)


def test_the_mask_comes_from_lengths_even_where_padding_is_the_stop_token():
    batch = to_batch([episode(0, [1], [5, 6, 0])], max_tokens=5)
    assert batch.tokens.tolist() == [[5, 6, 0, 0, 0]] and batch.mask.tolist() == [[1, 1, 1, 0, 0]]


def test_a_turn_that_extends_the_last_shares_its_row():
    batch = to_batch([with_turns(Turn((1,), (8, 3)), Turn((1, 8, 3, 4), (5,), temperature=0.5, min_tokens=3))], 4)
    assert batch.prompts == ((1,),) and batch.tokens.tolist() == [[8, 3, 4, 5]]
    assert batch.mask.tolist() == [[1, 1, 0, 1]]
    assert batch.temperature.tolist() == [[1, 1, 1, 0.5]] and batch.stop_banned.tolist() == [[0, 0, 0, 1]]


def test_a_rewritten_history_starts_a_new_row():
    batch = to_batch([with_turns(Turn((1,), (8, 3)), Turn((1, 3, 4), (5,)))])
    assert batch.prompts == ((1,), (1, 3, 4)) and batch.episode.tolist() == [0, 0]


def test_an_unscored_episode_is_not_trained_on():
    batch = to_batch([episode(0, [1], [2], scored=True, reward=reward) for reward in (0.0, None)])
    assert batch.mask.sum(axis=1).tolist() == [1, 0]
    np.testing.assert_array_equal(batch.columns["reward"], [0, np.nan])


def test_numeric_data_and_slot_columns_are_offered_but_never_shadow_the_trainers():
    row = {"weight": 2, "name": "x", "old_logp": 1.0}
    batch = to_batch([Episode((0, 0), Task(row, ""), (Turn((1,), (2,)),), columns={"bonus": 3})])
    assert {name: values.tolist() for name, values in batch.columns.items()} == {"weight": [2], "bonus": [3]}


def test_a_column_of_the_wrong_shape_is_refused():
    with pytest.raises(InputError, match="must be"):
        to_batch([episode(0, [1], [2])]).with_columns(advantage=np.zeros(3))
