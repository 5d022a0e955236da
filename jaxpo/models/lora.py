"""Low-rank adapters (arXiv 2106.09685): a matrix W acts as `W + scale * B A`, and only A and B train."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo.models.config import DecoderConfig
from jaxpo.models.pieces import Pieces, stream_of
from jaxpo.models.quantized import as_quantized

# The matrices that can take an adapter.
TARGETS = ("query", "key", "value", "output", "gate", "up", "down", "delta_input", "delta_gate", "delta_output")


@dataclasses.dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...] = TARGETS[:7]
    base_bits: int | None = None  # to which the frozen matrices are quantized

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def factor_names(target: str) -> tuple[str, str]:
    """The names, among the layers' weights, of A `[L rank in]` and B `[L out rank]`."""
    return f"{target}_lora_a", f"{target}_lora_b"


def is_factor(name: str) -> bool:
    return name.endswith(("_lora_a", "_lora_b")) and not name.startswith("own.")


def new_factors(lora: Lora, layers: Mapping[str, Any], key: jax.Array) -> dict[str, jax.Array]:
    """Factors for matrices of these shapes. A is drawn as PEFT draws it, and B is 0, so the model starts unchanged."""
    factors = {}
    for target in lora.targets:
        (a, b), (depth, outputs, inputs) = factor_names(target), layers[target].shape
        own_key, bound = jax.random.fold_in(key, TARGETS.index(target)), inputs**-0.5
        factors[a] = jax.random.uniform(own_key, (depth, lora.rank, inputs), jnp.float32, -bound, bound)
        factors[b] = jnp.zeros((depth, outputs, lora.rank), jnp.float32)
    return factors


def merge(lora: Lora, base: Mapping[str, Any], factors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The layers' weights with each adapter added into its matrix, a layer at a time as they are read."""

    def adapted(target: str) -> Iterator[np.ndarray]:
        for matrix, a, b in zip(
            stream_of(base[target], True), *(factors[name] for name in factor_names(target)), strict=True
        ):
            yield np.asarray(matrix, np.float32) + np.float32(lora.scale) * (b @ a)

    return {**base, **{target: Pieces(adapted(target)) for target in lora.targets}}


def as_trained_on(lora: Lora, config: DecoderConfig, base: Mapping[str, Any]) -> dict[str, Any]:
    """The layers' weights with the rounding that the adapter has learnt beside, if they were quantized."""

    def rounded(name: str) -> Iterator[np.ndarray]:
        for matrix in stream_of(base[name], True):
            yield np.asarray(as_quantized(matrix, lora.base_bits))

    return {**base, **{name: Pieces(rounded(name)) for name in config.matrices if lora.base_bits}}
