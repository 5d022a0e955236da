"""Two stateful slots, written against the public API alone, in the shapes that published methods need."""

import collections
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxpo
from jaxpo.methods import online, policy_gradient, rewards, rollouts, with_old_logp


class Replay(NamedTuple):
    inner: object
    previous: jaxpo.Batch | None
    window: tuple[float, ...]


def replay(inner):
    """Update: first the previous batch again, weighted by how the reward has moved since, and then the fresh one."""

    def step(state, batch, ctx):
        batch = with_old_logp(batch, ctx)
        mean, inner_state, metrics = float(np.nanmean(batch.columns["reward"])), state.inner, {}
        if state.previous is not None:
            weight = 1 + mean - np.mean(state.window)
            weighted = state.previous.with_columns(advantage=weight * state.previous.columns["advantage"])
            inner_state, learner, replayed = inner.step(inner_state, weighted, ctx)
            ctx, metrics = ctx.replace(learner=learner), {"replay/weight": weight, "replay/loss": replayed["loss"]}
        inner_state, learner, fresh = inner.step(inner_state, batch, ctx)
        return Replay(inner_state, batch, (*state.window, mean)[-3:]), learner, metrics | fresh

    return jaxpo.Slot(lambda ctx: Replay(inner.init(ctx), None, ()), step)


@dataclasses.dataclass(frozen=True)
class Controller:
    inner: object
    spread: jax.Array
    key: jax.Array
    notes: collections.deque


def sample_more(inner):
    """Collect: read the rewards, then give the group with the least spread more episodes, some of them branches."""

    def init(ctx):
        return Controller(inner.init(ctx), jnp.zeros(()), ctx.key, collections.deque(maxlen=3))

    def step(state, tasks, ctx):
        inner_state, episodes, metrics = inner.step(state.inner, tasks, ctx)
        scored = ctx.score(episodes)
        spreads = [np.std([e.reward for e in scored if e.group == task.id]) for task in tasks]
        task = tasks[int(np.argmin(spreads))]
        key, draw = jax.random.split(state.key)
        temperature = 0.7 + float(state.spread) + 0.5 * float(jax.random.uniform(draw))
        more = ctx.sample([task], 2, temperature=temperature)

        turn = next(e for e in episodes if e.group == task.id).turns[0]
        stem = dataclasses.replace(turn, ids=turn.ids[:1], logp=turn.logp[:1])
        anchor = dataclasses.replace(task, prompt_ids=stem.context + stem.ids)
        for branch in ctx.sample([anchor], 2, max_new_tokens=ctx.sampling.max_new_tokens - 1):
            more.append(dataclasses.replace(branch, task=task, turns=(stem, *branch.turns)))
        state = dataclasses.replace(state, inner=inner_state, spread=0.9 * state.spread + 0.1 * min(spreads), key=key)
        return state, episodes + more, metrics | {"more/temperature": temperature}

    def observe(state, episodes, ctx):
        notes = collections.deque([*state.notes, max(episodes, key=lambda e: e.reward).completion], maxlen=3)
        return dataclasses.replace(state, notes=notes), {"more/notes": sum(map(ord, "".join(notes)))}

    return jaxpo.Slot(init, step, observe)


def both(reward, group_size: int = 4, sampling: jaxpo.Sampling = jaxpo.Sampling(max_new_tokens=8)):
    """A user's recipe."""
    return online(
        collect=sample_more(rollouts(group_size)),
        score=rewards(reward),
        update=replay(policy_gradient()),
        sampling=sampling,
    )
