"""The on-device sampler: one prefill per prompt, then a loop that refills finished blocks until none is left.

Axes are those of `Layout`. B is the blocks being decoded, those of one shard after those of another.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpo.devices.compiler import Program
from jaxpo.devices.mesh import constrain
from jaxpo.models import cost, live
from jaxpo.models.architecture import Architecture, Params
from jaxpo.models.attention.cached import Progress
from jaxpo.models.attention.masks import KeyValue
from jaxpo.models.head import IMPOSSIBLE, policy_logits
from jaxpo.models.precision import linear
from jaxpo.models.truncation import Truncation
from jaxpo.rollout.layout import Prompts
from jaxpo.rollout.stops import MATCHED

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

_MOST_TENSOR_PARTS = 8
_REFILL_SHARE = 1 / 8  # a refill copies the prompts' keys and values, so it waits until this share of blocks is free


class Requests(NamedTuple):
    """What to sample at each place of each block."""

    episode_id: Int[Array, "shards Q W 2"]
    temperature: Float[Array, "shards Q W"]  # 0 is greedy
    min_tokens: Int[Array, "shards Q W"]
    max_tokens: Int[Array, "shards Q W"]  # 0 at an empty place
    stop_state: Int[Array, "shards Q W"]  # in the table of stop strings


class Samples(NamedTuple):
    """A token of -1 is past the end."""

    tokens: Int[Array, "shards Q W T"]
    logp: Float[Array, "shards Q W T"]
    entropy: Float[Array, "shards Q W T"]
    support: Int[Array, "shards Q W T"] | None


class _Loop(NamedTuple):
    clock: Int[Array, ""]
    admitted: Int[Array, " shards"]  # how many of each queue
    turn: Int[Array, " B"]  # each block's place in its queue
    written: Int[Array, " B"]
    token: Int[Array, "B W"]
    running: Bool[Array, "B W"]
    stop_state: Int[Array, "B W"]
    cache: list[KeyValue]
    samples: Samples
    products: Float[Array, "L places F"] | None


def draw(
    key: Array, logits: Float[Array, " V"], greedy: Bool[Array, ""]
) -> tuple[Int[Array, ""], Float[Array, ""], Float[Array, ""]]:
    """A token, its log-probability, and the distribution's entropy.

    It draws a stretch of the vocabulary and then a token within it. That is the same distribution as one draw,
    for about 2 sqrt(V) random numbers instead of V.
    """
    size = _stretch(len(logits))
    stretches = jnp.pad(logits, (0, -len(logits) % size), constant_values=IMPOSSIBLE).reshape(-1, size)
    peaks = stretches.max(axis=1)
    relative = stretches - peaks[:, None]
    totals, moments = jnp.exp(relative).sum(axis=1), (jnp.exp(relative) * relative).sum(axis=1)
    masses = peaks + jnp.log(totals)
    noise = jax.random.gumbel(key, (len(stretches) + size,), jnp.float32, mode="high")
    stretch = jnp.argmax(jnp.where(greedy, peaks, masses + noise[size:]))
    chosen = stretches[stretch]
    within = jnp.argmax(jnp.where(greedy, chosen, chosen + noise[:size]))
    whole = jax.nn.logsumexp(masses)
    entropy = (jnp.exp(masses - whole) * (whole - peaks - moments / totals)).sum()
    return (stretch * size + within).astype(jnp.int32), chosen[within] - whole, entropy


def _stretch(vocabulary: int) -> int:
    """If it can be, a size that leaves whole stretches on each device. It never depends on the mesh."""
    near_root = 1 << math.ceil(math.log2(vocabulary) / 2)
    count = math.gcd(vocabulary, near_root)
    is_even = vocabulary % (near_root * _MOST_TENSOR_PARTS) == 0
    return near_root if is_even or count < _MOST_TENSOR_PARTS else vocabulary // count


@functools.partial(Program, static_argnames=("architecture", "cache_length", "at_once", "records", "truncation"))
def sample_blocks(
    architecture: Architecture,
    params: Params,
    prompts: Prompts,
    prompt: Int[Array, "shards Q"],
    requests: Requests,
    key: Array,
    cache_length: int,
    at_once: int,
    held: KeyValue | None = None,
    records: bool = False,
    truncation: Truncation | None = None,
    stops: Int[Array, "states V"] | None = None,
) -> tuple[Samples, Int[Array, ""], Float[Array, "L places F"] | None]:
    """The samples, how many times the loop ran, and any products. Randomness depends only on `key` and the ids.

    With a history's keys and values as `held`, the prompts' tokens are not read. If it `records`, the products' places
    are the prompts' tokens, then every sequence's first token, then every sequence's second, and so on.
    """
    mesh, (shards, queue, width) = architecture.mesh, requests.max_tokens.shape
    decoder, layers = architecture.for_decoding(params)
    tokens = jnp.reshape(prompts.tokens, (-1, prompts.tokens.shape[-1]))
    shrinks, products = cost.is_worth_shrinking(architecture, at_once * width, cache_length), None
    if records:
        prefilled, of_prompts = decoder.prefill_recording(tokens)
        products = jnp.pad(of_prompts, [(0, 0), (0, cache_length * queue * width), (0, 0)])
    else:
        prefilled = decoder.prefill(tokens, jnp.ravel(prompts.length)) if held is None else decoder.as_prefilled(held)

    def by_shard(array: Array) -> Array:
        return array.reshape(shards, -1, *array.shape[1:])

    def picked(arrays: Any, index: Int[Array, " B"], *logical: str) -> Any:
        """From `[shards n ...]`, each block's own. No device reads another's."""

        def pick(array: Array) -> Array:
            chosen = array if at_once == queue else jax.vmap(operator.getitem)(array, by_shard(index))
            return constrain(chosen.reshape(-1, *chosen.shape[2:]), mesh, "batch", *logical)

        return jax.tree.map(pick, arrays)

    def draw_for(episode_id: Array, logits: Array, greedy: Array, index: Array) -> tuple[Array, ...]:
        return draw(functools.reduce(jax.random.fold_in, (*episode_id, index), key), logits, greedy)

    def recorded(whole: Array, values: Array, loop: _Loop) -> Array:
        def on_shard(whole: Array, values: Array, turn: Array, index: Array) -> Array:
            return whole.at[turn[:, None], jnp.arange(width), index].set(values, mode="drop")

        index = jnp.where(loop.running, loop.written[:, None], cache_length)
        return jax.vmap(on_shard)(whole, *map(by_shard, (values, loop.turn, index)))

    def should_refill(loop: _Loop) -> Bool[Array, ""]:
        free = by_shard(~loop.running.any(axis=1)).sum(axis=1)
        return ((free >= max(int(at_once * _REFILL_SHARE), 1)) & (loop.admitted < queue)).any()

    def refill_and_decode(loop: _Loop) -> _Loop:
        is_free = by_shard(~loop.running.any(axis=1))
        next_turn = loop.admitted[:, None] + is_free.cumsum(axis=1) - 1
        starts = (is_free & (next_turn < queue)).ravel()
        turn = jnp.where(starts, next_turn.ravel(), loop.turn)
        asked, own = picked((requests, prompt), turn)
        prompt_length, last = picked((prompts.length, prompts.last), own)
        shared = picked(jax.tree.map(by_shard, prefilled), own, "heads")
        greedy = asked.temperature == 0

        def advance(loop: _Loop) -> _Loop:
            progress, index = Progress(loop.clock, loop.written, prompt_length, loop.running), loop.written[:, None]
            multiply = live.linear_for(loop.running) if shrinks else linear
            hidden, cache, by_layer = decoder.decode(loop.token, progress, layers, shared, loop.cache, multiply)
            if loop.products is not None:
                start = (0, tokens.size + loop.clock * queue * width, 0)
                loop = loop._replace(products=jax.lax.dynamic_update_slice(loop.products, jnp.stack(by_layer), start))
            temperature = jnp.where(greedy, 1, asked.temperature)
            logits = policy_logits(decoder, hidden, temperature, index < asked.min_tokens, multiply)
            support = None
            if truncation is not None:
                kept = truncation.kept(logits) | greedy[..., None]
                logits, support = jnp.where(kept, logits, IMPOSSIBLE), jnp.where(greedy, 0, kept.sum(-1))
            drawn = jax.vmap(jax.vmap(draw_for, (0, 0, 0, None)))(asked.episode_id, logits, greedy, loop.written)
            samples = jax.tree.map(
                functools.partial(recorded, loop=loop), loop.samples, Samples._make((*drawn, support))
            )
            goes_on = (index + 1 < asked.max_tokens) & ~jnp.isin(drawn[0], jnp.array(architecture.stop_ids))
            if stops is not None:
                state = stops[loop.stop_state, drawn[0]].astype(jnp.int32)
                loop, goes_on = loop._replace(stop_state=jnp.maximum(state, 0)), goes_on & (state != MATCHED)
            changes = {"token": drawn[0], "running": loop.running & goes_on, "cache": cache, "samples": samples}
            return loop._replace(clock=loop.clock + 1, written=loop.written + 1, **changes)

        loop = loop._replace(
            admitted=loop.admitted + by_shard(starts).sum(axis=1),
            turn=turn,
            written=jnp.where(starts, 0, loop.written),
            token=jnp.where(starts[:, None], last[:, None], loop.token),
            running=jnp.where(starts[:, None], asked.max_tokens > 0, loop.running),
            stop_state=jnp.where(starts[:, None], asked.stop_state, loop.stop_state),
        )
        return jax.lax.while_loop(lambda loop: loop.running.any() & ~should_refill(loop), advance, loop)

    blocks, shape = shards * at_once, (shards, queue, width, cache_length)
    zeros = constrain(jnp.zeros((blocks, width), jnp.int32), mesh, "batch")
    floats, sizes = jnp.zeros(shape, jnp.float32), None if truncation is None else jnp.zeros(shape, jnp.int32)
    empty = jax.tree.map(lambda a: constrain(a, mesh, "batch"), Samples(jnp.full(shape, -1), floats, floats, sizes))
    cache = decoder.empty_cache(blocks, width, cache_length)
    admitted, by_block = jnp.zeros(shards, jnp.int32), zeros[:, 0]
    loop = _Loop(jnp.int32(0), admitted, by_block, by_block, zeros, zeros > 0, zeros, cache, empty, products)
    if at_once == queue:
        loop = refill_and_decode(loop)
    else:
        loop = jax.lax.while_loop(lambda loop: (loop.admitted < queue).any(), refill_and_decode, loop)
    return loop.samples, loop.clock, loop.products
