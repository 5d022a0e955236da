"""`jaxpo data`: rows as the model will see them, their lengths, and those that would be left out."""

import dataclasses
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxpo.commands.options import Option, options_of, resolve
from jaxpo.context.settings import ROW_OPTIONS, Inputs, Training
from jaxpo.context.setup import Setup
from jaxpo.data import preferences, rows, tokenize
from jaxpo.data.sources import Row
from jaxpo.data.tokenize import Encoder, RowFormat
from jaxpo.data.tokenizers import Ids
from jaxpo.errors import InputError, require_at_least
from jaxpo.rollout.generate import Sampling

_READING = ("model", "tokenizer", "stop_ids", *ROW_OPTIONS)
_BINS, _LONGEST_BAR, _LISTED = 10, 40, 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preview:
    """Show rows as the model will see them, their lengths in tokens, and what would be left out.

    Attributes:
        rows: How many rows to show.
        max_new_tokens: Read the rows as prompts for a method that samples this many tokens, even if they have answers.
    """

    rows: int = 3
    max_new_tokens: int | None = None

    def __post_init__(self) -> None:
        require_at_least(0, rows=self.rows)
        require_at_least(1, max_new_tokens=self.max_new_tokens)


def preview_options() -> dict[str, Option]:
    reading = {name: option for name, option in options_of(Inputs).items() if name in _READING}
    return reading | {"model": dataclasses.replace(reading["model"], default="tiny")} | options_of(Preview)


def preview(source: str, given: Mapping[str, Any]) -> tuple[str, bool]:
    """The text, and whether every row could be trained on or dropped. No weights are read."""
    resolved = resolve(preview_options(), given, "data")
    inputs = Inputs(data=source, **{name: resolved.values[name] for name in _READING})
    settings, unchecked = resolved.call(Preview), RowFormat(lambda row: None, lambda row, encoder: 0, "")
    setup = Setup(inputs, Training(), unchecked._replace(prepare=preferences.with_own_prompt), {"": (source, "train")})
    tasks, encoder, limit = setup.rows[""], setup.encoder, setup.max_length
    kind, row_format = _format_of(tasks[0].row, settings.max_new_tokens)
    usable, lengths, refused = [], [], []
    for task in tasks:
        try:
            with rows.located(task):
                row_format.check(task.row)
                lengths.append(row_format.length(task.row, encoder))
            usable.append(task)
        except InputError as error:
            refused.append(str(error))

    marks = "Nothing in a prompt is trained on." if kind == "prompts" else "Trained tokens are between ⟦ and ⟧."
    lines = [f"{len(tasks):,} rows of {kind}, with the tokenizer of {inputs.tokenizer or inputs.model}. {marks}"]
    for task in usable[: settings.rows]:
        lines += [
            "",
            task.place,
            *(textwrap.indent(text, "  | ", lambda _: True) for text in _shown(task.row, kind, encoder)),
        ]
    if lengths:
        lines += ["", f"Tokens in {row_format.counted}:", *_histogram(lengths)]
    overlong = [
        f"{task.place}: {length:,} tokens" for task, length in zip(usable, lengths, strict=True) if length > limit
    ]
    lines += _listed(overlong, f"over the limit of {limit:,} tokens, which --overlong drop would leave out")
    lines += _listed(refused, "that would stop a run")
    if not overlong and not refused:
        lines += ["", "No row would be left out."]
    return "\n".join(lines), not refused


def _format_of(row: Row, max_new_tokens: int | None) -> tuple[str, RowFormat]:
    if max_new_tokens is None and preferences.is_pair(row):
        return "pairs", preferences.pair_rows()
    if max_new_tokens is None and rows.demonstration_format(row) in row:
        return "demonstrations", tokenize.demonstration_rows()
    return "prompts", tokenize.prompt_rows(max_new_tokens or Sampling.max_new_tokens)


def _shown(row: Row, kind: str, encoder: Encoder) -> Iterator[str]:
    if kind == "prompts":
        yield _printable(encoder.tokenizer.spell(encoder.prompt(row)))
    elif kind == "pairs":
        for side in preferences.SIDES:
            yield from (
                f"{side}: {text}" for text in _marked(encoder.demonstration(preferences.side(row, side)), encoder)
            )
    else:
        yield from _marked(encoder.demonstration(row), encoder)


def _marked(turns: Sequence[tuple[Ids, Ids]], encoder: Encoder) -> list[str]:
    """A text for each sequence that is trained on. A turn joins the one before if its context extends that."""
    spell, texts, seen = encoder.tokenizer.spell, list[str](), Ids()
    for context, ids in turns:
        if not texts or context[: len(seen)] != seen:
            texts, seen = [*texts, ""], ()
        # Cut from the whole, because a piece spelt alone may lose the space before it.
        whole, start, end = spell(context + ids), len(spell(seen)), len(spell(context))
        texts[-1] += f"{whole[start:end]}⟦{whole[end:]}⟧"
        seen = context + ids
    return list(map(_printable, texts))


def _printable(text: str) -> str:
    """Data must not send commands to the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def _histogram(lengths: Sequence[int]) -> Iterator[str]:
    least, most = min(lengths), max(lengths)
    width = (most - least) // _BINS + 1
    counts = np.bincount((np.array(lengths) - least) // width)
    for number, count in enumerate(counts):
        span = f"{least + number * width:,}"
        if width > 1:
            span += f" to {min(least + (number + 1) * width - 1, most):,}"
        yield f"  {span:>16}  {count:>9,}  {'#' * -(-count * _LONGEST_BAR // counts.max())}".rstrip()


def _listed(items: Sequence[str], why: str) -> list[str]:
    heading = f"{len(items):,} {'row' if len(items) == 1 else 'rows'} {why}:"
    more = [f"  and {len(items) - _LISTED:,} more"] if len(items) > _LISTED else []
    return ["", heading, *(f"  {item}" for item in items[:_LISTED]), *more] if items else []
