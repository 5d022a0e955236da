"""Write what a method leaves beside its checkpoints."""

import shutil
from collections.abc import Callable
from pathlib import Path

from jaxpo.devices import hosts
from jaxpo.runs import folder
from jaxpo.runs.procedure import Outputs


def write_outputs(run: Path, outputs: Outputs) -> None:
    def write() -> None:
        if outputs.agent is None:
            _write_on_first_host(run, outputs, None)
            return
        with outputs.agent.exporting() as write_agent:
            _write_on_first_host(run, outputs, write_agent)

    hosts.on_each(write)


def _write_on_first_host(run: Path, outputs: Outputs, write_agent: Callable[[Path], None] | None) -> None:
    if not hosts.is_first():
        return
    for name, text in outputs.files.items():
        (run / folder.OUTPUTS).mkdir(exist_ok=True)
        folder.write_atomically(run / folder.OUTPUTS / name, text)
    if write_agent is not None:
        staged = run / f"{folder.AGENT}.partial"
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir()
        write_agent(staged)
        shutil.rmtree(run / folder.AGENT, ignore_errors=True)
        staged.replace(run / folder.AGENT)
