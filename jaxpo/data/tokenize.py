"""From checked rows to token ids. Messages go through the chat template, and text does not."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from jaxpo.data import conventions, rows, templates, thoughts
from jaxpo.data.sources import Row
from jaxpo.data.tokenizers import Ids, Messages, Tokenizer
from jaxpo.errors import InputError, require

_PLACEHOLDER = "the-action-stands-here"
_BREAK = "\ufdd0"  # no token reaches across it, and it is not encoded; Unicode reserves it for such use
_NOT_AFTER_PROMPT = "the chat template does not write this answer after its own prompt."
_NO_THOUGHTS = re.compile(rf"\A(?:\s|{thoughts.OPEN}|{thoughts.CLOSE})*")
_LONGEST_PREFILL = 48  # characters
_OPENING_TOKENS = 16  # enough to spell the tag that opens thoughts, a byte at a time


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Turns rows and text into token ids, with the run's chat template, system message and stop tokens."""

    tokenizer: Tokenizer
    stop_ids: Ids  # the first one ends a text completion
    thinking: bool = True
    whole_turns: bool = False  # a reward model is read at the template's last token, as transformers reads it
    system: str | None = None  # for a row's `messages`, where its `prompt` already has it
    is_played: bool = False  # so that a prompt is an environment's first observation

    def render(self, messages: Messages, row: Row, *, generation_prompt: bool = True) -> str:
        variables = (row.get("chat_template_kwargs") or {}) | ({} if self.thinking else {"enable_thinking": False})
        return templates.render(self.tokenizer, messages, conventions.tools_of(row), variables, generation_prompt)

    def encode(self, text: str, *, start: bool = False) -> Ids:
        """The ids of a text, in which what came from `literal` stays text."""
        first, *others = text.split(_BREAK)
        ids = self.tokenizer.encode(first, start=start)
        for piece in others:
            # Some tokenizers put a space before every text, but not after a new line.
            line, joint = (self.tokenizer.encode(own, start=False) for own in ("\n", "\n" + piece))
            ids += joint[len(line) :] if joint[: len(line)] == line else self.tokenizer.encode(piece, start=False)
        return ids

    def literal(self, text: str) -> str:
        """Text that a model or a world wrote, marked so that it cannot spell a special token and forge a turn."""
        return self._marks.sub(lambda found: found[0] + _BREAK, text)

    def has_marks(self, text: str) -> bool:
        return self._marks.search(text) is not None

    @functools.cached_property
    def _marks(self) -> re.Pattern[str]:
        """Matches the first character of each."""
        marks = (f"{re.escape(mark[0])}(?={re.escape(mark[1:])})" for mark in self.tokenizer.marks)
        return re.compile("|".join(marks) or "(?!)")

    def opening(self, context: Ids) -> str:
        """What the chat template wrote of an answer that starts after this context."""
        known = [token for token in context[-_OPENING_TOKENS:] if token < self.tokenizer.vocab_size]
        return thoughts.opened_by(self.tokenizer.spell(known))

    def prompt(self, row: Row) -> Ids:
        prompt = rows.prompt_of(row)
        if not isinstance(prompt, str):
            prompt = self.render(self._opened(prompt, row), row)
        ids = self.encode(prompt, start=True)
        require(ids, "the prompt has no tokens.")
        return ids

    def question(self, text: str, cue: str) -> Ids:
        """A prompt for a model that helps a method: a user's message, or without a chat template, text and a cue."""
        direct, text = dataclasses.replace(self, thinking=False), self.literal(text)
        try:
            return direct.prompt({"prompt": [{"role": "user", "content": text}]})
        except InputError:
            return direct.prompt({"prompt": f"{text}\n\n{cue}\n"})

    def demonstration(self, row: Row) -> list[tuple[Ids, Ids]]:
        """A context and the ids to imitate, ending in a stop token, for each of the row's answers."""
        name = rows.demonstration_format(row)
        if name == "text":
            ids = self.tokenizer.encode(row["text"], start=True)
            require(ids, "column 'text' has no tokens.")
            return [(ids[:1], self.stopped(ids[1:]))]
        if name == "messages":
            return self._answers(row, self._opened(row["messages"], row), 0)
        prompt, completion = row["prompt"], row["completion"]
        if isinstance(prompt, str):
            context, ids = self._split(prompt, completion)
            return [(context, self.stopped(ids))]
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        prompt = self._opened(prompt, row)
        return self._answers(row, [*prompt, *completion], len(prompt))

    def answered(self, row: Row, completion: str) -> tuple[Ids, Ids]:
        """The row's prompt and any text as its answer, such as one that another tokenizer's model wrote."""
        prompt, completion = rows.prompt_of(row), self.literal(completion)
        try:
            return self.demonstration({**row, "prompt": prompt, "completion": completion})[0]
        except InputError:  # the two cannot be tokenized as one text, and sampled text must never stop a run
            return self.prompt(row), self.stopped(self.encode(completion))

    def between(self, row: Row, last: int, observation: str | Messages) -> Ids:
        """What follows an action that ended in the token `last`, up to where the next one starts.

        Only that stretch is taken from the template, which may rewrite what came before it.
        """
        prompt = rows.prompt_of(row)
        if isinstance(prompt, str):
            require(isinstance(observation, str), "the environment answers with messages. Add --chat.")
            return self.encode(self.literal(str(observation)))
        reply = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
        reply = [{**message, "content": self.literal(message.get("content") or "")} for message in reply]
        whole = self.render([*self._opened(prompt, row), {"role": "assistant", "content": _PLACEHOLDER}, *reply], row)
        ids = self.encode(whole.partition(_PLACEHOLDER)[2])
        # An action that was cut off, or that ended in another stop token, is closed by the template's.
        return ids[1:] if ids[:1] == (last,) and last in self.stop_ids else ids

    def _opened(self, messages: Messages, row: Row) -> Messages:
        """After the system message of `--system` or of the row's column of that name, if they have none."""
        if self.is_played:
            messages = [{**one, "content": self.literal(one.get("content") or "")} for one in messages]
        system = self.system or conventions.system_of(row)
        has_own = any(message["role"] == "system" for message in messages)
        return messages if has_own or system is None else [{"role": "system", "content": system}, *messages]

    def _answers(self, row: Row, messages: Messages, first: int) -> list[tuple[Ids, Ids]]:
        turns = []
        for index in range(first, len(messages)):
            if messages[index]["role"] != "assistant" or not conventions.is_trained(messages[index]):
                continue
            context, ids = self._split(*self._last_turn(row, messages[: index + 1]))
            # Templates add a separator after the stop token, which a sampled answer never holds.
            ends = [position + 1 for position, token in enumerate(ids) if token in self.stop_ids]
            turns.append((context, ids if self.whole_turns and ids else self.stopped(ids[: ends[-1]] if ends else ids)))
        return turns

    def _last_turn(self, row: Row, messages: Messages) -> tuple[str, str]:
        """The last message's prompt, and what the template adds for it."""
        before = self.render(messages[:-1], row)
        try:
            return before, self._answer_after(before, row, messages)
        except InputError:
            if messages[0]["role"] != "system" or len(messages) <= 2:
                raise
        # Mistral writes the system message into the last message alone, and only if that is the user's.
        return before, self._last_turn(row, messages[1:])[1]

    def _answer_after(self, before: str, row: Row, messages: Messages) -> str:
        answer, thinks = messages[-1], thoughts.CLOSE in self.tokenizer.template or thoughts.opened_by(before)
        has_reasoning = any(answer.get(key) for key in templates.REASONING)
        try:
            after = self.render(messages, row, generation_prompt=False)
        except InputError:
            if not (thinks and has_reasoning):
                raise
            after = ""
        added, parts = after[len(before) :], re.split("|".join(thoughts.TAGS), answer.get("content") or "")
        is_whole = all(templates.holds(added, part) for part in parts) and added.count(thoughts.CLOSE) <= 1
        if after.startswith(before) and is_whole:
            return added
        require(thinks or not has_reasoning, _NOT_AFTER_PROMPT)
        return self._as_sampled(before, row, [*messages[:-1], _with_thoughts_inline(answer)])

    def _as_sampled(self, before: str, row: Row, messages: Messages) -> str:
        """An answer as the model would write it, where the template strips its thoughts or starts it for sampling."""
        content, opening = messages[-1].get("content") or "", thoughts.opened_by(before)
        stand_in = {**messages[-1], "content": _PLACEHOLDER if content else ""}
        after = self.render([*messages[:-1], stand_in], row, generation_prompt=False)
        stem = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([before, after]))  # noqa: RUF071
        added = _NO_THOUGHTS.sub("", after[len(stem) :])
        is_prefill = len(before) - len(stem) < _LONGEST_PREFILL and templates.holds(
            stem, messages[-2].get("content") or ""
        )
        require(is_prefill and (added.startswith(_PLACEHOLDER) or not content), _NOT_AFTER_PROMPT)
        if opening and content.lstrip().startswith(thoughts.OPEN):
            content = content.lstrip().removeprefix(opening if content.lstrip().startswith(opening) else thoughts.OPEN)
        elif opening and thoughts.CLOSE not in content:
            content = thoughts.NONE + content
        is_closed = before.rstrip().endswith(thoughts.CLOSE) and thoughts.CLOSE in content
        require(not is_closed, "the answer has thoughts, but the chat template is set to leave no room for them.")
        return content + added.removeprefix(_PLACEHOLDER)

    def _split(self, prompt: str, completion: str) -> tuple[Ids, Ids]:
        """The prompt's ids exactly as the sampler would see them, and the ids that follow."""
        encode, decode = self.encode, self.tokenizer.decode
        context, joint = encode(prompt, start=True), encode(prompt + completion, start=True)
        require(context, "the prompt has no tokens.")
        if joint[: len(context)] == context:
            return context, joint[len(context) :]
        ids = encode(completion, start=False)
        require(
            decode(context + ids) == decode(joint),
            "a token spans the end of the prompt and the start of the completion, and the tokenizer cannot split it. "
            "Start the completion with a space or a new line.",
        )
        return context, ids

    def without_special_tokens(self, text: str) -> str:
        """For a model's text that is kept and shown again later, and so must not spell one out."""
        while len(shorter := self.tokenizer.decode(self.tokenizer.encode(text, start=False))) < len(text):
            text = shorter
        return text

    def stopped(self, ids: Ids) -> Ids:
        return ids if ids and ids[-1] in self.stop_ids else (*ids, self.stop_ids[0])


def _with_thoughts_inline(message: Row) -> Row:
    written = "\n".join(str(message[key]).strip() for key in templates.REASONING if message.get(key))
    inline = f"{thoughts.OPEN}\n{written}\n{thoughts.CLOSE}\n\n" if written else ""
    others = {key: value for key, value in message.items() if key not in templates.REASONING}
    return {**others, "content": inline + (message.get("content") or "")}


class RowFormat(NamedTuple):
    """What a method asks of every row: `check` needs no tokenizer, and `length` counts the tokens it may take up."""

    check: Callable[[Row], None]
    length: Callable[[Row, Encoder], int]
    counted: str  # what `length` counts, for messages
    prepare: Callable[[Row], Row] | None = None  # rewrites a row once its columns are mapped
    player: Literal["policy", "expert"] | None = None  # who acts in an environment, if the method takes one


def prompt_rows(max_new_tokens: int, flag: str = "--max-new-tokens") -> RowFormat:
    """Rows with a prompt that leaves room for this many new tokens. Messages name `flag` as that number's option."""
    return RowFormat(
        rows.check_prompt,
        lambda row, encoder: len(encoder.prompt(row)) + max_new_tokens,
        f"the prompt with {flag} {max_new_tokens}",
        player="policy",
    )


def demonstration_rows() -> RowFormat:
    """Rows to imitate: a prompt with its completion, a conversation, or plain text."""
    return RowFormat(
        rows.check_demonstration,
        lambda row, encoder: max(len(context) + len(ids) for context, ids in encoder.demonstration(row)),
        "the prompt with its completion",
        player="expert",
    )
