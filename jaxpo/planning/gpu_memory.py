"""What the sampler and the update add to a GPU's memory: the arrays that XLA's GPU compiler keeps alive together."""

import jax
import jax.numpy as jnp

from jaxpo.models import cost
from jaxpo.models.architecture import Architecture
from jaxpo.models.attention import gathered
from jaxpo.rollout.layout import Layout

# For gaps between the arrays, and for the scratch space of cuBLAS and cuDNN.
_GAPS, _SCRATCH_BYTES = 1.04, 2**28
# A layer's backward pass holds this many times its products, beside any that were kept from the forward pass.
_BESIDE_KEPT, _WHEN_RECOMPUTED = 1.5, 2.6
_SCORE_BYTES = 12  # in plain XLA: a score, its weight and its gradient


def sampling_bytes(architecture: Architecture, layout: Layout, cache_length: int) -> float:
    """The sampler's own copy of the weights, its cache, and the prompts' keys and values with a copy of them."""
    config, (prompts, length) = architecture.config, layout.prompts.tokens.shape[1:]
    itemsize, (queue, width) = jnp.dtype(architecture.dtype).itemsize, layout.rows.shape[1:]
    weights: float = config.num_hidden_layers * _layer_size(architecture) * itemsize
    if architecture.bits is not None:  # with their scales, and one layer at a time expanded
        weights = weights / itemsize * (architecture.bits + 0.5) / 8 + _layer_size(architecture) * itemsize
    head, fsdp = _head_size(architecture) * itemsize, architecture.mesh.shape["fsdp"]
    is_head_in_place = architecture.lora is not None or architecture.dtype == "float32"
    if not is_head_in_place or fsdp > 1:
        weights += head * (1 if config.tie_word_embeddings else 2)
    if fsdp > 1:  # while it is gathered: the device's own part, and the largest matrix on its way
        weights += weights // fsdp + head

    rows = min(prompts, cost.prefill_rows(architecture, length))
    reading = rows * length * cost.layer_bytes(architecture) + _scores_bytes(architecture, rows, length, length)
    copied = max(prompts, layout.at_once if layout.at_once < queue else 0)
    slots = layout.at_once * width
    cache = cost.decoding_bytes(architecture, prompts * length + slots * cache_length, slots)
    return _with_gaps(weights + cache + max(reading, cost.decoding_bytes(architecture, copied * length, 0)))


def update_bytes(architecture: Architecture, gradients: int, tokens: int, longest: int) -> float:
    """The gradients, what the forward pass keeps, and the larger of the head's and one layer's backward passes."""
    config, parts = architecture.config, architecture.mesh.shape["tensor"]
    itemsize, keeps = jnp.dtype(architecture.dtype).itemsize, cost.keeps_products(architecture, tokens)
    per_layer = 4 * config.hidden_size // parts  # its input
    if keeps:  # but for attention's result and the MLP's, which the backward pass does not read
        unread = config.num_attention_heads * config.head_dim + config.hidden_size
        per_layer += cost.layer_bytes(architecture) - 4 * unread // parts
    kept = tokens * config.num_hidden_layers * per_layer

    is_gathered, vocabulary = architecture.mesh.shape["fsdp"] > 1, cost.vocabulary_part(architecture)
    in_head = (4 + itemsize) * vocabulary * min(cost.head_chunk(architecture, vocabulary), tokens)
    in_head += 3 * 4 * tokens * config.hidden_size
    if architecture.lora is None or is_gathered:
        in_head += _head_size(architecture) * itemsize
    if architecture.lora is None and not is_gathered:
        in_head += _head_size(architecture) * 4  # a micro-batch's gradient, until it is added to the sum
    if architecture.lora is None and is_gathered:
        # The head's whole gradient until it is split, and the others again in the layout in which they are summed.
        kept += _head_size(architecture) * 4 + gradients

    in_layer = tokens * cost.layer_bytes(architecture) * (_BESIDE_KEPT if keeps else _WHEN_RECOMPUTED)
    in_layer += _scores_bytes(architecture, 1, tokens, longest)
    in_layer += _layer_size(architecture) * (itemsize if architecture.lora else itemsize + 4)
    if config.experts is not None:  # each tile has a copy of its expert
        in_layer += 2 * _layer_size(architecture) * (itemsize if architecture.lora else itemsize + 4)
    return _with_gaps(gradients + kept + max(in_head, in_layer))


def _scores_bytes(architecture: Architecture, rows: int, length: int, longest: int) -> int:
    """cuDNN holds no scores, but a mask."""
    heads = architecture.config.num_attention_heads // architecture.mesh.shape["tensor"]
    use_cudnn = architecture.kernel == "cudnn"
    pairs = rows * gathered.tiling(rows, length, longest, heads, use_cudnn).pairs
    return pairs * (2 if use_cudnn else heads * _SCORE_BYTES)


def _layer_size(architecture: Architecture) -> int:
    layers = jax.tree.leaves(architecture.abstract_params()["layers"])
    return (
        sum(leaf.size for leaf in layers) // architecture.config.num_hidden_layers // architecture.mesh.shape["tensor"]
    )


def _head_size(architecture: Architecture) -> int:
    return cost.vocabulary_part(architecture) * architecture.config.hidden_size


def _with_gaps(size: float) -> float:
    return _GAPS * size + _SCRATCH_BYTES
