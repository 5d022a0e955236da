"""`jaxpo eval`: measure a model, or a run's newest weights, on held-out rows."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxpo.commands import measures, rebuilt
from jaxpo.commands.measures import Evaluation
from jaxpo.commands.options import Option, options_of, require_known, resolve
from jaxpo.commands.recorded import loss_of_run, options_of_run
from jaxpo.context.settings import Inputs
from jaxpo.data import benchmarks, given_rows, mixes, preferences, rows, sources
from jaxpo.envs import folders
from jaxpo.errors import flag, require
from jaxpo.identity.parts import identify
from jaxpo.methods.recipes import EVAL_FLAGS, reader_of
from jaxpo.metrics.sets import over_sets
from jaxpo.runs import folder, kept, trust
from jaxpo.runs.procedure import Metrics, RunReader
from jaxpo.runs.record import Record

_OF_RESPONSES = {"demonstrations": measures.of_demonstrations, "pairs": measures.of_pairs, "labels": measures.of_labels}
_OF_SAMPLING = (
    *("samples", "pass_at", "pass_threshold", "temperature", "max_new_tokens", "min_new_tokens"),
    *("top_k", "top_p", "min_p", "stop"),
    *("out", "decode_slots", "reward_threads"),
)


def eval_options(reader: RunReader | None = None) -> dict[str, Option]:
    """Those for a language model, or for a run that has this reader."""
    if reader is None:
        return options_of(Inputs, Evaluation, *EVAL_FLAGS)
    return {name: option for name, option in options_of(reader.measure).items() if name not in reader.fixed}


def evaluate(run: str | os.PathLike[str] | None = None, /, **options: Any) -> dict[str, float]:
    """Mean reward and pass@k with their standard errors, or without a reward, pair accuracy or the loss.

    Given a run, the model, the held-out data, the reward and the lengths are the run's unless they are set.
    `RUN@STEP` and `RUN@best` name one of its checkpoints.
    """
    if run is None:
        return _of_language_model(options, None)
    require("model" not in options, "Give a run or --model, not both.")
    path = (at := kept.locate(run)).path
    record = folder.read_record(path)
    if (reader := reader_of(record)) is None:
        if rebuilt.is_wanted(record, options):
            return rebuilt.own_evaluation(at, record, options)
        return _of_language_model(options_of_run(at, record, options) | options, record)
    require(at.step is None, f"A {record['model_kind']} is measured at its newest checkpoint. Leave out @{at.step}.")
    for name in reader.fixed:
        require(name not in options, f"eval RUN has no option {flag(name)}. It is the run's.")
    resolved = resolve(options_of(reader.measure), reader.options_of_run(path, record, options) | options, "eval RUN")
    trust.remember(resolved.arguments)
    return resolved.call(reader.measure)


def _of_language_model(options: dict[str, Any], record: Record | None) -> Metrics:
    """Several held-out sets are measured one after another."""
    if "data" in options:
        options = options | {"data": given_rows.as_source(options["data"], "--data")}
    parts = mixes.parts_of(options["data"]) if isinstance(options.get("data"), str) else []
    if not parts:
        return _of_one_set(options, record)
    require(not mixes.weights_of(parts), "Held-out sets take no weights. Each is reported by itself.")
    by_name = {}
    for part in parts:
        own = options | {"data": mixes.WithRows(mixes.as_text([part]), getattr(part.source, "tables", {}))}
        if len(parts) > 1 and options.get("out"):
            own["out"] = Path(options["out"]).with_stem(f"{Path(options['out']).stem}-{part.name}")
        by_name[part.name] = own
        resolve(eval_options(), _with_own_samples(own), "eval").call(Evaluation)
        next(sources.placed_rows(own["data"], "test", folders.rows_in))  # the last may be misspelt
    return over_sets({name: _of_one_set(own, record) for name, own in by_name.items()})


def _with_own_samples(options: dict[str, Any]) -> dict[str, Any]:
    """A benchmark's own `samples=` comes before --samples, which is for every set."""
    data = str(options.get("data"))
    samples = benchmarks.samples_of(parts[0].source if (parts := mixes.parts_of(data)) else data)
    return options if samples is None else options | {"samples": samples}


def _of_one_set(options: dict[str, Any], record: Record | None) -> Metrics:
    known, options = eval_options(), _with_own_samples(options)
    if options.get("env") is not None:
        options = {"reward": "env"} | options
    if record is not None and _takes_the_runs_loss(known, options, record):
        options = loss_of_run(record) | options
    resolved = resolve(known, options, "eval")
    inputs, settings = resolved.call(Inputs), resolved.call(Evaluation)
    trust.remember(resolved.arguments)
    with identify(resolved.values).running():
        if settings.reward is not None:
            return measures.of_samples(inputs, settings, [resolved.call(flags) for flags in EVAL_FLAGS])
        for name in (*_OF_SAMPLING, *options_of(*EVAL_FLAGS)):
            require(resolved.values[name] == known[name].default, f"{flag(name)} needs a --reward.")
        return _OF_RESPONSES[_kind_of_rows(inputs.data, inputs.columns, record)](inputs, settings, record)


def _takes_the_runs_loss(known: Mapping[str, Option], options: Mapping[str, Any], record: Record) -> bool:
    """If nothing else is asked for, and the rows are of the kind that it trained on."""
    if record["trains_on"] not in ("demonstrations", "pairs") or any(map(options.get, ("reward", "loss", "ref"))):
        return False
    require_known(known, options, "eval")  # before any data is downloaded
    data = options["data"] if isinstance(options["data"], str) else str(options["data"])
    return _kind_of_rows(data, options.get("columns"), record) == record["trains_on"]


def _kind_of_rows(data: str, columns: str | None, record: Record | None) -> str:
    names = {*next(sources.stream(data, "test")).row, *rows.parse_columns(columns)}
    trains_on = None if record is None else record["trains_on"]
    if trains_on == "demonstrations" and names & {"completion", "messages"}:
        return "demonstrations"
    if names & set(preferences.SIDES):
        return "pairs"
    return "labels" if "label" in names and trains_on == "labels" else "demonstrations"
