"""JSON, a row at a time: lines, arrays, or values in a row as jq writes them."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from jaxpo.data import files, names
from jaxpo.errors import InputError, require

DEEPEST = 64
_NOT_SPACE = re.compile(r"\S")
_COMMA = re.compile(r"\s*,\s*(?=\S)")
_CONTAINERS = frozenset({dict, list})
_CHUNK = 2**20
_LONGEST_WORD = 16  # an error this near the end of a chunk may be only a cut word, number or escape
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
    """The items of each array, and each other value. An object that holds all the rows is read whole."""
    cursor = _Cursor(text, source)
    if cursor.peek() == "{":
        first = cursor.value(files.LARGEST_FILE)
        yield from (not cursor.peek() and _rows_within(first, source)) or [first]
    while cursor.peek():
        if not cursor.take("["):
            yield cursor.value()
        elif not cursor.take("]"):
            yield from cursor.values_between_commas()
            if not cursor.take("]"):
                raise cursor.refusal("Expecting ',' delimiter")


class _Cursor:
    """A place in a text of which only a part is in memory."""

    def __init__(self, text: IO[str], source: str) -> None:
        self._text, self._source, self._held, self._at = text, source, "", 0
        self._line, self._column = 1, 0  # at which what is held starts

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while (found := _NOT_SPACE.search(self._held, self._at)) is None:
            self._at = len(self._held)
            if not self._read_on():
                return ""
        self._at = found.start()
        return found[0]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def value(self, longest: int = files.LONGEST_ROW) -> Any:
        self.peek()
        return self._value_here(longest)

    def values_between_commas(self) -> Iterator[Any]:
        yield self.value()
        while True:
            while comma := _COMMA.match(self._held, self._at):  # the quick way, until what is held ends
                self._at = comma.end()
                yield self._value_here(files.LONGEST_ROW)
            if not self.take(","):
                return
            yield self.value()

    def _value_here(self, longest: int) -> Any:
        while True:
            try:
                value, self._at = _decode(self._held, self._at)
                return value
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._held) - _LONGEST_WORD or error.msg.startswith("Unterminated")
                if is_cut and len(self._held) - self._at > longest:
                    about = f"a row is longer than the limit of {longest:,} characters."
                    raise InputError(f"{self._source}, line {self._current_line}: {about}") from None
                refusal = _refusal(error, self._source, self._line, self._column)
                if not (is_cut and self._read_on()):
                    raise refusal from error
            except (ValueError, RecursionError) as error:
                raise _refusal(error, self._source, self._current_line) from error

    def refusal(self, reason: str) -> InputError:
        return _refusal(json.JSONDecodeError(reason, self._held, self._at), self._source, self._line, self._column)

    @property
    def _current_line(self) -> int:
        return self._line + self._held.count("\n", 0, self._at)

    def _read_on(self) -> bool:
        """At least doubles what is left, so that a long value is parsed only a few times."""
        more, last_end = self._text.read(max(_CHUNK, len(self._held) - self._at)), self._held.rfind("\n", 0, self._at)
        self._line, self._column = self._current_line, self._at - last_end - 1 + self._column * (last_end < 0)
        self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)


def _refusal(error: Exception, source: str, line: int, column: int = 0) -> InputError:
    """`line` and `column` are where the parsed text starts."""
    if isinstance(error, json.JSONDecodeError):
        place, column = f"{source}, line {line + error.lineno - 1}", error.colno + column * (error.lineno == 1)
        return InputError(f"{place}: not valid JSON at column {column}: {error.msg.removesuffix(' at')}.")
    if isinstance(error, RecursionError):
        return InputError(f"{source}, line {line}: nested deeper than the limit of {DEEPEST} levels.")
    return InputError(f"{source}, line {line}: not readable as JSON: {error}")


def _rows_within(document: Any, source: str) -> list[Any] | None:
    """The rows of an object such as `{"data": [...]}`, unless it is a row itself."""

    def holds_rows(value: Any) -> bool:
        return isinstance(value, list) and any(isinstance(item, dict) and "role" not in item for item in value)

    if not isinstance(document, dict) or names.KNOWN & set(map(names.plain, document)):
        return None
    lists = [key for key, value in document.items() if holds_rows(value)]
    require(len(lists) < 2, f"{source} holds several lists of rows ({', '.join(lists)}). Save each as its own file.")
    return document[lists[0]] if lists else None
