"""Losses as plain functions of arrays.

Positional parameters name the arrays that a loss needs, and keyword-only ones are its hyperparameters. Each returns
one unreduced value per token, sequence or pair, so it works in any loop, under `jit`, `grad` and `vmap`.
"""

from jaxpo.losses.divergence import distill, entropy_bonus, forward_kl, kl_k1, kl_k2, kl_k3, kl_unbiased
from jaxpo.losses.policy import (
    cispo,
    clip_cov,
    dppo_kl,
    dppo_tv,
    dual_clip,
    grpo,
    gspo,
    kl_cov,
    pipo_replay,
    reinforce,
    sapo,
)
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
    "clip_cov",
    "clipped_value",
    "distill",
    "dpo",
    "dpo_normalized",
    "dpo_smoothed",
    "dppo_kl",
    "dppo_tv",
    "dual_clip",
    "entropy_bonus",
    "forward_kl",
    "grpo",
    "gspo",
    "hinge",
    "ipo",
    "ipo_normalized",
    "kl_cov",
    "kl_k1",
    "kl_k2",
    "kl_k3",
    "kl_unbiased",
    "kto",
    "orpo",
    "pipo_replay",
    "reinforce",
    "sapo",
    "sft",
    "simpo",
]
