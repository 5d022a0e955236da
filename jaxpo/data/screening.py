"""Which rows of a large file to tokenize before training. A million would take many minutes.

A row is passed over only if nothing in it can fail: a chat template treats rows of one shape alike, and a tokenizer
can trip only where two texts meet or differ too little.
"""

import array
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from jaxpo.data import conventions, rows, templates
from jaxpo.data.sources import Row
from jaxpo.data.tokenize import Encoder
from jaxpo.data.tokenizers import Tokenizer

_READ = frozenset({*conventions.CONVERSATIONS, "text"})
_MOST_SHAPES = 2**16  # beyond these, a row of a new shape is tokenized and not remembered
_TAG = re.compile(r"<[^<>\s]{1,40}>")
_WORD, _ASCII_WORD = re.compile(r"\w+"), re.compile(r"\w+", re.ASCII)


def in_doubt(
    sized: Iterable[tuple[int, int, Row]], encoder: Encoder, limit: int, length: Callable[[int], int]
) -> list[int]:
    """The ids of the rows that may be refused, or longer than the limit. `length` tokenizes the row with an id.

    A token takes at least a byte, and a template adds no more to a row than all of a shorter one of its shape.
    """
    screen, numbers = _Screen(encoder), dict[Hashable, int]()
    ids, sizes, shapes = array.array("q"), array.array("q"), array.array("q")
    doubted = []
    for id, size, row in sized:
        shape = screen.shape(row)
        if screen.may_trip(row) or (len(numbers) == _MOST_SHAPES and shape not in numbers):
            doubted.append(id)
        else:
            ids.append(id)
            sizes.append(size)
            shapes.append(numbers.setdefault(shape, len(numbers)))
    order = np.lexsort((sizes, shapes))
    by_id, by_size, by_shape = (np.array(values)[order] for values in (ids, sizes, shapes))
    shortest, longest = (np.searchsorted(by_shape, range(len(numbers)), side) for side in ("left", "right"))
    added = np.array([length(id) for id in by_id[shortest].tolist()], np.int64)
    return sorted({*doubted, *by_id[longest - 1].tolist(), *by_id[by_size + added[by_shape] > limit].tolist()})


class _Screen:
    def __init__(self, encoder: Encoder) -> None:
        self._tokenizer = tokenizer = encoder.tokenizer
        sought = sorted(templates.sought(tokenizer.template))
        self._sought = re.compile("|".join([*map(re.escape, sought), r"</?think>", r"\A\s*\Z"]))
        self._is_exact = _is_exact(tokenizer)
        self._may_span = functools.lru_cache(2**16)(self._token_may_span)

    def shape(self, row: Row) -> Hashable:
        """All that a template can tell about a row."""
        shape: list[Hashable] = [*row]
        for name, value in row.items():
            if type(value) is list and name in _READ:
                shape += (name, *map(self._shape_of_message, value))
            elif name == "system":
                shape.append(self._found(value))
            elif name in ("tools", "functions", "chat_template_kwargs"):
                shape.append(repr(value))
        if type(row.get("prompt")) is list:  # only then do these go through the template
            shape += (self._found(row.get(name)) for name in ("completion", "chosen", "rejected"))
        return tuple(shape)

    def _shape_of_message(self, message: object) -> Hashable:
        if type(message) is not dict:
            return None
        if len(message) == 2 and "content" in message:
            return message.get("role"), self._found(message.get("content"))
        calls = message.get("tool_calls")
        fields = [(key, bool(value), value is None, self._found(value)) for key, value in message.items()]
        return message.get("role"), *fields, *(map(_shape_of_call, calls) if type(calls) is list else ())

    def _found(self, text: object) -> Hashable:
        return tuple(self._sought.findall(text)) if type(text) is str else None

    def may_trip(self, row: Row) -> bool:
        if "chosen" in row and self._outline(row["chosen"]) == self._outline(row.get("rejected")):
            return True
        prompt = row.get("prompt", row.get("text"))
        if type(prompt) is not str:
            return False
        if not self._is_exact and not _ASCII_WORD.search(prompt):  # it may have no tokens
            return True
        for name in ("completion", "chosen", "rejected"):
            if type(answer := row.get(name)) is str and self._may_span(prompt[-1:], answer[:1]):
                return True
        return False

    def _outline(self, side: object) -> str:
        """Without all that a tokenizer or a template might make the same."""
        text = _TAG.sub("", unicodedata.normalize("NFKC", " ".join(rows.contents(side))).casefold())
        return "".join((_WORD if self._is_exact else _ASCII_WORD).findall(text))

    def _token_may_span(self, last: str, first: str) -> bool:
        """Whether one token may hold both characters, in a tokenizer that cannot then encode them apart."""
        if not first.isascii() and unicodedata.category(first).startswith("M"):
            return True
        return not self._is_exact and re.sub(r"\s", "\u2581", last + first) in self._neighbours

    @functools.cached_property
    def _neighbours(self) -> set[str]:
        pairs = itertools.chain.from_iterable(map(itertools.pairwise, self._tokenizer.pieces()))
        return {left + right for left, right in pairs}


def _shape_of_call(call: object) -> Hashable:
    if type(call) is not dict:
        return None
    function = call.get("function", call)
    return *call, len(str(call.get("id"))), type(function) is dict and type(function.get("arguments")).__name__


def _is_exact(tokenizer: Tokenizer) -> bool:
    """Whether texts that are encoded apart decode as they were. Byte-level tokenizers do."""
    texts = ("Ab", "c ", " \u200b\n", "\u8a9e")
    return tokenizer.decode([i for text in texts for i in tokenizer.encode(text, start=False)]) == "".join(texts)
