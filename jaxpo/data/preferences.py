"""Rows of preferences: a prompt with a `chosen` and a `rejected` response, or with a `completion` and its `label`."""

import dataclasses
import itertools
import operator
import re
from collections.abc import Sequence

from jaxpo.data import rows
from jaxpo.data.sources import Row, Task
from jaxpo.data.tokenize import Encoder, RowFormat
from jaxpo.errors import InputError, require

SIDES = ("chosen", "rejected")
_LABELS = {"true": True, "false": False, "1": True, "0": False}


def side(row: Row, name: str) -> Row:
    """One side of a pair, as a row to imitate."""
    return {**row, "completion": row[name]}


def is_pair(row: Row) -> bool:
    return "chosen" in row or "rejected" in row


def with_own_prompt(row: Row) -> Row:
    """Where both sides hold the whole conversation or text, their common start becomes the prompt."""
    chosen, rejected = row.get("chosen"), row.get("rejected")
    if isinstance(chosen, list) and isinstance(rejected, list):
        for name in SIDES:
            rows.check_text_or_messages(row, name)
        prompt = row["prompt"] if isinstance(row.get("prompt"), list) else []
        if chosen[0]["role"] == "assistant" or (prompt and chosen[0] != rejected[0]):
            return row
        if chosen[: len(prompt)] != prompt:  # the sides go on from it, rather than repeat it
            chosen, rejected = prompt + chosen, prompt + rejected
        # The last message is never part of the prompt, so equal sides are reported as equal.
        start = _common_length(chosen[:-1], rejected[:-1])
    elif isinstance(chosen, str) and isinstance(rejected, str) and "prompt" not in row:
        # Back to before the last space, so that no word is cut and each side keeps a token.
        common = chosen[: _common_length(chosen[:-1], rejected[:-1])]
        start = len(re.sub(r"\s*\S*\Z", "", common))
    else:
        return row
    require(start, "'chosen' and 'rejected' do not start alike, so give their 'prompt' as a column of its own.")
    return {**row, "prompt": chosen[:start], "chosen": chosen[start:], "rejected": rejected[start:]}


def _common_length(left: Sequence[object], right: Sequence[object]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, left, right)))


def _check_pair(row: Row) -> None:
    for name in SIDES:
        rows.check_text_or_messages(row, name)
        answer = row[name] if isinstance(row[name], str) else row[name][-1]
        is_blank = not answer.strip() if isinstance(answer, str) else not (answer.get("content") or "").strip()
        require(not is_blank or "tool_calls" in answer, f"column {name!r} is empty. Leave the pair out.")
        try:
            rows.check_demonstration(side(row, name))
        except InputError as error:
            raise InputError(str(error).replace("column 'completion'", f"column {name!r}")) from None
    require(row["chosen"] != row["rejected"], "'chosen' equals 'rejected', which teaches nothing. Leave the pair out.")


def _pair_length(row: Row, encoder: Encoder) -> int:
    chosen, rejected = (encoder.demonstration(side(row, name)) for name in SIDES)
    require(chosen != rejected, "'chosen' and 'rejected' have the same tokens. Leave the pair out.")
    require(chosen[0][0] == rejected[0][0], "'chosen' and 'rejected' must both start with the assistant's answer.")
    for turns in (chosen, rejected):
        for (context, ids), (later, _) in itertools.pairwise(turns):
            extends = later[: len(context + ids)] == context + ids
            require(extends, "the chat template rewrites earlier answers, so each side may hold only one.")
    return max(len(context) + len(ids) for context, ids in chosen + rejected)


def pair_rows() -> RowFormat:
    """Rows with a `chosen` and a `rejected` response."""
    return RowFormat(_check_pair, _pair_length, "the prompt with its longer response", with_own_prompt)


def _check_labelled(row: Row) -> None:
    if is_pair(row):
        _check_pair(row)
        return
    for name in ("prompt", "completion"):
        rows.check_text_or_messages(row, name)
    rows.check_demonstration(row)
    label = rows.column(row, "label")
    require(label in (0, 1), f"column 'label' must be true or false, not {'null' if label is None else label!r:.40}.")


def one_row_each(tasks: Sequence[Task]) -> list[Task]:
    """A task for each response. The two of a pair keep its id."""
    return [dataclasses.replace(task, row=row) for task in tasks for row in _unpaired(task.row)]


def _unpaired(row: Row) -> list[Row]:
    """A labelled row as it is, or a pair as two."""
    return [{**side(row, name), "label": name == "chosen"} for name in SIDES] if is_pair(row) else [row]


def _with_plain_label(row: Row) -> Row:
    """A spreadsheet writes TRUE and FALSE."""
    spelt = row.get("label")
    label = _LABELS.get(spelt.strip().lower()) if isinstance(spelt, str) else None
    return with_own_prompt(row if label is None else {**row, "label": label})


def labelled_rows() -> RowFormat:
    """Rows with a completion and a true or false `label`. A pair counts as one of each."""

    def length(row: Row, encoder: Encoder) -> int:
        return max(len(context) + len(ids) for part in _unpaired(row) for context, ids in encoder.demonstration(part))

    return RowFormat(_check_labelled, length, "the prompt with its completion", _with_plain_label)
