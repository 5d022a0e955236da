"""The options of a method that trains a diffusion policy. Each attribute is a flag, described by its help."""

import dataclasses
from typing import ClassVar, Literal

from jaxpo.context.settings import require_few_enough
from jaxpo.control.rollouts import FIRST_SEED
from jaxpo.errors import require, require_at_least
from jaxpo.models.diffusion import NOISE_LEVELS
from jaxpo.training.optimizer import Optimizer
from jaxpo.usercode import NameOrFunction


@dataclasses.dataclass(frozen=True, kw_only=True)
class ControlInputs:
    """A policy, its demonstrations and its environment.

    Attributes:
        model: A new policy that is tiny, small or large, or an earlier run's folder.
        data: An HDF5 file in Robomimic's layout, as FILE or FILE@MASK; one of its own, as in
            benchmark:robomimic:task=can; or the expert of reach, track or metaworld:TASK.
        demonstrations: How many to use. By default all of a file's, 10 of an expert's, or the earlier run's.
        env: reach, track, metaworld:TASK, a Gymnasium id, or file.py:function that makes one. By default --data's.
        observation_keys: The parts of a file's observations to use, in order, which may include images. By default
            the benchmark's, or else all but images.
        horizon: The most actions in an episode. By default the benchmark's, or else the environment's: 200 in
            Meta-World, 400 in robosuite.
        history: Observations that a new policy sees; by default 2.
        chunk: Actions that a new policy predicts at once; by default 16.
        execute: How many of them are taken before it predicts again; by default 8, or the earlier run's.
        denoising_steps: Of the 100 levels of noise, how many the sampler passes through; by default 20, or the run's.
        parallel_envs: Episodes that are played at once.
        seed: Sets the weights, the batches, the sampling and the training episodes.
        dtype: The type of the inner matrix products.
        mesh: Devices along each axis, as in data=2,fsdp=2,tensor=2. By default all of them, along data.
    """

    # What a sweep's warm start takes from its arm, and the part of that which gives the model its shape.
    shaping: ClassVar = ("model", "history", "chunk")
    inherited: ClassVar = (
        *(*shaping, "dtype", "mesh", "execute", "denoising_steps"),
        *("data", "demonstrations", "observation_keys", "horizon"),
    )

    model: str = "small"
    data: str
    demonstrations: int | None = None
    env: NameOrFunction | None = None
    observation_keys: tuple[str, ...] = ()
    horizon: int | None = None
    history: int | None = None
    chunk: int | None = None
    execute: int | None = None
    denoising_steps: int | None = None
    parallel_envs: int = 16
    seed: int = 0
    dtype: Literal["float32", "bfloat16"] = "float32"
    mesh: str | None = None

    def __post_init__(self) -> None:
        require_at_least(1, demonstrations=self.demonstrations, horizon=self.horizon, history=self.history)
        require_at_least(1, chunk=self.chunk, execute=self.execute, parallel_envs=self.parallel_envs)
        steps = self.denoising_steps
        require(
            steps is None or 2 <= steps <= NOISE_LEVELS,
            f"--denoising-steps must be from 2 to {NOISE_LEVELS}, not {steps}.",
        )
        require(0 <= self.seed < 2**32, f"--seed must be between 0 and {2**32 - 1}, not {self.seed}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ControlTraining:
    """How much a step does.

    Attributes:
        steps: Stop after this many steps, and raise it to go on. By default, those of all the stages.
        updates_per_step: Optimizer updates in a step that trains.
        episodes_per_step: Episodes in a step that plays.
        batch_size: Chunks in an update, over all devices.
        micro_batch_size: A device trains on this many at once.
        ema: The most that the average of the weights, which is what acts, keeps of itself at an update.
        eval_episodes: Validation episodes, played at the start and after each stage that changes the policy.
        test_episodes: Test episodes, played only before the first step and after the last.
    """

    steps: int | None = None
    updates_per_step: int = 100
    episodes_per_step: int = 32
    batch_size: int = 128
    micro_batch_size: int | None = None
    ema: float = 0.999
    eval_episodes: int = 100
    test_episodes: int = 200
    optimizer: Optimizer = Optimizer(lr=1e-3, schedule="cosine")

    def __post_init__(self) -> None:
        require_at_least(0, steps=self.steps)
        require_at_least(1, updates_per_step=self.updates_per_step, episodes_per_step=self.episodes_per_step)
        require_at_least(1, batch_size=self.batch_size, micro_batch_size=self.micro_batch_size)
        require_few_enough(self.batch_size, f"--batch-size {self.batch_size}")
        require(0 <= self.ema < 1, f"--ema must be in [0, 1), not {self.ema}.")
        for count in (self.eval_episodes, self.test_episodes):
            require(0 <= count <= FIRST_SEED["eval"], f"Held-out episodes must number 0 to a million, not {count}.")
        require(self.optimizer.head_lr is None, "--head-lr is for a method with a value or reward head.")
        require(self.optimizer.decay_steps is None, "--decay-steps does not apply: each stage has its own schedule.")
