"""A method that trains a diffusion policy."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar

from jaxpo.context.pretrained import Precedent
from jaxpo.control import evaluation
from jaxpo.control.context import ControlContext
from jaxpo.control.settings import ControlInputs, ControlTraining
from jaxpo.control.setup import ControlSetup, Stage
from jaxpo.control.stored import DIFFUSION_POLICY
from jaxpo.errors import require
from jaxpo.runs.journal import Event
from jaxpo.runs.procedure import Procedure, RunReader


def _draw(event: Event) -> tuple[str, str] | None:
    from jaxpo.control import paths  # matplotlib is slow to import

    return paths.draw(event) if "paths" in event else None


@dataclasses.dataclass(frozen=True)
class ControlMethod(Procedure):
    """Its tasks are seeds of the environment. `plan` gives its stages, and refuses options that they ignore."""

    model_kind = DIFFUSION_POLICY
    inputs_type = ControlInputs
    training_type = ControlTraining
    reader: ClassVar[RunReader] = RunReader(
        measure=evaluation.success_rate,
        fixed=evaluation.FIXED,
        options_of_run=evaluation.options_of_run,
        draw=_draw,
        how_to_open="Open it with jaxpo.control.load_policy.",
    )

    plan: Callable[[ControlInputs, ControlTraining], Sequence[Stage]]

    def with_steps(self, inputs: ControlInputs, training: ControlTraining) -> ControlTraining:
        stages = self.plan(inputs, training)
        total, listed = sum(stage.steps for stage in stages), ", ".join(f"{s.name} {s.steps}" for s in stages)
        about = f"--steps is {training.steps}, but the stages take {total} in all ({listed or 'there are none'})"
        require((training.steps or 0) <= total, f"{about}. Lengthen a stage or add to --rounds.")
        return dataclasses.replace(training, steps=total if training.steps is None else training.steps)

    def context(
        self, inputs: ControlInputs, training: ControlTraining, precedent: Precedent, quiet: bool
    ) -> ControlContext:
        setup = ControlSetup(inputs, training, self.plan(inputs, training))
        setup.demonstrations  # noqa: B018  # read now, so that a sweep's rehearsal finds a bad file
        return ControlContext(setup, quiet=quiet)
