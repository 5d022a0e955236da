"""Seven sets of questions that are answered by searching Wikipedia, as in Search-R1 (arXiv 2503.09516)."""

from collections.abc import Callable, Iterable

from jaxpo.benchmarks.search_qa import questions
from jaxpo.benchmarks.search_qa.environment import search_qa
from jaxpo.data import Row
from jaxpo.usercode import Function

SETS: dict[str, Callable[..., Iterable[Row]]] = questions.SETS
ENVIRONMENTS: dict[str, Function] = {"search_qa": search_qa}
