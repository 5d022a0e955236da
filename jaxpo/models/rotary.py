"""Rotary position embeddings, and the ways of slowing them for long contexts."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Each pair of a head's dimensions turns at its own frequency.

    Attributes:
        theta: The base of the frequencies.
        factor: They are divided by this, or each by its own.
        spared: Llama 3 divides only those below the first number of turns per token, and blends up to the second.
        ramp: YaRN leaves the pairs up to the first index as they are, and blends up to the second.
        magnitude: Of the sines and cosines.
        share: How much of a head turns. The rest stays as it is.
    """

    theta: float = 10_000.0
    factor: float | tuple[float, ...] = 1.0
    spared: tuple[float, float] | None = None
    ramp: tuple[float, float] | None = None
    magnitude: float = 1.0
    share: float = 1.0

    def table(self, positions: Int[Array, "B S"], head_dim: int) -> Float[Array, "2 B S turning/2"]:
        turning = int(head_dim * self.share)
        frequencies = 1.0 / self.theta ** (jnp.arange(0, turning, 2, dtype=jnp.float32) / turning)
        slowed = frequencies / jnp.asarray(self.factor)
        if self.spared is not None:
            slow, fast = self.spared
            share = jnp.clip((frequencies / (2 * math.pi) - slow) / (fast - slow), 0, 1)
            slowed = share * frequencies + (1 - share) * slowed
        if self.ramp is not None:
            first, last = self.ramp
            share = jnp.clip((jnp.arange(len(frequencies)) - first) / ((last - first) or 1e-3), 0, 1)
            slowed = (1 - share) * frequencies + share * slowed
        angles = positions[..., None] * slowed
        return self.magnitude * jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def rotate(x: Float[Array, "B S heads H"], table: Float[Array, "2 B S turning/2"]) -> Float[Array, "B S heads H"]:
    """In transformers' ordering, which pairs each half of what turns with the other."""
    (cos, sin), half = table[:, :, :, None], table.shape[-1]
    first, second, *still = jnp.split(x, [half] if 2 * half == x.shape[-1] else [half, 2 * half], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *still], axis=-1)
