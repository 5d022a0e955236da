"""Episodes as arrays: a row for each run of turns that extend one another."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxpo.codec import stored_by_name
from jaxpo.errors import require
from jaxpo.rollout.episodes import Episode, Turn
from jaxpo.rollout.layout import padded_length

if TYPE_CHECKING:
    from jaxtyping import ArrayLike, Bool, Float, Int

# The trainer supplies these, so a data column of the same name is not passed to a loss.
TRAINER_NAMES = ("logp", "old_logp", "ref_logp", "sampler_logp", "entropy", "hidden", "mask")


@stored_by_name
@dataclasses.dataclass(frozen=True)
class Batch:
    """N rows of up to T tokens after their prompts, on the host.

    Attributes:
        prompts: Each row's prompt ids.
        tokens: What follows the prompt; padding is arbitrary.
        mask: The tokens to train on. It comes from lengths, never from comparing ids.
        temperature: Each token's sampling temperature.
        stop_banned: Where the stop tokens were banned.
        group: Each row's group id.
        episode: The index of each row's episode in the list that the batch was made from.
        columns: Arrays, `[N]` or `[N, T]`, that a loss may ask for by name.
        fresh_at: The learner's count of updates when the batch was made.
        max_new_tokens: The sampler's limit, if the rows were sampled.
        paired: Each even row is a chosen response, and the next one the rejected response to the same prompt.
        draw: If any row is a branch: a number for each generated token, which the copies of one token have in common.
        support: If sampling was truncated: from how many of the likeliest tokens each was drawn, or 0 for all.
        step: The step in which each row was sampled.
    """

    prompts: tuple[tuple[int, ...], ...]
    tokens: Int[np.ndarray, "N T"]
    mask: Bool[np.ndarray, "N T"]
    temperature: Float[np.ndarray, "N T"]
    stop_banned: Bool[np.ndarray, "N T"]
    group: Int[np.ndarray, " N"]
    episode: Int[np.ndarray, " N"]
    columns: Mapping[str, np.ndarray]
    fresh_at: int | None = None
    max_new_tokens: int | None = None
    paired: bool = False
    draw: Int[np.ndarray, "N T"] | None = None
    support: Int[np.ndarray, "N T"] | None = None
    step: Int[np.ndarray, " N"] | None = None

    def with_columns(self, **columns: ArrayLike) -> Batch:
        """A copy with these columns added or replaced."""
        arrays = {name: np.asarray(values, np.float32) for name, values in columns.items()}
        rows, length = self.mask.shape
        for name, array in arrays.items():
            expected = f"The column {name} has shape {array.shape}; it must be ({rows},) or ({rows}, {length})."
            require(array.shape in ((rows,), (rows, 1), (rows, length)), expected)
        return dataclasses.replace(self, columns={**self.columns, **arrays})

    def take(self, rows: Int[np.ndarray, " M"]) -> Batch:
        """These rows, in this order."""
        arrays = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        columns = {name: values[rows] for name, values in self.columns.items()}
        return dataclasses.replace(self, prompts=tuple(self.prompts[row] for row in rows), columns=columns, **arrays)

    def without_copies(self) -> Batch:
        """A token that branches share is trained once, with the mean `advantage` and `returns` of its copies."""
        if self.draw is None:
            return self
        _, first, copy_of = np.unique(self.draw[self.mask], return_index=True, return_inverse=True)
        mask, means = np.zeros_like(self.mask), {}
        mask.flat[np.flatnonzero(self.mask)[first]] = True
        for name in self.columns.keys() & {"advantage", "returns"}:
            means[name] = np.broadcast_to(self.columns[name].reshape(len(mask), -1), mask.shape).copy()
            means[name][self.mask] = (np.bincount(copy_of, means[name][self.mask]) / np.bincount(copy_of))[copy_of]
        return dataclasses.replace(self, mask=mask, draw=None).with_columns(**means)


def to_batch(episodes: Sequence[Episode], max_tokens: int | None = None) -> Batch:
    """The rows of these episodes. Those that are excluded, or were scored but got no reward, are masked out.

    T is a length bucket, or `max_tokens` if that is smaller and enough. The columns are the data's numeric ones,
    the episodes' own, `reward` and `sampler_logp`.
    """
    require(episodes, "The step has no episodes to train on.")
    rows = [(index, turns) for index, episode in enumerate(episodes) for turns in _extending_runs(episode.turns)]
    longest = max(len(turns[-1].context) + len(turns[-1].ids) - len(turns[0].context) for _, turns in rows)
    width = padded_length(longest)
    if max_tokens and max_tokens >= longest:
        width = min(width, max_tokens)
    shape = len(rows), width
    tokens, temperature, logp = np.zeros(shape, np.int32), np.ones(shape, np.float32), np.zeros(shape, np.float32)
    mask, stop_banned, support = np.zeros(shape, bool), np.zeros(shape, bool), np.zeros(shape, np.int32)
    for row, (index, turns) in enumerate(rows):
        opening = len(turns[0].context)
        continuation = (turns[-1].context + turns[-1].ids)[opening:]
        tokens[row, : len(continuation)] = continuation
        is_trained = not (episodes[index].excluded or (episodes[index].scored and episodes[index].reward is None))
        for turn in turns:
            start = len(turn.context) - opening
            span = row, slice(start, start + len(turn.ids))
            mask[span] = is_trained
            temperature[span], logp[span] = turn.temperature, turn.logp or 0
            stop_banned[span] = np.arange(len(turn.ids)) < turn.min_tokens
            support[span] = turn.support or 0

    owners = [episodes[index] for index, _ in rows]
    columns = _numeric_columns(owners)
    if all(turn.logp is not None for episode in episodes for turn in episode.turns):
        columns["sampler_logp"] = logp
    prompts, group = tuple(turns[0].context for _, turns in rows), np.array([owner.group for owner in owners])
    episode = np.array([index for index, _ in rows])
    batch = Batch(prompts, tokens, mask, temperature, stop_banned, group, episode, columns, max_new_tokens=max_tokens)
    step = np.array([owner.id[0] for owner in owners])
    batch = dataclasses.replace(batch, support=support if support.any() else None, step=step)
    return dataclasses.replace(batch, draw=_draws(batch, episodes)) if any(e.lineage for e in episodes) else batch


def is_number(value: Any) -> bool:
    """Whether a data value can be a float32 column."""
    return isinstance(value, int | float) and abs(value) < 3e38


def _draws(batch: Batch, episodes: Sequence[Episode]) -> Int[np.ndarray, "N T"]:
    """A token is known by the episode that sampled it, and by how many that had generated before it."""
    draw, longest = np.zeros(batch.mask.shape, np.int64), max(episode.length for episode in episodes)
    samplers: dict[tuple[int, int], int] = {}
    for index, episode in enumerate(episodes):
        owners, ends = zip(*episode.lineage, (episode.id, episode.length), strict=True)
        numbers = [samplers.setdefault(owner, len(samplers)) for owner in owners]
        if (own := batch.mask & (batch.episode == index)[:, None]).any():
            draw[own] = np.repeat(numbers, np.diff([0, *ends])) * longest + np.arange(episode.length)
    return draw


def _extending_runs(turns: Sequence[Turn]) -> list[list[Turn]]:
    """A turn joins the row before it only if its context really starts with everything in that row."""
    runs: list[list[Turn]] = []
    for turn in turns:
        so_far = runs[-1][-1].context + runs[-1][-1].ids if runs else None
        if so_far is not None and turn.context[: len(so_far)] == so_far:
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return runs


def _numeric_columns(episodes: Sequence[Episode]) -> dict[str, np.ndarray]:
    columns: dict[str, list[Any]] = {}
    for name in episodes[0].task.row:
        values = [episode.task.row.get(name) for episode in episodes]
        if name not in TRAINER_NAMES and all(map(is_number, values)):
            columns[name] = values
    if all(episode.scored for episode in episodes):
        columns["reward"] = [np.nan if episode.reward is None else episode.reward for episode in episodes]
    for name in sorted({name for episode in episodes for name in episode.columns}):
        require(all(name in e.columns for e in episodes), f"A slot gave the column {name} to only some episodes.")
        columns[name] = [episode.columns[name] for episode in episodes]
    return {name: np.array(values, np.float32) for name, values in columns.items()}
