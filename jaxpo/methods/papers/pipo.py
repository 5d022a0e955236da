"""Policy Improvement RL (arXiv 2604.00860): replay the last batch, weighted by whether the reward has since risen."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from jaxpo import Batch, Context, Learner, Method, Metrics, Slot, advantages
from jaxpo.errors import flag, require, require_at_least
from jaxpo.methods import as_slot, grpo, observe_inner, with_old_logp, with_wrapped
from jaxpo.usercode import Function

_DAMPING = 0.1


class PipoState(TypedDict):
    inner: Any  # the wrapped slot's state
    means: tuple[float, ...]  # the latest mean rewards
    previous: Batch | None  # the batch to replay


def pipo(
    base: Method | Slot | Function = grpo,
    *,
    window: int = 8,
    damping: float = _DAMPING,
    signal_cap: float | None = None,
    constant_weight: float | None = None,
) -> Any:
    """Before each update, replay the last batch: forwards if the reward has risen, a little backwards if not.

    In Python it takes a method and gives a method, or takes an update slot and gives a slot.

    Args:
        base: The method to wrap, whose flags all apply: grpo, gspo, dapo, ppo, rrpo, grape or another.
        window: How many past batches the mean reward is compared with. Replay starts after as many steps.
        damping: The factor on a negative signal.
        signal_cap: Keep the signal within plus and minus this.
        constant_weight: A control: replay at this weight, whatever the reward did.
    """
    require_at_least(2, window=window)
    require_at_least(0, damping=damping)
    require(signal_cap is None or signal_cap > 0, f"--signal-cap must be positive, not {signal_cap}.")
    for name, is_set in {"damping": damping != _DAMPING, "signal_cap": signal_cap is not None}.items():
        require(constant_weight is None or not is_set, f"{flag(name)} does nothing beside --constant-weight.")
    if isinstance(base, Method):
        settings: dict[str, Any] = {"damping": damping, "signal_cap": signal_cap, "constant_weight": constant_weight}
        return with_wrapped(base, "update", lambda slot: pipo(slot, window=window, **settings), "PIPO")
    inner = as_slot(base)
    has_advantage = inner.main_inputs is None or "advantage" in inner.main_inputs
    require(has_advantage, "PIPO weights its replay through the advantage, which this method's loss does not ask for.")

    def weigh(mean: float, past: Sequence[float]) -> Metrics:
        signal = float(advantages.pipo_signal(mean, np.array(past, np.float32)))
        capped = signal if signal_cap is None else min(max(signal, -signal_cap), signal_cap)
        weight = advantages.pipo_weight(capped, damping=damping) if constant_weight is None else constant_weight
        metrics = {"pipo/signal": signal, "pipo/weight": float(weight)}
        return metrics | ({} if signal_cap is None else {"pipo/capped": int(capped != signal)})

    def init(ctx: Context) -> PipoState:
        return {"inner": inner.init(ctx.replace(replays=True)), "means": (), "previous": None}

    def step(state: PipoState, batch: Batch, ctx: Context) -> tuple[PipoState, Learner, Metrics]:
        inner_state, means, metrics = state["inner"], state["means"], Metrics()
        # From every scored episode: a filter that keeps only mixed groups would hide the very rise that is sought.
        rewards = [episode.reward for episode in ctx.scored if episode.reward is not None]
        mean = float(np.mean(rewards)) if rewards else None
        will_replay = len(means) + 1 >= window
        if will_replay:
            batch = with_old_logp(batch, ctx)
        previous = state["previous"]
        if mean is not None and previous is not None and len(means) == window:
            metrics = weigh(mean, means)
            if weight := metrics["pipo/weight"]:
                replay = previous.with_columns(advantage=weight * _attribution(previous))
                replaying = ctx.with_loss_weight(weight).replace(main_term_only=True)
                inner_state, learner, replayed = inner.step(inner_state, replay, replaying)
                ctx = ctx.replace(learner=learner)
                metrics |= {f"pipo/replay/{name}": value for name, value in replayed.items() if name != "lr"}
        inner_state, learner, fresh = inner.step(inner_state, batch, ctx)
        means = means if mean is None else (*means, mean)[-window:]
        state = PipoState(inner=inner_state, means=means, previous=batch if will_replay else None)
        return state, learner, fresh | metrics

    return dataclasses.replace(inner, init=init, step=step, observe=observe_inner(inner))


def _attribution(batch: Batch) -> np.ndarray:
    """Each episode's share of its group's advantage. Advantages per token, such as PPO's, stay as they are."""
    advantage = batch.columns["advantage"]
    if advantage.shape == batch.mask.shape:
        return advantage
    _, first, episode = np.unique(batch.episode, return_index=True, return_inverse=True)
    trained = np.where(batch.mask.any(axis=1), advantage.reshape(-1), np.nan)
    return np.asarray(advantages.pipo_attribution(trained[first], batch.group[first]))[episode]
