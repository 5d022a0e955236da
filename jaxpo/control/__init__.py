"""Diffusion policies that act in a simulator. Its simulators' packages are imported only when one is used."""

from jaxpo.control.guidance import phase_guidance, soft_distance
from jaxpo.control.stored import load_policy
from jaxpo.losses.diffusion import denoising_loss

__all__ = ["denoising_loss", "load_policy", "phase_guidance", "soft_distance"]
