"""Answer a question about an SQLite file, which can only be read."""

import collections
import contextlib
import hashlib
import re
import sqlite3
import time
from pathlib import Path
from typing import Any, NamedTuple

from jaxpo.codec import stored_by_name
from jaxpo.data.sources import Row
from jaxpo.envs.answers import accepted_answers, matches, question_of, tagged
from jaxpo.errors import InputError, Unavailable, require, require_at_least
from jaxpo.rollout.environment import Environment, Feedback

_NAME = "the sql environment"
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_MOST_ROWS, _MOST_RESULT_BYTES, _LONGEST_VALUE, _SHOWN_VALUE = 10_000, 2**24, 2**20, 100
_INSTRUCTIONS_BETWEEN_CLOCKS = 100


@stored_by_name
class SqlQuestion(NamedTuple):
    """Either the accepted short answers, or the result of the row's query."""

    answers: tuple[str, ...] = ()
    result: tuple[tuple[Any, ...], ...] | None = None
    is_ordered: bool = False


def sql(*, database: str | None = None, seconds: float = 2.0, rows: int = 10, turns: int = 4) -> Environment:
    """A right answer earns 1. If a row has a `query`, the answer is a query with the same result.

    Args:
        seconds: The time limit of a query.
        rows: How many rows of a result are shown.
    """
    require(database, "--env sql needs an SQLite file as --env.database.")
    require(seconds > 0, f"--env.seconds must be positive, not {seconds}.")
    require_at_least(1, **{"env.rows": rows})
    if not (path := Path(str(database)).expanduser().resolve()).is_file():
        raise Unavailable(f"--env.database {database}: there is no such file.")
    try:
        tables = _query(path, "SELECT sql FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY name", 60)
    except sqlite3.Error as error:
        raise InputError(f"--env.database {database} cannot be read: {error}.") from error
    require(tables, f"--env.database {database} has no tables.")
    schema = "\n".join(" ".join(text.split()) for (text,) in tables)

    def reset(row: Row) -> tuple[SqlQuestion, str]:
        if "query" in row:
            try:
                result = _query(path, str(row["query"]), seconds)
            except sqlite3.Error as error:
                raise InputError(f"column 'query' fails: {error}.") from error
            is_ordered = bool(re.search(r"\border\s+by\b", row["query"], re.IGNORECASE))
            question = SqlQuestion((), result, is_ordered)
        else:
            question = SqlQuestion(accepted_answers(row, _NAME))
        return question, f"{schema}\n{_how(question)}\nQuestion: {question_of(row, _NAME)}"

    def step(question: SqlQuestion, action: str) -> tuple[SqlQuestion, Feedback]:
        tag, content = tagged(action, "sql", "answer")
        if tag is None:
            return question, Feedback(_how(question), valid=False)
        if tag == "answer" and question.result is None:
            return question, Feedback(reward=float(matches(content, question.answers)), done=True)
        try:
            result = _query(path, content, seconds)
        except (sqlite3.Error, ValueError) as error:
            return question, Feedback(f"Error: {error}", valid=False)
        if tag == "answer":
            form: Any = tuple if question.is_ordered else collections.Counter
            return question, Feedback(reward=float(form(result) == form(question.result)), done=True)
        lines = [" | ".join(str(value)[:_SHOWN_VALUE] for value in found) for found in result[:rows]]
        return question, Feedback("\n".join([*lines, f"({len(result)} rows)"]))

    with path.open("rb") as file:
        version = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return Environment(reset, step, turns, seconds=seconds + 60, version=version)


def _how(question: SqlQuestion) -> str:
    answer = "a few words" if question.result is None else "SELECT ..."
    return f"Try a query with <sql>SELECT ...</sql>, or finish with <answer>{answer}</answer>."


def _query(path: Path, query: str, seconds: float) -> tuple[tuple[Any, ...], ...]:
    deadline, found, size = time.monotonic() + seconds, list[tuple[Any, ...]](), 0
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
        connection.text_factory = lambda raw: raw.decode(errors="replace")
        # A read-only connection could still attach or create another file.
        connection.set_authorizer(lambda kind, *_: sqlite3.SQLITE_OK if kind in _READING else sqlite3.SQLITE_DENY)
        connection.set_progress_handler(lambda: time.monotonic() > deadline, _INSTRUCTIONS_BETWEEN_CLOCKS)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _LONGEST_VALUE)
        try:
            for row in connection.execute(query):
                found.append(row)
                size += sum(len(value) for value in row if isinstance(value, str | bytes))
                if len(found) > _MOST_ROWS or size > _MOST_RESULT_BYTES:
                    raise sqlite3.DataError(f"the result is larger than {_MOST_ROWS:,} rows or 16 MB")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_INTERRUPT:
                raise
            raise sqlite3.OperationalError(f"the query took more than {seconds:g} seconds") from error
    return tuple(found)
