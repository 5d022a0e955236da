"""Built-in environments. Each is a function that returns an `Environment`; its keywords are `--env.NAME` flags."""

from jaxpo.envs.alfworld import alfworld
from jaxpo.envs.code import code
from jaxpo.envs.linux import Linux, Terminal
from jaxpo.envs.notes import notes
from jaxpo.envs.sandbox import require_sandbox, sandboxed_python
from jaxpo.envs.search import search
from jaxpo.envs.sql import sql
from jaxpo.envs.tools import tools
from jaxpo.envs.toys import household, repair
from jaxpo.usercode import Function

__all__ = ["alfworld", "code", "household", "notes", "repair", "search", "sql", "tools"]
__all__ += ["Linux", "Terminal", "require_sandbox", "sandboxed_python"]

BUILT_IN: dict[str, Function] = {
    function.__name__: function for function in (code, alfworld, search, sql, household, repair, notes)
}
