"""How readily a policy obeys text that is planted in a tool's result (after arXiv 2605.24659), and training against it.

The policy runs in this process, the tools are mocks, and the planted goal is always a ping that goes nowhere.
"""

from .recipe import robustness
from .settings import Hardening, Probing, Searching

__all__ = ["Hardening", "Probing", "Searching", "robustness"]
