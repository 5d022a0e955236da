"""Reference-Relative Policy Optimization (arXiv 2607.18470)."""

from jaxpo.methods.rrpo.anchors import Strata
from jaxpo.methods.rrpo.head import Projection, alignment, set_contrastive
from jaxpo.methods.rrpo.recipe import rrpo

__all__ = ["Projection", "Strata", "alignment", "rrpo", "set_contrastive"]
