"""The optimizer's settings. They reach the step as arrays, so changing them compiles nothing."""

import dataclasses
import re
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxpo.errors import flag, require, require_at_least

_LEAST_HEAD_LR = 1e-4


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """How gradients become updates.

    Attributes:
        optimizer: AdamW, or plain SGD.
        lr: The peak learning rate.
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

    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: float = 1e-5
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
        require_at_least(0, lr=self.lr, head_lr=self.head_lr, warmup_steps=self.warmup_steps)
        require_at_least(0, max_grad_norm=self.max_grad_norm, weight_decay=self.weight_decay)
        require_at_least(self.warmup_steps + 1, decay_steps=self.decay_steps)
        require(self.decay_steps is None or self.schedule != "constant", "--decay-steps needs a --schedule that falls.")
        require(0 <= self.adam_b1 < 1 and 0 <= self.adam_b2 < 1, "--adam-b1 and --adam-b2 must be in [0, 1).")
        require(self.adam_eps > 0, "--adam-eps must be positive.")
        if self.optimizer == "sgd":
            for name in ("adam_b1", "adam_b2", "adam_eps"):
                require(
                    getattr(self, name) == getattr(Optimizer, name), f"{flag(name)} does not apply to --optimizer sgd."
                )

    def learning_rate(self, step: int, steps: int) -> float:
        return self.lr * self._share_of_peak(step, steps)

    def hyperparameters(self, step: int, steps: int, trains_head: bool = True) -> dict[str, np.float32]:
        """The arguments of `transformation`, in float32 whatever the model's dtype."""
        values = {"b1": self.adam_b1, "b2": self.adam_b2, "eps": self.adam_eps, "weight_decay": self.weight_decay}
        values |= {"lr": self.learning_rate(step, steps), "max_norm": self.max_grad_norm or np.inf}
        head_lr = max(self.lr, _LEAST_HEAD_LR) if self.head_lr is None else self.head_lr
        # Momentum would move a head that no term asks for.
        values["head_lr"] = head_lr * self._share_of_peak(step, steps) * trains_head
        return {name: np.float32(value) for name, value in values.items()}

    def _share_of_peak(self, step: int, steps: int) -> float:
        """At a step (the first is 1). Neither the first step nor the last is wasted at 0."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        if self.schedule == "constant":
            return 1.0
        span = max((self.decay_steps or steps) - self.warmup_steps, 1)
        linear, cosine = optax.linear_schedule(1.0, 0.0, span), optax.cosine_decay_schedule(1.0, span)
        return float(np.asarray((linear if self.schedule == "linear" else cosine)(step - self.warmup_steps - 1)))


def transformation(
    name: str, grad_norm: Any, *, lr: Any, head_lr: Any, max_norm: Any, weight_decay: Any, b1: Any, b2: Any, eps: Any
) -> optax.GradientTransformation:
    def decayed(params: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: not re.search("norm|bias", jax.tree_util.keystr(path)), params)

    def at_its_rate(path: tuple[Any, ...], update: jax.Array) -> jax.Array:
        return -(head_lr if "scalar_head" in jax.tree_util.keystr(path) else lr) * update

    # The names are the keys of the optimizer's state in a checkpoint.
    return optax.named_chain(
        # The step already has the norm, for its metrics.
        ("clip", optax.scale(jnp.where(grad_norm > max_norm, max_norm / grad_norm, 1))),
        ("adam", optax.scale_by_adam(b1, b2, eps) if name == "adamw" else optax.identity()),
        ("decay", optax.add_decayed_weights(weight_decay, decayed)),
        ("rate", optax.stateless(lambda updates, _: jax.tree.map_with_path(at_its_rate, updates))),
    )
