"""TRL's row formats: map a file's columns onto them, and check that a row is well formed.

Messages here lack a capital letter because `located` puts the row's place before them.
"""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from jaxpo.data import conventions, names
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


class located:
    """Name the task's file and row in any InputError. It is entered for every row, and a class is the quickest."""

    def __init__(self, task: Task) -> None:
        self._place = task.place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InputError):
            raise type(error)(f"{self._place}: {error}") from error.__cause__
        if isinstance(error, UnicodeEncodeError):
            about = "the text holds half of a surrogate pair, which is not Unicode."
            raise InputError(f"{self._place}: {about}") from error


def parse_columns(spec: str | None) -> dict[str, str]:
    """`prompt=question,answer=solution` as a mapping from jaxpo's names to the data's."""
    mapping = {}
    for part in spec.split(",") if spec else ():
        ours, _, theirs = (name.strip() for name in part.partition("="))
        require(ours and theirs, f"--columns {spec}: {part!r} is not NAME=COLUMN, as in prompt=question.")
        require(ours not in mapping, f"--columns {spec} gives {ours} twice.")
        mapping[ours] = theirs
    return mapping


def adapt(
    task: Task, columns: Mapping[str, str], chat: bool, system: str | None, prepare: Callable[[Row], Row] | None = None
) -> Task:
    """The task with its columns also under their mapped names, and its prompt as messages if asked."""
    with located(task):
        mapped = {}
        for ours, theirs in columns.items():
            if (found := theirs if theirs in task.row else names.plain(theirs)) not in task.row:
                missing = f"--columns names {theirs!r}, but the row's columns are {', '.join(task.row)}."
                raise InputError(missing + did_you_mean(theirs, task.row))
            mapped[ours] = task.row[found]
        row = dict(conventions.converted({**task.row, **mapped}, chat))
        for name in _WRITTEN:
            if name in row and _is_number(row[name]):
                row[name] = str(row[name])
        if "tools" in row or "chat_template_kwargs" in row:
            row |= _for_the_template(row)
        row = dict(prepare(row)) if prepare else row
        name = "prompt" if "prompt" in row else "messages"
        if chat or system is not None:
            check_text_or_messages(row, name if name in row else "prompt")
        if chat and isinstance(row[name], str):
            row[name] = [{"role": "user", "content": row[name]}]
        if system is not None:
            require(isinstance(row[name], list), "--system needs chat messages, but the prompt is text. Add --chat.")
            require(row[name][0]["role"] != "system", "--system is given, but the row has its own system message.")
            row[name] = [{"role": "system", "content": system}, *row[name]]
    return Task(row, task.place, task.id, task.prompt_ids, task.start)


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
    if name in row:
        return row[name]
    likely = [key for key in _USUAL_NAMES.get(name, ()) if key in row]
    fix = f" Try --columns {name}={likely[0]}" if likely else did_you_mean(name, row) or " Map one with --columns."
    reason = f", which {wanted_by} needs" if wanted_by else ""
    raise InputError(f"there is no column {name!r}{reason}; the row has {', '.join(row) or 'none'}.{fix}")


def check_text_or_messages(row: Row, name: str) -> None:
    value = column(row, name)
    if not isinstance(value, (str, list)):
        raise InputError(f"column {name!r} must be text or a list of messages, not {_show(value)}.")
    if not value:
        raise InputError(f"column {name!r} is empty.")
    if isinstance(value, str):
        value.encode()
        return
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
    return None if isinstance(content, str) or message.get("tool_calls") else "needs text as its content."


def prompt_of(row: Row) -> str | list[dict[str, Any]]:
    """What the model continues: `prompt`, or `messages` without a final answer."""
    if "prompt" in row:
        return row["prompt"]
    messages = row["messages"]
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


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
    """On one line. Rows without the column are all of one type."""
    return " ".join(str(task.row.get(column, "")).split()) or "any"


def check_prompt(row: Row) -> None:
    """A row to sample from."""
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
    """A row to imitate."""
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
        answers = any(message["role"] == "assistant" for message in row[name])
        require(answers, f"column {name!r} has no assistant message, so nothing to train on.")


def _check_conversation(row: Row) -> None:
    if not isinstance(row["messages"], list):
        raise InputError(f"column 'messages' must be a list, not {_show(row['messages'])}.")
    check_text_or_messages(row, "messages")


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _show(value: Any) -> str:
    return "null" if value is None else repr(value)[:40]
