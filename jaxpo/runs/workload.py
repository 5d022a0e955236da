"""What the run loop needs of a model and its data, whatever kind of model it is."""

import abc
import dataclasses
import hashlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpo.runs.journal import Journal
from jaxpo.runs.record import Facts

# Independent streams of randomness under one seed.
SLOTS, SAMPLING, EVALUATION, WEIGHTS = 1, 2, 3, 4
TRAINED = "trained_"  # before `eval` or `test`, if all of its rows are trained on


class Workload(abc.ABC):
    """A run's model and data. `milestones` are steps after which to evaluate, besides those that the user asks for."""

    milestones: frozenset[int] = frozenset()

    def __init__(self, seed: int, steps: int, dtype: str) -> None:
        self.seed, self.steps, self.dtype = seed, steps, dtype

    @property
    @abc.abstractmethod
    def mesh(self) -> Mesh: ...

    @abc.abstractmethod
    def held_out(self) -> Mapping[str, Sequence[Any]]:
        """The tasks of `eval` and of `test`, if there are any."""

    @abc.abstractmethod
    def check_can_evaluate(self) -> None:
        """Refuse `--eval-every` and `--best-by` if nothing is held out for it."""

    @abc.abstractmethod
    def fingerprints(self) -> dict[str, str]:
        """Of the `model` and of the `train`, `eval` and `test` data. It loads no weights."""

    @abc.abstractmethod
    def facts(self) -> Facts:
        """For the run's record."""

    @abc.abstractmethod
    def description(self) -> Callable[[Path], None]:
        """What writes a new run's `model/`. Every host calls this, and the first calls the result."""

    @property
    def device_count(self) -> int:
        return self.mesh.size

    def defaults(self) -> dict[str, Any]:
        """What the options that follow from the machine or the model came to."""
        return {"dtype": self.dtype, "mesh": ",".join(f"{axis}={size}" for axis, size in self.mesh.shape.items())}

    def check_options_used(self, journal: Journal) -> None:  # noqa: B027
        """After the method's `init`."""

    def throughput(self, episodes: Sequence[Any], seconds: float, flops: float) -> dict[str, float]:
        return {}

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        return list(map(str, ids))

    def is_last(self, step: int, sampled_tokens: int) -> bool:
        """Whether the run ends after this step."""
        return step >= self.steps

    def how_to_continue(self, sampled_tokens: int) -> str:
        return "Raise --steps to continue it."

    def key(self, *path: int) -> jax.Array:
        key = jax.random.key(np.uint32(self.seed))
        for part in path:
            key = jax.random.fold_in(key, part)
        return key


@dataclasses.dataclass(frozen=True)
class StepContext:
    """The part of a method's context that is the same for every kind of model.

    Attributes:
        step: The step being taken; the first is 1, and `init` sees 0.
        evaluating: Whether the tasks are held-out ones.
        resuming: Whether a checkpoint will replace the state that `init` returns, so that long work there is wasted.
    """

    setup: Workload
    step: int = 0
    evaluating: bool = False
    resuming: bool = False
    quiet: bool = False
    slot: int = 0
    journal: Journal = dataclasses.field(default_factory=Journal)

    def at(self, step: int, *, evaluating: bool = False) -> Self:
        """The context for a step, with nothing of this one's but its journal."""
        return type(self)(self.setup, step, evaluating=evaluating, quiet=self.quiet, journal=self.journal)

    def replace(self, **changes: Any) -> Self:
        """The same step with, for example, a newer `learner`."""
        return dataclasses.replace(self, **changes)

    @property
    def tasks(self) -> Sequence[Any]:
        """What this step is to work on."""
        raise NotImplementedError

    @property
    def key(self) -> jax.Array:
        """A random key for this slot and step."""
        return self.setup.key(EVALUATION if self.evaluating else SLOTS, self.step, self.slot)

    def rng(self) -> np.random.Generator:
        """That key as a NumPy generator. Every call starts the same stream again."""
        return np.random.default_rng(jax.random.key_data(self.key).tolist())

    def depends_on(self, label: str, content: str) -> None:
        """In `init`: refuse to resume this run if the content is no longer the same."""
        self.journal.dependencies[label] = hashlib.sha256(content.encode(errors="replace")).hexdigest()[:16]

    def record_set_up(self, metrics: Mapping[str, float]) -> None:
        """In `init`, after long work: log these at step 0, and save a checkpoint there."""
        self.journal.set_up_metrics = (self.journal.set_up_metrics or {}) | dict(metrics)

    def headline(self, *names: str) -> None:
        """In `init`: show these metrics in the progress line, and first in the report, as the reward is."""
        self.journal.headlines += [name for name in names if name not in self.journal.headlines]

    def say(self, text: str) -> None:
        """A line of progress."""
        if not self.quiet:
            print(text, file=sys.stderr)

    def log(self, table: str, **cells: str | float) -> None:
        """In a step or an evaluation: add a row to the table of this name in the report, and to `events.jsonl`."""
        plain = {name: cell if isinstance(cell, str | int) else float(cell) for name, cell in cells.items()}
        self.journal.events.append({"table": table, **plain})

    def plot(self, title: str, x_label: str, x: Iterable[float], lines: Mapping[str, Iterable[float]]) -> None:
        """In an evaluation: draw these lines in the report. A NaN leaves a gap."""
        drawn = {name: [float(y) if np.isfinite(y) else None for y in line] for name, line in lines.items()}
        self.journal.events.append({"plot": title, "x_label": x_label, "x": list(map(float, x)), "lines": drawn})
