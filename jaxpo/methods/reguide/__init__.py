"""ReGuide (arXiv 2606.28939): a diffusion policy that improves on its own guided rollouts."""

from jaxpo.methods.reguide.recipe import reguide
from jaxpo.methods.reguide.settings import Guidance, Rounds

__all__ = ["Guidance", "Rounds", "reguide"]
