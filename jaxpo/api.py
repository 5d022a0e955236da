"""Train and export from Python. Keyword arguments are the command line's flags, with underscores."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax

from jaxpo import hosts, platform
from jaxpo.errors import InputError, require
from jaxpo.hosts import Cluster
from jaxpo.options import Option, find_recipe, options_of, resolve
from jaxpo.training import bucket, folder
from jaxpo.training.context import Context
from jaxpo.training.export import export_run
from jaxpo.training.method import Method
from jaxpo.training.resources import Resources, training_sources
from jaxpo.training.run import Run, run
from jaxpo.training.settings import Inputs, Output, Training
from jaxpo.usercode import (
    Function,
    describe_failure,
    is_built_in,
    name_of,
    reference_to,
    settings_digest,
    source_digest,
)


def as_recipe(method: str | Function | Method) -> Function:
    if isinstance(method, Method):
        return lambda: method
    return find_recipe(method)


def train_options(recipe: Function, given: Mapping[str, Any] | None = None) -> dict[str, Option]:
    return options_of(Inputs, Output, Training, Cluster, recipe, given=given)


class Request(NamedTuple):
    """A run whose options have been checked. Nothing has been read or loaded for it.

    Attributes:
        arguments: Every option's value as JSON, and the method's name.
        code: A digest of each of the user's functions.
    """

    method: Method
    inputs: Inputs
    training: Training
    output: Output
    arguments: dict[str, Any]
    code: dict[str, str | None]


def request(method: str | Function | Method, options: Mapping[str, Any]) -> Request:
    recipe = as_recipe(method)
    resolved = resolve(
        train_options(recipe, options), options, f"train {method if isinstance(method, str) else 'METHOD'}"
    )
    inputs, training, output = (resolved.call(group) for group in (Inputs, Training, Output))
    try:
        built = resolved.call(recipe)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The recipe {name_of(recipe)} failed: {describe_failure(error)}") from error
    require(isinstance(built, Method), f"The recipe {name_of(recipe)} must return a Method, such as online(...) makes.")
    if isinstance(method, Method):
        name = f"custom-{settings_digest(method)}"
    else:
        name = reference_to(recipe, method if isinstance(method, str) else None)
    code = resolved.code | ({} if is_built_in(recipe) else {name_of(recipe): source_digest(recipe)})
    return Request(built, inputs, training, output, {"method": name} | resolved.arguments, code)


def connect(options: Mapping[str, Any]) -> None:
    """Join the other hosts. That must come before any of the user's files is imported, in case it computes."""
    known = options_of(Cluster)
    resolve(known, {name: options[name] for name in known if name in options}, "train").call(Cluster).connect()


def train(method: str | Function | Method, /, **options: Any) -> Run:
    """Train with a built-in method such as `grpo`, `file.py:recipe`, a recipe or a method. The same call again resumes.

    A function's hyperparameters are set by `functools.partial`, or as `**{"loss.clip_high": 0.28}`.
    """
    connect(options)
    built, inputs, training, output, arguments, code = request(method, options)
    out = bucket.copy_of(output.out) if bucket.is_address(output.out) else Path(output.out).expanduser()

    def default_dtype() -> Any:
        """It depends on the machine, so the first host chooses, and a run keeps the one that it started with."""
        is_run = folder.is_run(folder.locate(output.out))
        return folder.read_record(out)["arguments"]["dtype"] if is_run else platform.fast_dtype()

    default = hosts.on_first(default_dtype)
    inputs = dataclasses.replace(inputs, dtype=inputs.dtype or default)
    named = training_sources(inputs, training)
    resources = hosts.together(lambda: Resources(inputs, training, built.rows, named, built.head))
    return run(built, resources, out, output, arguments, code)


def setup(method: Method, /, **options: Any) -> Context:
    """The context for a loop of your own, from `train`'s options for the model, the data and the optimizer."""
    resolved = resolve(options_of(Inputs, Training), options, "train METHOD")
    inputs, training = resolved.call(Inputs), resolved.call(Training)
    return Context(Resources(inputs, training, method.rows, training_sources(inputs, training), method.head))


def export(
    run: str | os.PathLike[str],
    /,
    *,
    out: str | os.PathLike[str],
    dtype: Literal["float32", "bfloat16"] = "float32",
    adapter: bool = False,
) -> Path:
    """Write a run's newest checkpoint as a folder that transformers opens.

    Args:
        out: A new or empty folder.
        dtype: The type of the weights. bfloat16 halves the size, and rounds away the smallest updates.
        adapter: Write a LoRA run's adapter alone, for PEFT, instead of merging it into the model.
    """
    require(dtype in ("float32", "bfloat16"), f"--dtype must be float32 or bfloat16, not {dtype!r}.")
    require(jax.process_count() == 1, "export is for one host. Run `jaxpo export` after the hosts have finished.")
    require(not bucket.is_address(os.fspath(out)), f"export writes to a folder, and --out {out} is an address.")
    return export_run(folder.locate(run), Path(out).expanduser(), dtype, adapter)
