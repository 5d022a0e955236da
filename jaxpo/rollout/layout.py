"""Arrange sequences into blocks that share a prompt, with few distinct shapes to compile."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Int, Shaped


def bucket(length: int) -> int:
    """The next of 8, 16, 24, 32, 48, 64, 96, ...: from 16 on, padding is at most a third."""
    if length <= 16:
        return 8 if length <= 8 else 16
    power = 1 << (length - 1).bit_length()
    return power * 3 // 4 if length <= power * 3 // 4 else power


class Prompts(NamedTuple):
    """Each block's prompt, with its last token set apart: the decoder reads that one as part of the completions."""

    tokens: Int[np.ndarray, "... B P"]
    length: Int[np.ndarray, "... B"]
    last: Int[np.ndarray, "... B"]


@dataclasses.dataclass(frozen=True)
class Layout:
    """`rows[m, b, g]` is the sequence at place g of block b in micro-batch m, or -1 where there is none."""

    rows: Int[np.ndarray, "M B G"]
    prompts: Prompts

    def pack(self, values: Shaped[np.ndarray, "N ..."], fill: float = 0) -> Shaped[np.ndarray, "M B G ..."]:
        packed = values[self.rows]
        packed[self.rows < 0] = fill
        return packed

    def unpack(self, packed: Shaped[np.ndarray, "M B G ..."]) -> Shaped[np.ndarray, "N ..."]:
        present = self.rows >= 0
        return packed[present][np.argsort(self.rows[present])]


def plan_layout(
    prompts: Sequence[tuple[int, ...]],
    groups: Sequence[int],
    length: int,
    shards: int,
    most: int | None = None,
    *,
    whole_groups: bool = False,
) -> Layout:
    """The layout that computes the fewest tokens, in one micro-batch or with `most` places per shard in each.

    Sequences share a block only within a group, so a prompt that is drawn twice by chance changes no shape. With
    `whole_groups`, groups of one size each keep to one block.
    """
    sharing: dict[tuple[int, tuple[int, ...]], list[int]] = {}
    for row, key in enumerate(zip(groups, prompts, strict=True)):
        sharing.setdefault(key, []).append(row)
    sizes = np.array([len(rows) for rows in sharing.values()])
    prompt_size = bucket(max(map(len, prompts)) - 1)

    # Uneven groups differ from step to step, so their shapes keep to powers of two.
    rounded = (lambda count: count) if sizes.min() == sizes.max() else (lambda count: 1 << (count - 1).bit_length())

    def shape(width: int) -> tuple[int, int, int]:
        per_shard = rounded(_divide_up(int(_divide_up(sizes, width).sum()), shards))
        micro_batches = _divide_up(per_shard, most // width) if most else 1
        return micro_batches, _divide_up(per_shard, micro_batches) * shards, width

    widest = min(int(sizes.max()), most or len(prompts))
    widths = [widest] if whole_groups else [width for width in range(1, widest + 1) if width == rounded(width)]
    micro_batches, blocks, width = min(map(shape, widths), key=lambda s: s[0] * s[1] * (prompt_size + s[2] * length))

    rows = np.full((micro_batches * blocks, width), -1)
    tokens = np.zeros((len(rows), prompt_size), np.int32)
    lengths, last = np.zeros((2, len(rows)), np.int32)
    members = (shared[start : start + width] for shared in sharing.values() for start in range(0, len(shared), width))
    for block, held in enumerate(members):
        *head, last[block] = prompts[held[0]]
        rows[block, : len(held)], tokens[block, : len(head)], lengths[block] = held, head, len(head)
    rows, tokens, lengths, last = (
        a.reshape(micro_batches, blocks, *a.shape[1:]) for a in (rows, tokens, lengths, last)
    )
    return Layout(rows, Prompts(tokens, lengths, last))


def _divide_up(count: Int[np.ndarray, "..."] | int, size: int) -> Any:
    return -(-count // size)
