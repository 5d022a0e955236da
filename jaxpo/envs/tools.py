"""Plain Python functions as tools, offered through the model's chat template."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxpo.data import rows
from jaxpo.data.sources import Row
from jaxpo.errors import InputError, first_line, require
from jaxpo.rollout.environment import Environment, Feedback
from jaxpo.usercode import Function, name_of

_MEANT_A_CALL = re.compile(r'<tool_call>|\{\s*"name"\s*:')


def tools(*functions: Function, turns: int = 5, characters: int = 2000, threads: int = 1) -> Environment:
    """The model may call these functions until it answers without a call. It earns nothing here: give a `--reward`.

    Each needs type annotations, and a docstring with an `Args:` section. What it raises is shown to the model.

    Args:
        characters: The most of a result that is shown.
    """
    from transformers.utils import get_json_schema

    named, schemas = {name_of(function): function for function in functions}, []
    require(len(named) == len(functions) > 0, "tools(...) needs functions with different names.")
    for name, function in named.items():
        try:
            schemas.append(get_json_schema(function))
        except Exception as error:  # transformers has an exception of its own for each cause
            raise InputError(f"The tool {name} cannot be described: {first_line(error)}") from error

    def reset(row: Row) -> tuple[None, Any]:
        rows.check_prompt(row)
        prompt = rows.prompt_of(row)
        return None, [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    def result(name: str, arguments: Mapping[str, Any]) -> str:
        if name not in named:
            return f"Error: there is no tool {name}. The tools are {', '.join(named)}."
        try:
            value = named[name](**arguments)
        except Exception as error:
            return f"Error: {type(error).__name__}: {first_line(error)}"
        return value if isinstance(value, str) else json.dumps(value, default=str)

    def step(state: None, action: str) -> tuple[None, Feedback]:
        if calls := list(json_calls(action)):
            replies = [{"role": "tool", "name": call[0], "content": result(*call)[:characters]} for call in calls]
            return state, Feedback(replies, valid=all(name in named for name, _ in calls))
        if _MEANT_A_CALL.search(action):
            return state, Feedback('Error: a call is {"name": ..., "arguments": {...}} in JSON.', valid=False)
        return state, Feedback(done=True)

    return Environment(reset, step, turns, tools=schemas, threads=threads)


def json_calls(action: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Qwen and Llama wrap a call differently, but both write it as a JSON object."""
    start = 0
    while (start := action.find("{", start)) >= 0:
        try:
            found, start = json.JSONDecoder().raw_decode(action, start)
        except (ValueError, RecursionError):
            start += 1
            continue
        if isinstance(found.get("name"), str) and isinstance(
            given := found.get("arguments", found.get("parameters")), dict
        ):
            yield found["name"], given
