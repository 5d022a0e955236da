"""The list of built-in methods. The commands know them only through this."""

import inspect

from jaxpo import methods
from jaxpo.context.method import Method
from jaxpo.methods.papers.harness.patching import Patching
from jaxpo.runs.procedure import Procedure, RunReader
from jaxpo.runs.record import Record
from jaxpo.usercode import Function

RECIPES: dict[str, Function] = {
    "sft": methods.sft,
    "dpo": methods.dpo,
    "kto": methods.kto,
    "reward": methods.reward_model,
    "rft": methods.rft,
    "distill": methods.distill,
    "ppo": methods.ppo,
    "grpo": methods.grpo,
    "rloo": methods.rloo,
    "drgrpo": methods.drgrpo,
    "gspo": methods.gspo,
    "dapo": methods.dapo,
    "clip_cov": methods.clip_cov,
    "kl_cov": methods.kl_cov,
    "pipo": methods.pipo,
    "rrpo": methods.rrpo,
    "grape": methods.grape,
    "tapr": methods.tapr,
    "rail": methods.rail,
    "pats": methods.pats,
    "pats_sft": methods.pats_sft,
    "harness": methods.harness,
    "robustness": methods.robustness,
    "reguide": methods.reguide,
}
# Flags that a method adds to `jaxpo eval`. Each has `apply(tasks, ctx)`, and `options_of_run(outputs, arguments)`.
EVAL_FLAGS = (Patching,)


def method_type(recipe: Function) -> type[Procedure]:
    """What a recipe says that it returns, which decides its flags. By default it is a method for a language model."""
    returned = inspect.signature(recipe).return_annotation
    return returned if inspect.isclass(returned) and issubclass(returned, Procedure) else Method


def reader_of(record: Record) -> RunReader | None:
    """None for the run of a language model."""
    types = {kind.model_kind: kind for kind in map(method_type, RECIPES.values())}
    return types[record["model_kind"]].reader
