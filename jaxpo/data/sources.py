"""Read rows from a JSONL or JSON file, a TFDS data set, a built-in task or a folder of ALFWorld games."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxpo.data import procedural, tfds
from jaxpo.errors import InputError, Unavailable, did_you_mean, require

Row = Mapping[str, Any]

_GAME = "game.tw-pddl"


@dataclasses.dataclass(frozen=True)
class Task:
    """One row of data, drawn for a step.

    Attributes:
        row: Its columns.
        place: Where it came from, for messages.
        id: Its position in the run's stream of rows. Episodes of one task form a group.
        prompt_ids: Token ids to continue from instead of the row's prompt, for one turn and with no environment.
        start: The environment's first state.
    """

    row: Row
    place: str
    id: int = 0
    prompt_ids: tuple[int, ...] | None = None
    start: Any = dataclasses.field(default=None, repr=False, compare=False)


def is_built_in(source: str) -> bool:
    return re.split("[:@]", source)[0] in procedural.TASKS and not Path(source).is_file()


def read_source(source: str, default_split: str = "train") -> list[Task]:
    """Every row of `FILE`, `tfds:NAME[@SPLIT]` or `TASK[:KEY=VALUE,...][@SPLIT]`."""
    name, _, split = source.partition("@")
    rows: Iterable[tuple[str, Any]]
    require(not source.startswith("hf:"), f"{source}: hub data sets are not supported. Save it with .to_json(FILE).")
    if source.startswith("tfds:"):
        rows = _numbered(source, tfds.read(name.removeprefix("tfds:"), split or default_split))
    elif is_built_in(source):
        rows = _numbered(f"{name}@{split or default_split}", procedural.generate(name, split or default_split))
    elif Path(source).expanduser().is_dir():
        rows = _read_games(source)
    else:
        rows = _read_file(source)
    tasks: list[Task] = []
    for place, row in rows:
        require(isinstance(row, dict), f"{place}: a row must be a JSON object, not {json.dumps(row)[:40]}.")
        tasks.append(Task(row, place, len(tasks)))
    require(tasks, f"{source} has no rows.")
    return tasks


def fingerprint(tasks: Iterable[Task]) -> str:
    digest = hashlib.sha256()
    for task in tasks:
        digest.update(json.dumps(task.row, sort_keys=True).encode())
    return digest.hexdigest()[:16]


def _numbered(source: str, rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _read_games(source: str) -> Iterator[tuple[str, Any]]:
    """ALFWorld keeps a game in `TYPE-OBJECTS/TRIAL/`."""
    games = sorted(Path(source).expanduser().resolve().rglob(_GAME))
    require(games, f"{source} is a folder with no ALFWorld games ({_GAME}). For other data, name the file.")
    for game in games:
        kind, digest = game.parent.parent.name.partition("-")[0], hashlib.sha256(game.read_bytes()).hexdigest()[:16]
        yield str(game), {"game": str(game), "task_type": kind, "digest": digest}


def _read_file(source: str) -> Iterator[tuple[str, Any]]:
    try:
        content = Path(source).expanduser().read_bytes()
        text = content.decode(json.detect_encoding(content))
    except FileNotFoundError:
        raise Unavailable(
            f"There is no data file {source}. Give a JSONL or JSON file, tfds:NAME, or a built-in task "
            f"({', '.join(procedural.TASKS)}).{did_you_mean(source, procedural.TASKS)}"
        ) from None
    except OSError as error:
        raise InputError(f"The data file {source} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}, line {line}: not UTF-8 text. Save it as JSONL or JSON in UTF-8.") from error

    if re.match(r"\s*(\[|\{[ \t]*[\r\n])", text):  # an array, or an indented object: one document
        document = _parse(text, source, 1)
        yield from _numbered(source, document if isinstance(document, list) else _rows_within(document, source))
        return
    # Not `splitlines`, which also breaks at characters that JSON strings may hold.
    for number, line_text in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line_text.strip():
            yield f"{source}, line {number}", _parse(line_text, source, number)


def _rows_within(document: dict[str, Any], source: str) -> list[Any]:
    """The rows of an object such as `{"data": [...]}`; an object that holds no list of rows is one row itself."""

    def holds_rows(value: Any) -> bool:
        return isinstance(value, list) and any(isinstance(item, dict) and "role" not in item for item in value)

    lists = [key for key, value in document.items() if holds_rows(value)]
    require(len(lists) < 2, f"{source} holds several lists of rows ({', '.join(lists)}). Save each as its own file.")
    return document[lists[0]] if lists else [document]


def _parse(text: str, source: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{source}, line {first_line + error.lineno - 1}"
        raise InputError(
            f"{place}: not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source}, line {first_line}: not readable as JSON: {error}") from error
