"""GRAPE (arXiv 2509.04501): a reward from a rubric, whose items are weighted by their judge's confidence."""

from .recipe import grape
from .slot import rubric

__all__ = ["grape", "rubric"]
