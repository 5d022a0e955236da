"""The text of a function as it runs, without comments, layout or docstrings."""

import ast
import copy
import functools
import inspect
import linecache
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

PACKAGE = f"{Path(__file__).parent.parent}/"
_LIBRARIES = tuple(
    f"{folder}/"
    for folder in (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), site.getusersitepackages())
)


def is_users(file: str) -> bool:
    """Whether the file is neither jaxpo's nor an installed library's."""
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return not (is_installed or file.startswith((PACKAGE, *_LIBRARIES, "<frozen")))


def within(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from within(constant)


@functools.lru_cache(maxsize=4096)
def text_of(code: CodeType, file: str) -> str:
    """Its source, or its bytecode if the file is gone or has been edited since it was imported."""
    tree, compiled = _parsed(_read(file))
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
    ]
    if len(found) != 1 or (code.co_firstlineno, _bytecode(code)) not in compiled:
        return _bytecode(code)
    function = copy.deepcopy(found[0])
    for node in ast.walk(function):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and ast.get_docstring(node):
            node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(function)


def assignments(name: str, file: str) -> list[ast.stmt]:
    """The statements at the top of a file that give this name a value."""
    return [
        statement
        for top in _parsed(_read(file))[0].body
        for statement in (ast.walk(top) if isinstance(top, ast.If | ast.Try | ast.With) else [top])
        if isinstance(statement, ast.Assign | ast.AnnAssign)
        and any(isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store) for n in ast.walk(statement))
    ]


def _read(file: str) -> str:
    """Through linecache, which also holds a notebook's cells."""
    if Path(file).is_file():
        linecache.cache.pop(file, None)
    return "".join(linecache.getlines(file))


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> tuple[ast.Module, set[tuple[int, str]]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            module = compile(source, "", "exec", dont_inherit=True, optimize=sys.flags.optimize)
    except (SyntaxError, ValueError):
        return ast.Module([], []), set()
    return tree, {(code.co_firstlineno, _bytecode(code)) for code in within(module)}


def _bytecode(code: CodeType) -> str:
    def spelt(constant: object) -> str:
        if isinstance(constant, frozenset):
            return str(sorted(map(repr, constant)))
        return _bytecode(constant) if inspect.iscode(constant) else repr(constant)

    return repr([code.co_code, code.co_names, code.co_varnames, code.co_freevars, *map(spelt, code.co_consts)])
