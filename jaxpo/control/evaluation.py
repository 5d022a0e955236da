"""`jaxpo eval` for the run of a diffusion policy."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from jaxpo.control import simulators
from jaxpo.control.context import ControlContext, summarise
from jaxpo.control.settings import ControlInputs, ControlTraining
from jaxpo.control.setup import ControlSetup
from jaxpo.data import benchmarks
from jaxpo.errors import require_at_least
from jaxpo.runs import trust
from jaxpo.runs.record import Record

FIXED: tuple[str, ...] = ("model", "demonstrations", "history", "chunk", "observation_keys")


def success_rate(
    inputs: ControlInputs, episodes: int = ControlTraining.eval_episodes, split: Literal["eval", "test"] = "eval"
) -> dict[str, float]:
    """How often the run's policy succeeds without guidance. All else defaults to the run's.

    Args:
        episodes: How many episodes.
        split: Whether they are the validation ones or the test ones.
    """
    require_at_least(1, episodes=episodes)
    setup = ControlSetup(inputs, ControlTraining(eval_episodes=episodes, test_episodes=episodes))
    assert setup.start is not None
    ctx = ControlContext(setup, evaluating=True)
    played = ctx.play(ctx.unguided(setup.start.weights(setup.network)), setup.held_out()[split])
    return {"episodes": episodes} | summarise(played.trajectories)


def options_of_run(run: Path, record: Record, given: Mapping[str, Any]) -> dict[str, Any]:
    inherited = {field.name for field in dataclasses.fields(ControlInputs)} - {*FIXED, "mesh"}
    options = {name: value for name, value in record["arguments"].items() if name.partition(".")[0] in inherited}
    options |= {"model": str(run.resolve()), "horizon": record["horizon"]}
    if not (simulators.has_expert(options["data"]) or benchmarks.is_benchmark(options["data"])):
        options["data"] = str(Path(record["directory"]) / Path(options["data"]).expanduser())
    if "env" in given:
        return {name: value for name, value in options.items() if not name.startswith("env.")}
    if options["env"] not in (None, record["environment"]):  # a function
        options["env"] = trust.named_function("env", options["env"], record)
    elif ":" in str(options["env"]):  # Gymnasium imports the module before the colon
        trust.require_trusted("env", options["env"])
    return options
