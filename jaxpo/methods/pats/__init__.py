"""Policy-Aware Training Scaffolding (arXiv 2607.21419): hints that are withdrawn as the policy learns."""

from jaxpo.methods.pats.reading import pats_sft
from jaxpo.methods.pats.slot import pats

__all__ = ["pats", "pats_sft"]
