"""Find the tokens of an update among those whose products the sampler has recorded."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxpo.rollout.generate import Recording
from jaxpo.training.batch import Batch
from jaxpo.training.packing import Packing

if TYPE_CHECKING:
    from jaxtyping import Float, Int


class Recorded(NamedTuple):
    place: Int[np.ndarray, "... B S"]  # of each token. Padding has the first, which holds finite numbers
    logp: Float[np.ndarray, "... B S"]  # of each target


def find(recording: Recording, batch: Batch, lengths: Int[np.ndarray, " N"], packing: Packing) -> Recorded | None:
    """None unless every packed row was sampled just as the batch has it."""
    sampled = {(turn.context, turn.ids): number for number, turn in enumerate(recording.turns)}
    prompt_start = np.zeros(len(lengths), np.int32)
    of_targets, logp = np.zeros(batch.mask.shape, np.int32), np.zeros(batch.mask.shape, np.float32)
    for row in np.flatnonzero(lengths):
        own, steps = (row, slice(lengths[row])), np.arange(lengths[row])
        number = sampled.get((batch.prompts[row], tuple(batch.tokens[own].tolist())))
        if number is None:
            return None
        turn = recording.turns[number]
        same_temperature = (batch.temperature[own] == np.float32(turn.temperature)).all()
        if not same_temperature or (batch.stop_banned[own] != (steps < turn.min_tokens)).any():
            return None
        if np.any(np.not_equal(0 if batch.support is None else batch.support[own], turn.support or 0)):
            return None
        prompt_start[row], logp[own] = recording.prompt_start[number], turn.logp
        of_targets[own] = recording.answer_start[number] + recording.stride * steps

    (position, end), source = packing.packed.spans, packing.packed.source
    place, by_target = np.zeros(source.shape, np.int32), packing.of_tokens(of_targets)
    for pack in np.ndindex(source.shape[:2]):
        real = slice(packing.packed.targets.count[pack])
        place[pack][source[pack][real]] = by_target[pack][real]
        for target in np.flatnonzero(packing.column[pack][real] == 0):
            first, row = source[pack][target], packing.rows[pack][packing.line[pack][target]]
            prompt = np.flatnonzero(end[pack][:first] > first)
            place[pack][prompt] = prompt_start[row] + position[pack][prompt]
    return Recorded(place, packing.of_tokens(logp))
