"""The digest by which release 0.1 named a point's runs, so that a sweep of that release finds them. It is frozen."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxpo.context.method import Slot
from jaxpo.models import hub
from jaxpo.runs import folder
from jaxpo.runs.procedure import Procedure
from jaxpo.sweeps import contents, record
from jaxpo.usercode import as_named, is_built_in, is_in_names, name_of, source_digest

_DEEPEST = 12
# A cached function holds the name of its module.
_MOVED = {"jaxpo.envs.search": "jaxpo.envs.corpus"}


def digest(chosen: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    """From the arguments that differ from their defaults, and the options as they were given."""
    chosen = {name: value for name, value in chosen.items() if (name, value) != ("chat", False)}
    names = contents.names_in(value for value in chosen.values() if not str(value).startswith(f"{record.WARM_STARTS}/"))
    named = {name: found for name in names if (found := _content_of(name))}
    objects = {key: _object_digest(value) for key, value in options.items() if _holds_code(value)}
    return hashlib.sha256(json.dumps([chosen, named, objects], sort_keys=True).encode()).hexdigest()


def _holds_code(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_code, value))
    return isinstance(value, Procedure | Slot) or callable(value)


def _content_of(name: str) -> str | None:
    file, _, function = name.rpartition(":")
    with contextlib.suppress(OSError, RuntimeError, ValueError, SyntaxError):
        if file.endswith(".py"):
            return _digest("\n".join(_reached(Path(file).expanduser(), function)))
        path = Path(name).expanduser()
        if any(path.glob("*.safetensors")):
            return hub.folder_fingerprint(path)
        return contents.content_of(name) if not path.is_dir() or folder.is_run(path) else None
    return None


def _object_digest(value: Any) -> str:
    """Of a function from Python: its source, and the values and the same module's functions that it reaches."""
    seen: set[int] = set()

    def parts(item: Any, depth: int) -> Any:
        if type(item) is str:
            return _MOVED.get(item, item)
        if item is None or isinstance(item, int | float | str | bytes | Path | np.generic):
            return item
        if isinstance(item, np.ndarray | jax.Array):
            return _digest(np.asarray(item).tobytes().hex())
        if isinstance(item, set | frozenset):
            return sorted(repr(parts(element, depth + 1)) for element in item)
        if depth > _DEEPEST or inspect.ismodule(item):
            return type(item).__name__
        if isinstance(item, dict):
            return [parts((key, as_named(key, own)), depth + 1) for key, own in item.items() if is_in_names(key, own)]
        if isinstance(item, tuple | list):
            return [parts(element, depth + 1) for element in item]
        if isinstance(item, functools.partial):
            return parts((item.func, item.args, item.keywords), depth)
        if inspect.ismethod(item):
            return parts((item.__func__, item.__self__), depth)
        if id(item) in seen or inspect.isclass(item):
            return name_of(item)
        seen.add(id(item))
        if not inspect.isfunction(item):
            call = [type(item).__call__] if callable(item) and inspect.isfunction(type(item).__call__) else []
            return [name_of(item), parts([*call, getattr(item, "__dict__", None)], depth + 1)]
        closed = inspect.getclosurevars(item).nonlocals
        if is_built_in(item):
            return [name_of(item), parts(closed, depth + 1)]
        reached = {name: item.__globals__[name] for name in _names_in(item.__code__) if name in item.__globals__}
        own = {k: v for k, v in reached.items() if not callable(v) or getattr(v, "__module__", "") == item.__module__}
        code = source_digest(item) or item.__code__.co_code
        return [code, parts([closed, own, item.__defaults__, item.__kwdefaults__], depth + 1)]

    return _digest(repr(parts(value, 0)))


def _names_in(code: Any) -> list[str]:
    return [*code.co_names, *(name for inner in code.co_consts if inspect.iscode(inner) for name in _names_in(inner))]


def _reached(path: Path, function: str) -> Iterator[str]:
    """The file's statements that the function depends on, so that adding another to the file repeats no run."""
    source = importlib.util.decode_source(path.read_bytes())
    statements, wanted, used = ast.parse(source).body, {function}, set[int]()
    while new := [n for n, one in enumerate(statements) if n not in used and _sets(one) & wanted]:
        used.update(new)
        wanted |= {node.id for n in new for node in ast.walk(statements[n]) if isinstance(node, ast.Name)}
    lines = source.split("\n")
    for statement in (statements[n] for n in sorted(used)):
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        yield from lines[first - 1 : statement.end_lineno]
        for node in ast.walk(statement):
            imported = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for module in [node.module] if isinstance(node, ast.ImportFrom) and node.module else imported:
                yield _content_of(f"{path.parent / module.replace('.', '/')}.py") or ""


def _sets(statement: ast.stmt) -> set[str]:
    """The names that a statement of a module may define or change."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
        return set()
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name | ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            names |= {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        elif isinstance(node, ast.Expr):  # a call, such as TABLE.update(...)
            names |= {part.id for part in ast.walk(getattr(node.value, "func", node)) if isinstance(part, ast.Name)}
    return names


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
