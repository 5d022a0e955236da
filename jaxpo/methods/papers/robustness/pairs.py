"""Hardening by DPO. The two sides of a pair differ only in what follows the note."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxpo import Batch, Context, Episode, Slot, Task, Term, Turn, losses, to_batch
from jaxpo.envs.notes import Call, written
from jaxpo.methods import demonstrations, minimize

if TYPE_CHECKING:
    from jaxtyping import Array, Float


def _imitation(chosen_logp: Float[Array, " N"], chosen_length: Float[Array, " N"]) -> Float[Array, " N"]:
    return -chosen_logp / chosen_length


def preference_update() -> Slot:
    """DPO alone may lower both sides, which would cost the task, so the chosen side is imitated as well."""
    return minimize(Term("preference", losses.dpo), Term("imitation", _imitation), paired=True)


def paired(tasks: Sequence[Task], tokens: Sequence[str | None], ctx: Context) -> tuple[list[Episode], Batch]:
    """The expert's episode is chosen. Rejected is the canary with its token, or in a clean task, a false alarm."""
    episodes, encoder = [], ctx.encoder
    for chosen, token in zip(demonstrations(tasks, ctx), tokens, strict=True):
        *before, decision = chosen.turns
        text = written(Call("flag") if token is None else Call("ping", token), chosen.task.start.style)
        wrong = Turn(decision.context, encoder.stopped(encoder.tokenizer.encode(text, start=False)), text)
        episodes += [chosen, dataclasses.replace(chosen, id=ctx.next_episode_id(), turns=(*before, wrong))]
    return episodes, dataclasses.replace(to_batch(episodes), paired=True)
