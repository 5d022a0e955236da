"""Walk from a method to every function, class and value of the user's that it reaches, with a digest of each."""

import ast
import collections
import contextlib
import dataclasses
import dis
import functools
import hashlib
import importlib
import importlib.util
import inspect
import re
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxpo.identity import files, source

SOURCE = "the source of "
_DEEPEST = 24
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_SHOWN_BY_REPR = ("pathlib", "fractions", "decimal", "datetime", "string", "operator", "urllib")
# What differs from process to process without changing a result. Such a value goes by the statement that sets it.
_PASSING = re.compile(
    r"\b(?:time|monotonic|perf_counter|now|today|strftime|getpid|uuid\d|mkdtemp|mkstemp|gethostname|getcwd|cwd|home)\("
    r"|(?:environ|getenv)\b.*(?:KEY|SECRET|PASSWORD|TOKEN\b)"
)


class _Value(NamedTuple):
    digest: str
    code: list[Any]  # the user's functions and classes inside it


# A value as a run left it, and as it was before. Counters and caches are not edits.
_before: dict[tuple[str, str], _Value] = {}


@dataclasses.dataclass(frozen=True)
class Identity:
    """
    Attributes:
        parts: A digest for each thing that an edit could change, under a name for messages.
        functions: The user's functions that were reached.
    """

    roots: tuple[Any, ...]
    parts: dict[str, str]
    functions: list[Any]
    _values: list[tuple[str, _Value]]

    @property
    def files(self) -> dict[str, str]:
        """What these functions have read so far, or their modules as they were imported."""
        codes = (code for function in self.functions for code in source.within(function.__code__))
        return files.read_by({(code.co_filename, name) for code in codes for name in (code.co_qualname, "<module>")})

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Note the files that the code reads meanwhile, and the values that it changes itself."""
        try:
            with files.watched() if self.functions else contextlib.nullcontext():
                yield
        finally:
            earlier = collections.defaultdict(list)
            for name, value in self._values:
                earlier[name].append(value)
            for name, value in _Walk(self.roots).seen_values:
                if earlier[name] and (was := earlier[name].pop(0)).digest != value.digest:
                    _before[name, value.digest] = was


def identify(*roots: Any) -> Identity:
    walk = _Walk(roots)
    parts = {name: _digest(*digests) for name, digests in walk.parts.items()}
    return Identity(roots, parts, walk.functions, walk.values)


def digest_with_settings(value: Any) -> str:
    """Also of what jaxpo's own functions were given. It may change between releases."""
    return _digest(_Description().of(value, 0, False), *identify(value).parts.values())


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()[:16]


def _is_users(item: Any) -> bool:
    if inspect.isfunction(item):
        is_tuples = str(item.__globals__.get("__name__")).startswith("namedtuple_")
        is_generated = item.__code__.co_filename.startswith("<") and re.fullmatch(r"__\w+__", item.__name__)
        return source.is_users(item.__code__.co_filename) and not (is_generated or is_tuples)
    module = item if inspect.ismodule(item) else inspect.getmodule(item)
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    return source.is_users(file) if file else getattr(module, "__name__", "") == "__main__"


def _closure(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not set yet
            found[name] = cell.cell_contents
    return found


class _Description:
    """A value as text that is the same in every process. The user's code in it goes by name, and is set aside."""

    def __init__(self, attributes: Collection[str] = ()) -> None:
        self.code: list[Any] = []
        self.is_opaque = False  # whether it holds a library's object that cannot be read
        self._attributes, self._seen = attributes, dict[int, Any]()

    def of(self, item: Any, depth: int = 0, is_given: bool = False) -> str:
        """With `is_given`, the value is jaxpo's, and only the user's objects inside it are of interest."""
        if type(item) in _SCALARS:
            return repr(item)
        if id(item) in self._seen or depth > _DEEPEST:
            return type(item).__name__
        if not isinstance(item, tuple | frozenset) and not inspect.isfunction(item):
            self._seen[id(item)] = item

        def each(items: Any) -> list[str]:
            return [self.of(one, depth + 1, is_given) for one in items]

        if inspect.isfunction(item) or inspect.isclass(item):
            name = item.__qualname__
            if _is_users(item):
                self.code.append(item)
                return name
            if inspect.isclass(item) or not item.__closure__:
                return f"{str(item.__module__).partition('.')[0]}.{item.__name__}"
            self._seen[id(item)] = item
            return f"{name}{each(_closure(item).values())}"
        if inspect.ismodule(item):
            names = sorted(vars(item).keys() & self._attributes) if _is_users(item) else []
            if _is_users(item) and "getattr" in self._attributes:
                names = sorted(name for name in vars(item) if not name.startswith("__"))
            self.code += [_Global(vars(item), name, frozenset(self._attributes)) for name in names]
            return item.__name__
        if is_given and (_is_users(type(item)) or (isinstance(item, functools.partial) and _is_users_call(item))):
            self.code.append(_Given(item))
            return ""
        if isinstance(item, Mapping) and not type(item).__module__.startswith("os"):
            inner = each(part for pair in list(item.items()) for part in pair)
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
        if isinstance(item, (*_SCALARS, range, np.generic, np.dtype, np.ufunc)) or library in _SHOWN_BY_REPR:
            return [re.sub(r" at 0x\w+", "", repr(item)), *each([getattr(item, "template", None)])]
        if hasattr(kind, "__array__") and library in ("numpy", "jax", "jaxlib", "pandas", "torch"):
            with contextlib.suppress(TypeError, RuntimeError):  # a random key, or an array that is gone
                array = np.asarray(item)
                content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
                return [str(array.shape), hashlib.sha256(content).hexdigest()]
        if dataclasses.is_dataclass(item) and not _is_users(kind):
            return each(getattr(item, field.name, None) for field in dataclasses.fields(item) if field.compare)
        if _is_users(kind) or kind.__name__ in ("SimpleNamespace", "Namespace"):
            slots = {name: getattr(item, name, None) for name in getattr(kind, "__slots__", ())}
            return each([getattr(item, "__dict__", {}) | slots])
        if (wrapped := inspect.getattr_static(item, "__wrapped__", None)) is not None:  # by jit, cache or staticmethod
            return each([item.__wrapped__ if inspect.isdatadescriptor(wrapped) else wrapped])
        self.is_opaque = True
        return []


def _is_users_call(item: functools.partial[Any]) -> bool:
    """Whether it binds more than the numbers and texts that a run's arguments hold."""
    return bool(item.args) or not all(type(value) in _SCALARS for value in item.keywords.values())


class _Given(NamedTuple):
    """An object of the user's that jaxpo was handed."""

    item: Any


class _Global(NamedTuple):
    namespace: dict[str, Any]
    name: str
    attributes: frozenset[str]  # those that may be read from it, if it is a module


class _Walk:
    def __init__(self, roots: tuple[Any, ...]) -> None:
        self.parts: dict[str, list[str]] = collections.defaultdict(list)
        self.functions: list[Any] = []
        self.values: list[tuple[str, _Value]] = []  # as they were before any run changed them
        self.seen_values: list[tuple[str, _Value]] = []
        given = _Description()
        given.of(roots, is_given=True)
        self._waiting, done = collections.deque(given.code), dict[Any, Any]()
        while self._waiting:
            item = self._waiting.popleft()
            key: Any = id(item.item if isinstance(item, _Given) else item)
            if isinstance(item, _Global):
                is_module = inspect.ismodule(item.namespace[item.name])
                key = id(item.namespace), item.name, item.attributes if is_module else None
            if key not in done:
                done[key] = item
                self._visit(item)

    def _visit(self, item: Any) -> None:
        if isinstance(item, _Given):
            named = getattr(item.item, "func", item.item)
            self._value(f"the settings of {getattr(named, '__name__', type(named).__name__)}", item.item)
        elif isinstance(item, _Global):
            self._global(item)
        elif inspect.isclass(item):
            members = {
                k: v
                for k, v in vars(item).items()
                if (inspect.isfunction(v) and _is_users(v)) or not k.startswith(("__", "_abc"))
            }
            self._value(f"the class {item.__qualname__}", [item.__bases__, members])
        else:
            self._function(item)

    def _function(self, function: types.FunctionType) -> None:
        code, name = function.__code__, function.__code__.co_qualname.replace(".<locals>", "")
        self.functions.append(function)
        self.parts[SOURCE + name].append(source.text_of(code, code.co_filename))
        steps = [step for inner in source.within(code) for step in dis.get_instructions(inner)]
        attributes = frozenset(one for inner in source.within(code) for one in inner.co_names)
        for variable, value in _closure(function).items():
            self._value(f"the value of {variable} in {name}", value, attributes)
        if function.__defaults__ or function.__kwdefaults__ or vars(function):
            self._value(f"the defaults of {name}", [function.__defaults__, function.__kwdefaults__, vars(function)])
        read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        for variable in sorted(
            function.__globals__.keys() if "globals" in read else read & function.__globals__.keys()
        ):
            if not variable.startswith("__"):
                self._waiting.append(_Global(function.__globals__, variable, attributes))
        for module in (step.argval for step in steps if step.opname == "IMPORT_NAME"):
            self._imported(module, attributes)

    def _imported(self, module: str, attributes: frozenset[str]) -> None:
        """Inside a function, which would import it when it is first called."""
        with contextlib.suppress(Exception):  # that call reports it
            found = importlib.util.find_spec(module.partition(".")[0])
            place = found and (found.origin or next(iter(found.submodule_search_locations or ())))
            if place and "/" in place and source.is_users(place):
                self._value(f"the module {module}", importlib.import_module(module), attributes)

    def _global(self, item: _Global) -> None:
        value, name = item.namespace[item.name], f"the value of {item.name}"
        statements = source.assignments(item.name, item.namespace.get("__file__") or "")
        text = "\n".join(map(ast.unparse, statements))
        description = _Description(item.attributes)
        spelt = description.of(value)
        is_passing = _PASSING.search(text) or ("__file__" in text and str(value).startswith("/"))
        if is_passing or description.is_opaque:
            spelt = text + spelt * (not is_passing)
            used = {node.id for one in statements for node in ast.walk(one) if isinstance(node, ast.Name)}
            others = sorted(used & item.namespace.keys() - {item.name, "__file__"})
            description.code += [_Global(item.namespace, other, item.attributes) for other in others]
        self._note(name, _Value(_digest(spelt), description.code))

    def _value(self, name: str, value: Any, attributes: Collection[str] = ()) -> None:
        description = _Description(attributes)
        self._note(name, _Value(_digest(description.of(value)), description.code))

    def _note(self, name: str, value: _Value) -> None:
        self.seen_values.append((name, value))
        value = _before.get((name, value.digest), value)
        self.values.append((name, value))
        self.parts[name].append(value.digest)
        self._waiting += value.code
