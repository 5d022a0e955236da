"""Read rows from a file, a data set of the Hub or of TFDS, a benchmark, or a built-in task."""

import dataclasses
import itertools
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxpo.codec import stored_by_name
from jaxpo.data import benchmarks, conventions, documents, formats, hub, mixes, names, procedural, tfds
from jaxpo.errors import InputError, Unavailable, did_you_mean, require

Row = Mapping[str, Any]


@stored_by_name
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


def library_of(source: str) -> ModuleType | None:
    """What reads a data set that is named, and perhaps downloaded."""
    return hub if source.startswith("hf:") else tfds if source.startswith("tfds:") else None


def is_built_in(source: str) -> bool:
    return re.split("[:@]", source)[0] in procedural.TASKS and not Path(source).is_file()


def held_out_of(source: str) -> dict[str, str]:
    """For each held-out split that training on this source brings along, the source that has it."""
    splits: Sequence[str] = ()
    if is_built_in(source):
        splits = ("validation", "test")
    elif benchmarks.is_benchmark(source):
        splits = benchmarks.brought_along(source)
    return dict.fromkeys(splits, source.partition("@")[0])


def anchored(source: str, directory: Path, default_split: str) -> str:
    """The source as it can be named from anywhere: a file by its whole path, and any other with its split."""
    if parts := mixes.parts_of(source):
        return mixes.as_text([part._replace(source=anchored(part.source, directory, default_split)) for part in parts])
    if mixes.is_in_memory(source):
        return source
    if library_of(source) or is_built_in(source) or benchmarks.is_benchmark(source):
        return source if "@" in source else f"{source}@{default_split}"
    return str(directory / Path(source).expanduser())


def read_source(source: str, default_split: str = "train") -> list[Task]:
    return list(stream(source, default_split))


def read_rows(path: Path) -> Iterator[Row]:
    """The rows of a JSONL, JSON, CSV, TSV or Parquet file, one at a time, as `--data` reads them."""
    return (row for _, row in _rows_of(str(path.absolute()), "train", None))


def stream(source: str, default_split: str = "train") -> Iterator[Task]:
    return as_tasks(placed_rows(source, default_split))


def as_tasks(rows: Iterable[tuple[str, Row]]) -> Iterator[Task]:
    return (Task(row, place, id) for id, (place, row) in enumerate(rows))


def placed_rows(
    source: str,
    default_split: str = "train",
    read_folder: Callable[[str], formats.Placed] | None = None,
    most: int | None = None,
) -> formats.Placed:
    """Every row of a source or of a mix, or the first `most` of each source."""
    parts = mixes.parts_of(source)
    if not parts:
        yield from itertools.islice(_rows_of(source, default_split, read_folder), most)
    for part in parts:
        for place, row in itertools.islice(_rows_of(part.source, default_split, read_folder), most):
            yield place, {**row, mixes.COLUMN: part.name}


def _rows_of(source: str, default_split: str, read_folder: Callable[[str], formats.Placed] | None) -> formats.Placed:
    """Of a file, rows in memory, `hf:NAME[:CONFIG]`, `tfds:NAME`, or `[benchmark:]NAME[:KEY=VALUE,...]`."""
    name, _, split = source.partition("@")
    rows: Iterable[tuple[str, Any]]
    if mixes.is_in_memory(source):
        tables = getattr(source, "tables", {})
        require(source in tables, f"{source} were given from Python, and are not stored. Give them again as data.")
        rows = formats.numbered("the given rows", tables[source])
    elif (library := library_of(source)) is not None:
        rows = formats.numbered(source, library.read(name.partition(":")[2], split or default_split))
    elif benchmarks.is_benchmark(source):
        rows = formats.numbered(f"{name}@{split or default_split}", benchmarks.read(source, default_split))
    elif is_built_in(source):
        rows = formats.numbered(f"{name}@{split or default_split}", procedural.generate(name, split or default_split))
    elif Path(source).expanduser().is_dir():
        if read_folder is None:
            raise InputError(f"{source} is a folder. Name the file that holds the rows.")
        rows = read_folder(source)
    else:
        rows = _read_file(source)
    place = None
    for place, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{place}: a row must be a JSON object, not {reprlib.repr(row)}.")
        if documents.is_too_deep(row):
            raise InputError(f"{place}: nested deeper than the limit of {documents.DEEPEST} levels.")
        if (renaming := names.renaming(tuple(row))) is not None:
            row = {new: row[old] for new, old in renaming}
        if "instances" in row:
            yield from ((place, own) for own in conventions.one_for_each_instance(row))
        else:
            yield place, row
    require(place, f"{source} has no rows.")


def _read_file(source: str) -> Iterator[tuple[str, Any]]:
    if not (path := Path(source).expanduser()).exists():
        raise Unavailable(
            f"There is no data file {source}. Give a file, hf:NAME, tfds:NAME, benchmark:NAME, or a built-in task "
            f"({', '.join(procedural.TASKS)}).{did_you_mean(source, procedural.TASKS)}"
        )
    return formats.read(path, source)
