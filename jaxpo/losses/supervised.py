"""Losses on demonstrations."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxtyping import Array, Float


def sft(logp: Float[Array, "N T"]) -> Float[Array, "N T"]:
    """The negative log-likelihood of each token."""
    return -logp
