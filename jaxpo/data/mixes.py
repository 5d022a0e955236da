"""Several named sources as one, as in `3*math=a.jsonl + code=b.jsonl`."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxpo.errors import require

COLUMN = "source_name"  # which each row of a mix is given
NAME = r"[A-Za-z_][\w.-]*"
_PART = re.compile(rf"(?:(?P<weight>[-+]?[\d.]+(?:e[-+]?\d+)?)\s*\*\s*)?(?P<name>{NAME})=(?P<source>.+)", re.DOTALL)


class Part(NamedTuple):
    name: str
    source: str
    weight: float | None = None


class WithRows(str):
    """A source whose text is all that a run records. It carries the rows of any `<N rows ...>` in that text."""

    tables: Mapping[str, list[Any]]

    def __new__(cls, text: str, tables: Mapping[str, list[Any]] = {}) -> "WithRows":
        source = super().__new__(cls, text)
        source.tables = tables
        return source


def is_in_memory(source: str) -> bool:
    return re.fullmatch(r"<\d+ rows \w+>", source) is not None


def is_name(name: Any) -> bool:
    return isinstance(name, str) and re.fullmatch(NAME, name) is not None


def parts_of(source: str) -> list[Part]:
    """None at all, unless the source is a mix."""
    texts = re.split(r"\s+\+\s+", source.strip())
    matches = [_PART.fullmatch(text) for text in texts]
    if not any(matches) or (len(source) < 255 and Path(source).exists()):
        return []
    parts = []
    for text, match in zip(texts, matches, strict=True):
        require(match, f"{text} needs a name, as every part of a mix does: NAME={text}.")
        assert match is not None
        weight = None if match["weight"] is None else _weight(match["weight"], text)
        parts.append(Part(match["name"], WithRows(match["source"], getattr(source, "tables", {})), weight))
    names = [part.name for part in parts]
    require(len(set(names)) == len(names), f"{source} gives two sources one name.")
    return parts


def _weight(text: str, part: str) -> float:
    is_number = re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text)
    require(is_number and 0 < float(text) < math.inf, f"{part}: a source's weight must be a number above 0.")
    return float(text)


def as_text(parts: Sequence[Part]) -> str:
    return " + ".join(
        f"{name}={source}" if weight is None else f"{weight}*{name}={source}" for name, source, weight in parts
    )


def weights_of(parts: Sequence[Part]) -> dict[str, float]:
    """Shares that add up to 1, or none if the rows are simply pooled. Beside a weight, a missing one is 1."""
    if all(part.weight is None for part in parts):
        return {}
    total = sum(part.weight or 1 for part in parts)
    return {part.name: (part.weight or 1) / total for part in parts}
