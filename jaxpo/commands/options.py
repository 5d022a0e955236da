"""Options from signatures. The command line and Python share this one reading of them, errors included."""

import collections.abc
import dataclasses
import functools
import inspect
import math
import numbers
import os
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import docstring_parser
import numpy as np
import optax

from jaxpo import advantages, benchmarks, envs, losses, reductions
from jaxpo.context.method import Method
from jaxpo.data import given_rows
from jaxpo.errors import InputError, did_you_mean, flag, require
from jaxpo.methods.recipes import RECIPES, method_type
from jaxpo.rewards import scoring
from jaxpo.rewards.scoring import Reward
from jaxpo.runs.record import Arguments
from jaxpo.training.transformations import Ready
from jaxpo.usercode import (
    Function,
    NameOrFunction,
    hyperparameters_of,
    load_function,
    load_named,
    name_of,
    reference_to,
    settings_digest,
)

REQUIRED = inspect.Parameter.empty

_ESTIMATORS = ("group_relative", "leave_one_out", "batch_normalized", "maxrl", "gdpo")
# An option with one of these names is a function, whatever its annotation.
BUILT_IN: dict[str, Mapping[str, Function]] = {
    "loss": {name: getattr(losses, name) for name in losses.__all__},
    "kl_estimator": {name: getattr(losses, name) for name in losses.__all__ if name.startswith("kl_")},
    "value_loss": {"clipped_value": losses.clipped_value},
    "advantage": {name: getattr(advantages, name) for name in _ESTIMATORS},
    "reduction": {name: getattr(reductions, name) for name in reductions.__all__},
    "reward": scoring.by_name(),
    "env": envs.BUILT_IN | benchmarks.ENVIRONMENTS,
}
# For a recipe that has one of these parameters and does not describe it.
_USUAL_HELP = {
    "reward": "What to maximise: functions or reward models. Several add up, as in final_number,0.2*my.py:style.",
    "advantage": "How rewards become advantages.",
    "group_size": "Completions for each prompt.",
    "eval_temperature": "The temperature of evaluation; 0 is greedy.",
}
DATA_OPTIONS = ("data", "eval_data", "test_data")
_BOOLEANS = {"true": True, "false": False}


@dataclasses.dataclass(frozen=True)
class Option:
    name: str
    type: Any
    default: Any
    help: str = ""
    has_own_names: bool = False  # instead of those in `BUILT_IN`

    @property
    def is_recipe(self) -> bool:
        """A parameter that takes a method names a recipe, whose flags are added to the others."""
        return Method in alternatives(self.type)

    @property
    def is_function(self) -> bool:
        if self.is_recipe or self.has_own_names:
            return False
        annotated = (typing.get_origin(self.type) or self.type) is collections.abc.Callable
        return self.name in BUILT_IN or annotated or (callable(self.default) and self.default is not REQUIRED)

    def names_a_function(self, value: Any) -> bool:
        """An option that takes text or a function, such as a judge, is a function only if it is given one."""
        may_be = any(typing.get_origin(kind) is collections.abc.Callable for kind in alternatives(self.type))
        return self.is_function or (may_be and not self.is_recipe and (_is_code(value) or ".py:" in str(value)))


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, optax.GradientTransformation)


@dataclasses.dataclass
class Resolved:
    """Options after checking.

    Attributes:
        values: Each option's value, ready to pass.
        arguments: The same as JSON, with every function's hyperparameters, for the run's record.
    """

    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    arguments: Arguments = dataclasses.field(default_factory=dict)

    def call(self, target: Function) -> Any:
        """Call a function or dataclass with its options, building those of its parameters that are dataclasses."""

        def argument(option: Option) -> Any:
            if _is_group(option):
                return self.call(option.type)
            value = self.values[option.name]
            return self.call(value) if option.is_recipe and callable(value) else value

        return target(**{option.name: argument(option) for option in _parameters(target)})


def find_recipe(method: Any) -> Any:
    return load_function(method, RECIPES, "method") if isinstance(method, str) else method


def options_of(*targets: Function, given: Mapping[str, Any] | None = None) -> dict[str, Option]:
    """The parameters of these functions or dataclasses. One that is itself a dataclass stands for its fields.

    `given` chooses the recipe of a parameter that takes a method.
    """
    options: dict[str, Option] = {}
    for target in targets:
        for option in _parameters(target):
            found = options_of(option.type) if _is_group(option) else {option.name: option}
            if _is_group(option) and isinstance(option.default, option.type):
                found = {
                    k: dataclasses.replace(o, default=getattr(option.default, k, o.default)) for k, o in found.items()
                }
            if option.is_recipe:
                found |= _options_of_wrapped(option, (given or {}).get(option.name, option.default))
            for name in found:
                require(name not in options, f"{name_of(target)} has a parameter {name}, but {flag(name)} is taken.")
            options |= found
    return options


def _options_of_wrapped(option: Option, value: Any) -> dict[str, Option]:
    inner = find_recipe(value)
    if inner is REQUIRED or not callable(inner):
        return {}
    about = f"{flag(option.name)} cannot be {name_of(inner)}"
    require(not any(own.is_recipe for own in _parameters(inner)), f"{about}, which wraps a method too.")
    require(issubclass(method_type(inner), Method), f"{about}, which trains no language model.")
    return options_of(inner)


def require_known(options: Mapping[str, Option], given: Mapping[str, Any], command: str) -> None:
    for name in given:
        owner, dot, _ = name.partition(".")
        if owner not in options or (dot and not options[owner].names_a_function(given.get(owner))):
            hint = did_you_mean(flag(name), map(flag, options)) or f" See `jaxpo {command} --help-all`."
            raise InputError(f"{command} has no option {flag(name)}.{hint}")


def resolve(options: Mapping[str, Option], given: Mapping[str, Any], command: str) -> Resolved:
    """Check and convert values, which are text from the command line or objects from Python."""
    require_known(options, given, command)
    given = with_implied_reward(options, given)
    missing = [flag(name) for name, option in options.items() if given.get(name, option.default) is REQUIRED]
    require(not missing, f"{command} needs {', '.join(missing)}.")

    resolved = Resolved()
    for name, option in options.items():
        value = given.get(name, option.default)
        settings = {key.partition(".")[2]: item for key, item in given.items() if key.startswith(f"{name}.")}
        if option.is_recipe:
            _resolve_recipe(resolved, name, value)
        elif option.names_a_function(value) and value is not None:
            _resolve_functions(resolved, name, value, settings)
        else:
            require(not settings, f"{flag(name)} is not given, so it has no settings.")
            resolved.values[name] = _convert(option, value) if name in given else value
            resolved.arguments[name] = _as_json(resolved.values[name])
    return resolved


def with_implied_reward(options: Mapping[str, Option], given: Mapping[str, Any]) -> dict[str, Any]:
    """A method that needs a reward takes its environment's."""
    is_implied = given.get("env") is not None and "reward" in options and options["reward"].default is REQUIRED
    return {"reward": "env", **given} if is_implied else dict(given)


def _resolve_recipe(resolved: Resolved, name: str, value: Any) -> None:
    recipe = resolved.values[name] = find_recipe(value)
    require(callable(recipe) or isinstance(recipe, Method), f"{flag(name)} must be a method, not {value!r}.")
    given_as = value if isinstance(value, str) else None
    resolved.arguments[name] = reference_to(recipe, given_as) if callable(recipe) else _as_json(recipe)


def _resolve_functions(resolved: Resolved, name: str, value: Any, settings: Mapping[str, Any]) -> None:
    """Load the function or functions of an option, and bind settings such as `--loss.clip`."""
    if name == "reward":
        weighted = scoring.resolve_rewards(value)
    else:
        function = value
        if name == "optimizer":
            function = load_named(value, name, _is_code) if isinstance(value, str) else value
            function = function if callable(function) else Ready(function)
        elif isinstance(value, str):
            function = load_function(value, BUILT_IN.get(name, {}), name)
        require(callable(function), f"{flag(name)} must be a name or a function, not {value!r}.")
        weighted = (Reward(function, given_as=value if isinstance(value, str) else None),)

    references = [scoring.with_prefix(item, reference_to(item.function, item.given_as)) for item in weighted]
    resolved.arguments[name] = ",".join(references)
    known = [key for item in weighted for key in hyperparameters_of(item.function)]
    for key in settings:
        about = f"{' and '.join(item.name for item in weighted)} has no keyword-only parameter {key!r}"
        require(
            key in known,
            f"{flag(f'{name}.{key}')}: {about}; it has {', '.join(known) or 'none'}.{did_you_mean(key, known)}",
        )

    bound = []
    for item in weighted:
        chosen = {}
        for key, parameter in hyperparameters_of(item.function).items():
            label = f"{name}.{key}"
            if key in settings:
                chosen[key] = _convert(_option(label, parameter), settings[key])
            if (setting := chosen.get(key, parameter.default)) is not REQUIRED:
                # Two rewards may give one name different values.
                is_free = resolved.arguments.get(label, _as_json(setting)) == _as_json(setting)
                resolved.arguments[label if is_free else f"{name}.{item.name}.{key}"] = _as_json(setting)
        bound.append(dataclasses.replace(item, function=functools.partial(item.function, **chosen)) if chosen else item)
    resolved.values[name] = tuple(bound) if name == "reward" else bound[0].function


def _parameters(target: Function) -> list[Option]:
    try:
        parameters = inspect.signature(target, eval_str=True).parameters
    except NameError:  # annotations that only a type checker can read
        parameters = inspect.signature(target).parameters
    described = {p.arg_name: p.description or "" for p in docstring_parser.parse(inspect.getdoc(target) or "").params}
    described = _USUAL_HELP | described
    named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [_option(p.name, p, " ".join(described.get(p.name, "").split())) for p in named]


def _option(name: str, parameter: inspect.Parameter, help: str = "") -> Option:
    kind, default = parameter.annotation, parameter.default
    if isinstance(kind, str):
        kind = {"float": float, "int": int, "bool": bool, "str": str}.get(kind, REQUIRED)
    if kind is REQUIRED:
        typed = isinstance(default, bool | int | float | str | tuple) or dataclasses.is_dataclass(default)
        kind = type(default) if typed else Any
    if NameOrFunction in alternatives(kind):
        return Option(name, str | Function, default, help, has_own_names=True)
    return Option(name, kind, default, help)


def _is_group(option: Option) -> bool:
    return dataclasses.is_dataclass(option.type) and not option.is_recipe and option.name not in BUILT_IN


def alternatives(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)


def describe_type(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return " or ".join(map(str, typing.get_args(kind)))
    if (typing.get_origin(kind) or kind) in (tuple, list):
        return "a list with commas"
    if typing.get_origin(kind) is collections.abc.Callable:
        return "file.py:function"
    names = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    return names.get(kind, getattr(kind, "__name__", str(kind)))


def _convert(option: Option, value: Any) -> Any:
    kinds = [kind for kind in alternatives(option.type) if kind is not type(None)]
    if value is None and (len(kinds) < len(alternatives(option.type)) or option.default is None):
        return None
    if callable(value) and "." in option.name:  # a schedule
        return value
    if "." in option.name and option.type in (int, float) and ".py:" in str(value):
        return load_function(value, {}, f"schedule of {flag(option.name)}")
    if option.name in DATA_OPTIONS and str in kinds:
        value = given_rows.as_source(value, flag(option.name))
    for kind in kinds:
        if typing.get_origin(kind) is collections.abc.Callable and len(kinds) > 1:
            continue
        try:
            return _as(kind, os.fspath(value) if isinstance(value, os.PathLike) else value)
        except (ValueError, KeyError, OverflowError):
            continue
    raise InputError(f"{flag(option.name)} must be {' or '.join(map(describe_type, kinds))}, not {value!r}.")


def _as(kind: Any, value: Any) -> Any:
    """The value as that type; raises ValueError or KeyError if it is not one."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is Literal:
        return {str(choice): choice for choice in arguments}[str(value)]
    if origin in (tuple, list, collections.abc.Sequence):
        items = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
        return (list if origin is list else tuple)(_as(arguments[0] if arguments else Any, item) for item in items)
    if kind is bool:
        return _BOOLEANS[str(value).lower()]
    if kind in (int, float):
        is_numeric = isinstance(value, str | (numbers.Integral if kind is int else numbers.Real))
        if not is_numeric or isinstance(value, bool) or not math.isfinite(kind(value)):
            raise ValueError(value)
        return kind(value)
    if kind is Any:
        return _guess(value) if isinstance(value, str) else value
    if inspect.isclass(origin) and issubclass(origin, os.PathLike):
        return kind(value)
    if inspect.isclass(origin) and not isinstance(value, origin):
        raise ValueError(value)
    return value


def _guess(text: str) -> Any:
    for kind in (int, float, bool):
        try:
            return _as(kind, text)
        except (ValueError, KeyError):
            continue
    return text


def _as_json(value: Any) -> Any:
    """A form that is the same in every process. Anything but plain data becomes a description in angle brackets."""
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, set | frozenset):
        return f"<{sorted(map(str, value))}>"
    return f"<{name_of(value)} {settings_digest(value)}>"
