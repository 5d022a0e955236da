"""The public surface as text. After adding to it, `make surface` rewrites the two files that pin it."""

import contextlib
import dataclasses
import functools
import inspect
import io
import re
from pathlib import Path

import jaxpo
from jaxpo import cli, codec
from jaxpo.commands import evaluate, train
from jaxpo.commands.options import BUILT_IN, REQUIRED
from jaxpo.errors import flag
from jaxpo.methods.recipes import RECIPES, method_type
from jaxpo.usercode import name_of, unwrap

ROOT = Path(__file__).parent.parent.parent
REFERENCE, FLAGS = ROOT / "docs/api.md", ROOT / "tests/release/flags.txt"
PAGES = {
    "": "methods",
    "losses": "losses",
    "advantages": "losses",
    "reductions": "losses",
    "rewards": "rewards",
    "envs": "environments",
    "methods": "papers",
    "data": "methods",
    "metrics": "methods",
    "errors": "methods",
    "usercode": "methods",
    "control": "../experiments/reguide/README",
    "pure": "methods",
    "testing": "losses",
}
OPENING = """\
# API reference

The API is the command line, the names on this page, and [the listed attributes of `ctx`](methods.md#ctx). Nothing else
is. A program that uses only these keeps working in later releases, which also open its runs, checkpoints and sweeps.

`help(NAME)` describes each parameter, and `jaxpo COMMAND --help-all` each flag. `make surface` writes this page.
"""
INTERNAL = {
    *("Batch.without_copies", "Sampling.after", "Term.inputs", "Tokenizer.marks", "Tokenizer.pieces", "Tokenizer.save"),
    *("Encoder.between", "Encoder.has_marks", "Encoder.opening", "Encoder.answered"),
    *("Sampling.truncation", "Reward.applies_to", "Endpoint.named"),
    *("Reward.is_batched", "Reward.parameters", "Reward.takes_threads"),
}
# These have no docstring of their own.
PLAIN_VALUES = {
    "Function": "The type of any function. A recipe's parameter of this type takes `file.py:function`.",
    "Ids": "The type of token ids: a tuple of integers.",
    "Metrics": "The type of logged numbers: a dict by name.",
    "RewardSpec": "The type of `--reward`: a name, a function or a `Reward`, or several in a list or in a dict.",
    "Row": "The type of a row of data: a mapping from each column's name to its value.",
    "SOLVED": "The reward from which an episode counts as solved: 1, less a margin for rounding.",
}
# The classes of the built-in methods that their checkpoints hold.
STORED = "AnchorSpace Attempt Bank Card Controller Dynamics Finding Hint Phases SeedBank SuccessAverage Tally Trace"
STORED += " Traces Workshop"


def shown(value):
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = [field.name for field in dataclasses.fields(value) if getattr(value, field.name) != field.default]
        return f"{type(value).__name__}({', '.join(f'{name}={shown(getattr(value, name))}' for name in changed)})"
    if callable(value):
        settings = ", ".join(f"{name}={shown(item)}" for name, item in unwrap(value)[1].items())
        return f"partial({name_of(value)}, {settings})" if settings else name_of(value)
    return repr(value)


def signature(function):
    """Without its annotations, whose spelling depends on the versions of Python and of other packages."""

    class Text(str):
        __repr__ = str.__str__

    def bare(parameter):
        default = parameter.default if parameter.default is REQUIRED else Text(shown(parameter.default))
        return parameter.replace(annotation=REQUIRED, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([bare(one) for one in parameters if one.name != "self" and one.name[0] != "_"]))


def entry(name, value):
    if name in PLAIN_VALUES:
        return f"- `{name}`\\\n  {PLAIN_VALUES[name]}"
    about = " ".join(inspect.getdoc(value).split("\n\n")[0].split())
    if value in (jaxpo.Context, jaxpo.InputError):
        return f"- `{name}`\\\n  {about}"
    parameters = "" if value in (jaxpo.data.Encoder, jaxpo.data.Tokenizer) else signature(value)  # `ctx` gives these
    members = [
        f"`{key}{signature(member) if inspect.isfunction(member) else ''}`"
        for key, member in (vars(value).items() if isinstance(value, type) else ())
        if key[0] != "_" and key not in inspect.signature(value).parameters and f"{name}.{key}" not in INTERNAL
        if inspect.isfunction(member) or isinstance(member, property | functools.cached_property)
    ]
    return f"- `{name}{parameters}`\\\n  {about}" + f" It also has {', '.join(members)}." * bool(members)


def reference():
    parts = [OPENING]
    for name, page in PAGES.items():
        module = getattr(jaxpo, name) if name else jaxpo
        values = {key: getattr(module, key) for key in module.__all__}
        title = (ROOT / f"docs/{page}.md").read_text().partition("\n")[0].removeprefix("# ")
        entries = [entry(key, value) for key, value in values.items() if not inspect.ismodule(value)]
        parts.append(f"## `{module.__name__}`\n\nSee [{title}]({page}.md).\n\n" + "\n".join(entries) + "\n")
    return "\n".join(parts)


def spelt(options):
    return [flag(name) + ("" if one.default is REQUIRED else f"={shown(one.default)}") for name, one in options.items()]


def flags():
    """With the classes that checkpoints hold, whose names and fields are part of their format."""
    methods = {name: spelt(train.train_options(recipe)) for name, recipe in RECIPES.items()}
    common = [word for word in methods["sft"] if all(word in methods[name] for name in methods if name != "reguide")]
    groups = {
        "train, for every language model": common,
        "eval, for a robot's run": spelt(evaluate.eval_options(method_type(RECIPES["reguide"]).reader)),
    }
    for name, words in methods.items():
        groups[f"train {name}"] = [word for word in words if name == "reguide" or word not in common]
    for command in ("data", "eval", "robustness", "export", "sweep", "report", "plan"):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            cli.main([command, "--help-all"])
        groups[command] = sorted(re.findall(r"^  (--[\w-]+)", text.getvalue(), re.MULTILINE))
    groups |= {f"built-in {name}": list(functions) for name, functions in BUILT_IN.items()}
    marked = [name for name, cls in codec._OWN.items() if not cls.__module__.startswith("jaxpo.methods.")]
    for name in sorted([*marked, *(f"jaxpo:{name}" for name in STORED.split())]):
        groups[f"stored {name}"] = codec._fields(codec._find_class(name))
    return "".join(f"{name}: {' '.join(words)}".rstrip() + "\n" for name, words in groups.items())


if __name__ == "__main__":
    REFERENCE.write_text(reference())
    FLAGS.write_text(flags())
