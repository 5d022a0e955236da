"""The options of a run's folder. Each attribute is a flag, and its description is that flag's help."""

import dataclasses
import re

from jaxpo.errors import require, require_at_least


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output:
    """What a run writes, and when.

    Attributes:
        out: The run's folder. The same command again resumes it.
        save_every: Steps between checkpoints. The last step is always saved.
        keep_checkpoints: How many of the newest checkpoints to keep.
        eval_every: Steps between evaluations, besides those before the first step and after the last.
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
    accept_changed_code: bool = False
    quiet: bool = False
    profile: bool = False
    wandb: str | None = None
    wandb_group: str | None = None

    def __post_init__(self) -> None:
        require_at_least(1, save_every=self.save_every, keep_checkpoints=self.keep_checkpoints)
        require_at_least(1, eval_every=self.eval_every)
        require(self.wandb or self.wandb_group is None, "--wandb-group needs a --wandb project.")
        is_project = self.wandb is None or re.fullmatch(r"([^/]+/)?[^/\\#?%:]+", self.wandb)
        require(is_project, f"--wandb must be PROJECT or ENTITY/PROJECT, without \\ # ? % or :, not {self.wandb!r}.")
