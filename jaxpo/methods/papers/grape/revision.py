"""Ask the policy to improve a draft, given a critique of its weakest items."""

import dataclasses
from collections.abc import Mapping, Sequence

from jaxpo import Context, Episode, Task, data

from .judges import Judgement
from .rubrics import Item

_CRITICISED_ITEMS = 2


def critique(items: Sequence[Item], judgements: Mapping[str, Judgement], weights: Mapping[str, float]) -> str:
    """A line for each of the items that cost the draft most; empty if none cost it anything."""
    cost = {item.label: weights[item.label] * (1 - judgements[item.label].score) for item in items}
    weakest = sorted((item for item in items if cost[item.label] > 0), key=lambda item: -cost[item.label])
    lines = []
    for item in weakest[:_CRITICISED_ITEMS]:
        score, _, reasoning = judgements[item.label]
        # The criterion keeps its placeholders, which may stand for the reference answer.
        lines.append(f"- {item.criterion or item.name} ({score:.1f} out of 1) {reasoning}".strip())
    return "\n".join(lines)


def revision_task(draft: Episode, feedback: str, ctx: Context) -> Task | None:
    """None if the prompt is too long. The row is the draft's, so a revision is scored against the original request."""
    row, request = draft.task.row, f"Your answer fell short here:\n{feedback}\nWrite a better answer."
    literal = ctx.encoder.literal
    prompt, answer, request = data.prompt_of(row), literal(draft.reply), literal(request)
    if isinstance(prompt, str):
        prompt = f"{prompt}{answer}\n\n{request}\n\n{prompt}"
    else:
        prompt = [*prompt, {"role": "assistant", "content": answer}, {"role": "user", "content": request}]
    with data.located(draft.task):
        ids = ctx.encoder.prompt({**row, "prompt": prompt})
    if len(ids) + ctx.sampling.max_new_tokens > ctx.max_length:
        return None
    # The data's ids are never negative, so this one is a new group.
    return dataclasses.replace(draft.task, id=-1 - draft.group, prompt_ids=ids)
