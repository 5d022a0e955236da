"""Put a batch's rows end to end, by their real lengths, in packs, one for each device in each micro-batch.

A pack is S tokens: the opening that all prompts share, the rest of one prompt, its completions, the rest of the next
prompt, and so on. S is a function of the batch alone, so a resumed run rounds as an unbroken one does, and it takes few
values, because each is compiled.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxpo.models.attention.masks import AttentionSpans
from jaxpo.models.head import Targets
from jaxpo.rollout.layout import divide_up, padded_length, power_of_two
from jaxpo.training.batch import Batch

if TYPE_CHECKING:
    from jaxtyping import Int, Shaped

_NOT_WORTH_TRIMMING = 512  # a pack this short costs less than another compilation
_SHORTEST_TRIMMED = 256
_LEAST_SAVING = 0.08  # of the tokens, for a second size of micro-batch to be worth compiling
_LEAST_OPENING = 8  # tokens; prompts may share fewer by chance
# Losses see a pack as [N, T]. That shape is generous, so that it seldom changes, but at most this many times S.
_VIEW_PER_TOKEN = 256
ROWS_ALWAYS_IN_VIEW = _VIEW_PER_TOKEN  # T is at most S, so any pack has a line for each row of a batch this small

# The rows of a batch that follow one copy of their prompt.
Block = list[int]


class PackedRows(NamedTuple):
    """What the model reads. `source` is the index of the token whose hidden state predicts each target."""

    tokens: Int[np.ndarray, "... B S"]
    spans: AttentionSpans
    source: Int[np.ndarray, "... B S"]
    targets: Targets


@dataclasses.dataclass(frozen=True)
class Packing:
    """M micro-batches of B packs, of which the first `used` hold something.

    Attributes:
        rows: The row of the batch at each of the N lines that losses see of a pack, or -1.
        line: Which of those each target belongs to, or N.
        column: Where in its row it stands.
        width: The T of the `[N, T]` that losses see.
        shown: If some rows are copies of others: the line whose tokens each line shows.
    """

    packed: PackedRows
    rows: Int[np.ndarray, "M B N"]
    line: Int[np.ndarray, "M B S"]
    column: Int[np.ndarray, "M B S"]
    width: int
    used: int
    shown: Int[np.ndarray, "M B N"] | None = None

    @property
    def longest(self) -> int:
        """The tokens of the longest sequence, with its prompt."""
        return int(self.packed.spans.position.max()) + 1

    def with_copies(self, original: Int[np.ndarray, " rows"]) -> Packing:
        """Each row whose `original` is another, packed row gets a spare line in that one's pack."""
        rows, shown = (
            self.rows.copy(),
            np.tile(np.arange(self.rows.shape[-1], dtype=np.int32), (*self.rows.shape[:2], 1)),
        )
        for pack in np.ndindex(rows.shape[:2]):
            own = rows[pack][rows[pack] >= 0]
            line_of = np.full(len(original), -1)
            line_of[own] = np.arange(len(own))
            copies = np.flatnonzero((line_of < 0) & (line_of[original] >= 0))
            spare = *pack, slice(len(own), len(own) + len(copies))
            rows[spare], shown[spare] = copies, line_of[original[copies]]
        return dataclasses.replace(self, rows=rows, shown=shown)

    def of_rows(self, values: Shaped[np.ndarray, " rows"]) -> Shaped[np.ndarray, "M B N"]:
        return np.where(self.rows >= 0, values.reshape(-1)[self.rows], 0).astype(values.dtype)

    def of_tokens(self, values: Shaped[np.ndarray, "rows T"]) -> Shaped[np.ndarray, "M B S"]:
        packed = np.zeros(self.line.shape, values.dtype)
        real, cells = self._cells()
        packed[real] = values[cells]
        return packed

    def unpack(self, packed: Shaped[np.ndarray, "used B S ..."], shape: tuple[int, ...]) -> Shaped[np.ndarray, "..."]:
        """Values of the targets as `shape`, which is the batch's. What was not packed is 0."""
        values = np.zeros(shape + packed.shape[3:], packed.dtype)
        real, cells = self._cells()
        values[cells] = packed[real]
        return values

    def _cells(self) -> tuple[tuple[np.ndarray, ...], tuple[np.ndarray, np.ndarray]]:
        real = np.nonzero(self.line < self.rows.shape[-1])
        return real, (self.rows[*real[:2], self.line[real]], self.column[real])


def real_lengths(batch: Batch) -> Int[np.ndarray, " N"]:
    """Up to each row's last trained token."""
    return np.where(batch.mask.any(axis=1), batch.mask.shape[1] - batch.mask[:, ::-1].argmax(axis=1), 0)


def blocks_of(batch: Batch, lengths: Int[np.ndarray, " N"]) -> list[Block]:
    """Rows share a prompt only within a group, so one that is drawn twice by chance changes no shape."""
    together, blocks = 1 + batch.paired, dict[tuple[int, tuple[int, ...]], Block]()
    groups = batch.group.tolist()
    for row in (together * np.flatnonzero(lengths.reshape(-1, together).any(axis=1))).tolist():
        blocks.setdefault((groups[row], batch.prompts[row]), []).extend(range(row, row + together))
    return list(blocks.values())


def shared_opening(batch: Batch, blocks: Sequence[Block]) -> int:
    """How many tokens, such as a system prompt's, all these blocks start with."""
    if len(blocks) < 2:
        return 0
    heads = [batch.prompts[block[0]][:-1] for block in blocks]
    first, last = min(heads), max(heads)  # what these two share, all do
    length = next((index for index, token in enumerate(first) if token != last[index]), len(first))
    return length if length >= _LEAST_OPENING else 0


def pack(
    batch: Batch,
    lengths: Int[np.ndarray, " N"],
    shards: int,
    most_tokens: int,
    micro_batch_size: int | None = None,
    tight_view: bool = False,
) -> Packing:
    """Rows of length 0 are left out. A pack has room for `micro_batch_size` full rows or pairs, or else `most_tokens`.

    With `tight_view`, the losses' `[N, T]` is no larger than it must be.
    """
    blocks, (count, length) = blocks_of(batch, lengths), batch.mask.shape
    padded, longest = pack_limits(batch, shards, most_tokens, micro_batch_size)
    opening = shared_opening(batch, blocks)
    needed = sum(len(batch.prompts[block[0]]) - 1 - opening + int(lengths[block].sum()) for block in blocks)
    for size, micro_batches in _candidates(divide_up(needed, shards), opening, padded, longest):
        limit = batch.max_new_tokens if (batch.max_new_tokens or 0) >= length else None
        limit = limit or (length if count > _VIEW_PER_TOKEN * shards else size)  # or some would have no line
        width = length if tight_view else min(limit, size)
        lines = min(power_of_two(count), _VIEW_PER_TOKEN * size // width // 2 * 2)
        if packs := _fill(batch, lengths, blocks, micro_batches * shards, size - opening, lines, opening):
            break
    if tight_view:
        lines = power_of_two(max(2, *(sum(map(len, own)) for own in packs)))
    # The step's loop ends after those that are used, so this count need not follow the lengths.
    stacked = 1 if micro_batches == 1 and size < longest else power_of_two(max(micro_batches, divide_up(padded, size)))
    packs += [[]] * ((stacked - micro_batches) * shards)
    used = micro_batches if blocks or stacked == 1 else 0
    return write_packs(batch, lengths, packs, (stacked, shards, size), lines, width, used, opening)


def pack_limits(batch: Batch, shards: int, most_tokens: int, micro_batch_size: int | None) -> tuple[int, int]:
    """The tokens of one shard if every length were its bucket's, and the longest pack."""
    sizes = list(map(len, blocks_of(batch, np.ones(len(batch.mask), int))))
    together, prompt = 1 + batch.paired, padded_length(max(map(len, batch.prompts)) - 1)
    unit, widest = together * batch.mask.shape[1], max(sizes) // together
    splits = min(divide_up(shards, len(sizes)), widest)
    padded = divide_up(len(sizes) * splits, shards) * (prompt + divide_up(widest, splits) * unit)
    if micro_batch_size is not None:
        longest = divide_up(micro_batch_size, widest) * prompt + micro_batch_size * unit
    elif batch.max_new_tokens and 4 * unit > most_tokens:  # a few that were cut off fill a pack, so it fits them
        longest = prompt + min(max(most_tokens // unit, 1), widest) * unit
        longest *= max(most_tokens // longest, 1)
    else:
        longest = max(most_tokens, prompt + unit)
    return padded, longest


def _candidates(needed: int, opening: int, padded: int, longest: int) -> Iterator[tuple[int, int]]:
    """Pack sizes and numbers of micro-batches, the cheapest first. Each pack also holds the `opening`."""
    if padded <= _NOT_WORTH_TRIMMING:
        size = power_of_two(padded)
    elif needed == 0 and padded > longest:
        size = longest  # the usual program, which then runs no micro-batch
    else:
        size = min(padded_length(max(opening + needed, _SHORTEST_TRIMMED)), max(padded, opening + needed))
    while size < longest:
        yield size, 1
        size = padded if size < padded < padded_length(size + 1) else padded_length(size + 1)

    # Shorter packs may come out even, where the last of the long ones would be mostly padding.
    shorter = padded_length(longest * 2 // 3)
    short_count = max(divide_up(needed, max(shorter - opening, 1)), 2)
    count = max(divide_up(needed, longest - opening), 1)
    while True:
        while shorter > opening and short_count * shorter < (1 - _LEAST_SAVING) * count * longest:
            yield shorter, short_count
            short_count += 1 + short_count // 32
        yield longest, count
        count += 1 + count // 32


def _fill(
    batch: Batch,
    lengths: Int[np.ndarray, " N"],
    blocks: Sequence[Block],
    count: int,
    size: int,
    lines: int,
    opening: int,
) -> list[list[Block]]:
    """The blocks of each pack, or no packs if they do not fit. Largest first, each into the emptiest pack."""
    together, packs = 1 + batch.paired, [list[Block]() for _ in range(count)]
    room, free_lines = np.full(count, size), np.full(count, lines)
    for block in sorted(blocks, key=lambda rows: -len(batch.prompts[rows[0]]) - lengths[rows].sum()):
        prompt, units = len(batch.prompts[block[0]]) - 1 - opening, np.reshape(block, (-1, together))
        waiting = sorted(zip(lengths[units].sum(axis=1).tolist(), units.tolist(), strict=True), key=lambda u: -u[0])
        while waiting:
            emptiest = int(np.where(free_lines >= together, room, -1).argmax())
            left, taken, rest = int(room[emptiest]) - prompt, Block(), []
            for tokens, rows in waiting:
                if tokens <= left and len(taken) + together <= free_lines[emptiest]:
                    left, taken = left - tokens, taken + rows
                else:
                    rest.append((tokens, rows))
            if not taken:
                return []
            packs[emptiest].append(taken)
            room[emptiest], free_lines[emptiest], waiting = left, free_lines[emptiest] - len(taken), rest
    return packs


def write_packs(
    batch: Batch,
    lengths: Int[np.ndarray, " N"],
    packs: Sequence[Sequence[Block]],
    shape: tuple[int, int, int],
    lines: int,
    width: int,
    used: int,
    opening: int = 0,
) -> Packing:
    flat = (len(packs), shape[-1])
    tokens, position, source, target, column = np.zeros((5, *flat), np.int32)
    end = np.tile(np.arange(1, flat[1] + 1, dtype=np.int32), (len(packs), 1))  # padding sees only itself
    temperature, stop_banned = np.ones(flat, np.float32), np.zeros(flat, bool)
    support = np.zeros(flat, np.int32)
    rows = np.full((len(packs), lines), -1)
    line = np.full(flat, lines, np.int32)
    count = np.zeros(flat[0], np.int32)
    for index, blocks in enumerate(packs):
        at = scored = lines_used = 0
        for block in blocks:
            *head, last = batch.prompts[block[0]]
            start = opening if at else 0
            span = index, slice(at, at + len(head) - start)
            at += len(head) - start
            tokens[span], position[span] = head[start:], np.arange(start, len(head))
            end[span] = end[index, :opening] = at + lengths[block].sum()
            # The block's completions, end to end: for each target, which of the block's rows it is in, and where.
            owner, steps = np.nonzero(np.arange(batch.tokens.shape[1]) < lengths[block][:, None])
            own, places = (np.array(block)[owner], steps), at + np.arange(len(steps))
            span, scoring = (index, slice(at, at + len(steps))), (index, slice(scored, scored + len(steps)))
            tokens[span] = np.where(steps > 0, batch.tokens[own[0], steps - 1], last)
            position[span], end[span] = len(head) + steps, places - steps + lengths[own[0]]
            source[scoring], target[scoring] = places, batch.tokens[own]
            line[scoring], column[scoring] = lines_used + owner, steps
            temperature[scoring], stop_banned[scoring] = batch.temperature[own], batch.stop_banned[own]
            support[scoring] = 0 if batch.support is None else batch.support[own]
            rows[index, lines_used : lines_used + len(block)] = block
            at, scored, lines_used = at + len(steps), scored + len(steps), lines_used + len(block)
        count[index] = scored

    def stacked(*arrays: np.ndarray) -> list[np.ndarray]:
        return [array.reshape(*shape[:2], *array.shape[1:]) for array in arrays]

    spans = AttentionSpans._make(stacked(position, end))
    sizes = [None] if batch.support is None else stacked(support)
    targets = Targets._make([*stacked(target, temperature, stop_banned, count), *sizes])
    tokens, source, rows, line, column = stacked(tokens, source, rows, line, column)
    return Packing(PackedRows(tokens, spans, source, targets), rows, line, column, width, used)
