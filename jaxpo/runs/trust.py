"""The code that this user has named or trained with. A run's record may name only that, since it may be anyone's."""

import contextlib
import hashlib
import json
import os
from collections.abc import Collection
from pathlib import Path

from jaxpo.errors import require
from jaxpo.rewards.scoring import split_prefix
from jaxpo.runs import bucket
from jaxpo.runs.record import FREE, Arguments, Record
from jaxpo.usercode import Function, find_imported

_NAMING_CODE = ("reward", "env", "loss", "reduction", "model")  # the options that `jaxpo eval` takes from a record
_SETTLED_LATER = ("steps", "dtype", "chat")


def remember(arguments: Arguments) -> None:
    named = (part for option in _NAMING_CODE for part in str(arguments.get(option)).split(","))
    names = [split_prefix(part)[2] for part in named if ":" in part]
    if ".py:" in arguments.get("method", ""):
        names.append(_whole_command(arguments, str(Path.cwd())))
    for name in names:
        with contextlib.suppress(OSError):  # without a home to write to, the user names it again
            (mark := _mark(name)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            mark.touch()


def remember_model(name: str, code: str) -> None:
    """Note where a Flax model with this digest is, for the runs that were trained before it moved there."""
    remember({"model": name})
    with contextlib.suppress(OSError):
        _mark(code).write_text(name)


def model_with(code: str) -> str | None:
    """The Flax model with this digest that the user named last, if its file is still there."""
    name = _mark(code).read_text() if _mark(code).exists() else ""
    return name if Path(name.rpartition(":")[0]).is_file() else None


def has_trained(record: Record) -> bool:
    """Whether this account gave the run's very command. Any of a recipe's own options may name code."""
    return _mark(_whole_command(record["arguments"], record["directory"])).exists()


def _whole_command(arguments: Arguments, directory: str) -> str:
    chosen = {name: value for name, value in arguments.items() if name not in (*FREE, *_SETTLED_LATER)}
    return hashlib.sha256(json.dumps([directory, chosen], sort_keys=True).encode()).hexdigest()


def named_function(option: str, name: str, record: Record, built_in: Collection[str] = ()) -> str | Function:
    """The run's reward, environment or loss, as it can be named from here."""
    is_folder = name not in built_in and (Path(record["directory"]) / Path(name).expanduser()).is_dir()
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


def require_trusted(option: str, name: str, how: str | None = None) -> None:
    """For `file.py:function` or `module:name`."""
    require(
        _mark(name).exists(),
        f"The run's {option} is the code {name}, which you have not run from this account. If you trust it, "
        + (how or f"give it yourself as --{option}."),
    )


def _mark(name: str) -> Path:
    file, _, function = name.rpartition(":")
    whole = f"{Path(file).expanduser().resolve()}:{function}" if file.endswith(".py") else name
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state / "jaxpo" / "trusted" / hashlib.sha256(whole.encode(errors="replace")).hexdigest()[:32]
