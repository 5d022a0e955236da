"""A method that trains on its rows' own responses: tasks -> prepare -> batch -> update."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxpo.context.context import Context
from jaxpo.context.method import Method, Slot, mark_standard
from jaxpo.context.pretrained import Head
from jaxpo.data import benchmarks, preferences, rows
from jaxpo.data.sources import Task
from jaxpo.data.tokenize import RowFormat
from jaxpo.errors import require
from jaxpo.identity.parts import digest_with_settings
from jaxpo.methods.slots.reward_models import with_models
from jaxpo.methods.slots.standard import as_slot, check_on_rows, require_environment, rewards
from jaxpo.methods.slots.update import with_ref_logp
from jaxpo.metrics.episodes import summarise_held_out
from jaxpo.rewards.scoring import RewardSpec, resolve_rewards
from jaxpo.rollout.episodes import Episode, Turn
from jaxpo.rollout.generate import Sampling
from jaxpo.rollout.play import expert_actor, play
from jaxpo.runs.procedure import Metrics, State
from jaxpo.training.batch import to_batch
from jaxpo.training.forward import evaluate_loss
from jaxpo.training.objective import Term
from jaxpo.usercode import Function

_PREVIEWS = 8
_PREVIEW_TOKENS = 32

# From the prepare slot's state and held-out tasks.
Evaluate = Callable[[Any, Sequence[Task], Context], tuple[list[Episode], Metrics]]


def offline(
    prepare: Slot | Function,
    update: Slot | Function,
    evaluate: Evaluate,
    row_format: RowFormat,
    head: Head | None = None,
) -> Method:
    """A method that trains on its rows' own responses, from two slots.

    Args:
        prepare: From tasks to their episodes and a batch. Its `init` sees the starting learner.
        update: From the batch to a new learner, as `minimize` does.
        evaluate: `evaluate(prepare's state, held-out tasks, ctx) -> (episodes, metrics)`.
        row_format: What to ask of each row.
        head: Give the model a scalar head, which scores whole responses if this is `reward`.
    """
    return _offline(as_slot(prepare), as_slot(update), evaluate, row_format, head)


def _offline(prepare: Slot, update: Slot, evaluate: Evaluate, row_format: RowFormat, head: Head | None) -> Method:
    def init(ctx: Context) -> State:
        budget = ctx.training.max_sampled_tokens
        require(budget is None, "This method samples nothing to train on, so it takes no --max-sampled-tokens.")
        for tasks in ctx.setup.held_out_sets():
            require(benchmarks.SAMPLES not in tasks[0].row, f"{tasks[0].place}: this method draws no samples.")
        update_state = update.init(ctx.replace(columns=prepare.columns))
        learner = ctx.new_learner()
        return State(learner, {"prepare": prepare.init(ctx.replace(learner=learner)), "update": update_state})

    def step(state: State, tasks: Sequence[Task], ctx: Context) -> tuple[State, list[Episode], Metrics]:
        ctx = ctx.replace(learner=state.learner)
        prepare_state, (episodes, batch), prepared = prepare.step(state.slots["prepare"], tasks, ctx)
        batch = dataclasses.replace(batch, fresh_at=state.learner.updates)
        ctx.journal.before_update()
        update_state, learner, metrics = update.step(state.slots["update"], batch, ctx)
        return State(learner, {"prepare": prepare_state, "update": update_state}), episodes, prepared | metrics

    def held_out(state: State, tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Metrics]:
        return evaluate(state.slots["prepare"], tasks, ctx.replace(learner=state.learner))

    mark_standard(step, "offline")
    return Method(init, step, held_out, row_format, head)


def with_eval_reward(method: Method, reward: RewardSpec | None, max_new_tokens: int) -> Method:
    """The method, with the reward of its greedy answers in each evaluation, to compare it with any other."""
    if reward is None:
        require(max_new_tokens == Sampling.max_new_tokens, "--max-new-tokens needs a --reward to score the answers.")
        return method
    functions, sampling = resolve_rewards(reward), Sampling(max_new_tokens)

    def init(ctx: Context) -> State:
        held_out = [role for role in ctx.setup.rows if role != "train"]
        require(held_out, "This method measures --reward only on held-out rows. Give --eval-data or --test-data.")
        for task in ctx.setup.sample_of(held_out):
            with rows.located(task):
                rows.check_prompt(task.row)
        require_environment(functions, ctx)
        ctx.journal.measures["reward"] = digest_with_settings(rewards(functions))
        check_on_rows(functions, ctx, held_out)
        ctx.journal.calls_rewards |= any(one.takes_threads for one in with_models(functions, ctx))
        return method.init(ctx)

    def evaluate(state: State, tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Metrics]:
        metrics = method.evaluate(state, tasks, ctx)[1]
        ctx = ctx.replace(learner=state.learner, sampling=sampling)
        _, episodes, _ = rewards(functions).step(None, ctx.sample_held_out(tasks), ctx)
        episodes = [dataclasses.replace(episode, scored=True) for episode in episodes]
        return episodes, metrics | summarise_held_out(episodes)

    return dataclasses.replace(method, init=init, evaluate=evaluate)


def demonstrations(tasks: Sequence[Task], ctx: Context) -> list[Episode]:
    """Each task's own response as an episode. In an environment, that is its expert's play."""
    setup, encode = ctx.setup, ctx.encoder.demonstration
    if (environment := setup.environment) is not None:
        actor = expert_actor(environment, setup.encoder)
        starts = [setup.opening(task, ctx.preface(task)) for task in tasks]
        played = play(environment, starts, actor, setup.encoder, setup.max_length - 1)
        for episode in played:
            last = episode.turns[-1]
            fits = episode.ending != "context" and len(last.context + last.ids) <= setup.max_length
            require(fits, f"{episode.task.place}: the expert's episode takes more than {setup.max_length} tokens.")
        return [dataclasses.replace(episode, id=ctx.next_episode_id()) for episode in played]
    return [Episode(ctx.next_episode_id(), task, tuple(Turn(*turn) for turn in encode(task.row))) for task in tasks]


def previews(tasks: Sequence[Task], ctx: Context) -> list[Episode]:
    """The start of the greedy answer to a few different prompts, for the report."""
    if ctx.setup.trains_on in ("pairs", "labels"):
        tasks = preferences.one_row_each(tasks)
    prompted: dict[tuple[int, ...], Task] = {}
    for task in tasks:
        if rows.demonstration_format(task.row) != "text":
            prompt = ctx.encoder.demonstration(task.row)[-1][0]
            prompted.setdefault(prompt, dataclasses.replace(task, prompt_ids=prompt))
        if len(prompted) == _PREVIEWS:
            break
    room = min((ctx.max_length - len(prompt) for prompt in prompted), default=1)
    return ctx.replace(sampling=Sampling(min(room, _PREVIEW_TOKENS), temperature=0.0)).sample(list(prompted.values()))


def held_out_loss(terms: Sequence[Term], tasks: Sequence[Task], ctx: Context, ref: Context | None = None) -> float:
    """The loss of all the rows as one batch, so that the reduction means what it does in training.

    The rows are demonstrations, or labelled ones. `ref` is the context of another model to give `ref_logp`.
    """
    if ctx.setup.trains_on == "labels":
        tasks = preferences.one_row_each(tasks)
    batch = with_ref_logp(to_batch(demonstrations(tasks, ctx)), terms, ref or ctx)
    size, others = ctx.training.micro_batch_size, (ref or ctx).other_models(terms)
    return evaluate_loss(ctx.models["policy"], batch, terms, ctx.step, size, others)
