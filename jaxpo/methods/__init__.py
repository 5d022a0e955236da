"""Recipes, and the slots that they are made of. A recipe's signature is its command line."""

from jaxpo.methods.dapo import dapo, dynamic_sampling, overlong_shaping
from jaxpo.methods.distill import distill
from jaxpo.methods.grape import grape, rubric
from jaxpo.methods.grpo import drgrpo, grpo, gspo, rloo
from jaxpo.methods.harness import Engineering, harness
from jaxpo.methods.kto import kto
from jaxpo.methods.online import online
from jaxpo.methods.pats import pats, pats_sft
from jaxpo.methods.pipo import pipo
from jaxpo.methods.ppo import ppo
from jaxpo.methods.preference import dpo, reward_model
from jaxpo.methods.rail import Branching, rail
from jaxpo.methods.reguide import Guidance, Rounds, reguide
from jaxpo.methods.rft import rft
from jaxpo.methods.robustness import Hardening, Probing, Searching, robustness
from jaxpo.methods.rrpo import Projection, Strata, rrpo
from jaxpo.methods.sft import sft
from jaxpo.methods.slots import as_slot, rewards, rollouts
from jaxpo.methods.tapr import per_turn, tapr
from jaxpo.methods.update import Update, minimize, policy_gradient, with_old_logp
from jaxpo.usercode import Function

__all__ = [
    "Branching",
    "Engineering",
    "Guidance",
    "Hardening",
    "Probing",
    "Projection",
    "Rounds",
    "Searching",
    "Strata",
    "Update",
    "as_slot",
    "dapo",
    "distill",
    "dpo",
    "drgrpo",
    "dynamic_sampling",
    "grape",
    "grpo",
    "gspo",
    "harness",
    "kto",
    "minimize",
    "online",
    "overlong_shaping",
    "pats",
    "pats_sft",
    "per_turn",
    "pipo",
    "policy_gradient",
    "ppo",
    "rail",
    "reguide",
    "reward_model",
    "rewards",
    "rft",
    "rloo",
    "robustness",
    "rollouts",
    "rrpo",
    "rubric",
    "sft",
    "tapr",
    "with_old_logp",
]

# By their names on the command line.
RECIPES: dict[str, Function] = {
    "sft": sft,
    "dpo": dpo,
    "kto": kto,
    "reward": reward_model,
    "rft": rft,
    "distill": distill,
    "ppo": ppo,
    "grpo": grpo,
    "rloo": rloo,
    "drgrpo": drgrpo,
    "gspo": gspo,
    "dapo": dapo,
    "pipo": pipo,
    "rrpo": rrpo,
    "grape": grape,
    "tapr": tapr,
    "rail": rail,
    "pats": pats,
    "pats_sft": pats_sft,
    "harness": harness,
    "robustness": robustness,
    "reguide": reguide,
}
