"""A policy in a run folder: `model/policy.json`, and the slots `average` and `kept` of its checkpoint."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpo.control.trajectories import Scale, Trajectories
from jaxpo.devices import hosts
from jaxpo.devices.mesh import make_mesh, put_on_mesh
from jaxpo.errors import require
from jaxpo.models.diffusion import Observations, PolicyNetwork, PolicyShape, sample_chunks
from jaxpo.models.hub import read_json
from jaxpo.models.residual import Params
from jaxpo.models.vision import Cameras
from jaxpo.runs import checkpoint, folder
from jaxpo.runs.record import Record, run_identity

if TYPE_CHECKING:
    from jaxtyping import Float, Int, UInt8

FORMAT_VERSION = 2  # which added cameras
DIFFUSION_POLICY = "diffusion policy"
POLICY = "policy.json"
AVERAGE, KEPT = "average", "kept"
_FURTHEST = 3.0


@dataclasses.dataclass(frozen=True)
class Interface:
    """All about a policy but its weights."""

    shape: PolicyShape
    observations: Scale
    actions: Scale
    keys: tuple[str, ...]

    def seen(self, observations: Float[np.ndarray, "*N O"]) -> Float[np.ndarray, "*N O"]:
        """Clipped, because a thing that falls over can leave the demonstrations' range by a hundred times its width."""
        return np.clip(self.observations.into(observations), -_FURTHEST, _FURTHEST)

    def write(self, model: Path) -> None:
        scales = {name: [part.tolist() for part in getattr(self, name)] for name in ("observations", "actions")}
        stored = {"format_version": FORMAT_VERSION, "shape": dataclasses.asdict(self.shape), "keys": self.keys}
        (model / POLICY).write_text(json.dumps(stored | scales))


@dataclasses.dataclass(frozen=True)
class StoredPolicy:
    """At a run's newest checkpoint."""

    run: Path
    step: int
    interface: Interface

    @staticmethod
    def open(name: str | os.PathLike[str]) -> StoredPolicy:
        run = folder.locate(name)
        require(holds_policy(run), f"{name} is not the run folder of a diffusion policy.")
        require(saved := checkpoint.saved_steps(run), f"The run {name} has no checkpoint yet.")
        stored = read_json(run / folder.MODEL / POLICY)
        version = stored["format_version"]
        require(
            version <= FORMAT_VERSION, f"The policy of {name} has format version {version}. Upgrade jaxpo to read it."
        )
        scales = (Scale(*np.array(stored[part], np.float32)) for part in ("observations", "actions"))
        cameras = stored["shape"].pop("cameras", None)
        shape = PolicyShape(**stored["shape"], cameras=None if cameras is None else Cameras(**cameras))
        return StoredPolicy(run, saved[-1], Interface(shape, next(scales), next(scales), tuple(stored["keys"])))

    @functools.cached_property
    def record(self) -> Record:
        return folder.read_record(self.run)

    @property
    def fingerprint(self) -> str:
        return f"{run_identity(self.record)}@{self.step}"

    def weights(self, network: PolicyNetwork) -> Params:
        found = checkpoint.restore_slots(self.run, self.step, network.mesh, AVERAGE)
        return jax.tree.map(lambda array, like: jax.device_put(array, like.sharding), found, network.abstract_params())

    def kept(self, mesh: Mesh) -> Trajectories | None:
        """The rollouts that the run kept to train on."""
        return checkpoint.restore_slots(self.run, self.step, mesh, KEPT)


@dataclasses.dataclass(frozen=True)
class Policy:
    """Weights that act, in the environment's units."""

    network: PolicyNetwork
    interface: Interface
    params: Params
    execute: int
    denoising_steps: int

    @property
    def history(self) -> int:
        return self.interface.shape.history

    @property
    def observation_keys(self) -> tuple[str, ...]:
        return self.interface.keys

    def __call__(
        self, observations: Float[Any, "N W O"], key: jax.Array, images: UInt8[Any, "N W C Y X 3"] | None = None
    ) -> Float[np.ndarray, "N T A"]:
        """The next actions in N environments, from the latest `history` observations of each, oldest first."""
        observations, shape = np.asarray(observations, np.float32), self.interface.shape
        wanted = self.history, shape.observation_size
        about = f"The observations must have the shape (N, {wanted[0]}, {wanted[1]})"
        require(observations.shape[1:] == wanted, f"{about}, not {observations.shape}.")
        if (cameras := shape.cameras) is None:
            require(images is None, "This policy has no cameras, so it takes no images.")
        else:
            size = len(observations), self.history, cameras.count, cameras.height, cameras.width, 3
            images = np.asarray(images)
            require(images.shape == size and images.dtype == np.uint8, f"Give images as uint8 of the shape {size}.")
        ids = np.arange(2 * len(observations), dtype=np.uint32).reshape(-1, 2)
        return self.act(Observations(observations, images), key, ids)

    def act(
        self, observations: Observations, key: jax.Array, ids: Int[np.ndarray, "N 2"]
    ) -> Float[np.ndarray, "N T A"]:
        seen, placed_ids = self.placed(observations, ids)
        return self.executed(sample_chunks(self.network, self.denoising_steps, self.params, seen, key, placed_ids))

    def placed(self, observations: Observations, *others: np.ndarray) -> tuple[Any, ...]:
        """As the network takes them: scaled, cropped at the centre, and on the mesh."""
        (numbers, images), cameras = observations, self.interface.shape.cameras
        if cameras is not None and images is not None:
            images = cameras.cropped(images)
        return put_on_mesh((Observations(self.interface.seen(numbers), images), *others), self.network.mesh, "batch")

    def executed(self, chunks: Float[jax.Array, "N H A"]) -> Float[np.ndarray, "N T A"]:
        return self.interface.actions.out_of(np.clip(hosts.fetch(chunks)[:, : self.execute], -1, 1))


def holds_policy(path: Path) -> bool:
    return folder.is_run(path) and (path / folder.MODEL / POLICY).exists()


def load_policy(run: str | os.PathLike[str]) -> Policy:
    """A run's newest policy, without guidance: `policy(observations [N, history, O], key)` gives actions.

    A policy with cameras also takes `images [N, history, cameras, height, width, 3]`.
    """
    stored = StoredPolicy.open(run)
    network = PolicyNetwork(stored.interface.shape, stored.record["arguments"]["dtype"], make_mesh({}))
    return Policy(network, stored.interface, stored.weights(network), **stored.record["sampler"])
