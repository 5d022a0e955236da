"""One vector for each completion, from a frozen model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxpo import Context, Episode, Task, Turn, data, to_batch
from jaxpo.data import Ids
from jaxpo.errors import require

if TYPE_CHECKING:
    from jaxtyping import Float

# Every hidden state of the completions that are read together is held on the host.
_MOST_COMPLETIONS, _MOST_NUMBERS = 256, 2**28


def embed(answers: Sequence[tuple[Task, Ids]], encoder: str | None, ctx: Context) -> Float[np.ndarray, "N D"]:
    """The mean of the last hidden states over each answer, read after its task's bare prompt."""
    reader = ctx.frozen(encoder) if encoder else ctx
    own = reader.encoder
    stop, episodes = own.stop_ids[:1], []
    for task, ids in answers:
        prompt = prompt_for(task, reader)
        if reader.tokenizer is not ctx.tokenizer:
            stopped = ids[-1] in ctx.encoder.stop_ids
            text = ctx.tokenizer.decode(ids[:-1] if stopped else ids)
            ids = own.encode(own.literal(text))
            if stopped or not ids:
                ids += stop
        # The state at a position has not yet read that position's token, so one more token follows the answer.
        ids = ids[: reader.max_length - len(prompt)] + stop
        episodes.append(Episode((0, 0), task, (Turn(prompt, ids),)))
    numbers = max(episode.length for episode in episodes) * reader.hidden_size
    means, at_once = [], min(max(_MOST_NUMBERS // numbers, 1), _MOST_COMPLETIONS)
    for start in range(0, len(episodes), at_once):
        batch = to_batch(episodes[start : start + at_once], ctx.sampling.max_new_tokens + 1)
        hidden = reader.inspect(batch, "hidden", model="ref")[:, 1:]
        means.append(hidden.mean(axis=1, where=batch.mask[:, 1:, None]))
    return np.concatenate(means)


def prompt_for(task: Task, reader: Context) -> Ids:
    with data.located(task):
        prompt = reader.encoder.prompt(task.row)
        require(len(prompt) < reader.max_length, "the prompt leaves --encoder no room for an answer.")
    return prompt
