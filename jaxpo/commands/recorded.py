"""A run's recorded options, as a later command in another folder must give them."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxpo.commands import trust
from jaxpo.commands.options import BUILT_IN
from jaxpo.context.pretrained import as_recorded, open_origin
from jaxpo.context.settings import ROW_OPTIONS
from jaxpo.data import sources
from jaxpo.errors import require
from jaxpo.methods.papers.harness import files as patch_files
from jaxpo.methods.recipes import RECIPES
from jaxpo.rewards.scoring import split_weight
from jaxpo.runs import bucket, folder
from jaxpo.usercode import Function, find_imported

Record = Mapping[str, Any]  # a run's config.json

# Release 0.1 recorded only a method's name, and these were its offline ones.
_TRAINED_ON_IN_RELEASE_0_1 = {"sft": "demonstrations", "dpo": "pairs", "reward": "pairs", "kto": "labels"}


def trains_on(record: Record | None) -> str | None:
    """`samples`, `demonstrations`, `pairs` or `labels`; None without a run."""
    if record is None:
        return None
    return record.get("trains_on") or _TRAINED_ON_IN_RELEASE_0_1.get(record["arguments"]["method"], "samples")


def options_of_run(path: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    record = folder.read_record(path)
    arguments = record["arguments"]
    # A user's recipe that took a reward is measured by it, whatever it trained on.
    uses_reward = trains_on(record) == "samples" or (arguments.get("reward") and arguments["method"] not in RECIPES)
    inherited = [*ROW_OPTIONS, "overlong", "dtype", "seed"]
    options: dict[str, Any] = {"model": str(path.resolve())}
    if "data" not in given:
        own = arguments["data"].partition("@")[0] + "@validation" if sources.is_built_in(arguments["data"]) else None
        data: str = arguments["eval_data"] or own or "none"
        require(data != "none", f"The run {path} has no --eval-data. Give --data.")
        if not (sources.library_of(data) or sources.is_built_in(data)):
            data = str(Path(record["directory"]) / Path(data).expanduser())
        elif "@" not in data:
            data += "@validation"
        options["data"] = data
        inherited.append("eval_size")
    plain = [name for name, value in arguments.items() if not re.fullmatch("<.+>", str(value))]
    if arguments.get("env") and _is_the_runs("env", given, record):
        options |= {} if "env" in given else {"env": named_function("env", arguments["env"], record)}
        # Only whoever runs this command can do without the sandbox.
        inherited += [name for name in plain if name.startswith("env.") and name != "env.sandbox"]
    if uses_reward or "reward" in given or arguments.get("env"):
        inherited += ["max_new_tokens", "min_new_tokens"]
    if uses_reward and "reward" not in given:
        require(arguments.get("reward") or arguments.get("env"), f"The run {path} recorded no reward. Give --reward.")
        weighted = map(split_weight, (arguments.get("reward") or "env").split(","))
        options["reward"] = [(weight, named_function("reward", name, record)) for weight, name in weighted]
    if uses_reward and _is_the_runs("reward", given, record):
        inherited += [name for name in plain if name.startswith("reward.")]
    options |= {name: arguments[name] for name in inherited if name in arguments}
    if arguments["method"] == "harness":
        options |= _agent_of(path, record, given)
    for name in (name for name in inherited if "." in name and name in options):
        require(
            ".py:" not in str(options[name]) or name in given, f"The run's {name} names code. Give --{name} yourself."
        )
    texts = {name: value for name, value in options.items() if name.startswith("env.") and isinstance(value, str)}
    files = {name: Path(record["directory"], text) for name, text in texts.items()}
    return options | {name: str(file) for name, file in files.items() if os.path.isfile(file)}  # noqa: PTH113


def loss_of_run(record: Record) -> dict[str, Any]:
    arguments = record["arguments"]
    require("loss" in arguments, "The run's method takes no --loss, so none was recorded. Give --loss or --reward.")
    options = {
        name: named_function(name, arguments[name], record) for name in ("loss", "reduction") if name in arguments
    }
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


def _agent_of(path: Path, record: Record, given: Mapping[str, Any]) -> dict[str, Any]:
    """A harness run's weights are the engineer's. What is measured is the agent, under the engineer's patches."""
    require(folder.is_finished(path), f"The run {path} has not finished, so it has no patch file yet.")
    arguments, patch = record["arguments"], path / folder.OUTPUTS / patch_files.NAME
    options = {"max_new_tokens": arguments["action_tokens"], "min_new_tokens": 0, "patch": str(patch)}
    if (path / folder.AGENT).is_dir():
        return options | {"model": str(path / folder.AGENT)}
    if arguments["agent"] is None:  # the run has the tokenizer, in case that came from --tokenizer
        options |= {"tokenizer": str(path), "stop_ids": arguments["stop_ids"]}
    name = _as_named_from_here(arguments["agent"] or arguments["model"], record)
    name = as_recorded(name, record["dependencies"]["the agent"])
    origin = open_origin(name, given.get("tokenizer", options.get("tokenizer")), seed=arguments["seed"])
    is_same = origin.weights.fingerprint == record["dependencies"]["the agent"]
    require(is_same, f"The run's agent, {name}, has changed since. Give --model and --patch instead of the run.")
    return options | {"model": name}


def _as_named_from_here(model: str, record: Record) -> str:
    local = Path(record["directory"]) / Path(model).expanduser()
    return str(local) if model != "tiny" and local.exists() else model


def starting_model(record: Record, tokenizer: str) -> str:
    name = as_recorded(_as_named_from_here(record["arguments"]["model"], record), record["fingerprints"]["model"])
    is_same = open_origin(name, tokenizer).weights.fingerprint == record["fingerprints"]["model"]
    require(is_same, f"The model that the run started from, {name}, has changed since. Give --ref.")
    return name


def named_function(option: str, name: str, record: Mapping[str, Any]) -> str | Function:
    """The run's reward, environment or loss, as it can be named from here."""
    is_folder = name not in BUILT_IN[option] and (Path(record["directory"]) / Path(name).expanduser()).is_dir()
    if ".py:" in name:
        require_trusted(option, located := str(Path(record["directory"]) / Path(name).expanduser()))
        return located
    if is_folder:
        located = str(Path(record["directory"]) / Path(name).expanduser())
        require(".py:" not in located, f"The run's folder, {record['directory']}, reads as code. Give --{option}.")
        return located
    if bucket.is_address(name) or ":" not in name:
        return name
    # It was passed as an object. Importing its module could run the user's whole training script again.
    function = find_imported(name)
    require(
        callable(function),
        f"The run's {option}, {name}, was a Python object that is not defined here. Give --{option}.",
    )
    require_trusted(option, name)
    return function


def require_trusted(option: str, name: str) -> None:
    require(
        trust.knows(name),
        f"The run's {option} is the code {name}, which you have not run from this account. If you trust it, "
        f"give it yourself as --{option}.",
    )
