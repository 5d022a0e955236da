"""What a run of a diffusion policy works with. All of it is checked before any training starts."""

import dataclasses
import functools
import logging
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from jaxpo.control import rollouts, simulators
from jaxpo.control.robomimic import DemonstrationFile
from jaxpo.control.settings import ControlInputs, ControlTraining
from jaxpo.control.stored import DIFFUSION_POLICY, Interface, StoredPolicy, holds_policy
from jaxpo.control.trajectories import Trajectories, scales_for
from jaxpo.control.worlds import World
from jaxpo.devices import compiler
from jaxpo.devices.mesh import make_mesh, parse_mesh
from jaxpo.errors import did_you_mean, flag, require
from jaxpo.models.diffusion import SIZES, PolicyNetwork, PolicyShape
from jaxpo.models.vision import RESNETS, Cameras
from jaxpo.runs import folder
from jaxpo.runs.record import Facts
from jaxpo.runs.workload import EVALUATION, Workload

_USUAL = {"history": 2, "chunk": 16}
_EXPERT_DEMONSTRATIONS = 10

logger = logging.getLogger("jaxpo")


class Stage(NamedTuple):
    """Steps of one kind. The policy is evaluated after a stage that `improves` it."""

    name: str
    steps: int
    round: int = 0
    improves: bool = False


class ControlSetup(Workload):
    def __init__(self, inputs: ControlInputs, training: ControlTraining, stages: Sequence[Stage] = ()) -> None:
        compiler.enable_cache()
        super().__init__(inputs.seed, training.steps or 0, inputs.dtype)
        self.inputs, self.training = inputs, training
        self.schedule = [(stage, step) for stage in stages for step in range(1, stage.steps + 1)]
        ends = (n for n, (stage, step) in enumerate(self.schedule, 1) if stage.improves and step == stage.steps)
        self.milestones = frozenset(ends)
        self._mesh = make_mesh({"data": jax.device_count()} if inputs.mesh is None else parse_mesh(inputs.mesh))
        self.start = _earlier_policy(inputs.model)
        if self.start is not None and self.start.record["arguments"]["data"] == inputs.data:
            # More demonstrations than it had would pass for a gain of the method.
            count = inputs.demonstrations or self.start.record["rows"]["train"]
            horizon = inputs.horizon or self.start.record["horizon"]
            self.inputs = dataclasses.replace(inputs, demonstrations=count, horizon=horizon)
        self.world = self._world()
        self.interface = self._new_interface() if self.start is None else self._checked(self.start.interface)
        self.world.check()
        chunk = self.interface.shape.chunk
        usual = self.start.record["sampler"] if self.start else {"execute": min(8, chunk), "denoising_steps": 20}
        self.sampler: dict[str, int] = {name: getattr(inputs, name) or value for name, value in usual.items()}
        require(
            self.sampler["execute"] <= chunk, f"--execute {inputs.execute} is above the {chunk} actions of a chunk."
        )
        self.network = PolicyNetwork(self.interface.shape, self.dtype, self.mesh)

    def _world(self) -> World:
        inputs = self.inputs
        if simulators.has_expert(inputs.data):
            require(not inputs.observation_keys, f"--observation-keys is for a file, and --data is {inputs.data}.")
            return World(simulators.open_simulator(inputs.env or inputs.data), limit=inputs.horizon)
        file = DemonstrationFile.named(inputs.data)
        keys = file.keys
        if self.start is not None and (not keys or self.start.record["arguments"]["data"] == inputs.data):
            keys = self.start.interface.keys
        keys = inputs.observation_keys or keys
        simulator = file.simulator(keys) if inputs.env is None else simulators.open_simulator(inputs.env)
        world = World(simulator, keys, inputs.horizon or file.horizon)
        return world if keys else dataclasses.replace(world, keys=file.usual_keys(world))

    @functools.cached_property
    def demonstrations(self) -> Trajectories:
        inputs, world = self.inputs, self.world
        if not simulators.has_expert(inputs.data):
            return DemonstrationFile.named(inputs.data).read(world, inputs.demonstrations)
        own = World(simulators.open_simulator(inputs.data), limit=inputs.horizon)
        ours, theirs = ((one.parts, len(one.bounds[0])) for one in (own, world))
        about = f"The expert of {own.name} has observations and actions of sizes {ours}"
        require(ours == theirs, f"{about}, but {world.name} has {theirs}.")
        return _recorded(inputs.data, inputs.demonstrations or _EXPERT_DEMONSTRATIONS, own.horizon)

    def inherited(self) -> Trajectories | None:
        """The rollouts that the earlier run kept, if they are from this environment."""
        if self.start is None:
            return None
        record, name = self.start.record, self.inputs.model
        if self.start.step < sum(steps for _, steps in record["stages"]):
            logger.warning("The run %s stopped before its last stage ended, so its policy may be half trained.", name)
        kept = self.start.kept(self.mesh)
        if kept is not None and record["environment"] != self.world.name:
            logger.warning("The rollouts that %s kept are from %s, and are left out.", name, record["environment"])
            return None
        return kept

    def key(self, *path: int) -> jax.Array:
        """Steps count from 1 in every run, so one that goes on from another would otherwise replay its episodes."""
        is_shared = self.start is None or path[0] == EVALUATION
        return super().key(*path) if is_shared else super().key(*path, self._lineage)

    @functools.cached_property
    def _lineage(self) -> int:
        return zlib.crc32(self.fingerprints()["model"].encode())

    def _new_interface(self) -> Interface:
        sizes = self.demonstrations.observations.shape[1], self.demonstrations.actions.shape[1]
        lengths = {name: getattr(self.inputs, name) or usual for name, usual in _USUAL.items()}
        width, depth = SIZES[self.inputs.model]
        cameras = None
        if images := list(self.world.cameras.values()):
            cameras = Cameras(len(images), images[0][0], images[0][1], *RESNETS[self.inputs.model])
        shape = PolicyShape(*sizes, **lengths, width=width, depth=depth, cameras=cameras)
        return Interface(shape, *scales_for(self.demonstrations, *self.world.bounds), self.world.keys)

    def _checked(self, stored: Interface) -> Interface:
        about, shape = f"The policy of {self.inputs.model}", stored.shape
        for name in _USUAL:
            given, own = getattr(self.inputs, name), getattr(shape, name)
            require(given in (None, own), f"{about} has {flag(name)} {own}, not {given}.")
        has_same_keys = not (stored.keys and self.world.keys) or stored.keys == self.world.keys
        require(has_same_keys, f"{about} has --observation-keys {','.join(stored.keys)}.")
        numbers, images = self.world.example
        ours, theirs = (shape.observation_size, shape.action_size), (len(numbers), len(self.world.bounds[0]))
        require(
            ours == theirs, f"{about} has observations and actions of sizes {ours}, but {self.world.name} has {theirs}."
        )
        wanted = None if shape.cameras is None else (shape.cameras.count, shape.cameras.height, shape.cameras.width)
        found = None if images is None else images.shape[:3]
        require(
            wanted == found, f"{about} has the cameras, height and width {wanted}, but {self.world.name} has {found}."
        )
        return stored

    @property
    def mesh(self) -> Mesh:
        return self._mesh

    def how_to_continue(self, sampled_tokens: int) -> str:
        if self.steps < len(self.schedule):
            return super().how_to_continue(sampled_tokens)
        return "Give it as --model for more rounds."

    def held_out(self) -> dict[str, range]:
        counts = {"eval": self.training.eval_episodes, "test": self.training.test_episodes}
        return {role: range(first := rollouts.FIRST_SEED[role], first + n) for role, n in counts.items() if n}

    def check_can_evaluate(self) -> None:
        require(self.training.eval_episodes, "--eval-every needs --eval-episodes.")

    def fingerprints(self) -> dict[str, str]:
        held_out = {r: f"{self.world.name}*{len(seeds)}*{self.world.horizon}" for r, seeds in self.held_out().items()}
        return {
            "train": self.demonstrations.digest,
            **held_out,
            "model": self.start.fingerprint if self.start else self.inputs.model,
        }

    def facts(self) -> Facts:
        return {
            "model_kind": DIFFUSION_POLICY,
            "environment": self.world.name,
            "horizon": self.world.horizon,
            "sampler": self.sampler,
            "stages": [(stage.name, stage.steps) for stage, step in self.schedule if step == 1],
            "row_name": "demonstrations",
            "rows": {"train": len(self.demonstrations)} | {role: len(own) for role, own in self.held_out().items()},
            "dropped_rows": {},
            "trained_on": {},
            "dependencies": {},
            "parameters": sum(leaf.size for leaf in jax.tree.leaves(self.network.abstract_params())),
        }

    def description(self) -> Callable[[Path], None]:
        return self.interface.write


def _earlier_policy(model: str) -> StoredPolicy | None:
    if model in SIZES:
        return None
    choices = f"Give {', '.join(SIZES)}, or the run folder of a diffusion policy.{did_you_mean(model, SIZES)}"
    require(holds_policy(folder.locate(model)), f"--model {model} is no diffusion policy. {choices}")
    return StoredPolicy.open(model)


@functools.lru_cache(maxsize=4)
def _recorded(name: str, count: int, horizon: int) -> Trajectories:
    return rollouts.record(World(simulators.open_simulator(name), limit=horizon), count)
