"""Stop strings. The device follows them through a table, to end a sequence early, and the text has the last word."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxpo.data.tokenizers import Ids, Tokenizer
from jaxpo.errors import require

if TYPE_CHECKING:
    from jaxtyping import Int

MATCHED = -1
_MOST_CHARACTERS = 512  # in all the strings; the table has a row for each


def check_stops(stops: Sequence[str], tokenizer: Tokenizer) -> None:
    require(sum(map(len, stops)) <= _MOST_CHARACTERS, f"--stop takes at most {_MOST_CHARACTERS} characters in all.")
    for stop in stops:
        ids = tokenizer.encode(stop, start=False)
        special = f"--stop {stop!r} holds a special token, which a completion's text never does. Use --stop-ids."
        require(tokenizer.decode(ids) == tokenizer.spell(ids), special)


@functools.lru_cache(maxsize=8)
def stop_table(stops: tuple[str, ...], tokenizer: Tokenizer, vocabulary: int) -> Int[np.ndarray, "states V"]:
    """The state after each token, or `MATCHED`. A state is the longest end of the text that begins a stop string."""
    check_stops(stops, tokenizer)
    starts = sorted({stop[:length] for stop in stops for length in range(len(stop))})
    letters = {letter: number for number, letter in enumerate(sorted(set("".join(stops))), 1)}
    by_letter = np.zeros((len(starts) + 1, len(letters) + 1), np.int16)  # column 0 is for any other letter
    by_letter[MATCHED] = MATCHED
    for state, start in enumerate(starts):
        for letter, number in letters.items():
            text = start + letter
            ends = (text[skipped:] for skipped in range(len(text) + 1))
            by_letter[state, number] = (
                MATCHED if text.endswith(stops) else starts.index(next(e for e in ends if e in starts))
            )

    texts = _token_texts(tokenizer)[:vocabulary]
    table = np.repeat(np.arange(len(starts), dtype=np.int16)[:, None], vocabulary, axis=1)
    tokens, place = [token for token, text in enumerate(texts) if text], 0
    while tokens:
        table[:, tokens] = by_letter[table[:, tokens], [letters.get(texts[token][place], 0) for token in tokens]]
        place += 1
        tokens = [token for token in tokens if len(texts[token]) > place]
    return table


def _token_texts(tokenizer: Tokenizer) -> list[str]:
    """As they read after another token, since a tokenizer may drop a text's first space."""
    before = tokenizer.encode("a", start=False)
    skipped = len(tokenizer.decode(before))
    return [tokenizer.decode((*before, token))[skipped:] for token in range(tokenizer.vocab_size)]


def state_after(table: Int[np.ndarray, "states V"], ids: Ids) -> int:
    state = 0
    for token in ids:
        state = max(int(table[state, token]), 0)
    return state


def length_until_stop(stops: Sequence[str], tokenizer: Tokenizer, earlier: Ids, ids: Ids) -> int | None:
    """How many of the ids it takes to complete a stop string, after the `earlier` ones of the same completion."""
    before = tokenizer.encode("a", start=False)
    skipped = len(tokenizer.decode(before))

    def has_stop(length: int) -> bool:
        text = tokenizer.decode((*before, *earlier, *ids[:length]))[skipped:]
        return any(stop in text for stop in stops)

    return bisect.bisect(range(len(ids)), False, 1, key=has_stop) if has_stop(len(ids)) else None
