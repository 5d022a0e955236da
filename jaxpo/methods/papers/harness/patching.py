"""`jaxpo eval --patch`: play under the patches in a file."""

import dataclasses
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from jaxpo import Context, InputError, Task, data
from jaxpo.errors import did_you_mean

from . import files, hooks
from .reruns import under

logger = logging.getLogger("jaxpo")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Patching:
    """The flag that this method adds to `jaxpo eval`.

    Attributes:
        patch: A patch file for the harness around --env, or none. A harness run gives its own.
    """

    patch: str | None = None

    @staticmethod
    def options_of_run(outputs: Path, arguments: Collection[str]) -> dict[str, str]:
        """For a run with an agent. If the run had this method's flags, a missing file is an error."""
        file = outputs / files.NAME
        return {"patch": str(file)} if file.exists() or "packet_size" in arguments else {}

    def apply(self, tasks: Sequence[Task], ctx: Context) -> tuple[Sequence[Task], Context]:
        """The tasks as they start under their patches, and a context with the hooks around its environment."""
        if self.patch is None or self.patch == "none":
            return tasks, ctx
        file = Path(self.patch).expanduser()
        patches, types = files.read(file), {data.task_type(task) for task in tasks}
        if ctx.environment is None:
            raise InputError("--patch changes the way that an agent meets an environment. Give an --env.")
        for kind in sorted({kind for kind in patches if kind is not None} - types):
            hint = did_you_mean(kind, types)
            logger.warning("%s has rules for [%s], but no row has that task_type.%s", file, kind, hint)
        ctx = ctx.with_environment(hooks.harnessed(ctx.environment))
        return under([patches[None] + patches.get(data.task_type(task), ()) for task in tasks], tasks, ctx)
