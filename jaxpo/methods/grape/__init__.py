"""GRAPE (arXiv 2509.04501): a reward from a rubric, whose items are weighted by their judge's confidence."""

from jaxpo.methods.grape.recipe import grape
from jaxpo.methods.grape.slot import rubric

__all__ = ["grape", "rubric"]
