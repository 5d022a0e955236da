"""Published benchmarks, by name. The core finds these three tables at run time, and knows nothing else of them.

A set is a function `rows(split, *, setting="...")` that gives rows, and `--data benchmark:NAME:setting=VALUE@SPLIT`
calls it. Its settings are text. It has the splits `train`, `validation` and `test`, unless it annotates `split` with a
`Literal` of others. An environment or a reward is listed under its function's own name.
"""

from collections.abc import Callable, Iterable

from jaxpo.benchmarks import (
    agentbench_os,
    alfworld,
    dbbench,
    livecodebench,
    maths,
    robomimic,
    search_qa,
    ultrafeedback,
    webshop,
)
from jaxpo.data import Row
from jaxpo.usercode import Function

SETS: dict[str, Callable[..., Iterable[Row]]] = {
    **maths.SETS,
    **ultrafeedback.SETS,
    **livecodebench.SETS,
    **alfworld.SETS,
    **search_qa.SETS,
    **webshop.SETS,
    **dbbench.SETS,
    **agentbench_os.SETS,
    **robomimic.SETS,
}
ENVIRONMENTS: dict[str, Function] = {
    **livecodebench.ENVIRONMENTS,
    **search_qa.ENVIRONMENTS,
    **webshop.ENVIRONMENTS,
    **dbbench.ENVIRONMENTS,
    **agentbench_os.ENVIRONMENTS,
}
REWARDS: dict[str, Function] = {
    **maths.REWARDS,
    **webshop.REWARDS,
}
