"""Rows in the conventions of Alpaca, Self-Instruct and ShareGPT, as rows in TRL's."""

from collections.abc import Mapping
from typing import Any

from jaxpo.errors import require

Row = Mapping[str, Any]

_SPEAKERS = {"human": "user", "observation": "tool"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")
_SIDES = ("chosen", "rejected")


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
    return {"role": _SPEAKERS.get(speaker, speaker), "content": turn.get("value")}
