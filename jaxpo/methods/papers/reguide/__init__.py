"""ReGuide (arXiv 2606.28939): a diffusion policy that improves on its own guided rollouts."""

from .recipe import reguide
from .settings import Guidance, Rounds

__all__ = ["Guidance", "Rounds", "reguide"]
