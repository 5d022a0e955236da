"""Supervised fine-tuning."""

import dataclasses
from collections.abc import Sequence

from jaxpo import losses, reductions
from jaxpo.data import encoding, rows
from jaxpo.data.sources import Task
from jaxpo.methods.update import minimize, with_ref_logp
from jaxpo.rollout.episodes import Episode, Turn
from jaxpo.rollout.generate import Sampling
from jaxpo.training import language
from jaxpo.training.batch import to_batch
from jaxpo.training.context import Context
from jaxpo.training.method import Method, Metrics, State
from jaxpo.training.objective import Term
from jaxpo.training.step import init_learner
from jaxpo.usercode import Function

_PREVIEWS = 8
_PREVIEW_TOKENS = 32


def sft(*, loss: Function = losses.sft, reduction: Function = reductions.token_mean) -> Method:
    """Imitate each completion and its stop token; in a conversation, every assistant message.

    Args:
        loss: The loss of each token.
        reduction: How the loss is averaged over tokens.
    """
    terms = [Term("sft", loss, reduction=reduction)]
    update = minimize(*terms)

    def init(ctx: Context) -> State:
        states = {"update": update.init(ctx)}
        return State(init_learner(ctx.resources.load_params(), ctx.resources.training.optimizer), states)

    def step(state: State, tasks: Sequence[Task], ctx: Context) -> tuple[State, list[Episode], Metrics]:
        ctx = ctx.replace(learner=state.learner)
        episodes = demonstrations(tasks, ctx)
        batch = dataclasses.replace(to_batch(episodes), fresh_at=state.learner.updates)
        update_state, learner, metrics = update.step(state.slots["update"], batch, ctx)
        return State(learner, {"update": update_state}), episodes, metrics

    def evaluate(state: State, tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Metrics]:
        ctx = ctx.replace(learner=state.learner)
        return _previews(tasks, ctx), {"loss": held_out_loss(terms, tasks, ctx)}

    return Method(init, step, evaluate, encoding.demonstrations())


def demonstrations(tasks: Sequence[Task], ctx: Context) -> list[Episode]:
    encode = ctx.resources.encoder.demonstration
    return [Episode(ctx.next_episode_id(), task, tuple(Turn(*turn) for turn in encode(task.row))) for task in tasks]


def held_out_loss(terms: Sequence[Term], tasks: Sequence[Task], ctx: Context) -> float:
    """The loss of all the rows as one batch, so that the reduction means what it does in training."""
    batch = with_ref_logp(to_batch(demonstrations(tasks, ctx)), terms, ctx)
    return language.evaluate_loss(ctx.models["policy"], batch, terms, ctx.step, ctx.resources.training.micro_batch_size)


def _previews(tasks: Sequence[Task], ctx: Context) -> list[Episode]:
    """The start of the greedy answer to a few prompts, for the report."""
    prompted = []
    for task in tasks[:_PREVIEWS]:
        if rows.demonstration_format(task.row) != "text":
            prompted.append(dataclasses.replace(task, prompt_ids=ctx.resources.encoder.demonstration(task.row)[-1][0]))
    room = min((ctx.resources.max_length - len(task.prompt_ids or ()) for task in prompted), default=1)
    return ctx.replace(sampling=Sampling(min(room, _PREVIEW_TOKENS), temperature=0.0)).sample(prompted)
