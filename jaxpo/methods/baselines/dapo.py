"""DAPO (arXiv 2503.14476): GRPO with a higher upper clip, dynamic sampling and overlong shaping."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxpo import Batch, Context, Episode, Method, Metrics, Sampling, Slot, Task, advantages, by_group, losses
from jaxpo.errors import require, require_at_least
from jaxpo.methods import Update, as_slot, online, require_groups, rewards, rollouts
from jaxpo.rewards import RewardSpec
from jaxpo.usercode import Function

_CLIP_HIGHER = Update(loss=functools.partial(losses.grpo, clip_high=0.28))


def dapo(
    *,
    reward: RewardSpec,
    max_rounds: int = 10,
    overlong_buffer: int | None = None,
    mask_truncated: bool = False,
    advantage: Function = advantages.group_relative,
    group_size: int = 8,
    update: Update = _CLIP_HIGHER,
    sampling: Sampling = Sampling(),
    eval_temperature: float = 0.0,
) -> Method:
    """GRPO that replaces tied groups with new prompts, clips higher, and penalises running long (arXiv 2503.14476).

    Args:
        max_rounds: The most batches of prompts to sample in a step, in search of groups that are not tied.
        overlong_buffer: Over this many tokens up to --max-new-tokens the penalty grows to 1; by default a fifth.
        mask_truncated: Do not train on completions that were cut off.
    """
    require_groups(group_size, sampling, advantages.group_relative)
    buffer = sampling.max_new_tokens // 5 if overlong_buffer is None else overlong_buffer
    return online(
        collect=dynamic_sampling(rollouts(group_size), max_rounds),
        score=rewards(reward),
        credit=overlong_shaping(advantage, buffer, mask_truncated),
        update=update.slot(),
        sampling=sampling,
        eval_temperature=eval_temperature,
    )


def dynamic_sampling(collect: Slot | Function, max_rounds: int = 10) -> Slot:
    """Collect: draw further prompts until the batch is full of groups whose rewards differ."""
    require_at_least(1, max_rounds=max_rounds)
    inner = as_slot(collect)

    def step(state: Any, tasks: Sequence[Task], ctx: Context) -> tuple[Any, list[Episode], Metrics]:
        mixed, tied, rounds, metrics = list[list[Episode]](), list[list[Episode]](), 0, Metrics()
        while len(mixed) < len(tasks) and rounds < max_rounds:
            state, episodes, metrics = inner.step(state, ctx.more_tasks(rounds) if rounds else tasks, ctx)
            for group in by_group(ctx.score(episodes)).values():
                (mixed if len({e.reward for e in group} - {None}) > 1 else tied).append(group)
            rounds += 1
        # Tied groups fill a short batch without being trained on, so that its shape compiles nothing new.
        filler = [[dataclasses.replace(episode, excluded=True) for episode in group] for group in tied]
        kept = [episode for group in (mixed + filler)[: len(tasks)] for episode in group]
        counts = {
            "rounds": rounds,
            "tied_share": len(tied) / len(mixed + tied),
            "short_by": max(len(tasks) - len(mixed), 0),
        }
        return state, kept, metrics | {f"dynamic_sampling/{name}": count for name, count in counts.items()}

    return dataclasses.replace(inner, step=step)


def _longest_answer(episode: Episode) -> int:
    """The limit is on each action, so in an environment the longest counts."""
    return episode.length if episode.ending is None else max(len(turn.ids) for turn in episode.turns)


def overlong_shaping(credit: Slot | Function, buffer: int, mask_truncated: bool = False) -> Slot:
    """Credit: take up to 1 from the reward of an episode that ends within `buffer` tokens of the limit.

    It only shapes advantages: the reward that is logged, filtered on and evaluated stays the task's own.
    """
    require_at_least(0, overlong_buffer=buffer)
    inner = as_slot(credit)

    def init(ctx: Context) -> Any:
        limit = ctx.sampling.max_new_tokens
        require(buffer <= limit, f"--overlong-buffer {buffer} is above --max-new-tokens {limit}.")
        return inner.init(ctx)

    def step(state: Any, episodes: Sequence[Episode], ctx: Context) -> tuple[Any, Batch, Metrics]:
        lengths, limit = np.array([_longest_answer(episode) for episode in episodes]), ctx.sampling.max_new_tokens
        penalties = np.zeros_like(lengths)
        if buffer:
            penalties = np.asarray(advantages.overlong_penalty(lengths, limit=limit, buffer=buffer))
        shaped = [
            dataclasses.replace(
                episode,
                reward=None if episode.reward is None else episode.reward + penalty,
                excluded=episode.excluded or (mask_truncated and episode.is_truncated),
            )
            for episode, penalty in zip(episodes, penalties.tolist(), strict=True)
        ]
        state, batch, metrics = inner.step(state, shaped, ctx)
        return state, batch, metrics | {"overlong_penalty": float(penalties.mean())}

    return dataclasses.replace(inner, init=init, step=step)
