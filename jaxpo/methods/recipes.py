"""The built-in recipes, by their names on the command line."""

from jaxpo import methods
from jaxpo.usercode import Function

RECIPES: dict[str, Function] = {
    "sft": methods.sft,
    "dpo": methods.dpo,
    "kto": methods.kto,
    "reward": methods.reward_model,
    "rft": methods.rft,
    "distill": methods.distill,
    "ppo": methods.ppo,
    "grpo": methods.grpo,
    "rloo": methods.rloo,
    "drgrpo": methods.drgrpo,
    "gspo": methods.gspo,
    "dapo": methods.dapo,
    "pipo": methods.pipo,
    "rrpo": methods.rrpo,
    "grape": methods.grape,
    "tapr": methods.tapr,
    "rail": methods.rail,
    "pats": methods.pats,
    "pats_sft": methods.pats_sft,
    "harness": methods.harness,
    "robustness": methods.robustness,
    "reguide": methods.reguide,
}
