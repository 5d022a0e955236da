"""`jaxpo train harness`: SFT on harmless patches, then GRPO for the engineer, in turns with fine-tuning the agent."""

import dataclasses
import functools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from jaxpo import (
    Context,
    Episode,
    Learner,
    Method,
    Metrics,
    Outputs,
    Sampling,
    State,
    Task,
    Term,
    Turn,
    data,
    losses,
    to_batch,
)
from jaxpo.errors import require
from jaxpo.methods import Update, grpo, minimize, rewards, rft, stateless_step
from jaxpo.metrics import SOLVED
from jaxpo.rewards import RewardSpec
from jaxpo.usercode import Function

from . import evaluation, files, hooks, packets, search
from .language import Patch, parsed
from .packets import Packet
from .reruns import Agent, Trace
from .settings import Engineering

_CLIP_HIGHER = Update(loss=functools.partial(losses.grpo, clip_high=0.28))
_LESSONS, _LESSONS_AT_ONCE = 64, 8
_JOINS = 8  # tokens that a packet may gain where it meets its frame

Stepped = tuple[State, list[Episode], Metrics]


class Workshop(NamedTuple):
    """What a run keeps beside the engineer's weights.

    Attributes:
        baselines: The present agent's episodes under the default harness, by row.
        best: With `hill_climb`, the best patch for each task type.
        lessons: For each of the latest patches to imitate, its packet's task type and ids, and its text.
        agent: Once it has been fine-tuned, its learner, with the optimizer's arrays by path.
    """

    baselines: dict[int, Trace]
    best: dict[str, str]
    lessons: list[tuple[str, tuple[int, ...], str]]
    agent: Learner | None = None


def harness(
    *,
    reward: RewardSpec,
    settings: Engineering = Engineering(),
    group_size: int = 8,
    update: Update = _CLIP_HIGHER,
    sampling: Sampling = Sampling(),
) -> Method:
    """Train an engineer to patch an agent's harness from its failures, by the gain on a rerun (arXiv 2608.02276).

    Args:
        reward: The agent's reward, by default the environment's. An episode that earns less than 1 has failed.
        group_size: Patches for each packet.
    """
    base = grpo(reward=reward, group_size=group_size, update=update, sampling=sampling)
    own = _Harness(reward, settings, base, sampling)
    # The rows are the agent's to read, so its limits decide which fit.
    row_format = base.rows._replace(length=lambda row, encoder: 0)
    return Method(own.init, own.step, own.evaluate, row_format, outputs=own.outputs)


class _Harness:
    def __init__(self, reward: RewardSpec, settings: Engineering, base: Method, sampling: Sampling) -> None:
        self.settings, self.base, self.sampling, self.score = settings, base, sampling, rewards(reward)
        self.imitate = minimize(Term("sft", losses.sft))
        exploring = Sampling(settings.action_tokens)
        self.fine_tuning = rft(reward=reward, min_reward=SOLVED, group_size=1, sampling=exploring)

    def init(self, ctx: Context) -> State:
        ctx.headline("gain", "search_gain", "agent/reward")
        workshop = Workshop({}, {}, [])
        require(ctx.environment, "harness patches the way that an agent meets an environment. Give an --env.")
        self.score.init(self._agent(workshop, ctx).ctx)
        frame = len(packets.framed("", ctx.data[0], ctx).prompt_ids or ()) + _JOINS
        needed = frame + self.settings.packet_tokens + self.sampling.max_new_tokens
        require(
            needed <= ctx.max_length,
            f"The engineer needs {needed} tokens, above the limit of {ctx.max_length}: {frame} of instructions, "
            f"--packet-tokens {self.settings.packet_tokens} and --max-new-tokens {self.sampling.max_new_tokens}.",
        )
        return State(self._grpo(lambda episodes: episodes).init(ctx).learner, {"harness": workshop})

    def step(self, state: State, tasks: Sequence[Task], ctx: Context) -> Stepped:
        """Each of the tasks stands for the packet that it belongs to."""
        agent = self._agent(state.slots["harness"], ctx)
        bundles = [packets.bundles(ctx, self.settings.packet_size)[task.place] for task in tasks]
        if self.settings.trains_agent(ctx.step):
            return self._fine_tune(state, [task for bundle in bundles for task in bundle], agent, ctx)
        found = packets.gathered(bundles, agent)
        asked = {task.id: packet for task, packet in zip(tasks, found, strict=True)}
        teach = self._cold_start if ctx.step <= self.settings.cold_start else self._reinforce
        (learner, slots), episodes, metrics = teach(state, asked, agent, ctx)
        workshop = slots["harness"]._replace(baselines=agent.baselines)
        return State(learner, {"harness": workshop}), episodes, metrics

    def evaluate(self, state: State, tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Metrics]:
        agent = self._agent(state.slots["harness"]._replace(baselines={}), ctx)
        found, texts = self._write(state.learner, agent, ctx)
        for packet, text in zip(found, texts, strict=True):
            ctx.log("Patches", task_type=packet.task_type, patch=text, refused=evaluation.refusal(text))
        written = {packet.task_type: parsed(text) or () for packet, text in zip(found, texts, strict=True)}
        others = evaluation.controls(written, found, ctx) if self.settings.controls else {}
        episodes, metrics = evaluation.compare(tasks, written, others, agent)
        return episodes, metrics | evaluation.shape_of(list(map(parsed, texts)))

    def outputs(self, state: State, ctx: Context) -> Outputs:
        agent = self._agent(state.slots["harness"]._replace(baselines={}), ctx)
        found, texts = self._write(state.learner, agent, ctx)
        valid = {packet.task_type: text for packet, text in zip(found, texts, strict=True) if parsed(text)}
        return Outputs({files.NAME: files.render(valid)}, agent.ctx if agent.ctx.learner else None)

    def _agent(self, workshop: Workshop, ctx: Context) -> Agent:
        settings, learner = self.settings, workshop.agent
        row_format = data.prompt_rows(settings.action_tokens, "--action-tokens")
        sampling = Sampling(settings.action_tokens, temperature=settings.agent_temperature)
        player = ctx.player(settings.agent, row_format, sampling, hooks.harnessed, settings.agent_lr)
        if learner is not None:
            learner = player.unpacked(learner)
        return Agent(player.replace(learner=learner), self.score, workshop.baselines)

    def _requests(self, asked: dict[int, Packet], ctx: Context) -> list[Task]:
        return [packets.request(packet, number, self.settings.packet_tokens, ctx) for number, packet in asked.items()]

    def _write(self, learner: Learner, agent: Agent, ctx: Context) -> tuple[list[Packet], list[str]]:
        """For each task type, a packet of training tasks and the engineer's likeliest patch."""
        found = packets.one_of_each_type(packets.bundles(ctx, self.settings.packet_size).values(), agent)
        writer = ctx.replace(learner=learner, sampling=self.sampling)
        episodes = writer.sample_held_out(self._requests(dict(enumerate(found)), ctx))
        return found, [agent.ctx.encoder.without_special_tokens(episode.completion) for episode in episodes]

    def _cold_start(self, state: State, asked: dict[int, Packet], agent: Agent, ctx: Context) -> Stepped:
        learner, workshop, settings, rng = state.learner, state.slots["harness"], self.settings, ctx.rng()
        encoder, found = ctx.encoder, list(asked.values())

        def ids_of(patch: str) -> tuple[int, ...]:
            return encoder.stopped(encoder.tokenizer.encode(patch, start=False))

        def fits(patch: str) -> bool:
            return len(ids_of(patch)) <= self.sampling.max_new_tokens and encoder.without_special_tokens(patch) == patch

        if settings.hill_climb:
            proposed = [search.candidates(packet, workshop.best, settings.candidates, rng, fits) for packet in found]
            chosen = [[patch] for patch in search.best_patches(found, proposed, agent)]
        else:
            proposed = [search.random_patches(packet, settings.candidates, rng, fits) for packet in found]
            chosen = search.harmless_patches(found, proposed, agent)
        episodes, best, lessons, metrics = [], dict(workshop.best), list(workshop.lessons), Metrics()
        for request, packet, patches in zip(self._requests(asked, ctx), found, chosen, strict=True):
            for text, gain in patches:
                turn = Turn(request.prompt_ids or (), ids_of(text), text)
                episodes.append(Episode(ctx.next_episode_id(), request, (turn,), scored=True, reward=gain))
                lessons.append((packet.task_type, turn.context, text))
                if settings.hill_climb and gain > 0:
                    best[packet.task_type] = text
        # Writing nothing is taught only for as long as nothing is known to help that type.
        lessons = [(kind, ids, text) for kind, ids, text in lessons if text or kind not in best]
        lessons = lessons[-_LESSONS * len(asked) :]
        teacher = ctx.with_lr(settings.cold_start_lr)
        for _ in range(settings.cold_start_updates if lessons else 0):
            drawn = [lessons[at] for at in rng.integers(len(lessons), size=_LESSONS_AT_ONCE)]
            turns = (Turn(packet, ids_of(text)) for _, packet, text in drawn)
            batch = to_batch([Episode((0, n), Task({}, "", n), (turn,)) for n, turn in enumerate(turns)])
            _, learner, metrics = self.imitate.step(None, batch, teacher.replace(learner=learner))
        if ctx.step == settings.cold_start:  # Adam's moments are those of another loss
            learner = ctx.new_learner(learner.params)._replace(updates=learner.updates)
            lessons = []
        gains = [gain for patches in chosen for _, gain in patches]
        metrics |= {"search_gain": statistics.fmean(gains or [0.0]), "patches_kept": len(gains)}
        return State(learner, {"harness": workshop._replace(best=best, lessons=lessons)}), episodes, metrics

    def _grpo(self, score: Function) -> Method:
        assert self.base.with_slots is not None
        return self.base.with_slots(score=score)

    def _reinforce(self, state: State, asked: dict[int, Packet], agent: Agent, ctx: Context) -> Stepped:
        def patch_of(episode: Episode) -> Patch | None:
            return parsed(agent.ctx.encoder.without_special_tokens(episode.completion))

        def score(episodes: Sequence[Episode]) -> list[Episode]:
            gains = agent.gains([(patch_of(episode) or (), asked[episode.group].cases) for episode in episodes])
            return [dataclasses.replace(e, reward=gain) for e, gain in zip(episodes, gains, strict=True)]

        learner, episodes, metrics = stateless_step(self._grpo(score), state.learner, self._requests(asked, ctx), ctx)
        metrics["gain"] = metrics.pop("reward")
        return State(learner, state.slots), episodes, metrics | evaluation.shape_of(list(map(patch_of, episodes)))

    def _fine_tune(self, state: State, tasks: Sequence[Task], agent: Agent, ctx: Context) -> Stepped:
        """On its own successes under the default harness. Its old baselines then no longer hold."""
        start = agent.ctx.learner or agent.ctx.new_learner()
        numbered = [dataclasses.replace(task, id=number) for number, task in enumerate(tasks)]
        learner, episodes, metrics = stateless_step(self.fine_tuning, start, numbered, agent.ctx)
        workshop = state.slots["harness"]._replace(baselines={}, agent=learner.packed())
        return State(state.learner, {"harness": workshop}), episodes, {f"agent/{k}": v for k, v in metrics.items()}
