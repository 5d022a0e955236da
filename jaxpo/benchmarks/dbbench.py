"""AgentBench's database tasks (arXiv 2308.03688): answer a question about a table, or change it, in MySQL.

A state is the statements so far that may have changed something. Each step makes the tables afresh and replays them.
"""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxpo import Environment, Feedback, InputError
from jaxpo.benchmarks import agentbench, mysql
from jaxpo.data import Row, column, read_rows
from jaxpo.errors import require
from jaxpo.usercode import Function

_HOW = """\
You are working with a MySQL database. End each reply with one of two actions. You may reason first.

To run one statement and see its raw result:
Action: Operation
```sql
SELECT * FROM `some table` LIMIT 3;
```

To finish, with a list of the exact values that were asked for, or with an empty list once a change has been made:
Action: Answer
Final Answer: ["first value", "second value"]"""
_CHANGES = ("INSERT", "UPDATE", "DELETE")
_LONGEST_RESULT = 800
_TOLERANCE = 0.01
_MEANS_ZERO = ("", "none", "null", "undefined", "nan", "inf", "infinity", "-inf", "-infinity")
_SECONDS_TO_REPLAY = 120.0


class Table(NamedTuple):
    name: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]


class DatabaseTask(NamedTuple):
    tables: tuple[Table, ...]
    answer: tuple[str, ...] | None  # None if the task is to change the tables
    table_hash: str  # after that change; empty if it is to be taken from the solution
    solution: str
    statements: tuple[str, ...] = ()
    results: tuple[str, ...] = ()  # of every operation so far


def rows(split: str) -> list[Row]:
    """AgentBench's own split: its 300 standard tasks are the test, and it has a file of tasks for training."""
    if split == "test":
        return standard_tasks()
    training = _tasks_in(agentbench.downloaded("dbbench/db_out_new.jsonl", "dbbench-resplit"))
    return agentbench.training_split(training, standard_tasks(), split, _keys)


def resplit_rows(split: str) -> list[Row]:
    """The standard tasks alone, divided into three splits."""
    return agentbench.resplit(standard_tasks(), split, _keys)


def dbbench(*, turns: int = 15, seconds: float = 5.0) -> Environment:
    """Do one of AgentBench's database tasks in MySQL. The right answer, or the right change to the table, earns 1.

    Args:
        seconds: The time limit of a statement.
    """
    require(seconds > 0, f"--env.seconds must be positive, not {seconds}.")
    server = mysql.server()

    def step(task: DatabaseTask, action: str) -> tuple[DatabaseTask, Feedback]:
        kind = re.search(r"Action: *(.*)", action)
        block = re.search(r"```sql\n(.*?)\n```", action, re.DOTALL)
        if kind and kind[1].strip() == "Operation":
            if block:
                return _operate(server, task, block[1].strip(), seconds)
        elif answer := re.search(r"^Final Answer:(.*)", action, re.MULTILINE):
            return task, Feedback(reward=float(_is_solved(server, task, answer[1], seconds)), done=True)
        hint = 'End with "Action: Operation" and an sql block, or with "Action: Answer" and "Final Answer: [...]".'
        return task, Feedback(hint, valid=False)

    # Every statement ends by its own limit, so a step needs next to none.
    return Environment(_reset, step, turns, _expert, seconds=3600.0, version=server.version)


def standard_tasks() -> list[Row]:
    return list(_tasks_in(agentbench.downloaded("dbbench/standard.jsonl")))


def matches(answer: str, expected: Sequence[str]) -> bool:
    """AgentBench's comparison: numbers within 0.01, and otherwise the same set of texts. But a blank is never right."""
    if not any(values := _values(answer)):
        return False
    given, wanted = ([_normal(value) for value in own] for own in (values, expected))
    try:
        numbers = sorted(map(float, given)), sorted(map(float, wanted))
    except ValueError:
        return set(given) == set(wanted)
    return len(given) == len(wanted) and all(abs(a - b) <= _TOLERANCE for a, b in zip(*numbers, strict=True))


def _values(answer: str) -> list[str]:
    """Of a list as Python or JSON writes it, a list of rows of one cell, a list without quotes, or a bare value."""
    items: Any = [answer := answer.strip()]
    if answer.startswith("[") and answer.endswith("]"):
        try:
            with warnings.catch_warnings(action="ignore"):
                items = list(ast.literal_eval(answer))
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            items = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", answer[1:-1])
    return [_bare(item[0] if isinstance(item, tuple) and len(item) == 1 else item) for item in items]


def _bare(value: Any) -> str:
    return str(value).strip().strip("'\"").strip()


def _normal(value: str) -> str:
    if (value := _bare(value)).endswith("%"):
        return value[:-1].strip()
    if not (value.startswith("[") or value.endswith("]")):
        value = value.replace(",", "")
    return "0" if value.lower() in _MEANS_ZERO else value


def _reset(row: Row) -> tuple[DatabaseTask, list[dict[str, str]]]:
    names = ("description", "tables", "answer", "table_hash", "reference")
    description, tables, answer, table_hash, solution = (column(row, name, "--env dbbench") for name in names)
    tables = tuple(Table(own["name"], tuple(own["columns"]), tuple(map(tuple, own["rows"]))) for own in tables)
    task = DatabaseTask(tables, None if answer is None else tuple(answer), table_hash, solution)
    return task, [{"role": "user", "content": f"{_HOW}\n\nThe task: {description}"}]


def _operate(server: mysql.Server, task: DatabaseTask, sql: str, seconds: float) -> tuple[DatabaseTask, Feedback]:
    with _database(server, task) as session:
        try:
            found = session.execute(sql, seconds, _LONGEST_RESULT)
        except mysql.StatementError as error:
            result, is_valid = str(error), False
        else:
            result, is_valid = str(found or []), True
            if found is None:
                task = task._replace(statements=(*task.statements, sql))
    if len(result) > _LONGEST_RESULT:
        result = f"{result[:_LONGEST_RESULT]} [the rest is cut off]"
    return task._replace(results=(*task.results, result)), Feedback(result, valid=is_valid)


@contextlib.contextmanager
def _database(server: mysql.Server, task: DatabaseTask) -> Iterator[mysql.Session]:
    """The tables as the episode has left them. As in AgentBench, every column is TEXT."""
    with server.session() as session:
        making = []
        for table in task.tables:
            columns = ", ".join(f"{_quoted(name)} TEXT" for name in table.columns)
            making.append(f"CREATE TABLE {_quoted(table.name)} ({columns})")
            if table.rows:
                making.append(f"INSERT INTO {_quoted(table.name)} VALUES {', '.join(map(session.literal, table.rows))}")
        for sql in (*making, *task.statements):
            session.execute(sql, _SECONDS_TO_REPLAY)
        yield session


def _is_solved(server: mysql.Server, task: DatabaseTask, answer: str, seconds: float) -> bool:
    if task.answer is not None:
        return matches(answer, task.answer)
    wanted = task.table_hash
    if not wanted:
        with _database(server, task._replace(statements=(task.solution,))) as session:
            wanted = _hash_in(session, task.tables, seconds)
    with _database(server, task) as session:
        try:
            return _hash_in(session, task.tables, seconds) == wanted
        except mysql.StatementError:  # a table or a column is gone
            return False


def _hash_in(session: mysql.Session, tables: Sequence[Table], seconds: float) -> str:
    """AgentBench's hash, which ignores the order of rows."""
    hashes = []
    for table in tables:
        short = f"LEFT(MD5(CONCAT_WS(',', {', '.join(map(_quoted, table.columns))})), 5)"
        query = f"SELECT MD5(GROUP_CONCAT(h ORDER BY h)) FROM (SELECT {short} h FROM {_quoted(table.name)}) t"
        hashes += [str(digest) for (digest,) in session.execute(query, seconds) or ()]
    return "_".join(sorted(hashes))


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _expert(task: DatabaseTask) -> str:
    """It runs the data's statement. If that does not give a question's answer, it reads the table, and then answers."""
    plan = [task.solution] if task.solution else []
    if task.answer is not None and not (task.results and matches(task.results[0], task.answer)):
        plan.append(f"SELECT * FROM {_quoted(task.tables[0].name)};")
    if len(task.results) < len(plan):
        return f"Action: Operation\n```sql\n{plan[len(task.results)]}\n```"
    return f"Action: Answer\nFinal Answer: {json.dumps(list(task.answer or ()), ensure_ascii=False)}"


def _tasks_in(path: Path) -> Iterator[Row]:
    for number, entry in enumerate(read_rows(path), 1):
        try:
            if not entry.get("user_sqlite"):  # those are not for MySQL, and their tables are in other files
                yield {"name": f"{path.stem}/{number}", **_task(entry)}
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise InputError(f"Row {number} of {path} is not one of DBBench's tasks: {error!r}.") from error


def _task(entry: Row) -> Row:
    tables = [
        {
            "name": table["table_name"],
            "columns": [own["name"] for own in table["table_info"]["columns"]],
            "rows": [list(map(str, cells)) for cells in table["table_info"]["rows"]],
        }
        for table in (entry["table"] if isinstance(entry["table"], list) else [entry["table"]])
    ]
    kind, label, query = entry["type"][0], entry.get("label") or [], (entry.get("sql") or {}).get("query", "")
    parts = (entry["description"], entry.get("add_description"), entry.get("evidence"))
    task = {"description": "\n".join(filter(None, parts)), "tables": tables}
    if kind in _CHANGES:
        table_hash = "_".join(re.findall(r"[0-9a-f]{32}", entry.get("answer_md5") or ""))
        return task | {"task_type": kind, "answer": None, "table_hash": table_hash, "reference": query or label[0]}
    answer = list(map(str, label)) if isinstance(label, list) else _values(str(label))
    require(answer, f"The question {entry['description']!r} has no label.")
    return task | {"task_type": "SELECT", "answer": answer, "table_hash": "", "reference": query}


def _keys(row: Row) -> list[Any]:
    """Tasks give each other away if their tables begin alike: AgentBench renamed and extended copies of one table."""
    return [[table["columns"], *table["rows"][:1]] for table in row["tables"]]


SETS: dict[str, Function] = {"dbbench": rows, "dbbench-resplit": resplit_rows}
ENVIRONMENTS: dict[str, Function] = {"dbbench": dbbench}
