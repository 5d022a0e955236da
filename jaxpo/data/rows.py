"""TRL's row formats: map a file's columns onto them, and check that a row is well formed.

Messages here lack a capital letter because `located` puts the row's place before them.
"""

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from jaxpo.data import conventions, names, templates
from jaxpo.data.sources import Row, Task
from jaxpo.errors import InputError, did_you_mean, require

_ROLES = ("system", "developer", "user", "assistant", "tool")
_WRITTEN = ("completion", "chosen", "rejected")  # by the model, so a number in one stands for its digits
_NOT_VARIABLES = frozenset({"messages", "tools", "tokenize", "generation_prompt", "add_generation_prompt"})
_USUAL_NAMES = {
    "prompt": ("question", "instruction", "problem", "query", "input", "text"),
    "completion": ("answer", "response", "output", "solution", "target"),
    "chosen": ("preferred", "winner", "response_chosen", "chosen_response"),
    "rejected": ("dispreferred", "loser", "response_rejected", "rejected_response"),
    "answer": ("solution", "target", "label", "completion", "output"),
}
FAULTS = InputError, UnicodeEncodeError  # what a bad row raises


def raise_at(place: str, error: Exception) -> NoReturn:
    if isinstance(error, InputError):
        raise type(error)(f"{place}: {error}") from error.__cause__
    raise InputError(f"{place}: the text holds half of a surrogate pair, which is not Unicode.") from error


@contextlib.contextmanager
def located(task: Task) -> Iterator[None]:
    """Name the task's file and row in any InputError."""
    try:
        yield
    except FAULTS as error:
        raise_at(task.place, error)


def parse_columns(spec: str | None) -> dict[str, str]:
    """`prompt=question,answer=solution` as a mapping from jaxpo's names to the data's."""
    mapping = {}
    if spec:
        for part in spec.split(","):
            ours, _, theirs = (name.strip() for name in part.partition("="))
            require(ours and theirs, f"--columns {spec}: {part!r} is not NAME=COLUMN, as in prompt=question.")
            require(ours not in mapping, f"--columns {spec} gives {ours} twice.")
            mapping[ours] = theirs
    return mapping


def adapt(
    task: Task, columns: Mapping[str, str], chat: bool, system: str | None, prepare: Callable[[Row], Row] | None = None
) -> Task:
    with located(task):
        return dataclasses.replace(task, row=adapted(task.row, columns, chat, system, prepare))


def adapted(
    row: Row, columns: Mapping[str, str], chat: bool, system: str | None, prepare: Callable[[Row], Row] | None
) -> Row:
    """The row with its columns also under their mapped names, and its prompt as messages if asked.

    It runs for every row of a large file, so it copies only a row that it changes.
    """
    row = conventions.converted(_mapped(row, columns) if columns else row, chat)
    if list in map(type, row.values()):
        row = conventions.with_plain_messages(row)
    for name in _WRITTEN:
        if name in row and _is_number(row[name]):
            row = {**row, name: str(row[name])}
    if "tools" in row or "chat_template_kwargs" in row:
        row = {**row, **_for_the_template(row)}
    row = prepare(row) if prepare else row
    return _as_messages(row, chat, system) if chat or system is not None else row


def _mapped(row: Row, columns: Mapping[str, str]) -> Row:
    mapped = dict(row)
    for ours, theirs in columns.items():
        outer, _, inner = theirs.partition(".")
        if isinstance(row.get(outer), dict) and inner in row[outer]:
            mapped[ours] = row[outer][inner]
            continue
        if (found := theirs if theirs in row else names.normalized(theirs)) not in row:
            missing = f"--columns names {theirs!r}, but the row's columns are {', '.join(row)}."
            raise InputError(missing + did_you_mean(theirs, row))
        mapped[ours] = row[found]
    return mapped


def _as_messages(row: Row, chat: bool, system: str | None) -> Row:
    name = "messages" if "messages" in row and "prompt" not in row else "prompt"
    check_text_or_messages(row, name)
    messages = [{"role": "user", "content": row[name]}] if chat and isinstance(row[name], str) else row[name]
    if system is not None:
        require(isinstance(messages, list), "--system needs chat messages, but the prompt is text. Add --chat.")
        others = row["messages"] if isinstance(row.get("messages"), list) else []
        is_taken = any(isinstance(one, dict) and one.get("role") == "system" for one in (messages[0], *others[:1]))
        require(
            not (is_taken or conventions.system_of(row)), "--system is given, but the row has its own system message."
        )
        messages = [{"role": "system", "content": system}, *messages]
    return {**row, name: messages}


def _for_the_template(row: Row) -> Row:
    """Arrow and CSV hold these two as JSON text."""
    found = {name: row[name] or None for name in ("tools", "chat_template_kwargs") if name in row}
    for name, value in found.items():
        try:
            found[name] = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            raise InputError(f"column {name!r} is text that is not JSON: {_show(value)}.") from None
    variables = found.get("chat_template_kwargs") or {}
    require(isinstance(variables, dict), "column 'chat_template_kwargs' must be an object.")
    for name in sorted(_NOT_VARIABLES.intersection(variables)):
        raise InputError(f"column 'chat_template_kwargs' cannot set {name}.")
    return found


def column(row: Row, name: str, wanted_by: str = "") -> Any:
    """A column's value, or an error that suggests the mapping."""
    if name in (row := conventions.with_reference(row)):
        return row[name]
    likely = [key for key in _USUAL_NAMES.get(name, ()) if key in row]
    fix = f" Try --columns {name}={likely[0]}" if likely else did_you_mean(name, row) or " Map one with --columns."
    reason = f", which {wanted_by} needs" if wanted_by else ""
    raise InputError(f"there is no column {name!r}{reason}; the row has {', '.join(row) or 'none'}.{fix}")


def check_text_or_messages(row: Row, name: str) -> None:
    if (value := row.get(name)) and isinstance(value, str):
        value.encode()
        return
    if not isinstance(value := column(row, name), (str, list)):
        raise InputError(f"column {name!r} must be text or a list of messages, not {_show(value)}.")
    if not value:
        raise InputError(f"column {name!r} is empty.")
    for number, message in enumerate(value, 1):
        if problem := _problem_of(message):
            raise InputError(f"message {number} of column {name!r} {problem}")


def _problem_of(message: Any) -> str | None:
    if not isinstance(message, dict) or "role" not in message:
        return "must be an object with role and content."
    role, content = message["role"], message.get("content")
    if role not in _ROLES:
        return f"has the role {role!r}; the roles are {', '.join(_ROLES)}.{did_you_mean(str(role), _ROLES)}"
    str(content).encode()
    if message.get("weight") not in (None, 0, 1):
        return f"has the weight {message['weight']!r:.40}. It is trained on at 1, and not at 0."
    if calls := message.get("tool_calls"):
        return _problem_of_calls(calls)
    return None if isinstance(content, str) else "needs text as its content."


def _problem_of_calls(calls: Any) -> str | None:
    functions = (
        [call.get("function", call) if type(call) is dict else None for call in calls] if type(calls) is list else []
    )
    if not functions or not all(type(one) is dict and type(one.get("name")) is str for one in functions):
        return "must hold its tool_calls as a list, each with a function's name and arguments."
    try:
        arguments = list(map(templates.arguments_of, calls))
    except (ValueError, RecursionError):
        return "has a tool call whose arguments are text that is not JSON."
    if not all(type(own) is dict for own in arguments):
        return "has a tool call whose arguments are not an object."
    json.dumps([functions, arguments], ensure_ascii=False).encode()
    return None


def prompt_of(row: Row) -> str | list[dict[str, Any]]:
    """What the model continues: `prompt`, or `messages` without a final answer."""
    if "prompt" in row:
        return row["prompt"]
    messages = row["messages"]
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def contents(value: Any) -> list[str]:
    """A text, or what each message says and calls."""
    if not isinstance(value, list):
        return [value] if isinstance(value, str) else []
    messages = (message for message in value if isinstance(message, dict))
    return [f"{message.get('content') or ''}{message.get('tool_calls') or ''}" for message in messages]


def prefaced(row: Row, preface: str) -> Row:
    """The row with this text before its prompt, which in a conversation is before the last user message."""
    prompt = prompt_of(row)
    if isinstance(prompt, str):
        return {**row, "prompt": preface + prompt}
    at = max((index for index, message in enumerate(prompt) if message["role"] == "user"), default=len(prompt) - 1)
    changed = {**prompt[at], "content": preface + (prompt[at].get("content") or "")}
    return {**row, "prompt": [*prompt[:at], changed, *prompt[at + 1 :]]}


def prompt_text(row: Row) -> str:
    """The prompt as a person wrote it: the text itself, or the last user message."""
    prompt = prompt_of(row)
    if isinstance(prompt, str):
        return prompt
    return next((m["content"] for m in reversed(prompt) if m["role"] == "user"), prompt[-1].get("content") or "")


def task_type(task: Task, column: str = "task_type") -> str:
    """The task's type, as text on one line. Rows without the column are all of one type."""
    return " ".join(str(task.row.get(column, "")).split()) or "any"


def check_prompt(row: Row) -> None:
    """Refuse a row that has no prompt to sample from."""
    if "prompt" in row or "messages" not in row:
        check_text_or_messages(row, "prompt")
    else:
        _check_conversation(row)
        require(prompt_of(row), "column 'messages' has nothing before the assistant's answer.")


def demonstration_format(row: Row) -> str:
    """Which column holds what is imitated: `completion`, `messages` or `text`."""
    if "completion" not in row and "messages" in row:
        return "messages"
    return "text" if "text" in row and not row.keys() & {"prompt", "completion"} else "completion"


def check_demonstration(row: Row) -> None:
    """Refuse a row that has nothing to imitate."""
    name = demonstration_format(row)
    if name == "text":
        if not isinstance(row["text"], str):
            raise InputError(f"column 'text' must be text, not {_show(row['text'])}.")
        check_text_or_messages(row, "text")
        return
    if name == "messages":
        _check_conversation(row)
        require(row["messages"][0]["role"] != "assistant", "column 'messages' cannot start with the assistant.")
    else:
        check_text_or_messages(row, "prompt")
        check_text_or_messages(row, "completion")
        mixed = isinstance(row["prompt"], str) and isinstance(row["completion"], list)
        require(not mixed, "the completion is messages, but the prompt is text. Add --chat.")
    if isinstance(row[name], list):
        answers = [message for message in row[name] if message["role"] == "assistant"]
        require(answers, f"column {name!r} has no assistant message, so nothing to train on.")
        is_trained = any(map(conventions.is_trained, answers))
        require(is_trained, f"every answer in column {name!r} has the weight 0, so there is nothing to train on.")


def _check_conversation(row: Row) -> None:
    if not isinstance(row["messages"], list):
        raise InputError(f"column 'messages' must be a list, not {_show(row['messages'])}.")
    check_text_or_messages(row, "messages")


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _show(value: Any) -> str:
    return "null" if value is None else repr(value)[:40]
