"""ReGuide's options, and the stages that follow from them."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal

from jaxpo.control.settings import ControlInputs, ControlTraining
from jaxpo.control.setup import Stage
from jaxpo.errors import flag, require, require_at_least
from jaxpo.losses.diffusion import denoising_loss
from jaxpo.models.diffusion import SIZES
from jaxpo.training.optimizer import Optimizer
from jaxpo.usercode import Function

_CLONING = {"clone", "ft", "fs"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rounds:
    """What follows cloning, and how long each stage takes.

    Attributes:
        rounds: In order, as in fs,ft. ft fine-tunes on the rollouts it keeps, and fs trains from scratch with them.
            guide, which comes last, only guides the evaluation. none stops after cloning.
        clone_steps: Steps of training from scratch: at first, and in fs.
        explore_steps: Steps of unguided episodes, which the dynamics model learns from.
        dynamics_steps: Steps of training the dynamics model.
        collect_steps: The most steps of episodes that a round plays to find successes.
        keep: Successes that a round keeps; by default one for each demonstration.
        ft_steps: Steps of fine-tuning.
        ft_share: The share of a fine-tuning batch that comes from the round's new rollouts.
        ft_lr: The peak learning rate of fine-tuning; by default --lr.
    """

    rounds: tuple[Literal["ft", "fs", "guide", "none"], ...] = ("ft",)
    clone_steps: int = 30
    explore_steps: int = 2
    dynamics_steps: int = 10
    collect_steps: int = 4
    keep: int | None = None
    ft_steps: int = 15
    ft_share: float = 0.75
    ft_lr: float | None = None

    def __post_init__(self) -> None:
        require_at_least(1, **{name: value for name, value in vars(self).items() if name.endswith(("_steps", "keep"))})
        require_at_least(0, ft_lr=self.ft_lr)
        require(0 < self.ft_share <= 1, f"--ft-share must be above 0 and at most 1, not {self.ft_share}.")
        require(self.rounds == ("none",) or "none" not in self.rounds, "--rounds none goes with no other round.")
        require("guide" not in self.rounds[:-1], "guide can only be the last of --rounds.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Guidance:
    """How rollouts are steered. A distance of 1 is how far the latent state usually moves in one executed chunk.

    Attributes:
        guidance: Toward the current phase, as in the paper; as in LPB, toward any good state; or not at all.
        gate: Which ends of the band apply: lower spares a chunk that is near, and upper one that is too far to trust.
        band_low: The band's lower end, as a percentile of the distances of the phase's own states.
        band_high: Its upper end.
        phases: How many phases to find.
        targets: Target states for each phase. LPB has one set, as large as all of them.
        strength: The size of a guidance step, eta. A negative one steers away, as a control.
        softness: The temperature of the minimum over targets, tau.
        near_percentile: A phase is near within this percentile of its own states' distances; by default 70. While the
            next phase is near, guidance is off, and only then can an episode enter that phase.
        margin: By how much the next phase must be nearer, for two chunks in a row, to become the current one.
        guided_steps: How many of the last denoising steps are guided; by default a fifth.
    """

    guidance: Literal["phase", "lpb", "none"] = "phase"
    gate: Literal["both", "lower", "upper", "none"] = "both"
    band_low: float = 40.0
    band_high: float = 90.0
    phases: int = 4
    targets: int = 50
    strength: float = 10.0
    softness: float = 0.1
    near_percentile: float | None = None
    margin: float = 0.0
    guided_steps: int | None = None

    def __post_init__(self) -> None:
        require_at_least(1, phases=self.phases, targets=self.targets, guided_steps=self.guided_steps)
        require_at_least(0, margin=self.margin)
        require(self.softness > 0, f"--softness must be positive, not {self.softness}.")
        require(0 <= self.band_low < self.band_high <= 100, "The band needs 0 <= --band-low < --band-high <= 100.")
        near = self.near_percentile
        require(near is None or 0 <= near <= 100, f"--near-percentile must be from 0 to 100, not {near}.")
        if self.guidance == "none":
            _refuse_changed(self, vars(self).keys() - {"guidance"}, "--guidance none")
        if self.guidance == "lpb":
            _refuse_changed(self, ["gate", "band_high", "near_percentile", "margin"], "--guidance lpb")
        if not self.has_lower_gate:
            _refuse_changed(self, ["band_low"], f"--gate {self.gate}")
        if not self.has_upper_gate:
            _refuse_changed(self, ["band_high"], f"--gate {self.gate}")

    @property
    def has_lower_gate(self) -> bool:
        return self.gate in ("both", "lower")

    @property
    def has_upper_gate(self) -> bool:
        return self.gate in ("both", "upper") and self.guidance != "lpb"


def plan(
    loss: Function, rounds: Rounds, guidance: Guidance, inputs: ControlInputs, training: ControlTraining
) -> list[Stage]:
    stages = [Stage("clone", rounds.clone_steps, improves=True)] if inputs.model in SIZES else []
    for number, kind in enumerate((kind for kind in rounds.rounds if kind != "none"), 1):
        require(kind != "guide" or guidance.guidance != "none", "--rounds guide needs a --guidance.")
        if guidance.guidance != "none":
            stages += [Stage("explore", rounds.explore_steps, number), Stage("dynamics", rounds.dynamics_steps, number)]
            stages += [Stage("guide" if kind == "guide" else "phases", 1, number, improves=kind == "guide")]
        if kind != "guide":
            steps = rounds.ft_steps if kind == "ft" else rounds.clone_steps
            stages += [Stage("collect", rounds.collect_steps, number), Stage(kind, steps, number, improves=True)]

    names, about = {stage.name for stage in stages}, f"these stages ({', '.join(s.name for s in stages) or 'none'})"
    users: list[tuple[Any, Iterable[str], set[str]]] = [
        (rounds, ["clone_steps"], {"clone", "fs"}),
        (rounds, ["explore_steps", "dynamics_steps"], {"explore"}),
        (rounds, ["collect_steps", "keep"], {"collect"}),
        (rounds, ["ft_steps", "ft_share", "ft_lr"], {"ft"}),
        (guidance, vars(guidance), {"explore", "collect"}),
        (training, ["episodes_per_step"], {"explore", "collect"}),
        (training, ["ema"], _CLONING),
        (training, ["updates_per_step", "batch_size", "micro_batch_size"], {*_CLONING, "dynamics"}),
        (training.optimizer, vars(training.optimizer), {*_CLONING, "dynamics"}),
    ]
    for settings, options, needed in users:
        _refuse_changed(settings, () if names & needed else options, about)
    require(loss is denoising_loss or names & _CLONING, f"--loss has no use with {about}.")
    warmup, most = training.optimizer.warmup_steps, rounds.collect_steps * training.episodes_per_step
    for stage in stages:
        if stage.name in (*_CLONING, "dynamics"):
            require(
                warmup < stage.steps, f"--warmup-steps {warmup} would fill the stage {stage.name}, of {stage.steps}."
            )
    require((rounds.keep or 0) <= most, f"--keep {rounds.keep} is above the {most} episodes of --collect-steps.")
    return stages


def _refuse_changed(settings: Any, names: Iterable[str], why: str) -> None:
    usual = ControlTraining.optimizer if isinstance(settings, Optimizer) else type(settings)
    for name in sorted(names):
        require(getattr(settings, name) == getattr(usual, name), f"{flag(name)} has no use with {why}.")
