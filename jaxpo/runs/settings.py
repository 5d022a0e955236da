"""The options of a run's folder. Each attribute is a flag, and its description is that flag's help."""

import dataclasses
import inspect
import re

from jaxpo.errors import InputError, require, require_at_least
from jaxpo.usercode import Function


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output:
    """What a run writes, and when.

    Attributes:
        out: The run's folder. The same command again resumes it.
        save_every: Steps between checkpoints. The last step is always saved.
        keep_checkpoints: How many of the newest checkpoints to keep.
        eval_every: Steps between evaluations, besides those before the first step and after the last.
        best_by: Also keep the checkpoint that is best on validation, by a metric such as reward or loss. Lower is
            better for a loss; min:NAME or max:NAME says so for any other. Load it as RUN@best.
        callback: A function of the step and its metrics, called after each. True saves and stops the run.
        accept_changed_code: Resume although your code, or a file that it reads, has changed. The report says so.
        quiet: Print no progress.
        profile: Write a trace of the second step that this command takes, or of its only one, to the run's profile/.
        wandb: Also log the metrics to this Weights & Biases project, as PROJECT or ENTITY/PROJECT.
        wandb_group: The group to put the run in there.
    """

    out: str
    save_every: int = 50
    keep_checkpoints: int = 2
    eval_every: int | None = None
    best_by: str | None = None
    callback: Function | None = None
    accept_changed_code: bool = False
    quiet: bool = False
    profile: bool = False
    wandb: str | None = None
    wandb_group: str | None = None

    def __post_init__(self) -> None:
        require_at_least(1, save_every=self.save_every, keep_checkpoints=self.keep_checkpoints)
        require_at_least(1, eval_every=self.eval_every)
        is_goal = self.best_by is None or re.fullmatch("((min|max):)?[^:]+", self.best_by)
        require(is_goal, f"--best-by must be a metric's name, or min:NAME or max:NAME, not {self.best_by!r}.")
        require(self.best_by is None or self.eval_every, "--best-by needs --eval-every, to have steps to choose from.")
        if self.callback is not None:
            try:
                inspect.signature(self.callback).bind(1, {})
            except TypeError:
                raise InputError("--callback must take two arguments: the step, and a dict of its metrics.") from None
        require(self.wandb or self.wandb_group is None, "--wandb-group needs a --wandb project.")
        is_project = self.wandb is None or re.fullmatch(r"([^/]+/)?[^/\\#?%:]+", self.wandb)
        require(is_project, f"--wandb must be PROJECT or ENTITY/PROJECT, without \\ # ? % or :, not {self.wandb!r}.")
