"""Find the rows of a group that are the same, so that the model computes them once. Losses still see every row."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from jaxpo.training.batch import Batch
from jaxpo.training.packing import ROWS_ALWAYS_IN_VIEW

if TYPE_CHECKING:
    from jaxtyping import Int, Shaped

_LONGEST = 32  # longer answers are seldom the same


def originals(
    batch: Batch, lengths: Int[np.ndarray, " N"], per_token: Iterable[Shaped[np.ndarray, "N T"]] = ()
) -> Int[np.ndarray, " N"] | None:
    """For each row, the first of its group that the model cannot tell from it, and that has the same `per_token`.

    None for a kind of batch that is not searched. That follows from its settings, so a run keeps to one program.
    """
    if batch.paired or not 0 < (batch.max_new_tokens or 0) <= _LONGEST or len(lengths) > ROWS_ALWAYS_IN_VIEW:
        return None
    arrays = (batch.group, lengths, batch.tokens, batch.temperature, batch.stop_banned, batch.support, *per_token)
    as_bytes = [np.ascontiguousarray(a).reshape(len(lengths), -1).view(np.uint8) for a in arrays if a is not None]
    first: dict[tuple[tuple[int, ...], bytes], int] = {}
    keys = zip(batch.prompts, map(bytes, np.hstack(as_bytes)), strict=True)
    return np.array([first.setdefault(key, row) for row, key in enumerate(keys)])


def lengths_once(lengths: Int[np.ndarray, " N"], original: Int[np.ndarray, " N"] | None) -> Int[np.ndarray, " N"]:
    """0 for the copies."""
    return lengths if original is None else np.where(original == np.arange(len(lengths)), lengths, 0)
