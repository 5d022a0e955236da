"""A copy of a run's metrics in Weights & Biases. The run folder stays the record."""

import contextlib
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxpo.errors import InputError, first_line, missing_extra
from jaxpo.runs.folder import WANDB
from jaxpo.runs.record import Record
from jaxpo.runs.settings import Output

Mirror = Callable[[Mapping[str, Any]], None]  # takes a line of metrics


def require_wandb() -> Any:
    try:
        import wandb
    except ImportError as error:
        raise missing_extra("--wandb", "wandb") from error
    return wandb


@contextlib.contextmanager
def connected(run: Path, record: Record, output: Output) -> Iterator[Mirror | None]:
    if output.wandb is None:
        yield None
        return
    wandb, (entity, _, project), kept_id = require_wandb(), output.wandb.rpartition("/"), run / WANDB / "id"
    if not kept_id.exists():  # so that a resumed run is the same run there
        kept_id.parent.mkdir(exist_ok=True)
        kept_id.write_text(uuid.uuid4().hex)
    try:
        remote = wandb.init(
            entity=entity or None,
            project=project,
            group=output.wandb_group,
            name=run.resolve().name,
            id=kept_id.read_text(),
            resume="allow",
            reinit="create_new",
            dir=run.resolve(),
            config=record["arguments"],
            allow_val_change=True,
            settings=wandb.Settings(silent=output.quiet, console="off"),
        )
    except wandb.Error as error:
        raise InputError(f"--wandb {output.wandb}: {first_line(error)} WANDB_MODE=offline needs no account.") from error
    with remote:
        # W&B's own step cannot go back, as a run does when it resumes.
        remote.define_metric("*", step_metric="step")
        yield lambda line: remote.log({name: value for name, value in line.items() if value is not None})
