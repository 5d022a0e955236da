"""Rows from JSONL, JSON, CSV, TSV or Parquet, gzipped or not. The format is told from the content."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxpo.data import files, names, tables
from jaxpo.errors import InputError, first_line, require

DEEPEST = 64
_JSON_START = re.compile(r'\{\s*("|\}|\Z)|\{.*:|\[\s*([\[\]{"\d]|\Z)')
_JSON_BELOW = re.compile(r'.*\n\s*(\{"[^\t\n]*|[\[{] *)$', re.MULTILINE)
_SPACE = re.compile(r"\s*")

Placed = Iterator[tuple[str, Any]]  # rows, each with where it came from


def read(path: Path, source: str) -> Placed:
    with files.opened(path, source) as file:
        if files.start_of(file).startswith(b"PAR1"):
            yield from numbered(source, _parquet(file, source))
            return
        text = files.as_text(file, source)
        head = text.read(2**16).lstrip()
        text.seek(0)
        if not _JSON_START.match(head):
            about = f"{source} is JSON below {head.partition(chr(10))[0][:40]!r}"
            require(not _JSON_BELOW.match(head), f"{about}. Remove that line, since JSON has no titles or comments.")
            yield from tables.read(files.lines_of(text, source), source)
        elif re.match(r'\[|\{[ \t]*\n|\{\s*"[^"\n]*"\s*:\s*\[[ \t]*\n', head):  # an array, or an indented object
            yield from _documents(text.read(), source)
        else:
            yield from _json_lines(files.lines_of(text, source), source)


def numbered(source: str, rows: Iterable[Any]) -> Placed:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def plain(value: Any, is_nested: bool = False) -> Any:
    """A row from Arrow or TFDS as JSON would hold it."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        # Arrow gives every message the fields of all the others, as nulls, which a chat template would take as set.
        return {key: plain(item, True) for key, item in value.items() if item is not None or not is_nested}
    if isinstance(value, list | tuple):
        return [plain(item, True) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if value is None or isinstance(value, str | int | float) else str(value)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST):
        level = [i for one in level for i in (one.values() if type(one) is dict else one) if type(i) in (dict, list)]
        if not level:
            return False
    return True


def _parquet(file: IO[bytes], source: str) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        stored = pyarrow.parquet.ParquetFile(file)
        size = sum(stored.metadata.row_group(n).total_byte_size for n in range(stored.num_row_groups))
        require(size <= files.LARGEST_FILE, f"{source} is larger than the limit of {files.LARGEST_FILE:,} bytes.")
        for batch in stored.iter_batches(1024):
            yield from map(plain, batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{source} is a damaged or unfinished Parquet file: {first_line(error)}") from error


def _json_lines(lines: Iterator[str], source: str) -> Placed:
    rows = ((f"{source}, line {n}", _parse(line, source, n)[0]) for n, line in enumerate(lines, 1) if line.strip())
    first, second = next(rows), next(rows, None)
    if second is None and (within := _rows_within(first[1], source)) is not None:
        yield from numbered(source, within)
        return
    yield from (first, second) if second else (first,)
    yield from rows


def _documents(text: str, source: str) -> Placed:
    """One JSON value, or several in a row, as jq writes them."""
    found, end = [], 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        value, end = _parse(text, source, 1, start)
        found += value if isinstance(value, list) else [value]
    is_one_object = len(found) == 1 and not text.lstrip().startswith("[")
    return numbered(source, (is_one_object and _rows_within(found[0], source)) or found)


def _rows_within(document: Any, source: str) -> list[Any] | None:
    """The rows of an object such as `{"data": [...]}`, unless it is a row itself."""

    def holds_rows(value: Any) -> bool:
        return isinstance(value, list) and any(isinstance(item, dict) and "role" not in item for item in value)

    if not isinstance(document, dict) or names.KNOWN & set(map(names.plain, document)):
        return None
    lists = [key for key, value in document.items() if holds_rows(value)]
    require(len(lists) < 2, f"{source} holds several lists of rows ({', '.join(lists)}). Save each as its own file.")
    return document[lists[0]] if lists else None


_DECODER = json.JSONDecoder()


def _parse(text: str, source: str, line: int, start: int | None = None) -> tuple[Any, int]:
    """A whole text, or the value at `start` and where it ends."""
    try:
        return (json.loads(text.rstrip()), len(text)) if start is None else _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        place = f"{source}, line {line + error.lineno - 1}"
        reason = error.msg.removesuffix(" at")
        raise InputError(f"{place}: not valid JSON at column {error.colno}: {reason}.") from error
    except RecursionError:
        raise InputError(f"{source}, line {line}: nested deeper than the limit of {DEEPEST} levels.") from None
    except ValueError as error:
        raise InputError(f"{source}, line {line}: not readable as JSON: {error}") from error
