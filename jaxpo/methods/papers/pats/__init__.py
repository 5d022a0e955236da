"""Policy-Aware Training Scaffolding (arXiv 2607.21419): hints that are withdrawn as the policy learns."""

from .reading import pats_sft
from .slot import pats

__all__ = ["pats", "pats_sft"]
