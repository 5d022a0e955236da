"""ALFWorld's three splits of games, for `--env alfworld`."""

from collections.abc import Callable, Iterable, Iterator

from jaxpo.benchmarks import files
from jaxpo.data import Row
from jaxpo.envs import folders

_FOLDERS = {"train": "train", "validation": "valid_seen", "test": "valid_unseen"}


def games(split: str) -> Iterator[Row]:
    how = f"`alfworld-download` fetches it, as json_2.1.1/{_FOLDERS[split]} in its data folder."
    folder = files.downloaded(f"alfworld/{_FOLDERS[split]}", how)
    return (row for _, row in folders.rows_in(str(folder)))


SETS: dict[str, Callable[..., Iterable[Row]]] = {"alfworld": games}
