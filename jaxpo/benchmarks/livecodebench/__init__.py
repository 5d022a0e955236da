"""LiveCodeBench's code generation (arXiv 2403.07974), as an environment in which a program may be repaired."""

from jaxpo.benchmarks.livecodebench.environment import livecodebench
from jaxpo.benchmarks.livecodebench.problems import rows
from jaxpo.usercode import Function

SETS: dict[str, Function] = {"livecodebench": rows}
ENVIRONMENTS: dict[str, Function] = {"livecodebench": livecodebench}
