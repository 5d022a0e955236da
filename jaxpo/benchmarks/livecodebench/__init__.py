"""LiveCodeBench's code generation (arXiv 2403.07974), as an environment in which a program may be repaired."""

from jaxpo.benchmarks.livecodebench.environment import livecodebench
from jaxpo.benchmarks.livecodebench.problems import rows

SETS = {"livecodebench": rows}
ENVIRONMENTS = {"livecodebench": livecodebench}
