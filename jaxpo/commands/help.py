"""The text of `--help`, which lists the options that most runs need, and of `--help-all`."""

import textwrap
import typing
from collections.abc import Mapping

from jaxpo.commands.options import BUILT_IN, REQUIRED, Option, alternatives, options_of
from jaxpo.context.settings import Inputs, Training
from jaxpo.devices.compiler import Determinism
from jaxpo.devices.hosts import Cluster
from jaxpo.errors import flag
from jaxpo.methods.slots.update import Update
from jaxpo.rollout.generate import Sampling
from jaxpo.runs.settings import Output
from jaxpo.usercode import hyperparameters_of, name_of, unwrap

# Of the options that many methods share, `--help` shows only these. A recipe's own are always shown.
_SHARED = (Inputs, Training, Output, Cluster, Determinism, Update, Sampling)
_USUAL = {
    *("model", "data", "env", "columns", "max_length", "seed", "mesh", "out", "eval_data", "eval_size", "eval_every"),
    *("steps", "batch_size", "micro_batch_size", "lr", "lora_rank", "loss", "kl", "max_new_tokens", "temperature"),
}
_FEW = 24  # a command with no more options than this shows them all


def help_text(usage: str, about: str, options: Mapping[str, Option], show_all: bool) -> str:
    """Required options come first."""
    shown = list(options.values())
    if not show_all and len(shown) > _FEW:
        rare = options_of(*_SHARED).keys() - _USUAL
        shown = [option for option in shown if option.name not in rare or option.default is REQUIRED]
    shown.sort(key=lambda option: option.default is not REQUIRED)
    lines = [f"usage: jaxpo {usage} [OPTIONS]", "", about, "", *map(_entry, shown)]
    if len(shown) < len(options):
        lines += ["", f"--help-all lists {len(options) - len(shown)} more options."]
    return "\n".join(lines)


def _entry(option: Option) -> str:
    sentences = [option.help]
    if option.is_function:
        if option.name in BUILT_IN:
            sentences.append(f"Built in: {', '.join(BUILT_IN[option.name])}.")
        sentences.append(f"Set a keyword-only parameter with {flag(option.name)}.NAME VALUE.")
        if option.default is not REQUIRED and callable(option.default) and (own := hyperparameters_of(option.default)):
            sentences.append(f"The default takes {', '.join(flag(f'{option.name}.{name}') for name in own)}.")
    if option.default is REQUIRED:
        sentences.append("Required.")
    elif option.default is not None and option.default != ():
        sentences.append(f"Default: {_default(option)}.")
    text = textwrap.fill(
        " ".join(sentences).strip(), 100, initial_indent=" " * 6, subsequent_indent=" " * 6, break_on_hyphens=False
    )
    return f"  {flag(option.name)}{_value(option)}\n{text}"


def _value(option: Option) -> str:
    """What follows the flag."""
    kind = alternatives(option.type)[0]
    if option.is_recipe:
        return " METHOD|file.py:recipe"
    if option.is_function:
        return " NAME|file.py:function" if option.name in BUILT_IN else " file.py:function"
    if kind is bool:
        return f", {flag('no_' + option.name)}"
    if typing.get_origin(kind) is typing.Literal:
        return " " + "|".join(map(str, typing.get_args(kind)))
    return " " + {int: "N", float: "X"}.get(kind, "TEXT")


def _default(option: Option) -> str:
    default = option.default
    if option.is_recipe or (option.is_function and callable(default)):
        return " ".join([name_of(default), *(f"with {name} {value}" for name, value in unwrap(default)[1].items())])
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    return str(default)
