import pytest

from jaxpo.data.sources import read_source
from jaxpo.errors import Unavailable


def test_each_split_is_its_folder_of_games(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPO_DATA", str(tmp_path))
    (game := tmp_path / "alfworld/valid_unseen/pick_two-Book-None-Desk-3/trial_1/game.tw-pddl").parent.mkdir(
        parents=True
    )
    game.write_text("{}")
    [task] = read_source("benchmark:alfworld@test")
    assert (task.row["game"], task.row["task_type"]) == (str(game.resolve()), "pick_two")
    with pytest.raises(Unavailable, match=r"valid_seen is missing.*alfworld-download"):
        read_source("benchmark:alfworld@validation")
