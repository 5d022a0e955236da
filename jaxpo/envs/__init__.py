"""Built-in environments. Each is a function that returns an `Environment`; its keywords are `--env.NAME` flags."""

from jaxpo.envs.alfred import alfworld
from jaxpo.envs.calling import tools
from jaxpo.envs.corpus import search
from jaxpo.envs.database import sql
from jaxpo.envs.desk import notes
from jaxpo.envs.programs import code
from jaxpo.envs.toys import household, repair
from jaxpo.usercode import Function

__all__ = ["alfworld", "code", "household", "notes", "repair", "search", "sql", "tools"]

BUILT_IN: dict[str, Function] = {
    function.__name__: function for function in (code, alfworld, search, sql, household, repair, notes)
}
