"""Find functions named as `file.py:function`, read their signatures, and describe their failures."""

import dataclasses
import functools
import hashlib
import importlib.util
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import numpy as np

from jaxpo.errors import InputError, did_you_mean, first_line, flag, require
from jaxpo.identity import files
from jaxpo.identity.source import is_users

__all__ = ["Function", "describe_failure", "hyperparameters_of", "inputs_of", "load_function", "name_of"]

Function = Callable[..., Any]
# For an option such as `loss`, if its recipe has built-in names of its own, and so loads the function itself.
NameOrFunction = Annotated[str | Function, "own names"]

_MODULE_PREFIX = "jaxpo_user_"

_neighbours: dict[str, Path] = {}  # the user's modules that the named files have imported
_folders: list[str] = []  # of the named files, where they were added to the import path
_loaded_from: dict[str, str] = {}  # a digest of each of those, and of each file that an import read


def load_function(spec: str, builtins: Mapping[str, Function], what: str) -> Function:
    """A built-in function by name, or the user's as `file.py:function`."""
    if spec in builtins:
        return builtins[spec]
    if not spec.rpartition(":")[0].endswith(".py"):
        choices = f"one of {', '.join(builtins)}, or " if builtins else ""
        raise InputError(f"Unknown {what} {spec!r}. Give {choices}file.py:function.{did_you_mean(spec, builtins)}")
    return load_named(spec, what)


def load_named(spec: str, what: str, suits: Callable[[Any], bool] = callable) -> Any:
    """What `file.py:name` is."""
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    require(path.is_file(), f"The {what} {spec} names a file that does not exist: {file}.")
    _forget_if_outdated(path.parent)
    module = _load_module(path, path.read_bytes())
    function = getattr(module, name, None)
    if not suits(function):
        defined = [key for key, value in vars(module).items() if suits(value)]
        raise InputError(f"{file} has no function {name!r} to use as the {what}.{did_you_mean(name, defined)}")
    return function


def _forget_if_outdated(folder: Path) -> None:
    """In a notebook, the next run must see an edit to what a named file imports or reads, and its own neighbours."""
    own = ((folder / f"{name}.py", file) for name, file in _neighbours.items())
    if files.changed(_loaded_from) or any(here != file and here.exists() for here, file in own):
        for name in _neighbours:
            sys.modules.pop(name, None)
        _neighbours.clear()
        _loaded_from.clear()
        _load_module.cache_clear()


@functools.cache
def _load_module(path: Path, source: bytes) -> ModuleType:
    """Run a file once per content, so that its functions keep their compiled steps and edits are still seen."""
    # The name holds no folder, so classes saved in a checkpoint are found again after the project moves.
    spec = importlib.util.spec_from_file_location(_MODULE_PREFIX + path.stem, path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) in _folders or str(path.parent) not in sys.path:  # as for a script, it can import neighbours
        _folders[:] = dict.fromkeys([str(path.parent), *_folders])
        sys.path[:] = [entry for entry in sys.path if entry not in _folders] + _folders
    # Python takes cached bytecode for current after an edit of the same length within the same second.
    earlier, spared, sys.dont_write_bytecode = set(sys.modules), sys.dont_write_bytecode, True
    try:
        with files.watched():
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise InputError(f"{path} failed while being imported: {describe_failure(error)}") from error
    finally:
        sys.dont_write_bytecode = spared
    imported = {name: getattr(sys.modules[name], "__file__", None) for name in sys.modules.keys() - earlier}
    own = {name: file for name, file in imported.items() if file and Path(file).is_file() and is_users(file)}
    _neighbours.update({name: Path(file) for name, file in own.items()})
    read = files.read_by([(file, "<module>") for file in (str(path), *own.values())])
    _loaded_from.update({str(Path(name).absolute()): digest for name, digest in read.items()})
    _loaded_from.update({file: files.digest(Path(file)) for file in own.values()})
    return module


def unwrap(function: Function) -> tuple[Function, dict[str, Any]]:
    """The function under a `functools.partial`, and the keywords bound to it."""
    if isinstance(function, functools.partial) and not function.args:
        return function.func, dict(function.keywords)
    return function, {}


def name_of(function: Function) -> str:
    """Its name for messages, also under a `functools.partial`."""
    function = unwrap(function)[0]
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def reference_to(function: Function, given_as: str | None = None) -> str:
    """The text that names a function in a run's arguments: as it was typed, or else by its module."""
    if given_as is not None:
        return os.path.normpath(given_as)
    function = unwrap(function)[0]
    if is_built_in(function):
        return name_of(function)
    return f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', name_of(function))}"


def is_built_in(function: Function) -> bool:
    return str(getattr(unwrap(function)[0], "__module__", "")).startswith("jaxpo.")


def find_imported(reference: str) -> Any:
    """What `module:name` is, if that module is already imported. It never runs code."""
    module, _, name = reference.partition(":")
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))


def settings_digest(value: Any) -> str:
    """A digest of the functions and the unchanging values that something was composed from, through its closures."""
    seen: set[int] = set()

    def parts(item: Any) -> Any:
        if item is None or isinstance(item, int | float | str):
            return item
        if isinstance(item, functools.partial):
            return parts((item.func, item.args, item.keywords))
        if isinstance(item, tuple) or (isinstance(item, list) and any(map(dataclasses.is_dataclass, item))):
            return [parts(element) for element in item]
        if isinstance(item, dict):
            return {key: parts(as_named(key, element)) for key, element in item.items() if isinstance(key, str)}
        if dataclasses.is_dataclass(item):
            settings = ((field.name, getattr(item, field.name, None)) for field in dataclasses.fields(item))
            return [parts(as_named(*setting)) for setting in settings if is_in_names(*setting)]
        if not inspect.isfunction(item) or id(item) in seen:
            return type(item).__name__
        seen.add(id(item))
        closed = inspect.getclosurevars(item).nonlocals
        # The user's own lists and dicts are more likely caches than settings.
        kept = {k: v for k, v in closed.items() if is_built_in(item) or not isinstance(v, list | dict)}
        return [name_of(item), parts(kept)]

    return hashlib.sha256(repr(parts(value)).encode()).hexdigest()[:8]


def as_named(setting: Any, value: Any) -> Any:
    """A setting's value in the name of a run. Stored runs have False for this default, which changes no result."""
    return False if value is None and setting == "skip_no_signal" else value


def is_in_names(setting: Any, value: Any) -> bool:
    """A setting that release 0.1 lacked is part of a run's name only if it is set, so that stored runs keep theirs."""
    of_papers = ("hill_climb", "search", "bank_tasks", "ablate", "near_percentile")
    return value is not None or setting not in ("top_k", "top_p", "min_p", "stop", "source_names", *of_papers)


def source_digest(function: Function) -> str | None:
    """As the records of release 0.1 hold it."""
    try:
        return hashlib.sha256(inspect.getsource(unwrap(function)[0]).encode()).hexdigest()[:16]
    except (OSError, TypeError):
        return None


def parameters_of(function: Function) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def at_step(setting: float | Function, step: int, about: str) -> float:
    """A number, or what a function of the step gives for it. The first step is 1."""
    if not callable(setting):
        return setting
    try:
        value = float(setting(step))
    except Exception as error:
        raise InputError(f"{about}: {name_of(setting)} fails at step {step}: {describe_failure(error)}") from error
    require(math.isfinite(value), f"{about}: {name_of(setting)} gives {value} at step {step}.")
    return value


def inputs_of(function: Function) -> tuple[str, ...]:
    """The positional parameters, whose names say what the function needs."""
    parameters = inspect.signature(function).parameters.values()
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def hyperparameters_of(function: Function) -> dict[str, inspect.Parameter]:
    """The keyword-only parameters; values bound by `functools.partial` are their defaults."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}


def split_hyperparameters(function: Function, step: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The floats and the schedules, which are traced, at this step; and the rest, which are compiled in."""
    declared, floats, constants = hyperparameters_of(unwrap(function)[0]), dict[str, Any](), {}
    for name, parameter in hyperparameters_of(function).items():
        value, default = parameter.default, declared[name].default if name in declared else None
        missing = f"The loss {name_of(function)} has no default for {name}. Set {flag('loss.' + name)}."
        require(value is not parameter.empty, missing)
        about = f"The setting {name} of {name_of(function)}"
        is_float = isinstance(default, float) or parameter.annotation in (float, "float")
        if callable(value) and not is_float and (type(default) is int or parameter.annotation in (int, "int")):
            number = at_step(value, step, about)
            require(number == int(number), f"{about} is a whole number, but is {number} at step {step}.")
            floats[name] = np.int32(number)
        elif (
            isinstance(value, float | np.floating)
            or (isinstance(default, float) and value is not None)
            or (callable(value) and is_float)
        ):
            floats[name] = np.float32(at_step(value, step, about))
        else:
            constants[name] = tuple(value) if isinstance(value, list) else value
    return floats, constants


def describe_failure(error: BaseException) -> str:
    """An exception in one line, with the last line of the user's own code that it passed through."""
    package = str(Path(__file__).parent)
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not f.filename.startswith((package, sys.base_prefix + "/lib", "<frozen"))]
    own = [f for f in own if "site-packages" not in f.filename]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {first_line(error)}{place}"
