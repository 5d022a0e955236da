"""Score episodes with a trained reward model."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jaxpo.context.context import Context
from jaxpo.data import rows
from jaxpo.errors import require
from jaxpo.rewards.scoring import Reward, RewardModel
from jaxpo.rollout.episodes import Episode, Turn
from jaxpo.training.batch import to_batch
from jaxpo.training.pairs import final_value


def read_to_the_end(episode: Episode) -> Episode:
    """The episode with one more position, of any token. The state that predicts it has read the whole response."""
    *earlier, last = episode.turns
    return dataclasses.replace(episode, turns=(*earlier, dataclasses.replace(last, ids=(*last.ids, 0))))


def with_models(rewards: Sequence[Reward], ctx: Context) -> list[Reward]:
    """The rewards, with each that names a model as a function of a batch of episodes."""
    bound = list(rewards)
    for index, reward in enumerate(rewards):
        if isinstance(reward.function, RewardModel):
            name = reward.function.model
            own = ctx.frozen(name, head="reward")
            pretrained = own.setup.pretrained
            is_scorer = pretrained.weights.head == "reward"
            require(is_scorer, f"--reward {name} is not a reward model. Train one with `jaxpo train reward`.")
            record = pretrained.weights.record
            system = None if record is None else record["arguments"]["system"]
            scores = functools.partial(_scores, own, pretrained.chats, system)
            # Its scores have no natural zero, so a sum without one would be on another scale.
            bound[index] = dataclasses.replace(reward, function=scores, is_essential=True, uses_mesh=True)
    return bound


def _scores(ctx: Context, chat: bool, system: str | None, episodes: Sequence[Episode]) -> list[float | None]:
    """It reads text, so its tokenizer need not be the policy's. What is too long for it stays unscored."""
    fitting = {}
    for index, episode in enumerate(episodes):
        row = rows.adapt(episode.task, {}, chat, None).row
        if system is not None and isinstance(prompt := rows.prompt_of(row), list) and prompt[0]["role"] != "system":
            row = {**row, "prompt": [{"role": "system", "content": system}, *prompt]}
        turn = Turn(*ctx.encoder.answered(row, episode.opening + episode.completion))
        if len(turn.context) + len(turn.ids) <= ctx.max_length:
            fitting[index] = read_to_the_end(Episode(episode.id, episode.task, (turn,)))
    if not fitting:
        return [None] * len(episodes)
    batch = to_batch(list(fitting.values()))
    scores = dict(zip(fitting, np.asarray(final_value(ctx.inspect(batch, "value"), batch.mask)).tolist(), strict=True))
    return [scores.get(index) for index in range(len(episodes))]
