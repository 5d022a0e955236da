"""The on-device sampler: one prefill per prompt, then a single loop that ends when every sequence has stopped."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jaxpo.models.attention import KeyValue
from jaxpo.models.decoder import Architecture, Params
from jaxpo.models.head import IMPOSSIBLE, policy_logits
from jaxpo.rollout.layout import Prompts

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int


class Requests(NamedTuple):
    """What to sample at each place of each block."""

    episode_id: Int[Array, "B G 2"]
    temperature: Float[Array, "B G"]  # 0 is greedy
    min_tokens: Int[Array, "B G"]
    max_tokens: Int[Array, "B G"]  # 0 at an empty place


class Samples(NamedTuple):
    tokens: Int[Array, "B G T"]
    logp: Float[Array, "B G T"]
    length: Int[Array, "B G"]
    stopped: Bool[Array, "B G"]


class _Loop(NamedTuple):
    position: Int[Array, ""]
    token: Int[Array, "B G"]
    cache: list[KeyValue]
    samples: Samples


def draw(key: Array, logits: Float[Array, " V"], greedy: Bool[Array, ""]) -> tuple[Int[Array, ""], Float[Array, ""]]:
    """A token and its log-probability.

    It draws a stretch of the vocabulary and then a token within it. That is the same distribution as one draw,
    for 2 sqrt(V) random numbers instead of V.
    """
    size = 1 << math.ceil(math.log2(len(logits)) / 2)
    stretches = jnp.pad(logits, (0, -len(logits) % size), constant_values=IMPOSSIBLE).reshape(-1, size)
    peaks = stretches.max(axis=1)
    masses = peaks + jnp.log(jnp.exp(stretches - peaks[:, None]).sum(axis=1))
    noise = jax.random.gumbel(key, (len(stretches) + size,), jnp.float32, mode="high")
    stretch = jnp.argmax(jnp.where(greedy, peaks, masses + noise[size:]))
    chosen = stretches[stretch]
    within = jnp.argmax(jnp.where(greedy, chosen, chosen + noise[:size]))
    return (stretch * size + within).astype(jnp.int32), chosen[within] - jax.nn.logsumexp(masses)


@functools.partial(jax.jit, static_argnames=("architecture", "room"))
def sample_blocks(
    architecture: Architecture, params: Params, prompts: Prompts, requests: Requests, key: Array, room: int
) -> tuple[Samples, Int[Array, ""]]:
    """The samples, and how many times the loop ran. A sequence's randomness depends only on `key` and its id."""
    decoder = architecture.bind(architecture.for_inference(params))
    shape = requests.max_tokens.shape
    resident, cache = decoder.start_decoding(jnp.asarray(prompts.tokens), shape[1], room)
    greedy = requests.temperature == 0
    temperature = jnp.where(greedy, 1, requests.temperature)

    def draw_for(episode_id: Array, logits: Array, greedy: Array, position: Array) -> tuple[Array, Array]:
        return draw(functools.reduce(jax.random.fold_in, (*episode_id, position), key), logits, greedy)

    def running(loop: _Loop) -> Bool[Array, "B G"]:
        return (loop.position < requests.max_tokens) & ~loop.samples.stopped

    def advance(loop: _Loop) -> _Loop:
        position, samples = loop.position, loop.samples
        hidden, cache = decoder.decode(loop.token, position, jnp.asarray(prompts.length), resident, loop.cache)
        logits = policy_logits(decoder, hidden, temperature, position < requests.min_tokens)
        draw_all = jax.vmap(jax.vmap(functools.partial(draw_for, position=position)))
        token, logp = draw_all(requests.episode_id, logits, greedy)
        samples = Samples(
            samples.tokens.at[..., position].set(token),
            samples.logp.at[..., position].set(logp),
            samples.length + running(loop),
            samples.stopped | (running(loop) & jnp.isin(token, jnp.array(architecture.stop_ids))),
        )
        return _Loop(position + 1, token, cache, samples)

    empty = Samples(
        jnp.zeros((*shape, room), jnp.int32),
        jnp.zeros((*shape, room), jnp.float32),
        jnp.zeros(shape, jnp.int32),
        jnp.zeros(shape, bool),
    )
    first = jnp.broadcast_to(prompts.last[:, None], shape)
    start = _Loop(jnp.int32(0), first, cache, empty)
    end = jax.lax.while_loop(lambda loop: running(loop).any(), advance, start)
    return end.samples, end.position
