"""The loss of a diffusion policy. Axes: N chunks of H actions, each of A numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import chex

if TYPE_CHECKING:
    from jaxtyping import Array, Float


def denoising_loss(predicted_noise: Float[Array, "N H A"], noise: Float[Array, "N H A"]) -> Float[Array, "N H A"]:
    """DDPM's loss (arXiv 2006.11239): the squared error of the predicted noise."""
    chex.assert_equal_shape([predicted_noise, noise])
    return (predicted_noise - noise) ** 2
