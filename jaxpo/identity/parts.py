"""Walk from a method to every function, class and value of the user's that it reaches, with a digest of each."""

import ast
import collections
import contextlib
import dataclasses
import dis
import hashlib
import importlib
import importlib.util
import inspect
import types
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from jaxpo.identity import files, passing, source
from jaxpo.identity.values import SCALARS, Description, Given, Global, closure, members

SOURCE, GLOBAL = "the source of ", "the value of "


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

    @property
    def caches(self) -> list[str]:
        """The values that the code has changed, if it also writes files. Another process may load them from those."""
        if not files.written_by({function.__code__.co_filename for function in self.functions}):
            return []
        now = _walk(self.roots).seen_values
        known = {(name, value.digest) for name, value in self._values}
        return sorted({name for name, value in now if (name, value.digest) not in known})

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
            for name, value in _walk(self.roots).seen_values:
                if earlier[name] and (was := earlier[name].pop(0)).digest != value.digest:
                    _before[name, value.digest] = was


def identify(*roots: Any) -> Identity:
    walk = _walk(roots)
    parts = {name: _digest(*digests) for name, digests in walk.parts.items()}
    return Identity(roots, parts, walk.functions, walk.values)


def _walk(roots: tuple[Any, ...]) -> "_Walk":
    first = _Walk(roots)
    return _Walk(roots, first.names) if first.has_flags else first


def digest_with_settings(value: Any) -> str:
    """Also of what jaxpo's own functions were given. It may change between releases."""
    return _digest(Description().of(value, 0, False), *identify(value).parts.values())


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()[:16]


class _Walk:
    def __init__(self, roots: tuple[Any, ...], read_anywhere: frozenset[str] | None = None) -> None:
        self._read_anywhere, self.has_flags, self.names = read_anywhere, False, frozenset[str]()
        self.parts: dict[str, list[str]] = collections.defaultdict(list)
        self.functions: list[Any] = []
        self.values: list[tuple[str, _Value]] = []  # as they were before any run changed them
        self.seen_values: list[tuple[str, _Value]] = []
        given = Description()
        given.of(roots, is_given=True)
        self._waiting, done = collections.deque(given.code), dict[Any, Any]()
        while self._waiting:
            item = self._waiting.popleft()
            key: Any = id(item.item if isinstance(item, Given) else item)
            if isinstance(item, Global):
                is_module = inspect.ismodule(item.namespace[item.name])
                key = id(item.namespace), item.name, item.attributes if is_module else None
            if key not in done:
                done[key] = item
                self._visit(item)
        if self.names & {"tools", "__doc__", "getdoc"}:  # a tool's is a prompt
            for function in self.functions:
                if function.__doc__:
                    self.parts[f"the docstring of {function.__name__}"].append(
                        _digest(inspect.cleandoc(function.__doc__))
                    )

    def _visit(self, item: Any) -> None:
        if isinstance(item, Given):
            named = getattr(item.item, "func", item.item)
            self._value(f"the settings of {getattr(named, '__name__', type(named).__name__)}", item.item)
        elif isinstance(item, Global):
            self._global(item)
        elif inspect.isclass(item):
            self._value(f"the class {item.__qualname__}", [item.__bases__, members(item)])
        else:
            self._function(item)

    def _function(self, function: types.FunctionType) -> None:
        code, name = function.__code__, function.__code__.co_qualname.replace(".<locals>", "")
        self.functions.append(function)
        self.parts[SOURCE + name].append(source.text_of(code, code.co_filename))
        steps = [step for inner in source.within(code) for step in dis.get_instructions(inner)]
        attributes = frozenset(one for inner in source.within(code) for one in inner.co_names)
        self.names |= attributes
        for variable, value in closure(function).items():
            self._value(f"the variable {variable} of {name}", value, attributes)
        if function.__defaults__ or function.__kwdefaults__ or vars(function):
            self._value(f"the defaults of {name}", [function.__defaults__, function.__kwdefaults__, vars(function)])
        read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        for variable in sorted(
            function.__globals__.keys() if "globals" in read else read & function.__globals__.keys()
        ):
            if not variable.startswith("__"):
                self._waiting.append(Global(function.__globals__, variable, attributes))
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME" and type(level.argval) is int:
                module = "." * level.argval + step.argval
                inner = (f"{module}.{one}" if step.argval else module + one for one in names.argval or ())
                for one in (module, *inner):
                    self._imported(one, function.__globals__.get("__package__"), attributes)
        if "import_module" in attributes:
            for step in steps:
                if type(step.argval) is str and step.opname == "LOAD_CONST":
                    self._imported(step.argval, None, attributes)

    def _imported(self, module: str, package: str | None, attributes: frozenset[str]) -> None:
        """Inside a function, which would import it when it is first called."""
        with contextlib.suppress(Exception):  # that call reports it
            module = importlib.util.resolve_name(module, package)
            found = importlib.util.find_spec(module.partition(".")[0])
            place = found and (found.origin or next(iter(found.submodule_search_locations or ())))
            if place and "/" in place and source.is_users(place):
                self._value(f"the module {module}", importlib.import_module(module), attributes)

    def _global(self, item: Global) -> None:
        value, description = item.namespace[item.name], Description(item.attributes, self._read_anywhere)
        statements = source.assignments(item.name, item.namespace.get("__file__") or "")
        text, spelt = "\n".join(map(ast.unparse, statements)), description.of(value)
        is_single = type(value) in SCALARS or type(value).__module__.startswith(("pathlib", "datetime", "uuid"))
        is_passing = is_single and (passing.CALL.search(text) or ("__file__" in text and str(value).startswith("/")))
        if is_passing or description.is_opaque:
            spelt = text if is_passing else text + spelt
            used = {node.id for one in statements for node in ast.walk(one) if isinstance(node, ast.Name)}
            others = sorted(used & item.namespace.keys() - {item.name, "__file__"})
            description.code += [Global(item.namespace, other, item.attributes) for other in others]
        self._note(f"{GLOBAL}{item.name}", spelt, description)

    def _value(self, name: str, value: Any, attributes: Collection[str] = ()) -> None:
        description = Description(attributes, self._read_anywhere)
        self._note(name, description.of(value), description)

    def _note(self, name: str, spelt: str, description: Description) -> None:
        value = _Value(_digest(passing.masked(spelt)), description.code)
        self.has_flags |= description.has_flags
        self.seen_values.append((name, value))
        value = _before.get((name, value.digest), value)
        self.values.append((name, value))
        self.parts[name].append(value.digest)
        self._waiting += value.code
