"""Arrange the sequences to sample into blocks that share a prompt, with few distinct shapes to compile."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Int, Shaped


def padded_length(length: int) -> int:
    """The next of 8, 16, 24, 32, 48, 64, 96, ...: from 16 on, padding is at most a third."""
    if length <= 16:
        return 8 if length <= 8 else 16
    power = power_of_two(length)
    return power * 3 // 4 if length <= power * 3 // 4 else power


def prompt_room(prompts: Sequence[tuple[int, ...]], usual: int = 0) -> int:
    """What they are padded to. Up to twice their need, that is the `usual` size, which has been compiled already."""
    needed, usual = padded_length(max(map(len, prompts)) - 1), padded_length(usual - 1)
    return usual if needed <= usual <= 2 * needed else needed


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def divide_up(count: Int[np.ndarray, "..."] | int, size: int) -> Any:
    return -(-count // size)


class Prompts(NamedTuple):
    """With the last token set apart: the decoder reads that one as part of the completions."""

    tokens: Int[np.ndarray, "shards A P"]
    length: Int[np.ndarray, "shards A"]
    last: Int[np.ndarray, "shards A"]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each shard has A prompts and a queue of Q blocks of W sequences, of which it decodes `at_once` blocks at a time.

    Attributes:
        rows: The sequence at each place, or -1 where there is none.
        prompt: Which of its shard's prompts each block follows.
    """

    rows: Int[np.ndarray, "shards Q W"]
    prompt: Int[np.ndarray, "shards Q"]
    prompts: Prompts
    at_once: int

    def pack(self, values: Shaped[np.ndarray, "N ..."]) -> Shaped[np.ndarray, "shards Q W ..."]:
        packed = values[self.rows]
        packed[self.rows < 0] = 0
        return packed

    def unpack(self, packed: Shaped[np.ndarray, "shards Q W ..."]) -> Shaped[np.ndarray, "N ..."]:
        present = self.rows >= 0
        return packed[present][np.argsort(self.rows[present])]


def plan_layout(
    prompts: Sequence[tuple[int, ...]],
    groups: Sequence[int],
    cache_length: int,
    shards: int,
    slots: int | None = None,
    usual: int = 0,
    ragged: bool = False,
) -> Layout:
    """The layout with the smallest cache, or a queue if that has more than `slots` sequences on a shard.

    Sequences share a block only within a group, so a prompt that is drawn twice by chance changes no shape.
    """
    sharing: dict[tuple[int, tuple[int, ...]], list[int]] = {}
    for row, key in enumerate(zip(groups, prompts, strict=True)):
        sharing.setdefault(key, []).append(row)
    sizes = np.array([len(rows) for rows in sharing.values()])
    prompt_size, widest = prompt_room(prompts, usual), int(sizes.max())

    # Uneven groups and `ragged` calls differ from step to step, so their shapes keep to powers of two.
    rounded = int if sizes.min() == widest and not ragged else power_of_two

    def blocks_at(width: int) -> int:
        return rounded(divide_up(int(divide_up(sizes, width).sum()), shards))

    widths = [width for width in range(1, widest + 1) if width == rounded(width)]
    width = min(widths, key=lambda width: blocks_at(width) * (prompt_size + width * cache_length))
    at_once = blocks_at(width)
    if slots is not None and at_once * width > slots:
        # A block waits for its slowest sequence, which is worth it only to share a long prompt.
        width = max(w for w in widths if w <= slots and widest % w == 0) if prompt_size >= cache_length else 1
        at_once = min(slots // width, blocks_at(width))

    queue = blocks_at(width)
    blocks = [rows[start : start + width] for rows in sharing.values() for start in range(0, len(rows), width)]
    each = divide_up(len(blocks), shards)
    rows, prompt = np.full((shards, queue, width), -1), np.zeros((shards, queue), np.int32)
    held: list[dict[Any, tuple[int, ...]]] = [{} for _ in range(shards)]
    for index, block in enumerate(blocks):
        shard, turn = divmod(index, each)
        name = turn if at_once == queue else (groups[block[0]], prompts[block[0]])
        held[shard][name] = prompts[block[0]]
        rows[shard, turn, : len(block)], prompt[shard, turn] = block, len(held[shard]) - 1

    count = queue if at_once == queue else rounded(max(map(len, held)))
    tokens, (lengths, last) = np.zeros((shards, count, prompt_size), np.int32), np.zeros((2, shards, count), np.int32)
    for shard, own in enumerate(held):
        for index, (*head, final) in enumerate(own.values()):
            tokens[shard, index, : len(head)], lengths[shard, index], last[shard, index] = head, len(head), final
    return Layout(rows, prompt, Prompts(tokens, lengths, last), at_once)
