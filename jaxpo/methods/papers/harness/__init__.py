"""Harness-R1 (arXiv 2608.02276): an engineer model reads an agent's failures, and patches the harness around it."""

from .recipe import harness
from .settings import Engineering

__all__ = ["Engineering", "harness"]
