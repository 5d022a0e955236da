"""Find held-out rows that a model trains on, by their content."""

from __future__ import annotations

import array
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxpo.data import benchmarks, mixes, rows
from jaxpo.data.sources import Row
from jaxpo.errors import InputError, first_line

if TYPE_CHECKING:
    from jaxtyping import Bool, UInt64

FILE = "trained_rows.npy"  # in a run's `model`
_ADDED = ("prompt", "completion", "tools", mixes.COLUMN, benchmarks.SAMPLES)  # to a row that is played
_RESPONSES = ("completion", "chosen", "rejected")


class Digests(NamedTuple):
    """For each row, one of its prompt, and one of that with its responses or its environment's columns."""

    prompts: UInt64[np.ndarray, " N"] = np.zeros(0, "<u8")
    wholes: UInt64[np.ndarray, " N"] = np.zeros(0, "<u8")

    def joined(self, earlier: Digests) -> Digests:
        """With an earlier run's rows, so that what a model has trained on follows it from run to run."""
        is_new = ~np.isin(earlier.wholes, self.wholes)
        return Digests(*(np.concatenate([own, other[is_new]]) for own, other in zip(self, earlier, strict=True)))

    def holds(self, other: Digests, by_prompt: bool) -> Bool[np.ndarray, " N"]:
        """Which of the other rows are among these.

        Unless `by_prompt`, a prompt that several of these share, such as "Write a poem", does not tell a row by itself.
        """
        prompts, counts = np.unique(self.prompts[np.unique(self.wholes, return_index=True)[1]], return_counts=True)
        telling = prompts if by_prompt else prompts[counts == 1]
        return np.isin(other.wholes, self.wholes) | np.isin(other.prompts, telling)

    def save(self, folder: Path) -> None:
        np.save(folder / FILE, np.stack(self))


def load(folder: Path) -> Digests:
    try:
        return Digests(*np.load(folder / FILE)) if (folder / FILE).exists() else Digests()
    except (ValueError, EOFError) as error:
        raise InputError(f"{folder / FILE} is damaged: {first_line(error)}") from error


def digests(given: Iterable[Row], is_played: bool) -> Digests:
    found = array.array("B")
    for row in given:
        conversation = row.get("prompt") or row.get("messages") or row.get("text")
        prompt = rows.prompt_of(row) if type(conversation) is list else conversation
        digest = hashlib.blake2b(_words(prompt), digest_size=8)
        found.frombytes(digest.digest())
        if is_played:  # the prompt may show little of the world
            columns = {name: value for name, value in row.items() if name not in _ADDED}
            digest.update(json.dumps(columns, sort_keys=True, default=str).encode())
        else:
            for name in ("messages", *_RESPONSES):
                if name in row:
                    digest.update(b"\0" + _words(row[name]))
        found.frombytes(digest.digest())
    return Digests(*np.frombuffer(found, "<u8").reshape(-1, 2).T)


def _words(value: object) -> bytes:
    """The same whether it is text or a message, and however it is spaced."""
    text = value if type(value) is str else " ".join(rows.contents(value))
    if text.isprintable() and "  " not in text:  # the usual case, in half the time
        return text.strip(" ").encode()
    return b" ".join(text.encode(errors="replace").split())
