"""Rows in the conventions of Alpaca, Self-Instruct, ShareGPT, OpenAI and verl, as rows in TRL's."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from jaxpo.errors import InputError, require

Row = Mapping[str, Any]

_SPEAKERS = {"human": "user", "observation": "tool"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")
_SIDES = ("chosen", "rejected")
_OF_A_FUNCTION = frozenset({"name", "description", "parameters", "strict"})
_KEPT_OF_A_TURN = ("weight", "train", "tool_calls", "name", "reasoning_content", "thinking", "reasoning")
CONVERSATIONS = ("prompt", "messages", "completion", *_SIDES)  # the columns that may hold messages


def one_for_each_instance(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Self-Instruct keeps several of Alpaca's rows under one instruction."""
    instances = row["instances"]
    if "instruction" not in row or not isinstance(instances, list) or not all(type(i) is dict for i in instances):
        return [row]
    return [{k: v for k, v in row.items() if k != "instances"} | instance for instance in instances] or [row]


def converted(row: Row, chat: bool) -> Row:
    """The row with a `prompt` or `messages`, if it has neither but follows one of the conventions."""
    if "prompt" in row or "messages" in row:
        return row
    if isinstance(row.get("conversations"), list):
        return _from_sharegpt(row)
    if isinstance(row.get("instruction"), str) and row.keys() & {"input", "output", "chosen"}:
        return _from_alpaca(row, chat)
    return row


def with_plain_messages(row: Row) -> Row:
    """The row with OpenAI's parts of text joined, and its older calls of functions as calls of tools."""
    for name in CONVERSATIONS:
        if type(messages := row.get(name)) is list and any(map(_is_openai, messages)):
            row = {**row, name: [_from_openai(one) if _is_openai(one) else one for one in messages]}
    return row


def tools_of(row: Row) -> Any:
    """OpenAI's older format lists them as `functions`."""
    functions = row.get("functions")
    if isinstance(functions, str) and not row.get("tools"):
        with contextlib.suppress(ValueError, RecursionError):
            functions = json.loads(functions)
    if row.get("tools") or not isinstance(functions, list):
        return row.get("tools")
    schemas = [one for one in functions if isinstance(one, dict) and "name" in one and one.keys() <= _OF_A_FUNCTION]
    return [{"type": "function", "function": schema} for schema in schemas] or None


def is_trained(answer: Mapping[str, Any]) -> bool:
    """OpenAI's format and Axolotl's each have a way to say no."""
    return answer.get("weight") != 0 and answer.get("train") is not False


def system_of(row: Row) -> str | None:
    return row["system"] if isinstance(row.get("system"), str) and row["system"].strip() else None


def with_reference(row: Row) -> Row:
    """The row with verl's `reward_model.ground_truth` as `answer` and `ground_truth`, where it lacks those."""
    if isinstance(nested := row.get("reward_model"), dict) and "ground_truth" in nested:
        return {"answer": nested["ground_truth"], "ground_truth": nested["ground_truth"], **row}
    return row


def _is_openai(message: Any) -> bool:
    if type(message) is not dict:
        return False
    return (
        type(message.get("content")) is list or bool(message.get("function_call")) or message.get("role") == "function"
    )


def _from_openai(message: dict[str, Any]) -> dict[str, Any]:
    message = dict(message)
    if isinstance(message.get("content"), list):
        message["content"] = "".join(map(_text_of, message["content"]))
    if call := message.pop("function_call", None):
        message["tool_calls"] = [*(message.get("tool_calls") or ()), {"type": "function", "function": call}]
    return message | {"role": "tool"} if message.get("role") == "function" else message


def _text_of(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        raise InputError(f"a message has a part of the type {kind!r}, and only text can be read.")
    return text


def _from_alpaca(row: Row, chat: bool) -> Row:
    row = {name: None if value != value else value for name, value in row.items()}  # pandas writes NaN for a blank
    given = "" if row.get("input") is None else str(row["input"])
    request = f"{row['instruction']}\n\n{given}" if given.strip() else row["instruction"]
    earlier, history = _system(row), row.get("history") or []
    is_pairs = isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)
    require(is_pairs, "column 'history' must be a list of [request, answer] pairs.")
    for pair in history:
        earlier += [{"role": role, "content": text} for role, text in zip(("user", "assistant"), pair, strict=True)]
    # As plain text, the answer would otherwise run on from the request.
    prompt = [*earlier, {"role": "user", "content": request}] if chat or earlier else f"{request}\n\n"
    return {**({"completion": row["output"]} if "output" in row else {}), **row, "prompt": prompt}


def _from_sharegpt(row: Row) -> Row:
    messages = _system(row) + list(map(_message, row["conversations"]))
    if not all(side in row for side in _SIDES):
        return {**row, "messages": messages}
    sides = {side: [_message(row[side])] for side in _SIDES if isinstance(row[side], dict)}
    return {**row, "prompt": messages, **sides}


def _system(row: Row) -> list[dict[str, Any]]:
    return [{"role": "system", "content": row["system"]}] if row.get("system") else []


def _message(turn: Any) -> Any:
    if not isinstance(turn, dict) or "from" not in turn:
        return turn
    speaker = str(turn["from"]).lower()
    message = {"role": _SPEAKERS.get(speaker, speaker), "content": turn.get("value")}
    if speaker == "function_call":
        try:
            called = json.loads(turn["value"])
        except (KeyError, TypeError, ValueError, RecursionError):
            raise InputError("a function_call's value must be JSON with a name and arguments.") from None
        calls = called if isinstance(called, list) else [called]
        message = {"role": "assistant", "tool_calls": [{"type": "function", "function": call} for call in calls]}
    return message | {key: turn[key] for key in _KEPT_OF_A_TURN if turn.get(key) not in (None, 1)}
