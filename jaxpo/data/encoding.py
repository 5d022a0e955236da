"""From checked rows to token ids. Messages go through the chat template, and text does not."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

from jaxpo.data import rows
from jaxpo.data.sources import Row
from jaxpo.data.tokenizers import Ids, Messages, Tokenizer
from jaxpo.errors import InputError, require

_PLACEHOLDER = "the-action-stands-here"


@dataclasses.dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    stop_ids: Ids  # the first one ends a text completion
    thinking: bool = True
    whole_turns: bool = False  # a reward model is read at the template's last token, as transformers reads it

    def render(self, messages: Messages, row: Row, *, generation_prompt: bool = True) -> str:
        variables = (row.get("chat_template_kwargs") or {}) | ({} if self.thinking else {"enable_thinking": False})
        return self.tokenizer.render_chat(
            messages, generation_prompt=generation_prompt, tools=row.get("tools"), **variables
        )

    def prompt(self, row: Row) -> Ids:
        prompt = rows.prompt_of(row)
        if not isinstance(prompt, str):
            prompt = self.render(prompt, row)
        ids = self.tokenizer.encode(prompt, start=True)
        require(ids, "the prompt has no tokens.")
        return ids

    def question(self, text: str, cue: str) -> Ids:
        """A prompt for a model that helps a method: a user's message, or without a chat template, text and a cue."""
        direct, text = dataclasses.replace(self, thinking=False), self.plain(text)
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
            return self._answers(row, row["messages"], 0)
        prompt, completion = row["prompt"], row["completion"]
        if isinstance(prompt, str):
            context, ids = self._split(prompt, completion)
            return [(context, self.stopped(ids))]
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        return self._answers(row, [*prompt, *completion], len(prompt))

    def answered(self, row: Row, completion: str) -> tuple[Ids, Ids]:
        """The row's prompt and any text as its answer, such as one that another tokenizer's model wrote."""
        prompt = rows.prompt_of(row)
        try:
            return self.demonstration({**row, "prompt": prompt, "completion": completion})[0]
        except InputError:  # the two cannot be tokenized as one text, and sampled text must never stop a run
            return self.prompt(row), self.stopped(self.tokenizer.encode(completion, start=False))

    def between(self, row: Row, last: int, observation: str | Messages) -> Ids:
        """What follows an action that ended in the token `last`, up to where the next one starts.

        Only that stretch is taken from the template, which may rewrite what came before it.
        """
        prompt = rows.prompt_of(row)
        if isinstance(prompt, str):
            require(isinstance(observation, str), "the environment answers with messages. Add --chat.")
            return self.tokenizer.encode(str(observation), start=False)
        reply = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
        whole = self.render([*prompt, {"role": "assistant", "content": _PLACEHOLDER}, *reply], row)
        require(_PLACEHOLDER in whole, "the chat template leaves out earlier answers.")
        ids = self.tokenizer.encode(whole.partition(_PLACEHOLDER)[2], start=False)
        # An action that was cut off, or that ended in another stop token, is closed by the template's.
        return ids[1:] if ids[:1] == (last,) and last in self.stop_ids else ids

    def _answers(self, row: Row, messages: Messages, first: int) -> list[tuple[Ids, Ids]]:
        turns = []
        for index in range(first, len(messages)):
            if messages[index]["role"] != "assistant":
                continue
            context, ids = self._split(*self._last_turn(row, messages[: index + 1]))
            # Templates add a separator after the stop token, which a sampled answer never holds.
            ends = [position + 1 for position, token in enumerate(ids) if token in self.stop_ids]
            turns.append((context, ids if self.whole_turns and ids else self.stopped(ids[: ends[-1]] if ends else ids)))
        return turns

    def _last_turn(self, row: Row, messages: Messages) -> tuple[str, str]:
        """The last message's prompt, and what the template adds for it."""
        before, after = self.render(messages[:-1], row), self.render(messages, row, generation_prompt=False)
        # Mistral writes the system message into the last message alone, and only if that is the user's.
        if not after.startswith(before) and messages[0]["role"] == "system" and len(messages) > 2:
            return before, self._last_turn(row, messages[1:])[1]
        require(after.startswith(before), "the chat template does not write this answer after its own prompt.")
        return before, after[len(before) :]

    def _split(self, prompt: str, completion: str) -> tuple[Ids, Ids]:
        """The prompt's ids exactly as the sampler would see them, and the ids that follow."""
        encode, decode = self.tokenizer.encode, self.tokenizer.decode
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

    def plain(self, text: str) -> str:
        """Without the special tokens that it spells out, with which a policy could write another speaker's turn."""
        while len(shorter := self.tokenizer.decode(self.tokenizer.encode(text, start=False))) < len(text):
            text = shorter
        return text

    def stopped(self, ids: Ids) -> Ids:
        return ids if ids and ids[-1] in self.stop_ids else (*ids, self.stop_ids[0])


class RowFormat(NamedTuple):
    """What a method asks of every row: `check` needs no tokenizer, and `length` counts the tokens it may take up."""

    check: Callable[[Row], None]
    length: Callable[[Row, Encoder], int]
    counted: str  # what `length` counts, for messages
    prepare: Callable[[Row], Row] | None = None  # rewrites a row once its columns are mapped
    player: Literal["policy", "expert"] | None = None  # who acts in an environment, if the method takes one


def prompts(max_new_tokens: int, flag: str = "--max-new-tokens") -> RowFormat:
    return RowFormat(
        rows.check_prompt,
        lambda row, encoder: len(encoder.prompt(row)) + max_new_tokens,
        f"the prompt with {flag} {max_new_tokens}",
        player="policy",
    )


def demonstrations() -> RowFormat:
    return RowFormat(
        rows.check_demonstration,
        lambda row, encoder: max(len(context) + len(ids) for context, ids in encoder.demonstration(row)),
        "the prompt with its completion",
        player="expert",
    )
