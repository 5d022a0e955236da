"""Recipes, and the slots that they are made of. A recipe's signature is its command line."""

from jaxpo.methods.grpo import grpo
from jaxpo.methods.online import online
from jaxpo.methods.sft import sft
from jaxpo.methods.slots import as_slot, rewards, rollouts
from jaxpo.methods.update import minimize, policy_gradient, with_old_logp

__all__ = ["as_slot", "grpo", "minimize", "online", "policy_gradient", "rewards", "rollouts", "sft", "with_old_logp"]
