"""The latent dynamics model: where the policy's own encoding of the state will be after an executed chunk."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxpo import Learner, Metrics
from jaxpo.control import learning
from jaxpo.control.context import ControlContext
from jaxpo.control.stored import Policy
from jaxpo.control.trajectories import Trajectories
from jaxpo.devices import hosts
from jaxpo.models import diffusion
from jaxpo.models.diffusion import Observations
from jaxpo.models.residual import Network, Params, Residual
from jaxpo.training.step import init_learner, unpacked

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

_STATES_AT_ONCE, _IMAGES_AT_ONCE = 1024, 32


class Dynamics(NamedTuple):
    """It works on `(encoding - centre) / unit`, where the unit is the demonstrations' median move in a chunk."""

    learner: Learner
    centre: Float[np.ndarray, " Z"]
    unit: Float[np.ndarray, ""]


@dataclasses.dataclass(frozen=True)
class DynamicsNetwork(Network):
    execute: int
    action_size: int
    latent_size: int
    width: int
    depth: int
    dtype: str
    mesh: Mesh

    @staticmethod
    def beside(policy: Policy) -> DynamicsNetwork:
        shape, network = policy.network.shape, policy.network
        sizes = shape.action_size, shape.latent_size, shape.width, 1 if shape.cameras is None else shape.depth
        return DynamicsNetwork(policy.execute, *sizes, network.dtype, network.mesh)

    def build(self, rngs: nnx.Rngs) -> Residual:
        inputs = self.latent_size + self.execute * self.action_size
        return Residual(inputs, self.latent_size, self.width, self.depth, self.dtype, rngs)

    def predict(
        self, params: Params, latent: Float[Array, "N Z"], chunks: Float[Array, "N H A"]
    ) -> Float[Array, "N Z"]:
        # A whole move has length 1 and an input number about that size, so both sides are rescaled.
        size = np.float32(np.sqrt(self.latent_size))
        inputs = jnp.concatenate([latent * size / 2, chunks[:, : self.execute].reshape(len(latent), -1)], axis=1)
        return latent + self.bind(params)(inputs) / size

    def __call__(self, params: Params, batch: dict[str, Array], _: None) -> tuple[Array, dict[str, Array]]:
        """The loss: the squared error while that is small. Failures have wild moves, which should not rule the fit."""
        error = self.predict(params, batch["latent"], batch["chunk"]) - batch["later"]
        return batch["weight"] @ (2 * jnp.sqrt(1 + (error**2).sum(axis=1)) - 2), {}


def without_images(episodes: Trajectories, policy: Policy) -> Trajectories:
    """Where there are images, each observation becomes its latent state, which is far smaller."""
    if not episodes.images:
        return episodes
    return dataclasses.replace(episodes, observations=_latents(episodes, policy), images=())


def encoded(episodes: Trajectories, policy: Policy) -> Float[np.ndarray, "S Z"]:
    if policy.network.shape.cameras is None:
        return _latents(episodes, policy)
    return without_images(episodes, policy).observations


def _latents(episodes: Trajectories, policy: Policy) -> Float[np.ndarray, "S Z"]:
    count, at_once = len(episodes.observations), _IMAGES_AT_ONCE if episodes.images else _STATES_AT_ONCE
    found = []
    for first in range(0, count, at_once):
        states = np.arange(first, first + at_once) % count
        images = episodes.image_histories(states, 1) if episodes.images else None
        placed = policy.placed(Observations(episodes.histories(states, policy.history), images))
        found.append(hosts.fetch(diffusion.latents(policy.network, policy.params, *placed)))
    return np.concatenate(found)[:count]


def _moves(episodes: Trajectories, policy: Policy) -> tuple[Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
    """The states before and after each chunk. Where an episode ends within one, the state stays as it ended."""
    starts = np.flatnonzero(episodes.left)
    return starts, starts + np.minimum(episodes.left[starts], policy.execute)


def learn(
    dynamics: Dynamics | None, episodes: Trajectories, policy: Policy, ctx: ControlContext
) -> tuple[Dynamics, Metrics]:
    """A step of training, from a new model if there is none."""
    network, training, latents = DynamicsNetwork.beside(policy), ctx.setup.training, encoded(episodes, policy)
    starts, ends = _moves(episodes, policy)
    if dynamics is None:
        shown = encoded(ctx.setup.demonstrations, policy)
        before, after = _moves(ctx.setup.demonstrations, policy)
        unit = np.median(np.linalg.norm(shown[after] - shown[before], axis=1)) or np.float32(1)
        learner = init_learner(network.random_params(ctx.key), training.optimizer)
        dynamics = Dynamics(learner.packed(), shown.mean(axis=0), np.asarray(unit))
    latents = (latents - dynamics.centre) / dynamics.unit
    chosen = ctx.rng().integers(len(starts), size=training.updates_per_step * training.batch_size)
    chunks = policy.interface.actions.into(episodes.chunks(starts[chosen], policy.execute))
    examples = {"latent": latents[starts[chosen]], "chunk": chunks, "later": latents[ends[chosen]]}
    learner, metrics = learning.update(unpacked(dynamics.learner, training.optimizer), network, examples, ctx)
    return dynamics._replace(learner=learner.packed()), {
        f"dynamics/{name}": metrics[name] for name in ("loss", "grad_norm")
    }
