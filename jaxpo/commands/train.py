"""Train from Python. Keyword arguments are the command line's flags, with underscores."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxpo.commands.options import Option, find_recipe, options_of, resolve
from jaxpo.context.context import Context
from jaxpo.context.method import Method
from jaxpo.context.pretrained import Precedent, commits_of
from jaxpo.context.settings import Inputs, Training
from jaxpo.devices import hosts, platform
from jaxpo.devices.compiler import Determinism
from jaxpo.devices.hosts import Cluster
from jaxpo.errors import InputError, require
from jaxpo.identity.parts import Identity, identify
from jaxpo.methods.recipes import method_type
from jaxpo.runs import bucket, folder, trust
from jaxpo.runs.procedure import Procedure
from jaxpo.runs.record import Arguments, Record
from jaxpo.runs.run import Run, run
from jaxpo.runs.settings import Output
from jaxpo.usercode import Function, describe_failure, load_function, name_of, reference_to, settings_digest


def as_recipe(method: str | Function | Procedure) -> Function:
    if not isinstance(method, Procedure):
        return find_recipe(method)

    def recipe() -> Procedure:
        return method

    recipe.__annotations__["return"] = type(method)
    return recipe


def train_options(recipe: Function, given: Mapping[str, Any] | None = None) -> dict[str, Option]:
    kind = method_type(recipe)
    return options_of(kind.inputs_type, Output, kind.training_type, Cluster, Determinism, recipe, given=given)


class Request(NamedTuple):
    """A run whose options have been checked. Nothing has been read or loaded for it.

    Attributes:
        arguments: Every option's value as JSON, and the method's name.
        identity: Of the user's code that the run reaches.
    """

    method: Procedure
    inputs: Any  # these two are of the method's kind
    training: Any
    output: Output
    arguments: Arguments
    identity: Identity


def request(method: str | Function | Procedure, options: Mapping[str, Any]) -> Request:
    recipe = as_recipe(method)
    kind, command = method_type(recipe), f"train {method if isinstance(method, str) else 'METHOD'}"
    resolved = resolve(train_options(recipe, options), options, command)
    inputs, training, output = map(resolved.call, (kind.inputs_type, kind.training_type, Output))
    try:
        built = resolved.call(recipe)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The recipe {name_of(recipe)} failed: {describe_failure(error)}") from error
    is_method = isinstance(built, Procedure)
    require(is_method, f"The recipe {name_of(recipe)} must return a Method, such as online(...) makes.")
    require(
        built.model_kind == kind.model_kind,
        f"{name_of(recipe)} cannot wrap a method for a {built.model_kind}. Train that itself, with its flags.",
    )
    training = built.with_steps(inputs, training)
    resolved.arguments["steps"] = training.steps
    if isinstance(method, Procedure):
        name = f"custom-{settings_digest(method)}"
    else:
        name = reference_to(recipe, method if isinstance(method, str) else None)
    reached = {name: own for name, own in resolved.values.items() if name != "callback"}
    if ".py:" in str(reached.get("model")):
        reached["model"] = load_function(reached["model"], {}, "model")
    identity = identify(recipe, built, reached)
    return Request(built, inputs, training, output, {"method": name} | resolved.arguments, identity)


def process_options() -> dict[str, Option]:
    """Those that hold for the whole process."""
    return options_of(Determinism, Cluster)


def connect(options: Mapping[str, Any]) -> None:
    """Set XLA's flags and join the other hosts, before any of the user's files is imported, in case it computes."""
    known = process_options()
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
    peers: Sequence[Record] = (),
    parts: dict[str, str] | None = None,
) -> Run:
    """`peers` are the records of runs that this one is compared with. It takes their commits and their defaults.

    `parts` is the code's identity as the run's sweep found it. Code that was pickled has lost its source.
    """
    connect(options)
    built, inputs, training, output, arguments, identity = request(method, options)
    identity = identity if parts is None else dataclasses.replace(identity, parts=parts)
    trust.remember(arguments)
    out = bucket.copy_of(output.out) if bucket.is_address(output.out) else Path(output.out).expanduser()
    earlier = hosts.on_first(lambda: folder.earlier_record(folder.locate(output.out)))
    inputs = with_defaults(inputs, earlier, peers)
    is_same_model = earlier and all(earlier["arguments"].get(k) == arguments.get(k) for k in ("model", "tokenizer"))
    precedent = Precedent(commits_of([earlier] if earlier else peers), output.out if is_same_model else None)
    with identity.running():
        quiet = output.quiet or not hosts.is_first()
        ctx = hosts.together(lambda: built.context(inputs, training, precedent, quiet))
        return run(built, ctx, out, output, arguments, identity, is_in_sweep=parts is not None)


def with_defaults(inputs: Any, earlier: Record | None, peers: Sequence[Record]) -> Any:
    """With the defaults that depend on the machine or the model. A run keeps its own, or else takes its peers'."""
    defaults = {"dtype": hosts.on_first(platform.fast_dtype), "chat": None}
    if earlier is not None:
        defaults = {name: earlier["arguments"].get(name) for name in defaults}
    else:
        for peer in reversed(peers):
            defaults |= {name: peer["arguments"].get(name) for name in peer["defaulted"]}
    unset = {name: value for name, value in defaults.items() if getattr(inputs, name, False) is None}
    return dataclasses.replace(inputs, **unset)


def setup(method: Method, /, **options: Any) -> Context:
    """The context for a loop of your own, from `train`'s options for the model, the data and the optimizer."""
    require(isinstance(method, Method), "setup takes a method for a language model, such as jaxpo.methods.grpo(...).")
    resolved = resolve(options_of(Inputs, Training), options, "train METHOD")
    return method.context(resolved.call(Inputs), resolved.call(Training), Precedent(), quiet=False)
