"""Any module can be the first that a program imports."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_no_modules_import_each_other_as_they_load():
    """A cycle fails only when it is entered at the wrong module, so the other tests can all miss it."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "jaxpo").rglob("*.py")
    }
    imports = {name: set() for name in paths}
    for name, path in paths.items():
        for statement in ast.parse(path.read_bytes()).body:
            if isinstance(statement, ast.Import):
                imports[name] |= {alias.name for alias in statement.names}
            if isinstance(statement, ast.ImportFrom):
                for alias in statement.names:
                    module = f"{statement.module}.{alias.name}"
                    imports[name].add(module if module in paths else statement.module)
    order = list(graphlib.TopologicalSorter(imports).static_order())  # or a CycleError, which lists the modules
    assert order.index("jaxpo.errors") < order.index("jaxpo.cli")
