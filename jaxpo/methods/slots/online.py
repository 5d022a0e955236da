"""An online method from four slots: tasks -> collect -> episodes -> score -> episodes -> credit -> batch -> update."""

import collections
import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from jaxpo import advantages
from jaxpo.context.context import Context
from jaxpo.context.method import Method, Slot, mark_standard
from jaxpo.context.settings import require_few_enough
from jaxpo.data import benchmarks, tokenize
from jaxpo.data.sources import Task
from jaxpo.errors import require, require_at_least
from jaxpo.identity.parts import digest_with_settings
from jaxpo.methods.slots import off_policy
from jaxpo.methods.slots.stages import OnlineStep, for_sampling
from jaxpo.methods.slots.standard import as_slot, rewards
from jaxpo.metrics.episodes import summarise, summarise_held_out, summarise_passes, summarise_training
from jaxpo.metrics.statistics import concordance
from jaxpo.rewards.scoring import RewardSpec
from jaxpo.rollout.episodes import Episode
from jaxpo.rollout.generate import Sampling
from jaxpo.rollout.stops import check_stops
from jaxpo.runs.procedure import Metrics, State
from jaxpo.training.step import Learner
from jaxpo.usercode import Function


def online(
    *,
    collect: Slot | Function,
    score: Slot | Function | None,
    credit: Slot | Function = advantages.group_relative,
    update: Slot | Function,
    sampling: Sampling = Sampling(),
    eval_temperature: float = 0.0,
    verifier: RewardSpec | None = None,
    rows: tokenize.RowFormat | None = None,
    value_head: bool = False,
) -> Method:
    """Each slot is a `Slot`, an `(init, step)` pair, or a plain function of `x` or of `(x, ctx)`.

    Evaluation samples from the bare policy, not through `collect`, and scores with `score`.

    Args:
        score: None, if the method learns without rewards.
        verifier: Rewards that are measured but never trained on. They are logged as `reward`, and the score slot's
            as `reward/score`.
        rows: What to ask of each row, if more than a prompt.
        value_head: Give the model a head, whose output a loss may ask for as `value`.
    """
    require_at_least(0, eval_temperature=eval_temperature)
    named = {"collect": collect, "score": score, "credit": credit, "update": update}
    slots = {name: as_slot(slot) for name, slot in named.items() if slot is not None}
    declared = (name for slot in slots.values() for name in slot.columns)
    columns = ("sampler_logp", *(("reward", "advantage") if score is not None else ()), *declared)
    verify = None if verifier is None else rewards(verifier)

    def with_slots(**changes: Any) -> Method:
        settings = {"sampling": sampling, "eval_temperature": eval_temperature, "verifier": verifier, "rows": rows}
        return online(**{**named, **settings, "value_head": value_head, **changes})

    def as_logged(episodes: list[Episode], ctx: Context) -> list[Episode]:
        return episodes if verify is None else _verified(episodes, verify.step(None, episodes, ctx)[1])

    def begin(ctx: Context, learner: Learner | None, states: dict[str, Any]) -> OnlineStep:
        ctx = ctx.replace(learner=learner, sampling=sampling, columns=columns, is_online=True)
        return OnlineStep(slots, dict(states), ctx, for_sampling(ctx))

    # Not in its closure, which names the stored runs of a `Method`.
    def init(ctx: Context, *, eval_temperature: float = eval_temperature) -> State:
        # Last slot first: the update checks the losses' names, which should fail before another slot loads a model.
        step = begin(ctx, None, {})
        size, group_size = ctx.training.batch_size, slots["collect"].group_size or 1
        require_few_enough(size * group_size, f"--batch-size {size} with --group-size {group_size}")
        if step.ctx.sampling.stop:
            check_stops(step.ctx.sampling.stop, ctx.tokenizer)
        for tasks in ctx.setup.held_out_sets():  # the test rows would otherwise be refused only after training
            _samples_of(tasks, eval_temperature)
        ctx.journal.measures["reward"] = digest_with_settings(verify or slots.get("score"))
        if verify is not None:
            verify.init(ctx)
        states = {name: slots[name].init(step.context(name)) for name in reversed(slots)}
        return State(ctx.new_learner(), states)

    def take_step(state: State, tasks: Sequence[Task], ctx: Context) -> tuple[State, list[Episode], Metrics]:
        step = begin(ctx, *state)
        if step.sampler is None:
            episodes = step.score(step.run("collect", tasks))
            learner = step.update(step.credit(episodes))
        else:
            episodes, learner = off_policy.train_while_sampling(step, tasks)
        step.observe(episodes, learner)
        # All that was sampled and scored, so that no filter, branch or added episode biases the logged reward.
        fresh = [episode for episode in episodes if not episode.is_from_before(ctx.step)]
        attempts = as_logged(list(step.from_the_start) or fresh or episodes, ctx)
        logged = {episode.id for episode in attempts}
        added = [episode for episode in episodes if episode.id not in logged]
        metrics = summarise(attempts) | summarise_training(attempts) | _agreement(attempts, verify) | step.metrics
        return State(learner, step.states), attempts + added, metrics

    def evaluate(state: State, tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Metrics]:
        step = begin(ctx, *state)  # its states are dropped, so evaluating cannot change training
        samples = _samples_of(tasks, eval_temperature)
        sampled = step.context("collect").sample_held_out(tasks, samples, eval_temperature)
        scored = {episode.id: episode for episode in step.score(sampled)}
        dropped = [dataclasses.replace(episode, scored=True) for episode in sampled if episode.id not in scored]
        episodes = as_logged([*scored.values(), *dropped], ctx)
        return episodes, summarise_held_out(episodes) | summarise_passes(episodes, samples) | step.metrics

    mark_standard(take_step, "online")
    row_format = rows or tokenize.prompt_rows(sampling.max_new_tokens)
    return Method(init, take_step, evaluate, row_format, "value" if value_head else None, slots, with_slots)


def _samples_of(tasks: Sequence[Task], temperature: float) -> int:
    samples, place = tasks[0].row.get(benchmarks.SAMPLES, 1), tasks[0].place
    same = f"{place}: {samples} greedy samples are all the same. Give --eval-temperature."
    require(samples == 1 or temperature > 0, same)
    return samples


def _verified(episodes: Sequence[Episode], checked: Sequence[Episode]) -> list[Episode]:
    """The episodes with the verifier's reward, and their own as the part `score`."""
    verified = []
    for episode, truth in zip(episodes, checked, strict=True):
        parts = {**(truth.rewards if len(truth.rewards) > 1 else {}), **episode.rewards}
        parts |= {} if episode.reward is None else {"score": episode.reward}
        verified.append(dataclasses.replace(truth, scored=True, rewards=parts))
    return verified


def _agreement(episodes: Sequence[Episode], verify: Slot | None) -> Metrics:
    """How well the score ranks each group as the verifier does. 0.5 is chance."""
    groups = collections.defaultdict(list)
    if verify:
        for episode in episodes:
            if episode.reward is not None and "score" in episode.rewards:
                groups[episode.group].append((episode.rewards["score"], episode.reward))
    areas = [area for group in groups.values() if (area := concordance(*zip(*group, strict=True))) is not None]
    return {"score_auc": statistics.fmean(areas)} if areas else {}
