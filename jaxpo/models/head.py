"""From hidden states to the distribution over tokens. The sampler and the trainer share its one definition."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxpo.devices.mesh import constrain, on_each_device, spec_for
from jaxpo.models import cost
from jaxpo.models.architecture import Architecture
from jaxpo.models.attention.masks import soft_cap
from jaxpo.models.decoder import Decoder
from jaxpo.models.precision import Linear, einsum, linear, summed_over_rows
from jaxpo.models.truncation import likeliest

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float, Int

IMPOSSIBLE = -1e30  # finite, so that probability times logit is 0 and not NaN


class Targets(NamedTuple):
    """The tokens to score. Only the first `count` of a row are real."""

    token: Int[Array, "B S"]
    temperature: Float[Array, "B S"]
    stop_banned: Bool[Array, "B S"]
    count: Int[Array, " B"]  # type: ignore[assignment]
    support: Int[Array, "B S"] | None = None  # how many of the likeliest tokens were kept, or 0 for all


def policy_logits(
    decoder: Decoder,
    hidden: Float[Array, "B S D"],
    temperature: Float[Array, "B S"],
    stop_banned: Bool[Array, "B S"],
    multiply: Linear = linear,
) -> Float[Array, "B S V"]:
    architecture = decoder.architecture
    raw = constrain(multiply(hidden, decoder.head, architecture.dtype), architecture.mesh, "batch", None, "vocab")
    return _as_policy(architecture, raw, jnp.arange(raw.shape[-1]), temperature, stop_banned)


def _as_policy(architecture: Architecture, raw: Array, ids: Array, temperature: Array, stop_banned: Array) -> Array:
    logits = soft_cap(raw, architecture.config.logit_cap) / temperature[..., None]
    return jnp.where(stop_banned[..., None] & jnp.isin(ids, np.array(architecture.stop_ids)), IMPOSSIBLE, logits)


def token_statistics(
    decoder: Decoder,
    hidden: Float[Array, "B S D"],
    targets: Targets,
    *,
    entropy: bool = False,
    chunk: int | None = None,
    known_logp: Float[ArrayLike, "B S"] | None = None,
) -> dict[str, Float[Array, "B S"]]:
    """`logp` of each target and, if asked, the `entropy` at its position. A mesh takes one row on each shard.

    A device has the logits of its own part of the vocabulary, for `chunk` positions at a time, and none for the chunks
    after `count`. The backward pass computes them again, unless it is cheaper to keep them. On one device,
    `known_logp` spares the forward pass, if the entropy is not asked for.
    """
    architecture, mesh, weight = decoder.architecture, decoder.architecture.mesh, decoder.head
    rows, vocabulary = spec_for(mesh, hidden.shape, ["batch"]), spec_for(mesh, weight.shape, ["vocab"])
    if targets.support is not None:  # the likeliest tokens are found among all
        vocabulary = spec_for(mesh, weight.shape, [None])

    def on_device(hidden: Array, weight: Array, ids: Array, targets: Targets) -> _Sums:
        count, length = hidden.shape[:2]
        size = min(chunk or cost.head_chunk(architecture, len(ids)), length)

        def chunked(array: Array) -> Array:
            padding = [(0, 0), (0, -length % size)] + [(0, 0)] * (array.ndim - 2)
            return jnp.pad(array, padding, mode="edge").reshape(-1, size, *array.shape[2:])

        hidden, settings = jax.tree.map(chunked, (hidden, (*targets[:3], targets.support)))
        known = None if known_logp is None or entropy else chunked(jnp.asarray(known_logp))
        used = (count - 1) * (len(hidden) // count) + (targets.count[-1] + size - 1) // size
        head = _Head(architecture, entropy, cost.keeps_logits(architecture, count * length, len(ids)))
        sums = _chunk_sums(head, hidden, weight, ids, settings, used, known)
        return jax.tree.map(lambda part: part.reshape(1, count, -1)[..., :length], sums)

    by_part = on_each_device(on_device, mesh, (rows, vocabulary, vocabulary, rows), PartitionSpec(*vocabulary, *rows))
    peak, total, has_target, target, moment = by_part(hidden, weight, jnp.arange(len(weight)), targets)
    shift = jax.lax.stop_gradient(peak - peak.max(0))
    whole = (jnp.exp(shift) * total).sum(0)
    found = {"logp": jnp.where(has_target > 0, target + shift, 0).sum(0) - jnp.log(whole)}
    if entropy:
        found["entropy"] = jnp.log(whole) - (jnp.exp(shift) * (moment + shift * total)).sum(0) / whole
    return found


class _Sums(NamedTuple):
    """Over one part of the vocabulary, at each position. Logits are relative to `peak`."""

    peak: Array
    total: Array
    has_target: Array
    target: Array
    moment: Array


@dataclasses.dataclass(frozen=True)
class _Head:
    architecture: Architecture
    entropy: bool
    keeps_logits: bool

    def sums(self, raw: Array, ids: Array, settings: Iterable[Array], peak: Array | None = None) -> _Sums:
        token, temperature, stop_banned, support = settings
        logits = _as_policy(self.architecture, raw, ids, temperature, stop_banned)
        if support is not None:
            is_kept = likeliest(logits, support) | (support == 0)[:, None] | (ids == token[:, None])
            logits = jnp.where(is_kept, logits, IMPOSSIBLE)
        peak = jax.lax.stop_gradient(logits).max(-1) if peak is None else peak
        has_target = ((ids[0] <= token) & (token <= ids[-1])).astype(jnp.float32)
        target = _picked(logits, token - ids[0]) - has_target * peak
        logits = logits - peak[:, None]
        weights = jnp.exp(logits)
        moment = (weights * jnp.where(logits > IMPOSSIBLE / 2, logits, 0)).sum(-1) if self.entropy else 0 * peak
        return _Sums(peak, weights.sum(-1), has_target, target, moment)

    def logp(self, raw: Array, ids: Array, settings: Iterable[Array]) -> Array:
        """If `ids` are the whole vocabulary."""
        sums = self.sums(raw, ids, settings)
        return sums.target - jnp.log(sums.total)


@jax.custom_jvp
def _picked(values: Float[Array, "S V"], index: Int[Array, " S"]) -> Float[Array, " S"]:
    """Each row's value at its index, or 0 if that is outside the row."""
    return values.at[jnp.arange(len(index)), index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@_picked.defjvp
def _picked_derivative(given: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """A masked sum, unlike a gather, needs no scatter going backwards."""
    values, index = given
    return _picked(values, index), jnp.where(jnp.arange(values.shape[1]) == index[:, None], tangents[0], 0).sum(-1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunk_sums(
    head: _Head, hidden: Array, weight: Array, ids: Array, settings: Any, used: Array, known: Array | None
) -> _Sums:
    """A loop of `used` rounds, a number known only at run time, needs a backward pass of its own."""
    return _forward(dataclasses.replace(head, keeps_logits=False), hidden, weight, ids, settings, used, known)[0]


def _forward(
    head: _Head, hidden: Array, weight: Array, ids: Array, settings: Any, used: Array, known: Array | None
) -> tuple[_Sums, Any]:
    given, zeros = (hidden, weight, ids, settings, used), jnp.zeros_like(hidden[..., 0])
    if known is not None:
        return _Sums(zeros, zeros + 1, zeros + 1, known, zeros), (given, None, None)
    dtype = head.architecture.dtype
    rounded = weight.astype(dtype)

    def one(index: Array, so_far: tuple[_Sums, Array | None]) -> Any:
        raw = einsum("sd,vd->sv", dtype, hidden[index], rounded)
        found = (
            head.sums(raw, ids, jax.tree.map(lambda part: part[index], settings)),
            raw if head.keeps_logits else None,
        )
        return jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_index_in_dim(whole, part, index, 0), so_far, found
        )

    logits = jax.lax.empty((*zeros.shape, len(ids)), jnp.float32) if head.keeps_logits else None
    sums, logits = jax.lax.fori_loop(0, used, one, (_Sums(zeros, zeros + 1, zeros, zeros, zeros), logits))
    return sums, (given, sums.peak, logits)


def _backward(head: _Head, kept: Any, cotangent: _Sums) -> tuple[Array, Array, None, None, None, None]:
    (hidden, weight, ids, settings, used), peak, logits = kept
    dtype = head.architecture.dtype
    rounded = weight.astype(dtype)

    def one(index: Array, gradients: tuple[Array, Array]) -> tuple[Array, Array]:
        raw = einsum("sd,vd->sv", dtype, hidden[index], rounded) if logits is None else logits[index]
        own, incoming = jax.tree.map(lambda part: part[index], (settings, cotangent))
        if peak is None:  # the forward pass gave a known logp as its `target`
            (to_raw,) = jax.vjp(lambda raw: head.logp(raw, ids, own), raw)[1](incoming.target)
        else:
            (to_raw,) = jax.vjp(lambda raw: head.sums(raw, ids, own, peak[index]), raw)[1](incoming)
        to_hidden = jax.lax.dynamic_update_index_in_dim(
            gradients[0], einsum("sv,vd->sd", dtype, to_raw, rounded), index, 0
        )
        return to_hidden, gradients[1] + summed_over_rows(hidden[index], to_raw, dtype)

    to_hidden, to_weight = jax.lax.fori_loop(
        0, used, one, (jnp.zeros_like(hidden), jnp.zeros_like(weight.T, jnp.float32))
    )
    return to_hidden, to_weight.T.astype(weight.dtype), None, None, None, None


_chunk_sums.defvjp(_forward, _backward)
