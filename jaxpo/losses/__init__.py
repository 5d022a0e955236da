"""Losses as plain functions of arrays.

Positional parameters name the arrays that a loss needs, and keyword-only ones are its hyperparameters. Each returns
one unreduced value per token or pair, so it works in any loop, under `jit`, `grad` and `vmap`.
"""

from jaxpo.losses.divergence import kl_k3
from jaxpo.losses.policy import grpo
from jaxpo.losses.preference import dpo
from jaxpo.losses.supervised import sft

__all__ = ["dpo", "grpo", "kl_k3", "sft"]
