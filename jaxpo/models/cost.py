"""What a model's passes take, in arithmetic and in memory, and so how much a device is given at once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from jaxpo.devices.mesh import is_on_cpu
from jaxpo.models import recording
from jaxpo.models.config import DecoderConfig

if TYPE_CHECKING:
    from jaxtyping import Int

    from jaxpo.models.architecture import Architecture

# Of a device's memory, for what a micro-batch keeps for its backward pass, and at other times for the sampler's cache.
_WORKING_SHARE = 1 / 4
_LEAST_TOKENS, _MOST_TOKENS = 1024, 8192
# A chunk's logits take this share of a device's memory, but there are enough to be worth reading the weights for.
_CHUNK_SHARE = 1 / 64
_LEAST_CHUNK, _MOST_CHUNK = 128, 2048
_LEAST_WIDTH = 256  # a narrower model computes a product about as fast as it copies it
_FEWEST_SHRUNK, _SHORTEST_SHRUNK = 16, 128
_SCORE_BYTES = 8  # a score and its weight
_MASK_BYTES = 8  # splash holds its mask as int32, and also transposed


def forward_flops(config: DecoderConfig, groups: Iterable[tuple[int, list[int]]]) -> float:
    """Of the matrix products for prompts of these lengths, each computed once, and completions of these."""
    sliding, outside, within, tokens, targets = len(config.sliding_layers), 0, 0, 0, 0
    for prompt, lengths in groups:
        tokens, targets = tokens + prompt + sum(lengths), targets + sum(lengths)
        within += _pairs(prompt, lengths, 0)
        outside += _pairs(prompt, lengths, config.window) if sliding and config.window else 0
    return _flops(config, tokens, targets, within, outside)


def packed_flops(config: DecoderConfig, positions: Int[np.ndarray, " tokens"], targets: int) -> float:
    """The same for tokens that stand at these positions of their sequences."""
    seen = positions.astype(np.int64) + 1
    outside = np.maximum(seen - config.window, 0).sum() if config.window else 0
    return _flops(config, len(seen), targets, int(seen.sum()), int(outside))


def _pairs(prompt: int, lengths: list[int], nearest: int) -> int:
    """How many pairs of a query and a key that it may see are at least this far apart."""
    shared, *whole = (max(prompt + length - nearest, 0) for length in (0, *lengths))
    return (sum(own * (own + 1) for own in whole) - (len(whole) - 1) * shared * (shared + 1)) // 2


def _flops(config: DecoderConfig, tokens: int, targets: int, pairs: int, outside_window: int) -> float:
    in_layers = 0
    for name, shape in config.matrices.items():
        used = config.experts.active if config.experts and name.startswith("expert_") else 1
        in_layers += len(config.depths_of(name)) * used * shape[-2] * shape[-1]
    seen = len(config.depths_of("query")) * pairs - len(config.sliding_layers) * outside_window
    in_attention = 2 * config.num_attention_heads * config.head_dim * seen
    return 2.0 * (tokens * in_layers + targets * config.vocab_size * config.hidden_size + in_attention)


def working_bytes(architecture: Architecture) -> int:
    return int(architecture.memory * _WORKING_SHARE)


def keeps_products(architecture: Architecture, tokens: int) -> bool:
    """Whether a device has room for every layer's products, so that the backward pass need not repeat them."""
    return tokens * _product_bytes(architecture) <= working_bytes(architecture)


def keeps_logits(architecture: Architecture, tokens: int, vocabulary: int) -> bool:
    """Only on a CPU: an accelerator computes them again about as fast as it stores and reads them."""
    return is_on_cpu(architecture.mesh) and 4 * tokens * vocabulary <= working_bytes(architecture) // 2


def is_worth_recording(architecture: Architecture, tokens: int) -> bool:
    """Whether the sampler should keep its products of this many tokens for the update.

    On an accelerator the forward pass that this saves is a small part of a step, and would slow the larger part.
    """
    config = architecture.config
    needed = 4 * tokens * config.num_hidden_layers * sum(recording.widths(config).values())
    return config.is_plain and _is_busy_multiplying(architecture) and needed <= working_bytes(architecture)


def is_worth_shrinking(architecture: Architecture, sequences: int, new_tokens: int) -> bool:
    """Whether leaving finished sequences out of the sampler's products repays the longer compilation."""
    return _is_busy_multiplying(architecture) and sequences >= _FEWEST_SHRUNK and new_tokens >= _SHORTEST_SHRUNK


def _is_busy_multiplying(architecture: Architecture) -> bool:
    """Whether it runs on one CPU, whose time then follows the arithmetic."""
    mesh, is_wide = architecture.mesh, architecture.config.hidden_size >= _LEAST_WIDTH
    return is_wide and mesh.size == 1 and is_on_cpu(mesh)


def micro_batch_tokens(architecture: Architecture) -> int:
    """For each device: as many as keep their products, unless those are too few to keep it busy."""
    fitting = working_bytes(architecture) // _product_bytes(architecture) // 512 * 512
    if fitting >= _LEAST_TOKENS:
        return min(fitting, _MOST_TOKENS)
    fitting = working_bytes(architecture) // _recomputing_bytes(architecture) // 512 * 512
    return min(max(fitting, _LEAST_TOKENS), _MOST_TOKENS)


def prefill_rows(architecture: Architecture, length: int) -> int:
    """How many prompts a device reads at once: one layer's products take half the working memory."""
    return max(working_bytes(architecture) // 2 // (length * layer_bytes(architecture)), 1)


def extension_tokens(architecture: Architecture, held: int) -> int:
    """How many new tokens a device reads at once in each row: their scores against all the `held` ones are in memory.

    It is a power of two.
    """
    heads = architecture.config.num_attention_heads // architecture.mesh.shape["tensor"]
    return 1 << max(working_bytes(architecture) // 2 // (_SCORE_BYTES * heads * held), 1).bit_length() - 1


def head_chunk(architecture: Architecture, vocabulary: int) -> int:
    """For how many positions a device holds logits over this much of the vocabulary: a power of two."""
    fitting = int(architecture.memory * _CHUNK_SHARE / 4 / vocabulary)
    return 1 << min(max(fitting, _LEAST_CHUNK), _MOST_CHUNK).bit_length() - 1


def activation_bytes(architecture: Architecture, tokens: int) -> int:
    """On one device, at the turn from the forward pass to the backward one."""
    kept = _product_bytes(architecture) * keeps_products(architecture, tokens)
    mask = _MASK_BYTES * tokens**2 if architecture.kernel == "splash" else 0
    return tokens * (kept + _recomputing_bytes(architecture)) + mask


def decoding_bytes(architecture: Architecture, tokens: int, sequences: int) -> int:
    """On one device, for the keys and values of this many tokens, and the logits of this many sequences."""
    config, itemsize = architecture.config, jnp.dtype(architecture.dtype).itemsize
    cached = 2 * len(config.depths_of("key")) * config.num_key_value_heads * config.head_dim * itemsize
    each = 8 * vocabulary_part(architecture)
    if (rule := config.delta_rule) is not None:  # its memory, and at most as much again for its prompt
        in_a_layer = rule.value_heads * rule.key_dim * rule.value_dim + (rule.taps - 1) * rule.channels
        each += 2 * 4 * len(config.depths_of("delta_input")) * in_a_layer
    return tokens * cached // architecture.mesh.shape["tensor"] + sequences * each


def vocabulary_part(architecture: Architecture) -> int:
    """How much of it a device has: all, if `tensor` does not divide it."""
    part, rest = divmod(architecture.config.vocab_size, architecture.mesh.shape["tensor"])
    return architecture.config.vocab_size if rest else part


def layer_bytes(architecture: Architecture) -> int:
    """Of one layer's products for one token, on a device."""
    config, parts = architecture.config, architecture.mesh.shape["tensor"]
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    mlp, whole = 2 * config.intermediate_size, config.hidden_size * (1 + config.result_norms)
    if config.experts is not None:  # whose tiles are up to half empty
        mlp, whole = 2 * config.experts.active * mlp, whole + 2 * config.experts.active * config.hidden_size
    if config.delta_rule is not None:
        whole += config.delta_rule.taps * config.delta_rule.channels
    return 4 * ((heads + mlp + config.hidden_size) // parts + whole)


def _product_bytes(architecture: Architecture) -> int:
    return architecture.config.num_hidden_layers * layer_bytes(architecture)


def _recomputing_bytes(architecture: Architecture) -> int:
    """Every layer's input, and one layer's products with their gradients and what is made of them."""
    config = architecture.config
    inputs = 4 * config.num_hidden_layers * config.hidden_size // architecture.mesh.shape["tensor"]
    return inputs + 3 * layer_bytes(architecture)
