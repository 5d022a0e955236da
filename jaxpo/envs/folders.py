"""Data that an environment keeps as a folder. ALFWorld has a file for each game, in `TYPE-OBJECTS/TRIAL/`."""

from collections.abc import Iterator
from pathlib import Path

from jaxpo.data.sources import Row
from jaxpo.errors import require
from jaxpo.identity.files import digest

GAME = "game.tw-pddl"


def files_in(folder: Path) -> list[Path]:
    return sorted(folder.rglob(GAME))


def rows_in(source: str) -> Iterator[tuple[str, Row]]:
    games = files_in(Path(source).expanduser().resolve())
    require(games, f"{source} is a folder with no ALFWorld games ({GAME}). For other data, name the file.")
    for game in games:
        yield (
            str(game),
            {"game": str(game), "task_type": game.parent.parent.name.partition("-")[0], "digest": digest(game)},
        )
