"""A prompt's anchors: completions that were steered by its reference or by a wrong one, or that the row brings."""

import dataclasses
import hashlib
import itertools
import json
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jaxpo import Context, Task, data
from jaxpo.data import Encoder, Ids, Row, RowFormat
from jaxpo.errors import require, require_at_least

# Each anchor's ids, as an answer to the bare prompt, and its side: 1 or -1.
Anchors = list[tuple[Ids, int]]

_SIDES = {"positives": 1, "negatives": -1}
_GAP = "\ue000hint\ue000"  # private-use characters, which mark the hint's place while the chat template runs
_DONORS = 64  # rows to try for a wrong reference


@dataclasses.dataclass(frozen=True)
class Strata:
    """How anchors are sampled.

    Attributes:
        strata: Each is a share of the reference to continue from, or `hint`, which shows all of it in the prompt.
        quota: Positive anchors from each stratum, and as many negative ones.
        wrong_reference: What steers negative ones: another prompt's reference, or the right one with a token changed.
    """

    strata: tuple[Any, ...] = (0.25, 0.5, 0.75, "hint")
    quota: int = 2
    wrong_reference: Literal["mismatched", "corrupted"] = "mismatched"

    def __post_init__(self) -> None:
        require_at_least(1, quota=self.quota)
        require(self.strata, "--strata names no stratum.")
        for stratum in self.strata:
            is_share = type(stratum) in (int, float) and 0 < stratum <= 1
            require(is_share or stratum == "hint", f"--strata: {stratum!r} is neither hint nor a share in (0, 1].")


def brings_anchors(row: Row) -> bool:
    return any(row.get(name) is not None for name in _SIDES)


def set_sizes(row: Row, strata: Strata) -> list[int]:
    """How many positive and negative anchors the row is to have."""
    return [len(row[name]) if brings_anchors(row) else len(strata.strata) * strata.quota for name in _SIDES]


def identity(row: Row) -> str:
    """Equal for rows that may share their anchors. A task's id would not do: it changes with every draw."""
    content = [data.prompt_of(row), _reference(row), *map(row.get, ("tools", *_SIDES))]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def row_format(strata: Strata | None, max_new_tokens: int) -> RowFormat:
    """Rows with a reference, or, if there are to be anchors, with anchors of their own."""

    def check(row: Row) -> None:
        data.check_prompt(row)
        if strata and brings_anchors(row):
            for name in _SIDES:
                texts = data.column(row, name, "a row with its own anchors")
                are_texts = isinstance(texts, list) and all(isinstance(text, str) and text for text in texts)
                require(are_texts, f"column {name!r} must be a list of texts, none of them empty.")
            require(not set(row["positives"]) & set(row["negatives"]), "an anchor is both positive and negative.")
        else:
            completion = _reference(row) or data.column(row, "completion", "RRPO")
            data.check_demonstration({"prompt": data.prompt_of(row), "completion": completion})

    def length(row: Row, encoder: Encoder) -> int:
        if strata and brings_anchors(row):
            _own(row, encoder, max_new_tokens)  # so that a text that cannot be encoded fails now
            return len(encoder.prompt(row)) + max_new_tokens
        guide = reference_ids(row, encoder, max_new_tokens)
        require(guide, "the reference has no tokens.")
        contexts = [_steered(row, guide, stratum, encoder)[0] for stratum in strata.strata] if strata else []
        return max(map(len, contexts or [encoder.prompt(row)])) + max_new_tokens

    counted = "the prompt, with its hint or prefix," if strata else "the prompt"
    return RowFormat(check, length, f"{counted} with --max-new-tokens {max_new_tokens}")


def reference_ids(row: Row, encoder: Encoder, max_new_tokens: int) -> Ids:
    """The reference without its stop token, cut to what the policy has room to say."""
    reference = _reference(row)
    return _answer_ids(row, reference, encoder)[:-1][: max_new_tokens - 1] if reference else ()


def make_anchors(tasks: Sequence[Task], strata: Strata, ctx: Context) -> list[Anchors]:
    """The anchors of each task, or none if it cannot have both sets."""
    encoder, limit = ctx.encoder, ctx.sampling.max_new_tokens
    found = [_own(task.row, encoder, limit) if brings_anchors(task.row) else [] for task in tasks]
    requests: list[Task] = []
    places = []
    for index, task in enumerate(tasks):
        if brings_anchors(task.row):
            continue
        whole = _answer_ids(task.row, _reference(task.row), encoder)[:limit]
        for stratum, guide, side in _guides(task.row, strata, ctx):
            context, prefix = _steered(task.row, guide, stratum, encoder)
            # All of a reference ends as the reference does. What the policy would add to it is no part of the answer.
            found[index].append((prefix + whole[-1:] if prefix == guide else prefix, side))
            if stratum != 1:
                # An id for each context, so that two that happen to be equal do not change the sampler's shape.
                requests.append(dataclasses.replace(task, id=len(requests), prompt_ids=context))
                places.append((index, len(found[index]) - 1, prefix == guide))
    episodes = ctx.sample(requests, model="ref", min_new_tokens=0) if requests else []
    for episode in episodes:
        index, number, is_whole = places[episode.group]
        prefix, side = found[index][number]
        if not is_whole:
            found[index][number] = (prefix + episode.turns[0].ids)[:limit], side
    return found


def _guides(row: Row, strata: Strata, ctx: Context) -> list[tuple[Any, Ids, int]]:
    """For each pair of anchors, the reference, and a wrong one of the same length, drawn from another prompt's.

    Negative anchors that shared a wrong reference would find each other, and teach the head nothing about new errors.
    """
    encoder, limit = ctx.encoder, ctx.sampling.max_new_tokens
    right, guides = reference_ids(row, encoder, limit), []
    rng = np.random.RandomState([ctx.seed, int(identity(row)[:8], 16)])
    for stratum, _ in itertools.product(strata.strata, range(strata.quota)):
        shown = len(right) if stratum == "hint" else math.ceil(stratum * len(right))
        donors = (ctx.data[index].row for index in rng.randint(len(ctx.data), size=_DONORS))
        others = (reference_ids(d, encoder, limit) for d in donors if data.prompt_of(d) != data.prompt_of(row))
        matched = ((ids * len(right))[: len(right)] for ids in others if ids)
        wrong = next((ids for ids in matched if ids[:shown] != right[:shown]), None)
        if wrong and strata.wrong_reference == "corrupted":
            at = int(rng.choice([index for index in range(shown) if wrong[index] != right[index]]))
            wrong = (*right[:at], wrong[at], *right[at + 1 :])
        # A stratum is on both sides or on neither, so that the head gains nothing by recognising it.
        if wrong:
            guides += [(stratum, right, 1), (stratum, wrong, -1)]
    return guides


def _steered(row: Row, guide: Ids, stratum: Any, encoder: Encoder) -> tuple[Ids, Ids]:
    """The context to sample from, and the part of it that belongs to the answer."""
    if stratum != "hint":
        prefix = guide[: math.ceil(stratum * len(guide))]
        return encoder.prompt(row) + prefix, prefix
    prompt, tokenizer, hint = data.prompt_of(row), encoder.tokenizer, f"Answer like this:\n{_GAP}"
    if isinstance(prompt, str):
        text = f"{hint}\n\n{prompt}"
    else:
        last = prompt[-1] | {"content": f"{prompt[-1].get('content') or ''}\n\n{hint}"}
        text = encoder.render([*prompt[:-1], last], row)
    # Joined as ids, so that a wrong hint is exactly as long as the right one.
    before, _, after = text.partition(_GAP)
    return tokenizer.encode(before, start=True) + guide + tokenizer.encode(after, start=False), ()


def _own(row: Row, encoder: Encoder, limit: int) -> Anchors:
    found = [(_answer_ids(row, text, encoder)[:limit], side) for name, side in _SIDES.items() for text in row[name]]
    return found if all(row[name] for name in _SIDES) else []


def _reference(row: Row) -> Any:
    if "prompt" in row or row["messages"][-1]["role"] != "assistant":
        return row.get("completion")
    return row["messages"][-1:]


def _answer_ids(row: Row, answer: Any, encoder: Encoder) -> Ids:
    return encoder.demonstration({"prompt": data.prompt_of(row), "completion": answer, "tools": row.get("tools")})[0][1]
