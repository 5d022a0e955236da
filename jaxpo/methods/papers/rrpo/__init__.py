"""Reference-Relative Policy Optimization (arXiv 2607.18470)."""

from .anchors import Strata
from .head import Projection, alignment, set_contrastive
from .recipe import rrpo

__all__ = ["Projection", "Strata", "alignment", "rrpo", "set_contrastive"]
