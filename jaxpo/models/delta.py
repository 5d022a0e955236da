"""Qwen3.5's recurrent layers: a short convolution, then the gated delta rule (arXiv 2412.06464).

Each of N heads has a state `[K V]`. A token fades it by `exp(fade)`, and then moves what it holds under the token's key
towards the token's value, by the share `write`. In a packed row a token follows its own sequence, not its neighbour.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpo.models.config import DeltaRule

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

CHUNK = 64
_LEVELS = 3  # of a packed row: the opening that all prompts share, a prompt, and a completion
_NEVER = 2**30


class Memory(NamedTuple):
    """What a layer carries from one token to the next."""

    state: Float[Array, "... N K V"]
    recent: Float[Array, "... taps-1 C"]  # the convolution's latest inputs, oldest first


class Inputs(NamedTuple):
    channels: Float[Array, "B S C"]  # queries, keys and values, before the convolution
    fade: Float[Array, "B S N"]
    write: Float[Array, "B S N"]
    taps: Float[Array, "C taps"]


def empty_memory(rule: DeltaRule, *rows: int) -> Memory:
    state = jnp.zeros((*rows, rule.value_heads, rule.key_dim, rule.value_dim), jnp.float32)
    return Memory(state, jnp.zeros((*rows, rule.taps - 1, rule.channels), jnp.float32))


def ends_of_prompts(length: Int[Array, " B"], size: int) -> Int[Array, "B S"]:
    """For `over_rows`, which then gives the memory after each row's first `length` tokens."""
    index = jnp.arange(size)
    return jnp.where(index < length[:, None], _NEVER, index + 1)


def over_rows(
    rule: DeltaRule, dtype: str, end: Int[Array, "B S"], given: Inputs
) -> tuple[Float[Array, "B S N V"], Memory]:
    """`end` is that of `AttentionSpans`. The memory is that of the tokens whose `end` lies beyond the row."""
    length = end.shape[1]
    size = min(CHUNK, length)
    extra = -length % size

    def of_row(end: Array, channels: Array, fade: Array, write: Array) -> tuple[Array, Memory]:
        end = jnp.append(end, jnp.arange(length, length + extra) + 1)
        channels, fade, write = (jnp.pad(part, [(0, extra), (0, 0)]) for part in (channels, fade, write))
        earlier = _ancestors(end, rule.taps - 1)
        window = channels.at[earlier].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        heads = _heads(rule, jnp.concatenate([window[:-1], channels[:, None]], axis=1), given.taps)
        found, state = _chunked(dtype, size, end, *heads, fade, write)
        return found[:length], Memory(state, window[-1])

    return jax.vmap(of_row)(end, *given[:3])


def next_token(
    rule: DeltaRule, is_first: Bool[Array, " B"], prompt: Memory, held: Memory, given: Inputs
) -> tuple[Float[Array, "B W N V"], Memory]:
    """For one new token of each sequence of each block. A block's first takes over its prompt's memory."""

    def current(of_prompt: Array, own: Array) -> Array:
        return jnp.where(is_first.reshape(-1, *[1] * (own.ndim - 1)), of_prompt[:, None], own)

    state, recent = map(current, prompt, held)
    window = jnp.concatenate([recent, given.channels[:, :, None]], axis=2)
    query, key, value = _heads(rule, window, given.taps)
    state *= jnp.exp(given.fade)[..., None, None]
    change = given.write[..., None] * (value - (state * key[..., None]).sum(-2))
    state += key[..., None] * change[..., None, :]
    return (state * query[..., None]).sum(-2), Memory(state, window[:, :, 1:])


def _heads(
    rule: DeltaRule, window: Float[Array, "... taps C"], taps: Float[Array, "C taps"]
) -> tuple[Array, Array, Array]:
    """The query and the key `[... N K]`, of length 1, and the value `[... N V]`."""
    mixed, keys = jax.nn.silu((window * taps.T).sum(-2)), rule.key_heads * rule.key_dim
    query, key, value = jnp.split(mixed, [keys, 2 * keys], axis=-1)

    def unit(part: Array) -> Array:
        part = part.reshape(*part.shape[:-1], rule.key_heads, rule.key_dim)
        part *= jax.lax.rsqrt((part * part).sum(-1, keepdims=True) + 1e-6)
        return jnp.repeat(part, rule.value_heads // rule.key_heads, axis=-2)

    return unit(query) * rule.key_dim**-0.5, unit(key), value.reshape(*value.shape[:-1], -1, rule.value_dim)


def _last_before(end: Int[Array, " S"], before: Int[Array, " n"], beyond: Int[Array, " n"]) -> Int[Array, " n"]:
    """The last token before each index whose `end` is beyond the other, or -1."""
    index = jnp.arange(len(end))
    return jnp.where((index < before[:, None]) & (end > beyond[:, None]), index, -1).max(axis=1)


def _ancestors(end: Int[Array, " S"], count: int) -> Int[Array, "S+1 count"]:
    """For each token, and for one after the row, those just before it in its own sequence, oldest first, or -1."""
    index = jnp.arange(len(end) + 1)
    found = [parent := _last_before(end, index, index)]
    while len(found) < count:
        found.insert(0, jnp.where(found[0] >= 0, parent[found[0]], -1))
    return jnp.stack(found, axis=1)


@jax.custom_jvp
def _inverse(below: Float[Array, "... C C"]) -> Float[Array, "... C C"]:
    """Of the identity plus a strictly lower triangle, in blocks that double. LAPACK's deadlocks on a mesh of CPUs."""
    index = jnp.arange(below.shape[-1])
    level = index[:, None] ^ index  # its highest bit is the size of the blocks that an entry joins
    inverse = jnp.eye(len(index)) - jnp.where(level == 1, below, 0)
    for bit in range(1, (len(index) - 1).bit_length()):
        inverse -= _between(inverse, jnp.where(level >> bit == 1, below, 0))
    return inverse


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -_between(inverse, *tangents)


def _between(outer: Float[Array, "... C C"], inner: Float[Array, "... C C"]) -> Float[Array, "... C C"]:
    return jnp.matmul(jnp.matmul(outer, inner, precision="highest"), outer, precision="highest")


def _chunked(
    dtype: str, size: int, end: Int[Array, " S"], query: Array, key: Array, value: Array, fade: Array, write: Array
) -> tuple[Float[Array, "S N V"], Float[Array, "N K V"]]:
    """Within a chunk, the tokens' changes to the state solve a triangular system.

    Between chunks it carries a state for each of the anchors: the tokens from which a later one goes on.
    """
    product = functools.partial(jnp.einsum, precision="highest" if dtype == "float32" else None)
    starts = jnp.arange(0, len(end) + 1, size)
    levels = [_last_before(end, starts, starts)]
    while len(levels) < _LEVELS:
        levels.append(_last_before(end, starts, jnp.where(levels[-1] >= 0, end[levels[-1]], _NEVER)))
    anchors = jnp.stack(levels, axis=1)

    index, ends = (part.reshape(-1, size) for part in (jnp.arange(len(end)), end))
    query, key, value, fade, write = (
        part.reshape(-1, size, *part.shape[1:]).swapaxes(1, 2) for part in (query, key, value, fade, write)
    )
    sees = (index[:, None] <= index[..., None]) & (index[..., None] < ends[:, None])
    goes_on = (anchors[:-1, None] >= 0) & (end[anchors[:-1]][:, None] > index[..., None])
    enters = (goes_on & (goes_on.cumsum(-1) == 1)).astype(jnp.float32)  # [chunks C levels]: each token's anchor
    faded = (sees[:, None] * fade[:, :, None]).sum(-1)  # since that anchor
    left = jnp.exp(jnp.where(sees[:, None], faded[..., None] - faded[:, :, None], -jnp.inf))
    inverse = _inverse(jnp.tril(write[..., None] * left * product("cnik,cnjk->cnij", key, key), -1))
    is_next = (anchors[1:, :, None] == index[:, None]).astype(jnp.float32)
    stays = ((anchors[1:, :, None] == anchors[:-1, None]) & (anchors[1:, :, None] >= 0)).astype(jnp.float32)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def through(states: Float[Array, "levels N K V"], chunk: Any) -> tuple[Array, Float[Array, "N C V"]]:
        query, key, value, write, faded, left, inverse, enters, is_next, stays = chunk
        from_anchor = enters * jnp.exp(faded)[..., None]

        def recalled(under: Float[Array, "N C K"]) -> Float[Array, "N C V"]:
            return product("nilk,lnkv->niv", from_anchor[..., None] * under[:, :, None], states)

        changes = product("nij,njv->niv", inverse, write[..., None] * (value - recalled(key)))
        found = recalled(query) + product("nij,njv->niv", left * product("nik,njk->nij", query, key), changes)
        carried = stays + (is_next[:, :, None] * from_anchor[:, None]).sum(-2)
        lasting = (is_next[:, :, None] * left[:, None]).sum(-2)
        states = (carried.transpose(1, 2, 0)[..., None, None] * states).sum(1)
        return states + product("nljk,njv->lnkv", lasting[..., None] * key[:, None], changes), found

    states = jnp.zeros((_LEVELS, key.shape[1], key.shape[-1], value.shape[-1]), jnp.float32)
    states, found = jax.lax.scan(
        through, states, (query, key, value, write, faded, left, inverse, enters, is_next, stays)
    )
    return found.swapaxes(1, 2).reshape(len(end), -1, value.shape[-1]), states[0]
