"""Rows from JSON: lines, arrays, or values in a row as jq writes them."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from jaxpo.data import files, names
from jaxpo.errors import InputError, require

DEEPEST = 64
_LONGEST_DOCUMENT = 2**31  # characters
_NEXT = re.compile(r"\S|\Z")
_COMMA = re.compile(r"\s*,\s*")
_CONTAINERS = frozenset({dict, list})
_decode = json.JSONDecoder().raw_decode


def is_too_deep(row: dict[str, Any]) -> bool:
    if _CONTAINERS.isdisjoint(map(type, row.values())):
        return False
    level: list[Any] = [row]
    for _ in range(DEEPEST):
        level = [i for one in level for i in (one.values() if type(one) is dict else one) if type(i) in _CONTAINERS]
        if not level:
            return False
    return True


def lines(text: IO[str], source: str) -> Iterator[tuple[str, Any]]:
    """Each line's value and its place, or the rows inside a file's only line."""

    def parsed() -> Iterator[tuple[str, Any]]:
        for number, line in enumerate(files.lines_of(text, source), 1):
            if line := line.rstrip():
                try:
                    value, end = _decode(line) if line[0] == "{" else (None, 0)  # twice as quick as `loads`
                    value = value if end == len(line) else json.loads(line)
                except (ValueError, RecursionError) as error:
                    raise _refusal(error, source, number) from error
                yield f"{source}, line {number}", value

    rows = parsed()
    first, second = next(rows), next(rows, None)
    if second is None and (within := _rows_within(first[1], source)) is not None:
        yield from ((f"{source}, row {number}", row) for number, row in enumerate(within, 1))
        return
    yield from (first, second) if second else (first,)
    yield from rows


def values(text: IO[str], source: str) -> Iterator[Any]:
    """The items of each array, and each other value. Items are parsed one by one, to hold only their text at once."""
    content = files.read_whole(text, source, _LONGEST_DOCUMENT)

    def skip_space(at: int) -> int:
        return next(_NEXT.finditer(content, at)).start()

    start = at = skip_space(0)
    try:
        while at < len(content):
            if content[at] != "[":
                value, end = _decode(content, at)
                is_alone = at == start and skip_space(end) == len(content)
                within = _rows_within(value, source) if is_alone else None
                yield from within or [value]
                at = skip_space(end)
                continue
            at = skip_space(at + 1)
            while not content.startswith("]", at):
                value, end = _decode(content, at)
                yield value
                if comma := _COMMA.match(content, end):
                    at = comma.end()
                    continue
                at = skip_space(end)
                if not content.startswith("]", at):
                    raise json.JSONDecodeError("Expecting ',' delimiter", content, at)
            at = skip_space(at + 1)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise _refusal(error, source, getattr(error, "lineno", content.count("\n", 0, at) + 1)) from error


def _refusal(error: Exception, source: str, line: int) -> InputError:
    place = f"{source}, line {line}"
    if isinstance(error, json.JSONDecodeError):
        return InputError(f"{place}: not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}.")
    if isinstance(error, RecursionError):
        return InputError(f"{place}: nested deeper than the limit of {DEEPEST} levels.")
    return InputError(f"{place}: not readable as JSON: {error}")


def _rows_within(document: Any, source: str) -> list[Any] | None:
    """The rows of an object such as `{"data": [...]}`, unless it is a row itself."""

    def holds_rows(value: Any) -> bool:
        return isinstance(value, list) and any(isinstance(item, dict) and "role" not in item for item in value)

    if not isinstance(document, dict) or names.KNOWN & set(map(names.normalized, document)):
        return None
    lists = [key for key, value in document.items() if holds_rows(value)]
    require(len(lists) < 2, f"{source} holds several lists of rows ({', '.join(lists)}). Save each as its own file.")
    return document[lists[0]] if lists else None
