"""A method that trains on its rows' own responses: tasks -> prepare -> batch -> update."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxpo.data import rows
from jaxpo.data.encoding import RowFormat
from jaxpo.data.sources import Task
from jaxpo.errors import require
from jaxpo.identity.parts import digest_with_settings
from jaxpo.methods.reward_models import with_models
from jaxpo.methods.slots import check_on_rows, require_environment, rewards
from jaxpo.rewards.scoring import RewardSpec, resolve_rewards
from jaxpo.rollout.episodes import Episode, Turn
from jaxpo.rollout.generate import Sampling
from jaxpo.rollout.play import expert_actor, play
from jaxpo.training.context import Context
from jaxpo.training.evaluation import sample_held_out, summarise_held_out
from jaxpo.training.method import Method, Metrics, Slot, State
from jaxpo.training.origin import Head

_PREVIEWS = 8
_PREVIEW_TOKENS = 32

# From the prepare slot's state and held-out tasks.
Evaluate = Callable[[Any, Sequence[Task], Context], tuple[list[Episode], Metrics]]


def offline(prepare: Slot, update: Slot, evaluate: Evaluate, row_format: RowFormat, head: Head | None = None) -> Method:
    """`prepare` gives episodes and their batch. Its `init` sees the starting learner."""

    def init(ctx: Context) -> State:
        budget = ctx.resources.training.max_sampled_tokens
        require(budget is None, "This method samples nothing to train on, so it takes no --max-sampled-tokens.")
        update_state = update.init(ctx.replace(columns=prepare.columns))
        learner = ctx.resources.new_learner()
        return State(learner, {"prepare": prepare.init(ctx.replace(learner=learner)), "update": update_state})

    def step(state: State, tasks: Sequence[Task], ctx: Context) -> tuple[State, list[Episode], Metrics]:
        ctx = ctx.replace(learner=state.learner)
        prepare_state, (episodes, batch), prepared = prepare.step(state.slots["prepare"], tasks, ctx)
        batch = dataclasses.replace(batch, fresh_at=state.learner.updates)
        update_state, learner, metrics = update.step(state.slots["update"], batch, ctx)
        return State(learner, {"prepare": prepare_state, "update": update_state}), episodes, prepared | metrics

    def held_out(state: State, tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Metrics]:
        return evaluate(state.slots["prepare"], tasks, ctx.replace(learner=state.learner))

    return Method(init, step, held_out, row_format, head)


def watched(method: Method, reward: RewardSpec | None, max_new_tokens: int) -> Method:
    """The method, with the reward of its greedy answers in each evaluation, to compare it with any other."""
    if reward is None:
        require(max_new_tokens == Sampling.max_new_tokens, "--max-new-tokens needs a --reward to score the answers.")
        return method
    functions, sampling = resolve_rewards(reward), Sampling(max_new_tokens)

    def init(ctx: Context) -> State:
        held_out = [role for role in ctx.resources.rows if role != "train"]
        require(held_out, "This method measures --reward only on held-out rows. Give --eval-data or --test-data.")
        for task in ctx.resources.sample_of(held_out):
            with rows.located(task):
                rows.check_prompt(task.row)
        require_environment(functions, ctx)
        ctx.resources.measures["reward"] = digest_with_settings(rewards(functions))
        check_on_rows(functions, ctx, held_out)
        ctx.resources.calls_rewards |= any(one.takes_threads for one in with_models(functions, ctx))
        return method.init(ctx)

    def evaluate(state: State, tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Metrics]:
        metrics = method.evaluate(state, tasks, ctx)[1]
        ctx = ctx.replace(learner=state.learner, sampling=sampling)
        _, episodes, _ = rewards(functions).step(None, sample_held_out(tasks, ctx, 1, 0.0), ctx)
        episodes = [dataclasses.replace(episode, scored=True) for episode in episodes]
        return episodes, metrics | summarise_held_out(episodes)

    return dataclasses.replace(method, init=init, evaluate=evaluate)


def demonstrations(tasks: Sequence[Task], ctx: Context) -> list[Episode]:
    resources, encode = ctx.resources, ctx.resources.encoder.demonstration
    if (environment := resources.environment) is not None:
        actor = expert_actor(environment, resources.encoder)
        starts = [resources.opening(task, ctx.preface(task)) for task in tasks]
        played = play(environment, starts, actor, resources.encoder, resources.max_length - 1)
        for episode in played:
            fits = (
                episode.ending != "context"
                and len(episode.turns[-1].context + episode.turns[-1].ids) <= resources.max_length
            )
            require(fits, f"{episode.task.place}: the expert's episode takes more than {resources.max_length} tokens.")
        return [dataclasses.replace(episode, id=ctx.next_episode_id()) for episode in played]
    return [Episode(ctx.next_episode_id(), task, tuple(Turn(*turn) for turn in encode(task.row))) for task in tasks]


def previews(tasks: Sequence[Task], ctx: Context) -> list[Episode]:
    """The start of the greedy answer to a few different prompts, for the report."""
    prompted: dict[tuple[int, ...], Task] = {}
    for task in tasks:
        if rows.demonstration_format(task.row) != "text":
            prompt = ctx.resources.encoder.demonstration(task.row)[-1][0]
            prompted.setdefault(prompt, dataclasses.replace(task, prompt_ids=prompt))
        if len(prompted) == _PREVIEWS:
            break
    room = min((ctx.resources.max_length - len(prompt) for prompt in prompted), default=1)
    return ctx.replace(sampling=Sampling(min(room, _PREVIEW_TOKENS), temperature=0.0)).sample(list(prompted.values()))
