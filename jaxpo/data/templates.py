"""Messages through a chat template, which must keep all that they hold.

Templates drop what they have no place for in silence. So each form of conversation is first tried with a unique word
in place of every text, and then each row's own texts are looked for in the result.
"""

import functools
import itertools
import json
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple, cast

from jaxpo.data import thoughts
from jaxpo.data.tokenizers import Messages, Tokenizer
from jaxpo.errors import InputError, require

REASONING = ("reasoning_content", "thinking", "reasoning")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
# What a template looks for in a message's text, as in `'</think>' in content` or `content.split('</think>')`.
_SOUGHT = re.compile(
    r"""(['"])(?P<tested>[^'"]{2,80})\1\s+(?:not\s+)?in\b"""
    r"""|(?:split|with|replace|partition|find)\(\s*(['"])(?P<passed>[^'"]{2,80})\3"""
    r"""|content\W{0,4}[=!]=\s*(['"])(?P<compared>[^'"]{1,80})\5"""
)


class _Dialect(NamedTuple):
    """How a template wants a call of a tool."""

    text_arguments: bool
    no_content: str  # "as given", "empty" or "null"


_DIALECTS = [_Dialect(*form) for form in itertools.product((False, True), ("as given", "empty", "null"))]


def render(
    tokenizer: Tokenizer, messages: Messages, tools: Any, variables: Mapping[str, Any], generation_prompt: bool
) -> str:
    """The text, or an error that names what would be lost. Earlier answers may lose their thoughts, as in use."""
    form = json.dumps([_form_of(messages, generation_prompt), tools, variables], default=str)
    dialect = _dialect_for(cast(Hashable, tokenizer), form, generation_prompt)
    given = [_spoken(message, dialect) for message in messages]
    text = tokenizer.render_chat(given, generation_prompt=generation_prompt, tools=tools, **variables)
    for number, message in enumerate(messages, 1):
        content = message.get("content") or ""
        if message["role"] == "assistant":
            content = content.rpartition(thoughts.CLOSE)[2]
        require(holds(text, content), f"the chat template changes the text of message {number}.")
    return text


def holds(text: str, part: str) -> bool:
    """Templates trim a message, and some write a tool's result as JSON."""
    part = part.strip()
    return part in text or json.dumps(part, ensure_ascii=False)[1:-1] in text


def sought(template: str) -> set[str]:
    """Texts whose presence in a message may change what the template does."""
    found = (match["tested"] or match["passed"] or match["compared"] for match in _SOUGHT.finditer(template))
    return {text for text in (text.replace("\\n", "\n") for text in found) if text.strip()}


def arguments_of(call: Mapping[str, Any]) -> Any:
    """OpenAI's format holds them as JSON text. Llama's and LangChain's have other names for them."""
    function = call.get("function", call)
    arguments: Any = next((function[key] for key in _ARGUMENTS if function.get(key) is not None), {})
    return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments


def _with_function(call: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    function = {key: value for key, value in call.get("function", call).items() if key not in _ARGUMENTS[1:]} | changes
    return {**call, "function": function} if "function" in call else function


def _spoken(message: Mapping[str, Any], dialect: _Dialect) -> Mapping[str, Any]:
    if not message.get("tool_calls"):
        # A template may ask only whether the key is there.
        return {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    calls = []
    for call in message["tool_calls"]:
        arguments = arguments_of(call)
        as_wanted = json.dumps(arguments, ensure_ascii=False) if dialect.text_arguments else arguments
        calls.append(_with_function(call, arguments=as_wanted))
    spoken = {**message, "tool_calls": calls}
    if not message.get("content"):
        if dialect.no_content == "null":
            spoken["content"] = None
        elif dialect.no_content == "empty" or "content" in message:  # a null would be written as None
            spoken["content"] = ""
    return spoken


def _form_of(messages: Messages, generation_prompt: bool) -> list[Any]:
    """The messages with a word of its own for each text, and what to call each word if it goes missing."""
    words: dict[str, str] = {}

    def word(about: str) -> str:
        words[new := f"probe{len(words)}x"] = about
        return new

    probes = []
    for number, message in enumerate(messages, 1):
        role, probe = message["role"], dict(message)
        if message.get("content"):
            hint = " Make it a system message." if role == "developer" else ""
            probe["content"] = word(f"leaves out the text of message {number}, whose role is {role}.{hint}")
        if message.get("name") and role != "tool":
            probe["name"] = word(f"has no place for the name in message {number}. Move it into the text.")
        for key in REASONING:
            if message.get(key):
                is_answer = number == len(messages) and not generation_prompt
                probe[key] = word(f"has no place for the {key} of message {number}.") if is_answer else "thoughts"
        if message.get("tool_calls"):
            about = f"has no place for the tool calls of message {number}."
            probe["tool_calls"] = [
                _with_function(call, name=word(about), arguments={"a": word(about)})
                | ({"id": "123456789"} if "id" in call else {})
                for call in message["tool_calls"]
            ]
        if "tool_call_id" in message:
            probe["tool_call_id"] = "123456789"
        probes.append(probe)
    return [probes, words]


@functools.lru_cache(maxsize=4096)
def _dialect_for(tokenizer: Any, form: str, generation_prompt: bool) -> _Dialect:
    """The first in which the template keeps every word."""
    (messages, words), tools, variables = json.loads(form)
    problems = []
    for dialect in _DIALECTS if any(message.get("tool_calls") for message in messages) else _DIALECTS[:1]:
        given = [_spoken(message, dialect) for message in messages]
        try:
            text = tokenizer.render_chat(given, generation_prompt=generation_prompt, tools=tools, **variables)
            for name in _names_of(tools):
                require(name in text, "the chat template has no place for tools.")
            for word, about in words.items():
                require(word in text, f"the chat template {about}")
            return dialect
        except InputError as error:
            problems.append(error)
    raise problems[0]


def _names_of(tools: Any) -> Iterator[str]:
    for tool in tools if isinstance(tools, list) else [tools]:
        if isinstance(tool, dict) and isinstance(schema := tool.get("function", tool), dict) and "name" in schema:
            yield str(schema["name"])
