"""The files that users download, which lie under `$JAXPO_DATA`."""

import os
import zlib
from pathlib import Path

from jaxpo.data import benchmarks
from jaxpo.errors import Unavailable


def folder() -> Path:
    return Path(os.environ.get("JAXPO_DATA") or "~/.local/share/jaxpo").expanduser().absolute()


def downloaded(relative: str, how: str) -> Path:
    """The path of a file or a folder that must be there. `how` is a sentence that says what to download.

    A sweep's runs are named by the content of all that their sets and their environment ask for here.
    """
    if not (path := folder() / relative).exists():
        raise Unavailable(f"{path} is missing. {how} Put it there, or set JAXPO_DATA to a folder that has {relative}.")
    benchmarks.note_file(path)
    return path


def is_in_split(text: str, split: str) -> bool:
    """For a set without validation rows: one training row in twenty becomes one, by its text. Test rows all pass."""
    return split == "test" or (zlib.crc32(text.encode()) % 20 == 0) == (split == "validation")


def version(*paths: Path) -> str:
    """A digest of these files and folders, for an `Environment` that reads more than its rows hold."""
    return benchmarks.digest_of_paths(paths)
