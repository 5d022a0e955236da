"""The optimizer's settings. They reach the step as arrays, so changing them compiles nothing."""

import dataclasses
import functools
from typing import Literal

import numpy as np
import optax

from jaxpo.errors import flag, require, require_at_least
from jaxpo.training.transformations import takes_learning_rate
from jaxpo.usercode import Function, at_step, name_of

_LEAST_HEAD_LR = 1e-4
_OF_ADAM, _OF_SCHEDULE = ("adam_b1", "adam_b2", "adam_eps"), ("warmup_steps", "schedule")


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """How gradients become updates.

    Attributes:
        optimizer: AdamW, plain SGD, Muon, or file.py:name for an optax transformation or a function that returns one.
            A function that has the parameter learning_rate is given --lr, after its schedule.
        lr: The peak learning rate, or file.py:function for the rate at each step.
        head_lr: That of a value or reward head, which starts from 0. By default --lr, but at least 1e-4.
        warmup_steps: Steps over which the learning rate rises to its peak.
        schedule: How it falls afterwards, towards 0.
        decay_steps: The step at which it has fallen; by default the last one.
        max_grad_norm: Longer gradients are scaled to this norm; 0 turns clipping off.
        weight_decay: Decoupled weight decay, on everything but biases and the norms' scales.
        adam_b1: The decay of Adam's mean.
        adam_b2: The decay of Adam's mean square.
        adam_eps: Added to Adam's denominator.
    """

    optimizer: Literal["adamw", "sgd", "muon"] | Function = "adamw"
    lr: float | Function = 1e-5
    head_lr: float | None = None
    warmup_steps: int = 0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    decay_steps: int | None = None
    max_grad_norm: float = 1.0
    weight_decay: float = 0.0
    adam_b1: float = 0.9
    adam_b2: float = 0.999
    adam_eps: float = 1e-8

    def __post_init__(self) -> None:
        require_at_least(
            0, lr=None if callable(self.lr) else self.lr, head_lr=self.head_lr, warmup_steps=self.warmup_steps
        )
        require_at_least(0, max_grad_norm=self.max_grad_norm, weight_decay=self.weight_decay)
        require_at_least(self.warmup_steps + 1, decay_steps=self.decay_steps)
        require(self.decay_steps is None or self.schedule != "constant", "--decay-steps needs a --schedule that falls.")
        require(0 <= self.adam_b1 < 1 and 0 <= self.adam_b2 < 1, "--adam-b1 and --adam-b2 must be in [0, 1).")
        require(self.adam_eps > 0, "--adam-eps must be positive.")
        if self.optimizer == "sgd":
            self._refuse(_OF_ADAM, "does not apply to --optimizer sgd")
        if callable(self.optimizer):
            self._refuse((*_OF_ADAM, "weight_decay"), "does not reach your own --optimizer. Set it there")
        if not takes_learning_rate(self.optimizer):
            own_rate = "does not reach an --optimizer that has its own rate. Give a function of learning_rate instead"
            self._refuse(("lr", "head_lr", *_OF_SCHEDULE), own_rate)
        if callable(self.lr):
            self._refuse(_OF_SCHEDULE, f"does not apply, because --lr {name_of(self.lr)} gives every step's rate")
            self.learning_rate(1, 1)

    def learning_rate(self, step: int, steps: int) -> float:
        if not callable(self.lr):
            return self.lr * self._share_of_peak(step, steps)
        rate = at_step(self.lr, step, "--lr")
        require(rate >= 0, f"--lr {name_of(self.lr)} gives {rate} at step {step}. It must be at least 0.")
        return rate

    def metrics(self, step: int, steps: int) -> dict[str, float]:
        return {"lr": self.learning_rate(step, steps)} if takes_learning_rate(self.optimizer) else {}

    def hyperparameters(self, step: int, steps: int, trains_head: bool = True) -> dict[str, np.float32]:
        """The arguments of `transformation`, in float32 whatever the model's dtype."""
        values = {"b1": self.adam_b1, "b2": self.adam_b2, "eps": self.adam_eps, "weight_decay": self.weight_decay}
        values |= {"lr": self.learning_rate(step, steps), "max_norm": self.max_grad_norm or np.inf}
        if self.head_lr is not None:
            head_lr = self.head_lr * self._share_of_peak(step, steps)
        elif callable(self.lr) or not takes_learning_rate(self.optimizer):
            head_lr = values["lr"]
        else:
            head_lr = max(self.lr, _LEAST_HEAD_LR) * self._share_of_peak(step, steps)
        values["head_lr"] = head_lr * trains_head  # momentum would move a head that no term asks for
        return {name: np.float32(value) for name, value in values.items()}

    def _refuse(self, names: tuple[str, ...], why: str) -> None:
        for name in names:
            require(getattr(self, name) == getattr(Optimizer, name), f"{flag(name)} {why}.")

    def _share_of_peak(self, step: int, steps: int) -> float:
        """At a step (the first is 1). Neither the first step nor the last is wasted at 0."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        if self.schedule == "constant":
            return 1.0
        span = max((self.decay_steps or steps) - self.warmup_steps, 1)
        return _decayed(self.schedule, step - self.warmup_steps - 1, span)


@functools.lru_cache(maxsize=4096)  # a step asks several times, and each answer takes a call to the device
def _decayed(schedule: str, steps: int, span: int) -> float:
    linear, cosine = optax.linear_schedule(1.0, 0.0, span), optax.cosine_decay_schedule(1.0, span)
    return float(np.asarray((linear if schedule == "linear" else cosine)(steps)))
