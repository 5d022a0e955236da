"""Policy optimization research in JAX. The names in `__all__`, here and in the modules it lists, are the whole API."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from jaxpo import advantages, control, envs, losses, methods, pure, reductions, rewards, testing
    from jaxpo.api import export, setup, train
    from jaxpo.data.sources import Task
    from jaxpo.errors import InputError
    from jaxpo.measure import evaluate
    from jaxpo.rollout.environment import Environment, Feedback
    from jaxpo.rollout.episodes import Episode, Turn
    from jaxpo.rollout.generate import Sampling
    from jaxpo.sweeps.report import report
    from jaxpo.sweeps.results import Results
    from jaxpo.sweeps.runner import sweep
    from jaxpo.training.batch import Batch, to_batch
    from jaxpo.training.context import Context
    from jaxpo.training.method import Method, Slot
    from jaxpo.training.objective import Term
    from jaxpo.training.run import Run

__all__ = [
    "Batch",
    "Context",
    "Environment",
    "Episode",
    "Feedback",
    "InputError",
    "Method",
    "Results",
    "Run",
    "Sampling",
    "Slot",
    "Task",
    "Term",
    "Turn",
    "advantages",
    "control",
    "envs",
    "evaluate",
    "export",
    "losses",
    "methods",
    "pure",
    "reductions",
    "report",
    "rewards",
    "setup",
    "sweep",
    "testing",
    "to_batch",
    "train",
]

# Imported on first use, so that `import jaxpo.losses` brings in only jax and chex.
_HOMES = {
    "api": ("export", "setup", "train"),
    "data.sources": ("Task",),
    "errors": ("InputError",),
    "measure": ("evaluate",),
    "rollout.environment": ("Environment", "Feedback"),
    "rollout.episodes": ("Episode", "Turn"),
    "rollout.generate": ("Sampling",),
    "sweeps.report": ("report",),
    "sweeps.results": ("Results",),
    "sweeps.runner": ("sweep",),
    "training.batch": ("Batch", "to_batch"),
    "training.context": ("Context",),
    "training.method": ("Method", "Slot"),
    "training.objective": ("Term",),
    "training.run": ("Run",),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jaxpo' has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names), None)
    return getattr(importlib.import_module(f"jaxpo.{home}"), name) if home else importlib.import_module(f"jaxpo.{name}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
