"""A model as the one that acts in a batch of episodes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax

from jaxpo.data.tokenizers import Tokenizer
from jaxpo.devices.mesh import batch_shards
from jaxpo.models.architecture import Model
from jaxpo.rollout.episodes import Turn
from jaxpo.rollout.generate import Recording, Sampling, generate, generate_from
from jaxpo.rollout.history import History
from jaxpo.rollout.layout import power_of_two
from jaxpo.rollout.play import Position

_FEWEST = 16


@dataclasses.dataclass
class PolicyActor:
    """First actions share their prompts. Later ones continue from a history, for as long as it fits the device."""

    model: Model
    tokenizer: Tokenizer
    sampling: Sampling | Sequence[Sampling]  # for all episodes, or for each
    key: jax.Array
    cache_length: int
    slots: int | None = None
    usual_prompt: int = 0
    pads: bool = False  # repeats fill the first turn's batch to a power of two
    keeps_history: bool = True
    keep: Callable[[Recording], None] | None = None  # is given a recording of the first actions
    tokens: int = 0  # sampled so far
    _history: History | None = None

    def __call__(self, number: int, playing: Mapping[int, Position]) -> list[Turn]:
        turns = self._later(number, playing) if number else self._first(list(playing.values()))
        self.tokens += sum(len(turn.ids) for turn in turns)
        return turns

    def _first(self, starts: list[Position]) -> list[Turn]:
        real = range(len(starts))
        padded = [row % len(real) for row in range(max(power_of_two(len(real)), _FEWEST))] if self.pads else real
        contexts = [starts[row].context for row in padded]
        groups = range(len(padded)) if self.pads else [start.episode.group for start in starts]
        shards = batch_shards(self.model.architecture.mesh)
        ragged = any(start.episode.lineage for start in starts)  # how many branch differs from call to call
        rows = power_of_two(len(padded)) if ragged else len(padded)
        config = self.model.architecture.config
        has_keys_alone = config.own is None and config.delta_rule is None
        if self.keeps_history and has_keys_alone and rows <= (self.slots or rows) * shards:
            self._history = History(self.model, contexts, rows)
        ids = [starts[row].episode.id for row in padded]
        samplings = [self._sampling(row).after(starts[row].written) for row in padded]
        settings = self.key, self.cache_length, self.slots, self.usual_prompt, ragged, self.keep
        written = [starts[row].written for row in padded]
        return generate(self.model, self.tokenizer, contexts, groups, ids, samplings, *settings, written)[: len(real)]

    def _later(self, number: int, playing: Mapping[int, Position]) -> list[Turn]:
        key, contexts = jax.random.fold_in(self.key, number), {row: at.context for row, at in playing.items()}
        ids, samplings = [at.episode.id for at in playing.values()], list(map(self._sampling, playing))
        if self._history is not None and self._history.fits(contexts, self.cache_length):
            return generate_from(self._history, self.tokenizer, contexts, ids, samplings, key, self.cache_length)
        self._history = None
        # Repeats fill the batch to a power of two, or each count of unfinished episodes would be compiled.
        spare = power_of_two(len(ids)) - len(ids)
        whole, ids = [*contexts.values(), *list(contexts.values())[:spare]], ids + ids[:spare]
        samplings += samplings[:spare]
        turns = generate(
            self.model, self.tokenizer, whole, range(len(ids)), ids, samplings, key, self.cache_length, self.slots
        )
        return turns[: len(contexts)]

    def _sampling(self, row: int) -> Sampling:
        return self.sampling if isinstance(self.sampling, Sampling) else self.sampling[row]
