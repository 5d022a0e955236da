"""Which of a run's checkpoints a name such as `RUN@200` or `RUN@best` means, and which one is the best."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jaxpo.errors import did_you_mean, require
from jaxpo.runs import bucket, checkpoint, folder
from jaxpo.runs.logs import read_lines


class Kept(NamedTuple):
    """`step` is None if the name gave none. It may then be no run at all."""

    path: Path
    step: int | None = None

    @property
    def name(self) -> str:
        """From any folder."""
        return str(self.path.resolve()) if self.step is None else f"{self.path.resolve()}@{self.step}"

    def saved_step(self) -> int:
        """By default the newest."""
        require(saved := checkpoint.saved_steps(self.path), f"The run {bucket.shown(self.path)} has no checkpoint yet.")
        return saved[-1] if self.step is None else self.step


def locate(name: str | os.PathLike[str]) -> Kept:
    text = os.fspath(name)
    match = re.fullmatch(r"(.+)@(\d+|best)", text)
    if match is None or Path(text).expanduser().exists() or not folder.is_run(path := folder.locate(match[1])):
        return Kept(folder.locate(text))
    saved = checkpoint.saved_steps(path)
    kept = f"It has kept steps {', '.join(map(str, saved))}." if saved else "It has no checkpoint yet."
    if match[2] == "best":
        step = best_step(path, folder.read_record(path)["arguments"].get("best_by"))
        require(step is not None, f"The run {match[1]} has no best step, which takes --best-by. {kept}")
    else:
        step = int(match[2])
        require(step in saved, f"The run {match[1]} has no checkpoint of step {step}. {kept}")
    return Kept(path, step)


def merit(goal: str, metrics: Mapping[str, float | None]) -> float | None:
    """The validation metric that `--best-by` names, with the sign that makes more of it better."""
    direction, _, name = goal.rpartition(":")
    value = metrics.get(f"eval/{name}")
    if value is None or value != value:
        return None
    is_lower_better = direction == "min" if direction else re.search(r"loss|(^|[/_])kl$", name)
    return -value if is_lower_better else value


def require_logged(goal: str, metrics: Mapping[str, float]) -> None:
    name, logged = goal.rpartition(":")[2], [key.removeprefix("eval/") for key in metrics if key.startswith("eval/")]
    hint = did_you_mean(name.removeprefix("eval/"), logged) or f" It has {', '.join(logged) or 'none'}."
    require(name in logged, f"--best-by {goal}: validation has no such metric.{hint}")


def merits_of_saved(run: Path, goal: str) -> dict[int, float]:
    saved, lines = set(checkpoint.saved_steps(run)), read_lines(run / folder.METRICS)
    return {line["step"]: own for line in lines if line["step"] in saved and (own := merit(goal, line)) is not None}


def best_step(run: Path, goal: str | None) -> int | None:
    """The earliest, of several that are equal."""
    merits = {} if goal is None else merits_of_saved(run, goal)
    return max(merits, key=merits.__getitem__, default=None)
