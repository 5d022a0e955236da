"""Rows from JSONL, JSON, CSV, TSV or Parquet, gzipped or not. The format is told from the content."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxpo.data import documents, files, tables
from jaxpo.errors import InputError, first_line, require

_JSON_START = re.compile(r'\{\s*("|\}|\Z)|\{.*:|\[\s*([\[\]{"\d]|\Z)')
_JSON_BELOW = re.compile(r'.*\n\s*(\{"[^\t\n]*|[\[{] *)$', re.MULTILINE)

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
            yield from tables.read(text, source)
        elif re.match(r'\[|\{[ \t]*\n|\{\s*"[^"\n]*"\s*:\s*\[[ \t]*\n', head):  # an array, or an indented object
            yield from numbered(source, documents.values(text, source))
        else:
            yield from documents.lines(text, source)


def numbered(source: str, rows: Iterable[Any]) -> Placed:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def as_json(value: Any, is_nested: bool = False) -> Any:
    """A row from Arrow or TFDS as JSON would hold it."""
    if type(value) in (str, int):
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, dict):
        # Arrow gives every message the fields of all the others, as nulls, which a chat template would take as set.
        return {key: as_json(item, True) for key, item in value.items() if item is not None or not is_nested}
    if isinstance(value, list | tuple):
        return [as_json(item, True) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:  # an image, say, which must not pass for a prompt
            return value
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _parquet(file: IO[bytes], source: str) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        stored = pyarrow.parquet.ParquetFile(file)
        for batch in stored.iter_batches(1024):
            for at in (at for at, field in enumerate(batch.schema) if field.type == pyarrow.float32()):
                # Through text, so that an answer of 0.1 is not 0.10000000149.
                batch = batch.set_column(at, batch.schema.names[at], batch[at].cast("string").cast("float64"))
            is_plain = set(batch.schema.types) <= {pyarrow.string(), pyarrow.large_string(), pyarrow.int64()}
            yield from batch.to_pylist() if is_plain else map(as_json, batch.to_pylist())
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{source} is a damaged or unfinished Parquet file: {first_line(error)}") from error
    except OverflowError as error:
        raise InputError(f"{source} holds a date or a time that cannot be read: {first_line(error)}") from error
