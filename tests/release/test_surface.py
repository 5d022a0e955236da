"""What is released must keep working: a difference here may add to the surface, but never change or remove."""

import inspect
import re
import subprocess
import sys

import jaxpo
from tests.release import surface


def test_the_public_names_and_their_signatures_are_those_in_the_reference():
    assert surface.reference().splitlines() == surface.REFERENCE.read_text().splitlines()
    modules = {name for name in jaxpo.__all__ if inspect.ismodule(getattr(jaxpo, name))}
    assert modules == surface.PAGES.keys() - {""}


def test_the_flags_their_defaults_and_the_stored_classes_are_as_pinned():
    assert surface.flags().splitlines() == surface.FLAGS.read_text().splitlines()


def test_ctx_has_all_that_the_manual_lists():
    table = (surface.ROOT / "docs/methods.md").read_text().partition("## `ctx`")[2].partition("\n#")[0]
    listed = set(re.findall(r"`(\w+)", " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))))
    assert len(listed) > 25 and listed <= {*dir(jaxpo.Context), *jaxpo.Context.__dataclass_fields__}


def test_help_imports_no_large_library():
    code = "import sys; before = {*sys.modules}; import jaxpo.__main__ as m; m.main(['--help']); "
    code += "print(*sorted({name.partition('.')[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1] == "jaxpo lazy_loader"
