"""The latent dynamics model: where the policy's own encoding of the state will be after an executed chunk."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxpo import hosts
from jaxpo.control import learning
from jaxpo.control.context import ControlContext
from jaxpo.control.stored import Policy
from jaxpo.control.trajectories import Trajectories
from jaxpo.models import diffusion
from jaxpo.models.diffusion import LATENT_SIZE
from jaxpo.models.residual import Network, Params, Residual
from jaxpo.training.codec import stored_by_name
from jaxpo.training.method import Metrics
from jaxpo.training.step import Learner, init_learner, packed, unpacked

if TYPE_CHECKING:
    from jaxtyping import Array, Float

_ENCODED_AT_ONCE = 1024


@stored_by_name
class Dynamics(NamedTuple):
    """It works on `(encoding - centre) / unit`, where the unit is the root mean square move in an executed chunk."""

    learner: Learner
    centre: Float[np.ndarray, " Z"]
    unit: Float[np.ndarray, ""]


@dataclasses.dataclass(frozen=True)
class DynamicsNetwork(Network):
    execute: int
    action_size: int
    width: int
    dtype: str
    mesh: Mesh

    @staticmethod
    def beside(policy: Policy) -> DynamicsNetwork:
        shape, network = policy.network.shape, policy.network
        return DynamicsNetwork(policy.execute, shape.action_size, shape.width, network.dtype, network.mesh)

    def build(self, rngs: nnx.Rngs) -> Residual:
        return Residual(LATENT_SIZE + self.execute * self.action_size, LATENT_SIZE, self.width, 1, self.dtype, rngs)

    def predict(
        self, params: Params, latent: Float[Array, "N Z"], chunks: Float[Array, "N H A"]
    ) -> Float[Array, "N Z"]:
        # A whole move has length 1 and an input number about that size, so both sides are rescaled.
        size = np.float32(np.sqrt(LATENT_SIZE))
        inputs = jnp.concatenate([latent * size / 2, chunks[:, : self.execute].reshape(len(latent), -1)], axis=1)
        return latent + self.bind(params)(inputs) / size

    def __call__(self, params: Params, batch: dict[str, Array], _: None) -> tuple[Array, dict[str, Array]]:
        """The loss: the squared error, which is 1 for a model that predicts no move."""
        error = self.predict(params, batch["latent"], batch["chunk"]) - batch["later"]
        return batch["weight"] @ (error**2).sum(axis=1), {}


def encoded(episodes: Trajectories, policy: Policy) -> Float[np.ndarray, "S Z"]:
    count = len(episodes.observations)
    states = np.arange(-(-count // _ENCODED_AT_ONCE) * _ENCODED_AT_ONCE) % count
    parts = episodes.histories(states, policy.history).reshape(
        -1, _ENCODED_AT_ONCE, policy.history, episodes.observations.shape[1]
    )
    found = [hosts.fetch(diffusion.encode(policy.network, policy.params, *policy.placed(part))) for part in parts]
    return np.concatenate(found)[:count]


def learn(
    dynamics: Dynamics | None, episodes: Trajectories, policy: Policy, ctx: ControlContext
) -> tuple[Dynamics, Metrics]:
    """A step of training, from a new model if there is none."""
    network, training, latents = DynamicsNetwork.beside(policy), ctx.resources.training, encoded(episodes, policy)
    # Where an episode ends within a chunk, the state is taken to stay as it ended.
    starts = np.flatnonzero(episodes.left)
    ends = starts + np.minimum(episodes.left[starts], policy.execute)
    if dynamics is None:
        unit = np.sqrt(((latents[ends] - latents[starts]) ** 2).sum(axis=1).mean()) or np.float32(1)
        learner = init_learner(network.random_params(ctx.key), training.optimizer)
        dynamics = Dynamics(packed(learner), latents.mean(axis=0), np.asarray(unit))
    latents = (latents - dynamics.centre) / dynamics.unit
    chosen = ctx.rng().integers(len(starts), size=training.updates_per_step * training.batch_size)
    chunks = policy.interface.actions.into(episodes.chunks(starts[chosen], policy.execute))
    examples = {"latent": latents[starts[chosen]], "chunk": chunks, "later": latents[ends[chosen]]}
    learner, metrics = learning.update(unpacked(dynamics.learner, training.optimizer), network, examples, ctx)
    return dynamics._replace(learner=packed(learner)), {
        f"dynamics/{name}": metrics[name] for name in ("loss", "grad_norm")
    }
