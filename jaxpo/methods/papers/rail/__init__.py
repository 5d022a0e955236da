"""Recoverability-aware intervention (arXiv 2608.05080): branch where that is expected to spread a group's rewards."""

from .slot import Branching, rail

__all__ = ["Branching", "rail"]
