"""Losses as plain functions of arrays.

Positional parameters name the arrays that a loss needs, and keyword-only ones are its hyperparameters. Each returns
one unreduced value per token, sequence or pair, so it works in any loop, under `jit`, `grad` and `vmap`.
"""

from jaxpo.losses.divergence import distill, entropy_bonus, kl_k1, kl_k2, kl_k3, kl_unbiased
from jaxpo.losses.policy import cispo, dual_clip, grpo, gspo, pipo_replay, reinforce
from jaxpo.losses.preference import (
    bradley_terry,
    dpo,
    dpo_normalized,
    dpo_smoothed,
    hinge,
    ipo,
    ipo_normalized,
    kto,
    orpo,
    simpo,
)
from jaxpo.losses.supervised import clipped_value, sft

# Each of these is offered as `--loss NAME`.
__all__ = [
    "bradley_terry",
    "cispo",
    "clipped_value",
    "distill",
    "dpo",
    "dpo_normalized",
    "dpo_smoothed",
    "dual_clip",
    "entropy_bonus",
    "grpo",
    "gspo",
    "hinge",
    "ipo",
    "ipo_normalized",
    "kl_k1",
    "kl_k2",
    "kl_k3",
    "kl_unbiased",
    "kto",
    "orpo",
    "pipo_replay",
    "reinforce",
    "sft",
    "simpo",
]
