"""Train from Python. Keyword arguments are the command line's flags, with underscores."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxpo.commands import trust
from jaxpo.commands.options import Option, find_recipe, options_of, resolve, trains_policy
from jaxpo.context.context import Context
from jaxpo.context.method import Method
from jaxpo.context.pretrained import Precedent, commits_of
from jaxpo.context.settings import Inputs, Training
from jaxpo.context.setup import Setup
from jaxpo.context.splits import training_sources
from jaxpo.control.context import ControlMethod
from jaxpo.control.settings import ControlInputs, ControlTraining
from jaxpo.devices import hosts, platform
from jaxpo.devices.compiler import Determinism
from jaxpo.devices.hosts import Cluster
from jaxpo.errors import InputError, require
from jaxpo.identity.parts import Identity, identify
from jaxpo.runs import bucket, folder
from jaxpo.runs.procedure import Procedure
from jaxpo.runs.run import Run, run
from jaxpo.runs.settings import Output
from jaxpo.usercode import Function, describe_failure, name_of, reference_to, settings_digest


def as_recipe(method: str | Function | Procedure) -> Function:
    if not isinstance(method, Procedure):
        return find_recipe(method)

    def recipe() -> Procedure:
        return method

    recipe.__annotations__["return"] = type(method)
    return recipe


def _settings_of(recipe: Function) -> tuple[type, type]:
    return (ControlInputs, ControlTraining) if trains_policy(recipe) else (Inputs, Training)


def train_options(recipe: Function, given: Mapping[str, Any] | None = None) -> dict[str, Option]:
    inputs, training = _settings_of(recipe)
    return options_of(inputs, Output, training, Cluster, Determinism, recipe, given=given)


class Request(NamedTuple):
    """A run whose options have been checked. Nothing has been read or loaded for it.

    Attributes:
        arguments: Every option's value as JSON, and the method's name.
        identity: Of the user's code that the run reaches.
    """

    method: Method | ControlMethod
    inputs: Any  # these two are of the method's kind
    training: Any
    output: Output
    arguments: dict[str, Any]
    identity: Identity


def request(method: str | Function | Procedure, options: Mapping[str, Any]) -> Request:
    recipe = as_recipe(method)
    resolved = resolve(
        train_options(recipe, options), options, f"train {method if isinstance(method, str) else 'METHOD'}"
    )
    inputs, training, output = (resolved.call(group) for group in (*_settings_of(recipe), Output))
    try:
        built = resolved.call(recipe)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The recipe {name_of(recipe)} failed: {describe_failure(error)}") from error
    if isinstance(built, ControlMethod):
        require(trains_policy(recipe), f"{name_of(recipe)} cannot wrap reguide. Train that itself, with its flags.")
        training = built.with_steps(inputs, training)
        resolved.arguments["steps"] = training.steps
    is_method = isinstance(built, Procedure)
    require(is_method, f"The recipe {name_of(recipe)} must return a Method, such as online(...) makes.")
    if isinstance(method, Procedure):
        name = f"custom-{settings_digest(method)}"
    else:
        name = reference_to(recipe, method if isinstance(method, str) else None)
    identity = identify(recipe, built, resolved.values)
    return Request(built, inputs, training, output, {"method": name} | resolved.arguments, identity)


def connect(options: Mapping[str, Any]) -> None:
    """Set XLA's flags and join the other hosts, before any of the user's files is imported, in case it computes."""
    known = options_of(Determinism, Cluster)
    resolved = resolve(known, {name: options[name] for name in known if name in options}, "train")
    resolved.call(Determinism).apply()
    resolved.call(Cluster).connect()


def train(method: str | Function | Procedure, /, **options: Any) -> Run:
    """Train with a built-in method such as `grpo`, `file.py:recipe`, a recipe or a method. The same call again resumes.

    A function's hyperparameters are set by `functools.partial`, or as `**{"loss.clip_high": 0.28}`.
    """
    return train_among(method, options)


def train_among(
    method: str | Function | Procedure,
    options: Mapping[str, Any],
    peers: Sequence[Mapping[str, Any]] = (),
    parts: dict[str, str] | None = None,
) -> Run:
    """`peers` are the records of runs that this one is compared with. It takes their commits and their defaults.

    `parts` is the code's identity as another process found it. Code that was pickled has lost its source.
    """
    connect(options)
    built, inputs, training, output, arguments, identity = request(method, options)
    identity = identity if parts is None else dataclasses.replace(identity, parts=parts)
    trust.remember(arguments)
    out = bucket.copy_of(output.out) if bucket.is_address(output.out) else Path(output.out).expanduser()
    earlier = hosts.on_first(lambda: folder.earlier_record(folder.locate(output.out)))
    records = [earlier] if earlier else peers

    # These defaults depend on the machine or the model. The first host chooses, and a run keeps its own.
    unset = [name for name in ("dtype", "chat") if getattr(inputs, name, False) is None]
    defaults = {"dtype": hosts.on_first(platform.fast_dtype), "chat": None}
    for record in reversed(records):
        defaults |= {name: record["arguments"].get(name) for name in (unset if earlier else record["defaulted"])}
    inputs = dataclasses.replace(inputs, **{name: defaults[name] for name in unset})

    is_same_model = earlier and all(earlier["arguments"].get(k) == arguments.get(k) for k in ("model", "tokenizer"))
    precedent = Precedent(commits_of(records), output.out if is_same_model else None)
    with identity.running():
        quiet = output.quiet or not hosts.is_first()
        ctx = hosts.together(lambda: _context(built, inputs, training, precedent, quiet))
        return run(built, ctx, out, output, arguments, identity)


def _context(
    method: Method | ControlMethod, inputs: Any, training: Any, precedent: Precedent | None = None, quiet: bool = False
) -> Any:
    if isinstance(method, ControlMethod):
        return method.context(inputs, training)
    named = training_sources(inputs, training)
    return Context(Setup(inputs, training, method.rows, named, method.head, precedent, quiet))


def setup(method: Method, /, **options: Any) -> Context:
    """The context for a loop of your own, from `train`'s options for the model, the data and the optimizer."""
    require(isinstance(method, Method), "setup takes a method for a language model, such as jaxpo.methods.grpo(...).")
    resolved = resolve(options_of(Inputs, Training), options, "train METHOD")
    return _context(method, resolved.call(Inputs), resolved.call(Training))
