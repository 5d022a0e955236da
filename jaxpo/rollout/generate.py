"""The host's side of sampling: from prompts to turns."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxpo.data.tokenizers import Ids, Tokenizer
from jaxpo.errors import require, require_at_least
from jaxpo.mesh import batch_shards, sharding_for
from jaxpo.models.decoder import Model
from jaxpo.rollout.episodes import Turn
from jaxpo.rollout.layout import plan_layout
from jaxpo.rollout.sampler import Requests, sample_blocks


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How completions are drawn.

    Attributes:
        max_new_tokens: The most tokens in a completion, its stop token included.
        min_new_tokens: Stop tokens are banned until a completion has this many.
        temperature: The sampling temperature; 0 is greedy.
    """

    max_new_tokens: int = 256
    min_new_tokens: int = 0
    temperature: float = 1.0

    def __post_init__(self) -> None:
        require_at_least(1, max_new_tokens=self.max_new_tokens)
        require_at_least(0, min_new_tokens=self.min_new_tokens, temperature=self.temperature)
        require(
            self.min_new_tokens <= self.max_new_tokens,
            f"--min-new-tokens {self.min_new_tokens} is above --max-new-tokens {self.max_new_tokens}.",
        )


def generate(
    model: Model,
    tokenizer: Tokenizer,
    contexts: Sequence[Ids],
    groups: Sequence[int],
    episode_ids: Sequence[tuple[int, int]],
    sampling: Sampling,
    key: jax.Array,
    room: int,
) -> list[Turn]:
    """One turn for each context. Equal contexts within a group are computed once.

    The cache holds `room` tokens a sequence, so any smaller `max_new_tokens` shares its compilation.
    """
    count, mesh = len(contexts), model.architecture.mesh
    if count == 0:
        return []
    # Decoding is bound by reading the weights, so everything goes in one batch.
    layout = plan_layout(contexts, groups, room, batch_shards(mesh))
    columns = (
        np.array(episode_ids, np.int32),
        np.full(count, sampling.temperature, np.float32),
        np.full(count, sampling.min_new_tokens, np.int32),
        np.full(count, sampling.max_new_tokens, np.int32),
    )
    prompts, requests = jax.tree.map(
        lambda array: jax.device_put(array[0], sharding_for(mesh, array[0].shape, ["batch"])),
        (layout.prompts, Requests._make(map(layout.pack, columns))),
    )
    samples, _ = sample_blocks(*model, prompts, requests, key, room)

    turns = []
    unpacked = (layout.unpack(np.asarray(array)[None]) for array in samples)
    for context, tokens, logp, length, stopped in zip(contexts, *unpacked, strict=True):
        require(np.isfinite(logp[:length]).all(), "The model's logits are not finite. If it is training, lower --lr.")
        ids = tuple(tokens[:length].tolist())
        turns.append(
            Turn(
                context,
                ids,
                text=tokenizer.decode(ids[:-1] if stopped else ids),
                finish="stop" if stopped else "length",
                logp=tuple(logp[:length].tolist()),
                temperature=sampling.temperature or 1.0,
                min_tokens=sampling.min_new_tokens,
            )
        )
    return turns
