"""A run's recorded options, as a later command in another folder must give them."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxpo.commands.options import BUILT_IN
from jaxpo.context.pretrained import as_recorded, open_pretrained
from jaxpo.context.settings import ROW_OPTIONS
from jaxpo.data import sources
from jaxpo.errors import InputError, require
from jaxpo.methods.recipes import EVAL_FLAGS, RECIPES
from jaxpo.rewards.scoring import resolve_rewards, split_prefix
from jaxpo.runs import folder, kept, trust
from jaxpo.runs.record import Agent, Record
from jaxpo.usercode import Function


def options_of_run(at: kept.Kept, record: Record, given: Mapping[str, Any]) -> dict[str, Any]:
    """Its model, its held-out data, its environment and its reward, as far as they are not given."""
    path, arguments = at.path, record["arguments"]
    # A user's recipe that took a reward is measured by it, whatever it trained on.
    uses_reward = record["trains_on"] == "samples" or (arguments.get("reward") and arguments["method"] not in RECIPES)
    inherited = [*ROW_OPTIONS, "overlong", "dtype", "seed"]
    options: dict[str, Any] = {"model": at.name}
    if "data" not in given:
        options["data"] = _held_out_data(path, record)
        inherited.append("eval_size")
    if arguments.get("env") and _is_the_runs("env", given, record):
        if "env" not in given:
            options["env"] = _named("env", arguments["env"], record)
        options |= _settings_of("env", record, given)
    if uses_reward or "reward" in given or arguments.get("env"):
        inherited += ["max_new_tokens", "min_new_tokens", "stop"]
    if uses_reward and "reward" not in given:
        require(arguments.get("reward") or arguments.get("env"), f"The run {path} recorded no reward. Give --reward.")
        options["reward"] = []
        for names, weight, name in map(split_prefix, (arguments.get("reward") or "env").split(",")):
            (reward,) = resolve_rewards([(weight, _named("reward", name, record))])
            options["reward"].append(dataclasses.replace(reward, source_names=names))
    if uses_reward and _is_the_runs("reward", given, record):
        options |= _settings_of("reward", record, given)
    options |= {name: arguments[name] for name in inherited if name in arguments}
    if agent := record.get("agent"):
        require(at.step is None, f"The run's agent is measured as it was at the end. Leave out @{at.step}.")
        options |= _agent_of(path, record, agent, given)
        for flags in EVAL_FLAGS:
            options |= flags.options_of_run(path / folder.OUTPUTS, arguments)
    return options


def _held_out_data(path: Path, record: Record) -> str:
    arguments = record["arguments"]
    data: str | None = arguments["eval_data"] or sources.held_out_of(arguments["data"]).get("validation")
    if not data or data == "none":
        raise InputError(f"The run {path} has no --eval-data. Give --data.")
    return sources.anchored(data, Path(record["directory"]), "validation")


def _settings_of(option: str, record: Record, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those such as `env.turns`, unless they were Python objects."""
    settings = {}
    for name, value in record["arguments"].items():
        # Only whoever runs this command can do without the sandbox.
        if not name.startswith(f"{option}.") or re.fullmatch("<.+>", str(value)) or name == "env.sandbox":
            continue
        require(".py:" not in str(value) or name in given, f"The run's {name} names code. Give --{name} yourself.")
        settings[name] = value
        if option == "env" and isinstance(value, str) and os.path.isfile(file := Path(record["directory"], value)):  # noqa: PTH113
            settings[name] = str(file)
    return settings


def loss_of_run(record: Record) -> dict[str, Any]:
    arguments = record["arguments"]
    require("loss" in arguments, "The run's method takes no --loss, so none was recorded. Give --loss or --reward.")
    options = {name: _named(name, arguments[name], record) for name in ("loss", "reduction") if name in arguments}
    settings = {name: value for name, value in arguments.items() if name.startswith(("loss.", "reduction."))}
    for name, value in settings.items():
        require(
            not re.fullmatch("<.+>", str(value)), f"The run's {name} was a Python object. Give --loss and --{name}."
        )
    return options | settings


def _is_the_runs(option: str, given: Mapping[str, Any], record: Record) -> bool:
    """Whether it is left to the run, or names the run's own file again, whose settings then still apply."""
    if option not in given:
        return True
    names = [re.sub(r"[^,*]*/", "", str(own)) for own in (given[option], record["arguments"].get(option))]
    return ".py:" in names[0] and names[0] == names[1]


def _agent_of(path: Path, record: Record, agent: Agent, given: Mapping[str, Any]) -> dict[str, Any]:
    """The run's own weights play no episode, so what is measured is the second model, which does."""
    require(folder.is_finished(path), f"The run {path} has not finished, so it has not written its outputs yet.")
    is_known = agent["max_new_tokens"] is not None or "max_new_tokens" in given
    require(is_known, f"The run {path} did not record the length of its agent's actions. Give --max-new-tokens.")
    arguments, fingerprint = record["arguments"], record["dependencies"]["the agent"]
    options: dict[str, Any] = {"max_new_tokens": agent["max_new_tokens"], "min_new_tokens": 0}
    if (path / folder.AGENT).is_dir():
        return options | {"model": str(path / folder.AGENT)}
    if agent["model"] is None:  # the run has the tokenizer, in case that came from --tokenizer
        options |= {"tokenizer": str(path), "stop_ids": arguments["stop_ids"]}
    name = as_recorded(_as_named_from_here(agent["model"] or arguments["model"], record), fingerprint)
    pretrained = open_pretrained(name, given.get("tokenizer", options.get("tokenizer")), seed=arguments["seed"])
    require(
        pretrained.weights.fingerprint == fingerprint,
        f"The run's agent, {name}, has changed since. Give --model instead of the run.",
    )
    return options | {"model": name}


def _as_named_from_here(model: str, record: Record) -> str:
    local = Path(record["directory"]) / Path(model).expanduser()
    is_there = local.exists() or Path(re.sub(r"(@(\d+|best)|(?<=\.py):\w+)$", "", str(local))).exists()
    if ".py:" in model:
        trust.require_trusted("model", str(local))
    return str(local) if model != "tiny" and is_there else model


def starting_model(record: Record, tokenizer: str) -> str:
    name = as_recorded(_as_named_from_here(record["arguments"]["model"], record), record["fingerprints"]["model"])
    is_same = open_pretrained(name, tokenizer).weights.fingerprint == record["fingerprints"]["model"]
    require(is_same, f"The model that the run started from, {name}, has changed since. Give --ref.")
    return name


def _named(option: str, name: str, record: Record) -> str | Function:
    return trust.named_function(option, name, record, BUILT_IN[option])
