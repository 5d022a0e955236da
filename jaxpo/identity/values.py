"""A value as text that is the same in every process. The user's code inside it goes by name, and is set aside."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxpo.identity import source

_DEEPEST = 24
SCALARS = (type(None), bool, int, float, complex, str, bytes)
_SHOWN_BY_REPR = ("pathlib", "fractions", "decimal", "datetime", "string", "operator", "urllib")
_LARGE = 1000  # items, from which plain data goes through JSON, which is far quicker


def _is_users(item: Any) -> bool:
    if inspect.isfunction(item):
        is_tuples = str(item.__globals__.get("__name__")).startswith("namedtuple_")
        is_generated = item.__code__.co_filename.startswith("<") and re.fullmatch(r"__\w+__", item.__name__)
        return source.is_users(item.__code__.co_filename) and not (is_generated or is_tuples)
    module = item if inspect.ismodule(item) else inspect.getmodule(item)
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    return source.is_users(file) if file else getattr(module, "__name__", "") == "__main__"


def closure(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not set yet
            found[name] = cell.cell_contents
    return found


def members(cls: type) -> dict[str, Any]:
    """Of those that Python or a library adds, only the fields' defaults."""
    found = {}
    for name, member in vars(cls).items():
        inner = inspect.unwrap(member) if name.startswith("__") and callable(member) else None
        if (inspect.isfunction(inner) and _is_users(inner)) or not name.startswith(("__", "_abc")):
            found[name] = member
        elif name in ("__dataclass_fields__", "__pydantic_fields__"):
            found[name] = {key: (field.default, field.default_factory) for key, field in member.items()}
    return found


class Description:
    """`attributes` are the names that the code at hand reads, and `read_anywhere` those that any of the user's does."""

    def __init__(self, attributes: Collection[str] = (), read_anywhere: frozenset[str] | None = None) -> None:
        self._read_anywhere, self.has_flags = read_anywhere, False
        self.code: list[Any] = []
        self.is_opaque = False  # whether it holds a library's object that cannot be read
        self._attributes, self._seen = attributes, dict[int, Any]()

    def of(self, item: Any, depth: int = 0, is_given: bool = False) -> str:
        """With `is_given`, the value is jaxpo's, and only the user's objects inside it are of interest."""
        try:
            return self._of(item, depth, is_given)
        except Exception:  # any object may refuse to be read
            self.is_opaque = True
            return type(item).__name__

    def _of(self, item: Any, depth: int, is_given: bool) -> str:
        if type(item) in SCALARS:
            return repr(item)
        if type(item) in (list, tuple, dict) and len(item) > _LARGE:
            with contextlib.suppress(TypeError, ValueError):
                return json.dumps(item)
        if id(item) in self._seen or depth > _DEEPEST:
            return type(item).__name__
        if not isinstance(item, tuple | frozenset) and not inspect.isfunction(item):
            self._seen[id(item)] = item

        def each(items: Any) -> list[str]:
            return [self.of(one, depth + 1, is_given) for one in items]

        if is_given and str(getattr(item, "__module__", "")).startswith("optax"):  # its settings are in its closures
            self.code.append(Given(item))
            return ""
        if inspect.isfunction(item) or inspect.isclass(item):
            name = item.__qualname__
            if _is_users(item):
                self.code.append(item)
                return name
            if inspect.isclass(item) or not item.__closure__:
                return f"{str(item.__module__).partition('.')[0]}.{item.__name__}"
            self._seen[id(item)] = item
            return f"{name}{each(closure(item).values())}"
        if inspect.ismodule(item):
            names = sorted(vars(item).keys() & self._attributes) if _is_users(item) else []
            if _is_users(item) and (depth or "getattr" in self._attributes):
                names = sorted(name for name in vars(item) if not name.startswith("__"))
            self.code += [Global(vars(item), name, frozenset(self._attributes)) for name in names]
            return item.__name__
        if is_given and (_is_users(type(item)) or (isinstance(item, functools.partial) and _is_users_call(item))):
            self.code.append(Given(item))
            return ""
        if isinstance(item, Mapping) and not type(item).__module__.startswith("os"):
            inner = each(part for pair in list(item.items()) for part in pair)
            inner += each([getattr(item, "default_factory", None), vars(item) if _is_users(type(item)) else None])
        elif isinstance(item, tuple | list | collections.deque):
            inner = each(list(item))
        elif isinstance(item, set | frozenset):
            inner = sorted(each(sorted(item, key=lambda one: getattr(one, "__qualname__", ""))))
        else:
            inner = self._of_object(item, each)
        return f"{self.of(type(item), depth) if _is_users(type(item)) else type(item).__name__}{inner}"

    def _of_object(self, item: Any, each: Any) -> list[str]:
        kind, library = type(item), str(type(item).__module__).partition(".")[0]
        if isinstance(item, functools.partial):
            return each([item.func, item.args, item.keywords])
        if inspect.ismethod(item):
            return each([item.__func__, item.__self__])
        if inspect.isbuiltin(item):
            return [item.__qualname__, *each([] if inspect.ismodule(item.__self__) else [item.__self__])]
        if isinstance(item, property | functools.cached_property):
            return each([getattr(item, "fget", None) or getattr(item, "func", None)])
        if isinstance(item, re.Pattern):
            return each([item.pattern, item.flags])
        if isinstance(item, (*SCALARS, range, np.generic, np.dtype, np.ufunc)) or library in _SHOWN_BY_REPR:
            return [
                re.sub(r" at 0x\w+", "", str(item) if library == "datetime" else repr(item)),
                *each([getattr(item, "template", None)]),
            ]
        if hasattr(kind, "__array__") and library in ("numpy", "jax", "jaxlib", "pandas", "torch"):
            with contextlib.suppress(TypeError, RuntimeError):  # a random key, or an array that is gone
                array = np.asarray(item)
                content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
                return [str(array.shape), hashlib.sha256(content).hexdigest()]
        if dataclasses.is_dataclass(item) and not _is_users(kind):
            return each(getattr(item, field.name, None) for field in dataclasses.fields(item) if field.compare)
        if kind.__name__ in ("SimpleNamespace", "Namespace"):  # a script's flags, of which only some matter
            self.has_flags, read = True, self._read_anywhere
            is_whole = read is None or read & {"vars", "getattr", "__dict__"}
            return each([{name: value for name, value in vars(item).items() if is_whole or name in (read or ())}])
        if _is_users(kind):
            slots = {name: getattr(item, name, None) for name in getattr(kind, "__slots__", ())}
            return each([getattr(item, "__dict__", {}) | slots])
        if (wrapped := inspect.getattr_static(item, "__wrapped__", None)) is not None:  # by jit, cache or staticmethod
            rules = (getattr(item, name, None) for name in ("fwd", "bwd", "jvp"))  # of a custom derivative
            return each([item.__wrapped__ if inspect.isdatadescriptor(wrapped) else wrapped, *filter(None, rules)])
        self.is_opaque = True
        return []


def _is_users_call(item: functools.partial[Any]) -> bool:
    """Whether it binds more than the numbers and texts that a run's arguments hold."""
    return bool(item.args) or not all(type(value) in SCALARS for value in item.keywords.values())


class Given(NamedTuple):
    """An object of the user's that jaxpo was handed."""

    item: Any


class Global(NamedTuple):
    namespace: dict[str, Any]
    name: str
    attributes: frozenset[str]  # those that may be read from it, if it is a module
