"""WebShop (arXiv 2207.01206): find and buy the product that an instruction asks for, in a shop of text pages."""

from collections.abc import Callable, Iterable

from jaxpo.benchmarks.webshop.environment import webshop, webshop_success
from jaxpo.benchmarks.webshop.goals import goals
from jaxpo.data import Row
from jaxpo.usercode import Function

SETS: dict[str, Callable[..., Iterable[Row]]] = {"webshop": goals}
ENVIRONMENTS: dict[str, Function] = {"webshop": webshop}
REWARDS: dict[str, Function] = {"webshop_success": webshop_success}
