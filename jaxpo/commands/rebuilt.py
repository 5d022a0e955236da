"""`jaxpo eval` for an offline recipe of the user's: build the method again, and call its own evaluation."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from jaxpo.commands import train
from jaxpo.commands.measures import row_counts
from jaxpo.context.context import Context
from jaxpo.context.pretrained import Precedent, commits_of
from jaxpo.data import given_rows, mixes, sources
from jaxpo.errors import require
from jaxpo.metrics.sets import over_sets
from jaxpo.runs import checkpoint, kept, trust
from jaxpo.runs.procedure import Metrics, Procedure, State
from jaxpo.runs.record import FREE, Record
from jaxpo.usercode import reference_to

_ADJUSTABLE = {"data", "eval_size", "mesh", "dtype", "attention"}
_INSTEAD = "To measure the run without its method, give --loss or --reward."


def is_wanted(record: Record, given: Mapping[str, Any]) -> bool:
    """Any other flag asks for one of the standard measures, and so does a run that recorded a reward."""
    arguments = record["arguments"]
    is_own_offline = ".py:" in arguments["method"] and record["trains_on"] != "samples"
    return is_own_offline and not arguments.get("reward") and given.keys() <= _ADJUSTABLE


def own_evaluation(at: kept.Kept, record: Record, given: Mapping[str, Any]) -> Metrics:
    recipe, run = record["arguments"]["method"], at.path.resolve()
    require(
        trust.has_trained(record),
        f"The run's method is the code {recipe}, with settings that this account has not trained with. {_INSTEAD}",
    )
    require(Path(record["directory"]).is_dir(), f"The run's project, {record['directory']}, is not here. {_INSTEAD}")
    step, changes = at.saved_step(), _changes(given)
    with contextlib.chdir(record["directory"]):
        options = _as_trained(record) | changes
        method, inputs, training, *_, identity = train.request(recipe, options)
        with identity.running():
            ctx = method.context(inputs, training, Precedent(commits_of([record]), str(run)), quiet=False)
            assert isinstance(ctx, Context)
            is_same = ctx.setup.fingerprints()["model"] == record["fingerprints"]["model"]
            require(is_same, f"The model that the run started from, {inputs.model}, has changed since. {_INSTEAD}")
            require(held_out := ctx.setup.held_out(), f"The run {run} has no --eval-data. Give --data.")
            (tasks,) = held_out.values()
            state, sets = _restored(method, ctx, run, step), tasks.by_source() or {"": tasks}
            found = {name: method.evaluate(state, own, ctx.at(step, evaluating=True))[1] for name, own in sets.items()}
    metrics = found[""] if "" in found else over_sets(found)
    return row_counts(ctx) | {name: float(value) for name, value in metrics.items()}


def _as_trained(record: Record) -> dict[str, Any]:
    arguments = record["arguments"]
    known = train.train_options(train.as_recipe(arguments["method"]), arguments)
    # The record names a default function by its module, which no flag takes.
    defaults = {name: reference_to(option.default) for name, option in known.items() if option.is_function}
    options: dict[str, Any] = {"out": ""}
    for name, value in arguments.items():
        if name not in (*FREE, "method") and value not in (None, defaults.get(name)):
            require(not re.fullmatch("<.+>", str(value)), f"The run's {name} was a Python object. {_INSTEAD}")
            options[name] = value
    return options


def _changes(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `eval` as those of `train`."""
    options = {name: value for name, value in given.items() if name != "data"}
    if "data" in given:
        source = given_rows.as_source(given["data"], "--data")
        data = mixes.WithRows(sources.anchored(str(source), Path.cwd(), "test"), getattr(source, "tables", {}))
        options |= {"eval_data": data, "eval_size": given.get("eval_size")}
    return options | {"test_data": "none"}


def _restored(method: Procedure, ctx: Context, run: Path, step: int) -> State:
    learner = method.init(ctx.replace(resuming=True)).learner
    like = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), learner.params)
    learner = learner._replace(params=None, opt_state=None)  # to make room
    params = checkpoint.restore_params(run, step, like)
    return State(learner._replace(params=params), checkpoint.restore_slots(run, step, ctx.setup.mesh))
